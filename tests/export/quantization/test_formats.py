"""Quantised checkpoints stay packed and give the output of the weights that they stand for."""

import json

import numpy as np
import onnx
import pytest
import torch

from enginebox.export import export
from enginebox.export.model.matrix import Matrix
from enginebox.export.options import ExportOptions
from enginebox.export.quantization.rounding import Quantizer
from enginebox.runtime import LLM, EngineboxError

from support.checkpoints import edit_tensors, random_ids, save_checkpoint
from support.graphs import graph_divergence, write_tensorrt_graph
from support.oracle import assert_generates_as
from support.quantised import QUANTISED, SIZES, save_compressed, save_gptq


def layer_bytes_per_weight(graph_file, model):
    tensors = onnx.load(graph_file, load_external_data=False).graph.initializer
    stored = sum(
        int(tensor.external_data[2].value) for tensor in tensors if tensor.name.startswith("layers.")
    )
    return stored / sum(parameter.numel() for parameter in model.model.layers.parameters())


def byte_limit(kind):
    return 1.25 if kind.startswith(("fp8", "int8", "gptq-8")) else 0.75


@pytest.mark.parametrize("kind", QUANTISED)
def test_checkpoint_stays_packed_and_exact_on_both_targets(tmp_path, kind, caplog):
    model = QUANTISED[kind](tmp_path)
    bundle = export(tmp_path, tmp_path / "cpu")
    with LLM(bundle) as llm:
        assert_generates_as(llm, model, [random_ids(40), random_ids(3)])
    assert layer_bytes_per_weight(bundle / "model.onnx", model) < byte_limit(kind)

    # A GPU with neither FP8 nor FP4, so that activations stay in 16 bits.
    for target in ("tensorrt-rtx", "tensorrt"):
        graph = write_tensorrt_graph(tmp_path, tmp_path / target, target, "sm80")
        assert graph_divergence(graph, model) < 2e-4
        assert layer_bytes_per_weight(graph, model) < byte_limit(kind)
    assert "Widened" not in caplog.text


@pytest.mark.parametrize("preset, group_size", [("W8A16", None), ("W4A16_ASYM", 8)])
def test_ragged_matrices_stay_packed_on_a_gpu(tmp_path, caplog, preset, group_size):
    model = save_checkpoint(tmp_path, vocab_size=401)
    grouping = {"group_size": group_size, "strategy": "group" if group_size else "channel"}
    save_compressed(tmp_path, preset, model, ignore=["embed"], **grouping)
    assert graph_divergence(write_tensorrt_graph(tmp_path, tmp_path / "gpu"), model) < 2e-4
    assert "Widened" not in caplog.text


def test_what_a_gpu_cannot_keep_packed_is_widened_and_priced(tmp_path, caplog):
    model = save_compressed(tmp_path, "NVFP4A16", ignore=["lm_head"])

    def with_scales_beyond_fp8(tensors):
        return {
            name: each.float() * 1.01 if name.endswith("_scale") else each for name, each in tensors.items()
        }

    edit_tensors(tmp_path, with_scales_beyond_fp8)
    assert graph_divergence(write_tensorrt_graph(tmp_path, tmp_path / "gpu"), model) < 2e-4
    assert "must be NVFP4 or MXFP4" in caplog.text and "quantised embedding" in caplog.text
    assert "MB more memory" in caplog.text


def test_mainline_gets_long_int4_groups_as_several_short_ones(tmp_path):
    model = QUANTISED["gptq-symmetric-by-row"](tmp_path)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", "tensorrt", "sm90")
    nodes = onnx.load(graph, load_external_data=False).graph.node
    assert {item.i for node in nodes for item in node.attribute if item.name == "block_size"} == {64, 128}
    assert graph_divergence(graph, model) < 2e-4


def test_groups_too_short_for_the_cpu_are_widened(tmp_path, caplog):
    model = save_gptq(tmp_path, group_size=8, act_order=True)
    with LLM(export(tmp_path, tmp_path / "cpu")) as llm:
        assert_generates_as(llm, model, [random_ids(20)])
    assert "multiple of 16" in caplog.text


@pytest.mark.parametrize("code, limit", [("int8", 0.01), ("fp8", 0.1), ("int4", 0.6)])
def test_quantize_option_on_the_tensorrt_graph(tmp_path, code, limit):
    model = save_checkpoint(tmp_path, dtype=torch.float16, **SIZES)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", quantize=code)
    assert 1e-4 < graph_divergence(graph, model) < limit
    assert layer_bytes_per_weight(graph, model) < byte_limit(code)


def test_rounding_activations_is_not_silently_dropped(tmp_path, caplog):
    QUANTISED["nvfp4"](tmp_path)
    export(tmp_path, tmp_path / "cpu")
    assert "quantises activations" in caplog.text


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 3}, "bits"),
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"group_size": 16}, "scales"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"}, "mxfp6"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "config_groups"),
    ],
)
def test_unknown_quantisation_is_refused_by_name(tmp_path, changes, named):
    save_gptq(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineboxError, match=named):
        export(tmp_path, tmp_path / "bundle")
    assert not list(tmp_path.glob("*bundle*"))


def test_quantising_twice_or_to_fp8_on_the_cpu_is_refused(tmp_path):
    save_gptq(tmp_path)
    with pytest.raises(EngineboxError, match="quantised already"):
        export(tmp_path, tmp_path / "bundle", quantize="int8")
    with pytest.raises(EngineboxError, match="fp8 is for TensorRT"):
        export(tmp_path, tmp_path / "bundle", quantize="fp8")


@pytest.mark.parametrize("code, error", [("int8", 0.008), ("fp8", 0.03), ("int4", 0.085)])
def test_rounding_error_is_what_the_width_allows(code, error):
    weights = np.random.default_rng(0).normal(0, 0.05, (50, 200)).astype(np.float32)
    weights[0] = 0
    restored = Quantizer(code, 32, "float16", True).layer(Matrix("w", weights)).widened("float32").values
    assert np.linalg.norm(restored - weights) < error * np.linalg.norm(weights)
    assert not restored[0].any()


def test_on_the_cpu_an_outlier_coarsens_only_its_own_group_of_int8_weights():
    weights = np.random.default_rng(0).normal(0, 0.05, (4, 200)).astype(np.float32)
    weights[:, 0] = 20
    quantizer = Quantizer.for_options(ExportOptions(quantize="int8"), "float32")
    restored = quantizer.layer(Matrix("w", weights)).widened("float32").values
    np.testing.assert_allclose(restored[:, 64:], weights[:, 64:], rtol=0, atol=0.001)
