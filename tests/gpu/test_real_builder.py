"""Rung 1: TensorRT-RTX, which needs no GPU to build, accepts our graphs and our plugin."""

import importlib.util
import json

import onnx
import pytest
import torch

if not importlib.util.find_spec("tensorrt_rtx"):
    pytest.skip("needs the tensorrt-rtx extra", allow_module_level=True)

from doubles.trt_network import node_attributes

from enginebox.trt_plugins.errors import GpuError

from support import rtx
from support.checkpoints import save_checkpoint
from support.command import assert_refused, run
from support.graphs import write_tensorrt_graph
from support.quantised import QUANTISED, SIZES
from support.variants import VARIANTS


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    with rtx.builder(tmp_path_factory.mktemp("rtx")) as function:
        yield function


def assert_builds(build, graph, gpu_arch):
    received = build(graph, gpu_arch)
    nodes = [node for node in onnx.load(graph, load_external_data=False).graph.node if node.domain]
    written = [node_attributes(node) for node in nodes]
    assert received == [
        {name: each[name] for name in each if not name.startswith("plugin_")} for each in written
    ]
    # The fields are stored for the plugins that loading will make.
    plan = (graph.parent / "model.plan").read_bytes()
    assert all(name.encode() in plan for name in received[0])


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family(build, tmp_path, variant):
    model_type, changes = VARIANTS[variant]
    dtype = torch.bfloat16 if "-" in variant else torch.float16
    save_checkpoint(tmp_path, model_type, dtype, with_tokenizer=False, **changes)
    assert_builds(build, write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm86"), "sm86")


@pytest.mark.parametrize("kind", QUANTISED)
def test_every_quantised_checkpoint(build, tmp_path, kind):
    QUANTISED[kind](tmp_path)
    assert_builds(build, write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm120"), "sm120")


@pytest.mark.parametrize(("code", "gpu_arch"), [("int8", "sm80"), ("int4", "sm80"), ("fp8", "sm89")])
def test_weights_quantised_here(build, tmp_path, code, gpu_arch):
    save_checkpoint(tmp_path, dtype=torch.bfloat16, with_tokenizer=False, **SIZES)
    # In mainline's narrower choice of groups, which its own builder cannot be asked about without a GPU.
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", "tensorrt", gpu_arch, quantize=code)
    assert_builds(build, graph, gpu_arch)


def test_the_builder_does_refuse_a_wrong_graph(build, tmp_path):
    save_checkpoint(tmp_path, with_tokenizer=False)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu")
    model = onnx.load(graph, load_external_data=False)
    (slots,) = [value for value in model.graph.input if value.name == "slots"]
    slots.type.tensor_type.elem_type = onnx.TensorProto.INT64
    graph.write_bytes(model.SerializeToString())
    with pytest.raises(GpuError, match="TensorRT failed to build the engine"):
        build(graph, "sm120")


def test_the_command_writes_a_bundle_that_an_older_gpu_cannot_take(tmp_path):
    save_checkpoint(tmp_path / "checkpoint", dtype=torch.float16)
    options = "--target", "tensorrt-rtx", "--gpu-arch", "8.9", "--quantize", "fp8"
    result = run("export", tmp_path / "checkpoint", "-o", tmp_path / "bundle", *options)
    assert result.returncode == 0, result.stderr
    manifest = json.loads((tmp_path / "bundle/manifest.json").read_text())
    assert manifest["engine"]["gpu_arch"] == "sm89" and manifest["engine"]["tensorrt_version"].startswith(
        "1."
    )
    assert {"model.plan", "model.onnx", "kernels/decode.fp8.cubin"} <= manifest["files"].keys()

    result = run("export", tmp_path / "bundle", "-o", tmp_path / "older", "--gpu-arch", "sm86")
    assert_refused(result, "FP8", "sm86", "Export the checkpoint")
    assert not (tmp_path / "older").exists()
