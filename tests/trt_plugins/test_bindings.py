"""Holds TensorRT's double and our plugin to the real bindings. CUDA's bindings need no such test: they run."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("cuda.bindings")

TESTS = Path(__file__).parents[1]
# Mainline's bindings import once these exist. Its libraries are gigabytes, and no call here reaches them.
LIBRARY_FUNCTIONS = """
createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL createNvOnnxParser_INTERNAL
createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry getNvOnnxParserVersion getPluginRegistry
initLibNvInferPlugins
"""


def differences(real, double, path=(), libraries=""):
    paths = [TESTS, *path, *filter(None, [os.getenv("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "LD_LIBRARY_PATH": str(libraries),
    }
    command = [sys.executable, "-m", "doubles.conformance", real, double]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs the tensorrt-rtx extra")
def test_tensorrt_rtx():
    assert differences("tensorrt_rtx", "tensorrt_rtx") == []


@pytest.mark.skipif(not os.getenv("TEST_MAINLINE_BINDINGS"), reason="see docs/tensorrt-testing.md")
def test_mainline_tensorrt(tmp_path):
    stub = tmp_path / "stub.c"
    stub.write_text("".join(f"void {name}(void) {{}}\n" for name in LIBRARY_FUNCTIONS.split()))
    for name in ("libnvinfer.so.11", "libnvonnxparser.so.11", "libnvinfer_plugin.so.11"):
        subprocess.run(["cc", "-shared", "-fPIC", stub, "-o", tmp_path / name], check=True)
    folder = Path(os.environ["TEST_MAINLINE_BINDINGS"]).absolute()
    assert differences("tensorrt_bindings", "tensorrt", [folder], tmp_path) == []
    assert "trt.BuilderFlag.REQUIRE_USER_ALLOCATION is missing" in differences(
        "tensorrt_bindings", "tensorrt_rtx", [folder], tmp_path
    )
