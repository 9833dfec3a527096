"""Images on the TensorRT backend."""

import importlib.util
import json

import pytest

from enginebox.export import export

from support.command import run, serving
from support.images import assert_sees_as, noise, save_mistral3, user
from support.quantised import save_compressed


def test_the_backend_sees_two_images_as_transformers_does(machine, tmp_path):
    model = save_mistral3(tmp_path)
    bundle = export(tmp_path, tmp_path / "bundle", target=machine.target)
    flags = "--max-num-seqs", 2, "--max-num-batched-tokens", 10, "--kv-cache-tokens", 64
    with serving(bundle, *flags, "--no-skip-engine-check") as server:
        assert "passed its check" in server.log
        # Its first image is cut by a step's end, and its last step is a single token.
        assert_sees_as(
            server, model, tmp_path, [user(noise(40, 30), "or", noise(9, 19, seed=1))], tolerance=0.05
        )


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs the tensorrt-rtx extra")
def test_the_real_builder_takes_the_tower_beside_an_nvfp4_decoder_and_rebuilds_it(tmp_path):
    save_compressed(tmp_path, "NVFP4", save_mistral3(tmp_path))
    for source, output in ((tmp_path, "built"), (tmp_path / "built", "rebuilt")):
        result = run(
            "export", source, "-o", tmp_path / output, "--target", "tensorrt-rtx", "--gpu-arch", "sm120"
        )
        assert result.returncode == 0 and "Widened" not in result.stderr, result.stderr
        files = json.loads((tmp_path / output / "manifest.json").read_text())["files"]
        assert {"model.plan", "vision.plan", "vision.onnx"} <= files.keys()
