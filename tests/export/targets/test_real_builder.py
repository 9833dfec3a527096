"""TensorRT-RTX, which needs no GPU to build, accepts our graphs and our plugin."""

import importlib.util
import json
import re

import onnx
import pytest
import torch

if not importlib.util.find_spec("tensorrt_rtx"):
    pytest.skip("needs the tensorrt-rtx extra", allow_module_level=True)

from doubles.trt_network import node_attributes

from enginebox.export.graph.onnx_writer import DOMAIN
from enginebox.export.targets.tensorrt_products import Products
from enginebox.trt_plugins.errors import GpuError

from support import rtx
from support.checkpoints import save_checkpoint
from support.command import assert_refused, run
from support.encoders import save_encoder
from support.graphs import write_tensorrt_graph
from support.quantised import QUANTISED, SIZES, save_compressed
from support.variants import VARIANTS

OWN_ARITHMETIC = {
    "fp8-by-tensor": {"fp8_e4m3"},
    "fp8-by-row": {"fp8_e4m3"},
    "nvfp4": {"fp4_e2m1"},
    "nvfp4-unfused": {"fp4_e2m1"},
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    with rtx.builder(tmp_path_factory.mktemp("rtx")) as function:
        yield function


def assert_builds(build, graph, gpu_arch, whole_inputs=False):
    received = build(graph, gpu_arch, whole_inputs)
    nodes = [node for node in onnx.load(graph, load_external_data=False).graph.node if node.domain == DOMAIN]
    written = [node_attributes(node) for node in nodes]
    assert received == [
        {name: each[name] for name in each if not name.startswith("plugin_")} for each in written
    ]
    # The fields are stored for the plugins that loading will make.
    plan = graph.parent / "model.plan"
    assert all(name.encode() in plan.read_bytes() for name in received[0])
    assert not rtx.weight_rewrites(plan) and not widening_names(plan)
    routers = {"float"} if any(node.op_type == "Experts" for node in nodes) else set()
    assert rtx.product_types(plan) - routers <= {"half summed in float32", "bf16", "fp8_e4m3", "fp4_e2m1"}
    return plan


def widening_names(plan):
    return [kernel.name for kernel in rtx.kernels(plan) if re.fullmatch("Repl.*CastMul(Cast)?", kernel.name)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family(build, tmp_path, variant):
    model_type, changes = VARIANTS[variant]
    dtype = torch.bfloat16 if "-" in variant else torch.float16
    save_checkpoint(tmp_path, model_type, dtype, with_tokenizer=False, **changes)
    assert_builds(build, write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm86"), "sm86")


def test_an_encoder(build, tmp_path):
    graph = write_tensorrt_graph(save_encoder(tmp_path), tmp_path / "gpu", gpu_arch="sm86")
    assert_builds(build, graph, "sm86", whole_inputs=True)


@pytest.mark.parametrize("model_type", ["glm4_moe", "gpt_oss"])
def test_both_kinds_of_routing(build, tmp_path, model_type):
    save_checkpoint(tmp_path, model_type, torch.float16, with_tokenizer=False)
    assert_builds(build, write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm86"), "sm86")


@pytest.mark.parametrize("kind", QUANTISED)
def test_every_quantised_checkpoint(build, tmp_path, kind):
    QUANTISED[kind](tmp_path)
    plan = assert_builds(build, write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm120"), "sm120")
    narrow = {each for each in rtx.product_types(plan) if each.startswith("fp")}
    assert narrow == OWN_ARITHMETIC.get(kind, set())


@pytest.mark.parametrize(
    ("preset", "gpu_arch", "types"),
    [("FP8_DYNAMIC", "sm89", {"fp8_e4m3"}), ("FP8_DYNAMIC", "sm86", set()), ("NVFP4", "sm89", set())],
)
def test_older_gpus_with_a_quantised_embedding_and_an_odd_head(build, tmp_path, preset, gpu_arch, types):
    model = save_checkpoint(tmp_path, with_tokenizer=False, vocab_size=401, num_hidden_layers=1, **SIZES)
    save_compressed(tmp_path, preset, model, ignore=[])
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch=gpu_arch, dtype="bfloat16")
    assert rtx.product_types(assert_builds(build, graph, gpu_arch)) == types


@pytest.mark.parametrize("rank", [0, 1])
def test_each_rank_with_its_all_reduces(build, tmp_path, rank):
    """In act-order, a rank's share of attention's output also needs its inputs gathered."""
    QUANTISED["gptq-v2-act-order"](tmp_path)
    write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm80", tensor_parallel_size=2)
    plan = assert_builds(build, tmp_path / f"gpu/model.rank{rank}.onnx", "sm80")
    assert b"AllReduce" in plan.read_bytes()


def test_room_for_adapters(build, tmp_path):
    """Their matrices are inputs, and must be multiplied where they lie like any weight."""
    save_checkpoint(tmp_path, dtype=torch.float16, with_tokenizer=False)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", gpu_arch="sm86", enable_lora=True, max_loras=2)
    assert b"adapter_b_7" in assert_builds(build, graph, "sm86").read_bytes()


def test_ragged_quantised_matrices(build, tmp_path):
    save_checkpoint(tmp_path, with_tokenizer=False, num_hidden_layers=1)
    assert_builds(build, write_tensorrt_graph(tmp_path, tmp_path / "gpu", quantize="int4"), "sm120")


@pytest.mark.parametrize(("kind", "is_named"), [("fp8-plain", True), ("gptq-symmetric-by-row", False)])
def test_a_plan_that_widens_is_noticed(build, tmp_path, monkeypatch, kind, is_named):
    """A widening kernel's name does not always show it, but what it writes does."""
    QUANTISED[kind](tmp_path)
    monkeypatch.setattr(Products, "_fused_group_size", lambda self, matrix, scaling: scaling.group_size)
    build(write_tensorrt_graph(tmp_path, tmp_path / "gpu"), "sm120")
    assert rtx.weight_rewrites(tmp_path / "gpu/model.plan")
    assert bool(widening_names(tmp_path / "gpu/model.plan")) == is_named


@pytest.mark.parametrize(("code", "gpu_arch"), [("int8", "sm80"), ("int4", "sm80"), ("fp8", "sm89")])
def test_weights_quantised_here(build, tmp_path, code, gpu_arch):
    save_checkpoint(tmp_path, dtype=torch.bfloat16, with_tokenizer=False, **SIZES)
    graph = write_tensorrt_graph(tmp_path, tmp_path / "gpu", "tensorrt-rtx", gpu_arch, quantize=code)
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
    save_checkpoint(tmp_path / "checkpoint", dtype=torch.float16, hidden_size=96, intermediate_size=64)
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
