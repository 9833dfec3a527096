"""TensorRT bundles of format 1, written without the exporter. Their graphs must always build and run."""

import importlib.util
import json

import pytest

from support.command import run, serving
from support.format_1 import bundles, checks
from support.graphs import graph_divergence
from support.machine_kinds import needs_extra

needs_rtx = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_rtx"), reason="needs the tensorrt-rtx extra"
)
# Gemma is exported in bfloat16, whatever it came in.
CASES = [(name, "bfloat16" if name == "window-and-soft-cap" else "float16") for name in bundles.TEXT_MODELS]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    from support import rtx

    with rtx.builder(tmp_path_factory.mktemp("rtx")) as function:
        yield function


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_stored_graph_still_equals_transformers(tmp_path, name, dtype):
    model = bundles.write_bundle(tmp_path, name, "tensorrt-rtx", dtype)
    divergence = graph_divergence(tmp_path / "model.onnx", model, length=bundles.SHORT_LENGTH)
    assert divergence < {"float16": 5e-5, "bfloat16": 3e-3}[dtype]


@needs_rtx
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_the_real_builder_still_takes_a_stored_graph(build, tmp_path, name, dtype):
    model = bundles.write_bundle(tmp_path, name, "tensorrt-rtx", dtype)
    plugins = build(tmp_path / "model.onnx", "sm120")
    assert [plugin["layer"] for plugin in plugins] == list(range(model.config.num_hidden_layers))


# Each of the next two compiles a set of kernels, so one bundle has a vision tower and four formats of weights.


@needs_extra
def test_a_stored_bundle_is_rebuilt_and_served(plug_in, tmp_path):
    machine = plug_in(arch="sm120")
    model = bundles.write_bundle(tmp_path, "vision", machine.target, "float16", bundles.MIXED_ENCODINGS)
    with serving(tmp_path, "--max-num-seqs", 1, "--kv-cache-tokens", 16, "--enforce-eager") as server:
        checks.assert_sees_as(server, model, tolerance=0.03)


@needs_rtx
def test_the_real_builder_rebuilds_a_stored_bundle(tmp_path):
    bundles.write_bundle(tmp_path / "stored", "vision", "tensorrt-rtx", "float16", bundles.MIXED_ENCODINGS)
    result = run("export", tmp_path / "stored", "-o", tmp_path / "rebuilt", "--gpu-arch", "sm120")
    assert result.returncode == 0, result.stderr
    files = json.loads((tmp_path / "rebuilt/manifest.json").read_text())["files"]
    assert all(files[name]["size"] > 1000 for name in ("model.plan", "vision.plan"))
