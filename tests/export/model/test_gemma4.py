"""What Gemma 4 adds to the checks that every family gets."""

import json

import pytest
import torch
import transformers

from enginebox.export import export, tensors
from enginebox.export.checkpoint.config import read_config
from enginebox.export.checkpoint.sizes import weight_bytes
from enginebox.export.options import ExportOptions
from enginebox.runtime import LLM, EngineboxError, SamplingParams

from support.checkpoints import (
    GEMMA4_EXPERTS,
    SETTINGS,
    VOCAB_SIZE,
    edit_json,
    edit_tensors,
    random_ids,
    randomised,
    save_checkpoint,
    tiny_tokenizer,
)
from support.graphs import graph_divergence, write_tensorrt_graph
from support.images import noise, user
from support.oracle import assert_exports_as, assert_generates_as


def test_googles_layout_gives_its_text_and_refuses_an_image(tmp_path, monkeypatch):
    text = SETTINGS["gemma4_text"] | {"model_type": "gemma4_text", "vocab_size": VOCAB_SIZE}
    text |= {"global_head_dim": 512, "use_bidirectional_attention": "vision", "final_logit_softcapping": 3.0}
    stored = json.dumps({"model_type": "gemma4", "text_config": text, "eos_token_id": [1, 106]})
    config = transformers.AutoConfig.for_model(**json.loads(stored))
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(stored)
    unused = [f"language_model.layers.3.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    unused += [
        "vision_tower.std_scale",
        "audio_tower.output_proj.bias",
        "embed_audio.embedding_projection.weight",
    ]
    edit_tensors(tmp_path, lambda kept: kept | {f"model.{name}": torch.ones(2) for name in unused})
    monkeypatch.setattr(tensors, "_MAPPED_BYTES_LIMIT", 10_000)  # so that the table is read in several bands

    with LLM(export(tmp_path, tmp_path / "bundle", verify=True), threads=1) as llm:
        assert_generates_as(llm, model, [random_ids(50)], tolerance=2e-3)
        with pytest.raises(EngineboxError, match=r"is an image.*vision tower of a gemma4"):
            llm.chat([user(noise(9, 9))])


def test_experts_beside_the_mlp_and_keys_that_are_values_too(tmp_path):
    assert_exports_as(tmp_path, save_checkpoint(tmp_path, "gemma4_text", **GEMMA4_EXPERTS))


def test_the_table_of_a_bin_file_is_split_too(tmp_path):
    model = save_checkpoint(tmp_path, "gemma4_text")
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_exports_as(tmp_path, model)


def test_ranks_get_the_layers_embeddings_from_the_first(tmp_path):
    model = save_checkpoint(tmp_path, "gemma4_text", torch.float16, num_key_value_heads=1)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", dtype="float16", tensor_parallel_size=2)
    assert graph_divergence(graph, model) < 2e-4


def test_rounded_weights_verify_and_a_batch_changes_no_bit(tmp_path):
    save_checkpoint(tmp_path, "gemma4_text", hidden_size=64, hidden_size_per_layer_input=32)
    params = SamplingParams(max_tokens=3, temperature=0, logprobs=0, ignore_eos=True)
    bundle = export(tmp_path, tmp_path / "bundle", quantize="int8", verify=True)
    with LLM(bundle, threads=1, max_num_batched_tokens=37, enable_prefix_caching=False) as llm:
        (alone,) = llm.generate([random_ids(45)], params)
        crowd = llm.generate([random_ids(7, 1), random_ids(45), random_ids(22, 2)], params)
    assert crowd[1].choices[0].logprobs == alone.choices[0].logprobs


def test_the_forecast_counts_every_matrix(tmp_path):
    model = save_checkpoint(tmp_path, "gemma4_text", with_tokenizer=False)
    matrices = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 2)
    assert weight_bytes(read_config(tmp_path), "float32", ExportOptions()) == 4 * matrices


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"use_bidirectional_attention": "all"}, "only causal"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "num_experts"),
        (GEMMA4_EXPERTS | {"top_k_experts": 5}, "between 1 and the 4"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
    ],
)
def test_what_the_graph_cannot_follow_is_refused_by_name(tmp_path, changes, said):
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS["gemma4_text"]))
    edit_json(tmp_path / "config.json", model_type="gemma4_text", vocab_size=VOCAB_SIZE, **changes)
    with pytest.raises(EngineboxError, match=said):
        read_config(tmp_path)
