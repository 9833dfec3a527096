"""The ways in which weights are laid out on disk."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from enginebox.export import export
from enginebox.runtime import LLM, EngineboxError, SamplingParams
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.text.tokenizer import Tokenizer

from support.checkpoints import (
    VOCAB_SIZE,
    edit_json,
    edit_tensors,
    random_ids,
    save_checkpoint,
    save_shards,
    tiny_tokenizer,
)
from support.oracle import assert_exports_as, assert_generates_as
from support.vocabularies import write_json

PARAMS = {
    "dim": 72,
    "hidden_dim": 104,
    "n_layers": 2,
    "n_heads": 6,
    "n_kv_heads": 2,
    "head_dim": 16,
    "norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 256,
}


def take_weights(folder):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    file.unlink()
    return tensors


def feed_forward(mlp):
    if not hasattr(mlp, "experts"):
        return {"w1": mlp.gate_proj.weight, "w2": mlp.down_proj.weight, "w3": mlp.up_proj.weight}
    gates, ups = mlp.experts.gate_up_proj.chunk(2, dim=1)
    stacks = {"w1": gates, "w2": mlp.experts.down_proj, "w3": ups}
    experts = {
        f"experts.{index}.{name}": each.clone() for name in stacks for index, each in enumerate(stacks[name])
    }
    return experts | {"gate": mlp.gate.weight}


def in_mistrals_layout(model):
    def interleaved(projection):
        first, second = projection.weight.unflatten(0, (-1, 2, 8)).unbind(1)
        return torch.stack([first, second], dim=2).flatten(0, 2)

    tensors = {
        "tok_embeddings": model.model.embed_tokens.weight,
        "norm": model.model.norm.weight,
        "output": model.lm_head.weight,
        "vision_encoder.transformer.layers.0.attention.wq": torch.ones(3, 3),
    }
    for index, layer in enumerate(model.model.layers):
        modules = {
            "attention_norm": layer.input_layernorm.weight,
            "attention.wq": interleaved(layer.self_attn.q_proj),
            "attention.wk": interleaved(layer.self_attn.k_proj),
            "attention.wv": layer.self_attn.v_proj.weight,
            "attention.wo": layer.self_attn.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
            **{f"feed_forward.{name}": weight for name, weight in feed_forward(layer.mlp).items()},
        }
        tensors |= {f"layers.{index}.{name}": weight for name, weight in modules.items()}
    return {f"{name}.weight": weight.detach() for name, weight in tensors.items()}


@pytest.mark.parametrize(
    "model_type, changes, params",
    [
        ("mistral", {"sliding_window": None}, {"vision_encoder": {"hidden_size": 3}}),
        ("mistral", {}, {"sliding_window": 20}),
        ("ministral", {}, {"sliding_window": [None, 20]}),
        (
            "mixtral",
            {"intermediate_size": 104, "rope_theta": 1e4, "rms_norm_eps": 1e-6},
            {"sliding_window": 20, "moe": {"num_experts": 6, "num_experts_per_tok": 2}},
        ),
        (
            "mistral",
            {
                "sliding_window": None,
                "rope_parameters": {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 8.0}
                | {"original_max_position_embeddings": 32, "beta_fast": 4.0, "attention_factor": 1.0},
            },
            {"yarn": {"factor": 8, "original_max_position_embeddings": 32, "beta": 4, "apply_scale": False}},
        ),
    ],
)
def test_mistrals_own_layout(tmp_path, model_type, changes, params):
    model = save_checkpoint(tmp_path / "other", model_type, **changes)
    tiny_tokenizer().save_pretrained(tmp_path)
    write_json(tmp_path / "params.json", PARAMS | params)
    save_file(in_mistrals_layout(model), tmp_path / "consolidated.safetensors")
    assert_exports_as(tmp_path, model, verify=True)


def test_an_unknown_key_in_params_json_is_refused(tmp_path):
    write_json(tmp_path / "params.json", PARAMS | {"lora": {"rank": 8}})
    save_file({}, tmp_path / "consolidated.safetensors")
    with pytest.raises(EngineboxError, match=r"params\.json sets lora"):
        export(tmp_path, tmp_path / "bundle")


@pytest.mark.parametrize("zipped", [True, False])
def test_one_bin_file_with_tied_tensors(tmp_path, zipped):
    model = save_checkpoint(tmp_path, "gpt2")
    take_weights(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_exports_as(tmp_path, model)


@pytest.mark.parametrize("entry, save", [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards_give_the_same_bundle_as_one_file(tmp_path, monkeypatch, entry, save):
    monkeypatch.setattr("enginebox.export.tensors._MAPPED_BYTES_LIMIT", 10_000)
    save_checkpoint(tmp_path, dtype=torch.bfloat16)
    whole = export(tmp_path, tmp_path / "whole")
    save_shards(tmp_path, take_weights(tmp_path), entry, save)
    sharded = export(tmp_path, tmp_path / "sharded")
    assert (sharded / "model.weights").read_bytes() == (whole / "model.weights").read_bytes()


def test_of_several_sets_of_weights_one_is_read(tmp_path):
    model = save_checkpoint(tmp_path, "mistral")
    write_json(tmp_path / "params.json", PARAMS)
    for name in ("consolidated.safetensors", "pytorch_model.bin", "adapter_model.safetensors"):
        (tmp_path / name).write_text("never opened")
    assert_exports_as(tmp_path, model)


def test_a_whole_set_is_preferred_to_a_partial_one(tmp_path):
    model = save_checkpoint(tmp_path, "mistral")
    save_shards(tmp_path, take_weights(tmp_path), "model.safetensors", save_file)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    write_json(tmp_path / "params.json", PARAMS | {"sliding_window": 20})
    save_shards(tmp_path, in_mistrals_layout(model), "consolidated.safetensors", save_file)
    assert_exports_as(tmp_path, model)


@pytest.mark.parametrize(
    "model_type, prefix, buffers",
    [
        ("gpt2", "transformer.", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        ("opt", "model.", ["decoder.version"]),
        ("bloom", "transformer.", []),
        ("llama", "", ["model.layers.0.self_attn.rotary_emb.inv_freq"]),
        ("gpt_neox", "", [f"gpt_neox.layers.0.attention.{name}" for name in ("bias", "rotary_emb.inv_freq")]),
    ],
)
def test_optional_prefixes_and_stale_buffers(tmp_path, model_type, prefix, buffers):
    model = save_checkpoint(tmp_path, model_type)
    edit_tensors(tmp_path, lambda tensors: {name.removeprefix(prefix): tensors[name] for name in tensors})
    edit_tensors(tmp_path, lambda tensors: tensors | dict.fromkeys(buffers, torch.ones(2, dtype=torch.bool)))
    assert_exports_as(tmp_path, model)


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_tied_head_is_stored_once_whichever_copies_were_saved(tmp_path, keeps_embedding):
    model = save_checkpoint(tmp_path, tie_word_embeddings=True)
    usual = export(tmp_path, tmp_path / "usual")

    def with_head(tensors):
        take = tensors.get if keeps_embedding else tensors.pop
        tensors["lm_head.weight"] = take("model.embed_tokens.weight")
        return tensors

    edit_tensors(tmp_path, with_head)
    bundle = assert_exports_as(tmp_path, model)
    assert (bundle / "model.weights").stat().st_size == (usual / "model.weights").stat().st_size


def test_ids_beyond_the_tokenizer_are_never_produced_and_decode_to_nothing(tmp_path):
    save_checkpoint(tmp_path, "mpt", vocab_size=20 * VOCAB_SIZE)
    bundle = export(tmp_path, tmp_path / "bundle")
    ways = [{"temperature": 0}, {"temperature": 2}, {"temperature": 1, "top_k": 5}, {"top_p": 0.5, "n": 3}]
    with LLM(bundle) as llm:
        for way in ways:
            (result,) = llm.generate("The boats", SamplingParams(max_tokens=40, ignore_eos=True, **way))
            assert max(token for choice in result.choices for token in choice.token_ids) < VOCAB_SIZE
    assert Tokenizer(Bundle.open(bundle)).token_bytes(VOCAB_SIZE + 5) == b""


def test_a_graph_with_a_tensor_over_2_gb(tmp_path):
    """The table of positions is a hole in its file past the rows in use, and the layers are written after it."""
    positions = 8_000_000
    model = save_checkpoint(tmp_path, "gpt2")
    tensors = take_weights(tmp_path)
    table = tensors.pop("transformer.wpe.weight").numpy()
    save_file(tensors, tmp_path / "layers.safetensors")
    size = positions * table[0].nbytes
    entry = {"dtype": "F32", "shape": [positions, table.shape[1]], "data_offsets": [0, size]}
    header = json.dumps({"wpe.weight": entry}).encode()
    with (tmp_path / "table.safetensors").open("wb") as file:
        file.write(np.uint64(len(header)).tobytes() + header + table.tobytes())
        file.truncate(8 + len(header) + size)
    shards = dict.fromkeys(tensors, "layers.safetensors") | {"wpe.weight": "table.safetensors"}
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": shards})
    edit_json(tmp_path / "config.json", n_positions=positions)
    try:
        bundle = export(tmp_path, tmp_path / "bundle")
        assert (bundle / "model.weights").stat().st_size > size > 2**31
        with LLM(bundle, max_model_len=256) as llm:
            assert_generates_as(llm, model, [random_ids(20)])
    finally:
        shutil.rmtree(tmp_path)
