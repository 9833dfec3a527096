"""W8A8 and W4A4 graphs quantise activations as compressed-tensors does.

A last bit decides which way an activation is rounded, so whole models drift apart by a good part of the rounding
itself. The exact comparison is therefore of one layer.
"""

import json
import logging

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from enginebox.export import export
from enginebox.export.graph.onnx_writer import OnnxWriter
from enginebox.export.quantization.config import packed_format
from enginebox.export.quantization.packed import PackedReader
from enginebox.export.targets.tensorrt_products import Products
from enginebox.export.tensors import Tensors
from enginebox.export.verify.reference_operators import OPERATORS
from enginebox.export.verify.reference_products import rounded_activations
from enginebox.runtime import EngineboxError

from support import rtx
from support.checkpoints import edit_json, edit_tensors
from support.graphs import graph_divergence, write_tensorrt_graph
from support.images import save_mistral3
from support.quantised import quantising_activations, rounded_by_the_library, save_compressed

LAYER = "layers.1.mlp.down_proj"


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def operators(graph):
    return [node.op_type for node in onnx.load(graph, load_external_data=False).graph.node]


def layer_output(matrix, x, folder):
    with (folder / "weights").open("wb") as file:
        writer = OnnxWriter(file)
        y = Products(writer, "float16", True, "sm120").multiply(writer.input("x", x.dtype, x.shape), matrix)
        writer.cast(y, np.float32)
        writer.save(folder / "layer.onnx", "y", [len(x), matrix.outputs])
    return ReferenceEvaluator(onnx.load(folder / "layer.onnx"), new_ops=OPERATORS).run(None, {"x": x})[0]


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "NVFP4"])
def test_a_layer_gives_the_librarys_result(tmp_path, preset):
    model = save_compressed(tmp_path, preset, fused=False)
    reader = PackedReader(
        Tensors([tmp_path / "model.safetensors"]), packed_format(quantization_config(tmp_path))
    )
    reader.gpu_arch = "sm120"
    matrix = reader.read(LAYER, 128, 256)
    # Rows from tiny to well past the calibrated range, and one of zeros.
    sizes = np.array([[0.0], [0.01], [0.3], [1], [4], [100]])
    x = (np.random.default_rng(0).normal(size=(6, 256)) * sizes).astype(np.float16)

    module = model.model.get_submodule(LAYER)
    rounded = rounded_by_the_library(module, torch.from_numpy(x).float(), model.input_activations)
    ours = rounded_activations(x.astype(np.float32), matrix.code, matrix.scaling.activations)
    np.testing.assert_allclose(ours, rounded, rtol=1e-6)
    np.testing.assert_allclose(
        layer_output(matrix, x, tmp_path), module(rounded).detach(), rtol=0.005, atol=1e-5
    )


@pytest.mark.parametrize(
    "preset, fused, gpu_arch, quantisers",
    [
        ("FP8", True, "sm89", 8),
        ("FP8_DYNAMIC", True, "sm90", 8),
        ("NVFP4", True, "sm100", 8),
        ("NVFP4", False, "sm120", 14),
    ],
)
def test_a_model_is_nearest_to_the_one_that_quantises_activations(
    tmp_path, caplog, preset, fused, gpu_arch, quantisers
):
    model = save_compressed(tmp_path, preset, fused=fused)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", "tensorrt", gpu_arch)
    quantiser = "TRT_FP4DynamicQuantize" if preset == "NVFP4" else "QuantizeLinear"
    assert operators(graph).count(quantiser) == quantisers and not caplog.text
    from_weights_alone = graph_divergence(graph, model)
    with quantising_activations(model):
        assert graph_divergence(graph, model) < 0.75 * from_weights_alone
    assert from_weights_alone < (0.4 if preset == "NVFP4" else 0.04)


@pytest.mark.parametrize("preset", ["FP8", "NVFP4"])
def test_without_their_scales_activations_stay_in_16_bits(tmp_path, caplog, preset):
    model = save_compressed(tmp_path, preset)
    edit_tensors(
        tmp_path, lambda tensors: {name: each for name, each in tensors.items() if "proj.input_" not in name}
    )
    assert graph_divergence(write_tensorrt_graph(tmp_path, tmp_path / "gpu"), model) < 2e-4
    assert "For 14 of its 14 quantised matrices they stay in 16 bits" in caplog.text


@pytest.mark.parametrize("preset, scheme", [("FP8", "static"), ("FP8_DYNAMIC", "dynamic")])
def test_the_plain_fp8_method_names_the_same_schemes(tmp_path, preset, scheme):
    save_compressed(tmp_path, preset)
    expected = write_tensorrt_graph(tmp_path, tmp_path / "compressed").read_bytes()
    edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": scheme}
    )
    assert write_tensorrt_graph(tmp_path, tmp_path / "plain").read_bytes() == expected


def test_layers_that_may_be_weight_only_are_not_given_dynamic_scales(tmp_path):
    save_compressed(tmp_path, "FP8_DYNAMIC")
    config = quantization_config(tmp_path)
    groups = config["config_groups"]
    groups["group_1"] = groups["group_0"] | {"targets": ["re:.*down_proj"], "input_activations": None}
    edit_json(tmp_path / "config.json", quantization_config=config)
    assert "QuantizeLinear" not in operators(write_tensorrt_graph(tmp_path, tmp_path / "gpu"))


@pytest.mark.parametrize("scale", [0.0, float("nan")])
def test_an_uncalibrated_scale_is_refused_only_where_it_is_used(tmp_path, scale):
    save_compressed(tmp_path, "NVFP4")
    name = f"{LAYER}.input_global_scale"
    edit_tensors(tmp_path, lambda tensors: tensors | {f"model.{name}": torch.tensor([scale])})
    with pytest.raises(EngineboxError, match=f"{name} is {scale}.*not calibrated"):
        write_tensorrt_graph(tmp_path, tmp_path / "gpu")
    write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm89")


def test_mistral_small_as_published_verifies_in_four_bits(tmp_path, caplog, monkeypatch):
    """It passes only if the reference, too, quantises activations."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    caplog.set_level(logging.INFO, "enginebox")
    save_compressed(tmp_path, "NVFP4", save_mistral3(tmp_path))

    def published(name):
        name = name.replace("model.language_model.", "language_model.model.")
        return name.removeprefix("model.").replace("lm_head", "language_model.lm_head")

    edit_tensors(tmp_path, lambda tensors: {published(name): each for name, each in tensors.items()})
    bundle = export(tmp_path, tmp_path / "bundle", target="tensorrt-rtx", gpu_arch="sm120", verify=True)
    assert "Verified" in caplog.text and "stay in 16 bits" not in caplog.text
    assert rtx.product_types(bundle / "model.plan") == {"fp4_e2m1", "half summed in float32"}
    assert not rtx.weight_rewrites(bundle / "model.plan") | rtx.weight_rewrites(bundle / "vision.plan")
