"""The file of experts that export writes for TensorRT, evaluated with its graph beside transformers."""

import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from enginebox.export.verify.reference_run import compute_reference
from enginebox.runtime.backends.engine_check import tolerance
from enginebox.runtime.bundle.bundle import TOKENIZER, experts_beside
from enginebox.runtime.bundle.reference_logits import ReferenceLogits, relative_error
from enginebox.trt_plugins.expert_weights import read_index

from support.checkpoints import GEMMA4_EXPERTS, MIXTURES, VOCAB_SIZE, edit_tensors, save_checkpoint
from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import reference_logprobs
from support.quantised import save_compressed, save_fp8_blocks, save_gptq, save_modelopt

ONE_LAYER = {"num_hidden_layers": 1, "mlp_only_layers": []}
ALIGNED = ONE_LAYER | {"hidden_size": 64, "num_attention_heads": 4, "moe_intermediate_size": 128}


@pytest.mark.parametrize(
    ("model_type", "changes", "ranks"),
    [*((name, {}, 1) for name in MIXTURES), ("gpt_oss", {}, 2), ("gemma4_text", GEMMA4_EXPERTS, 2)],
)
def test_every_family_matches_transformers(tmp_path, model_type, changes, ranks):
    model = save_checkpoint(tmp_path, model_type, torch.float16, with_tokenizer=False, **changes)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", dtype="float16", tensor_parallel_size=ranks)
    assert graph_divergence(graph, model, length=10) < 5e-5


@pytest.mark.parametrize(
    ("quantise", "code"),
    [
        (partial(save_gptq, group_size=32, act_order="by-width"), "int4"),
        (partial(save_gptq, group_size=32, bits=8), "int8"),
        (save_fp8_blocks, "fp8"),
        (partial(save_modelopt, algorithm="NVFP4", fused=False), "fp4"),
        (partial(save_compressed, preset="MXFP4A16"), "fp4"),
    ],
)
def test_quantised_experts_stay_packed_on_each_rank(tmp_path, quantise, code):
    model = quantise(tmp_path, model=save_checkpoint(tmp_path, "qwen3_moe", with_tokenizer=False, **ALIGNED))
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm80", tensor_parallel_size=2)
    (layer,) = read_index(experts_beside(graph))
    assert (layer.gate_up.code, layer.down.code, layer.down.inputs) == (code, code, 64)
    assert graph_divergence(graph, model, length=10) < 5e-5


def test_a_layer_with_one_plain_expert_is_widened(tmp_path, caplog):
    model = save_checkpoint(tmp_path, "qwen3_moe", with_tokenizer=False, **ALIGNED)
    save_fp8_blocks(tmp_path, model)
    name, plain = (
        "model.layers.0.mlp.experts.3.down_proj.weight",
        model.model.layers[0].mlp.experts.down_proj[3],
    )
    edit_tensors(
        tmp_path, lambda stored: {key: stored[key] for key in stored if name not in key} | {name: plain}
    )
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm80")
    (layer,) = read_index(experts_beside(graph))
    assert (layer.gate_up.code, layer.down.code) == ("fp8", None) and "differ in their type" in caplog.text
    assert graph_divergence(graph, model, length=10) < 5e-5


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_engine_check_excuses_the_other_expert_only_at_a_tie(tmp_path, is_tied):
    sizes = ONE_LAYER | {"num_experts": 2, "num_experts_per_tok": 1, "norm_topk_prob": True}
    model = save_checkpoint(tmp_path, "qwen3_moe", torch.float16, **sizes)
    mlp = model.model.layers[0].mlp
    if is_tied:
        mlp.gate.weight.data[1] = mlp.gate.weight.data[0]
        model.save_pretrained(tmp_path)
    folder = write_tensorrt_graph(tmp_path, tmp_path / "gpu").parent
    shutil.copy(tmp_path / TOKENIZER, folder)
    manifest = SimpleNamespace(
        dtype="float16",
        tensor_parallel_size=1,
        geometry=SimpleNamespace(short_length=8),
        vocabulary=SimpleNamespace(token_count=VOCAB_SIZE),
    )
    compute_reference(folder, manifest).save(tmp_path / "reference.npz")
    reference = ReferenceLogits.load(tmp_path / "reference.npz")
    allowed = tolerance(reference.activations, reference.rounding_error, "auto")

    rows = list(enumerate(reference_logprobs(model, reference.token_ids)))
    for weights in mlp.experts.parameters():
        weights.data = weights.data.flip(0)
    rows += enumerate(reference_logprobs(model, reference.token_ids))
    assert max(relative_error(reference.logits[position], row) for position, row in rows) > allowed
    assert (max(reference.error_of(position, row) for position, row in rows) <= allowed) == is_tied
