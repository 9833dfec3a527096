"""The check of an engine on its first load, with faults planted in the doubles."""

import logging
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")

from doubles import cuda_driver, trt_network

from enginebox.cli.commands import self_test_steps
from enginebox.export.checkpoint import tiny as tiny_checkpoint
from enginebox.export.verify import reference_run
from enginebox.runtime import LLM, EngineboxError
from enginebox.runtime.backends.tensorrt import first_load, logits
from enginebox.runtime.bundle.bundle import REFERENCE_LOGITS, Bundle, seal
from enginebox.runtime.bundle.reference_logits import ReferenceLogits

from support.checkpoints import random_ids
from support.command import assert_refused, run
from support.oracle import assert_generates_as

TINY = {"max_num_seqs": 1, "max_model_len": 4, "kv_cache_tokens": 16}


@pytest.fixture
def gpu(plug_in, tmp_path, monkeypatch, caplog):
    made = plug_in(checks_engines=True)
    made.model()
    monkeypatch.setenv("ENGINEBOX_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "enginebox")
    return made


def test_a_sound_engine_passes_and_then_generates_as_transformers_does(gpu, caplog):
    made = gpu.model()
    with LLM(made.bundle, max_num_seqs=2, kv_cache_tokens=64) as llm:
        assert "passed its check" in caplog.text and gpu.driver.calls["cuGraphLaunch"] >= 6
        # It needs three of the four blocks, so the check must have kept none.
        assert_generates_as(llm, made.model, [random_ids(33)], new_tokens=1, tolerance=0.03)


def test_an_fp8_cache_passes(gpu, caplog):
    LLM(gpu.model().bundle, kv_cache_dtype="fp8", **TINY).close()
    error = float(re.search(r"passed its check: error (\S+),", caplog.text)[1])
    assert error > 0.02  # far more than float16 rounds


def test_a_pass_is_remembered_for_what_it_covered(gpu, monkeypatch, tmp_path):
    checks = []
    monkeypatch.setattr(
        first_load, "worst_row", lambda *_: checks.append(1) or first_load.Comparison(0.0, True, 1, 1, None)
    )

    monkeypatch.setattr(first_load, "sampler_fault", lambda *_: None)
    original = gpu.model().bundle

    def is_checked(bundle=original, **changes):
        checks.clear()
        LLM(bundle, **TINY | changes).close()
        return bool(checks)

    assert not is_checked(skip_engine_check=True)
    assert is_checked(enforce_eager=True)
    assert is_checked()
    assert not is_checked(shutil.copytree(original, tmp_path / "moved"), max_model_len=3)
    assert is_checked(max_model_len=8)
    assert is_checked(kv_cache_dtype="fp8")
    assert not is_checked()
    gpu.driver.cuda_version += 10
    assert is_checked()
    monkeypatch.setattr(first_load, "driver_version", lambda: "590.44")
    assert is_checked()


@pytest.mark.parametrize(
    ("factor", "result"), [(0.5, r"'.+' \d+\.\d%"), (np.nan, "NaN or infinity in 400 of 400 logits")]
)
def test_a_wrong_product_stops_every_load(gpu, monkeypatch, factor, result):
    def wrong(self, *inputs, right=trt_network.Gemm._run, **attributes):
        (product,) = right(self, *inputs, **attributes)
        return (product * product.dtype.type(factor),)

    monkeypatch.setattr(trt_network.Gemm, "_run", wrong)
    for _ in range(2):
        with pytest.raises(
            EngineboxError, match=rf"In a prompt step.*\n +expected +'.+%\n +got +{result}"
        ) as error:
            LLM(gpu.model().bundle, **TINY)
    for words in ("Test double", "--dtype bfloat16", "doctor --self-test", "--skip-engine-check"):
        assert words in str(error.value)
    assert gpu.driver.held == 0


def test_a_fault_in_replay_alone_is_caught_and_the_advice_works(gpu, monkeypatch):
    monkeypatch.setattr(cuda_driver.Driver, "cuGraphLaunch", lambda self, executable, stream: None)
    LLM(gpu.model().bundle, enforce_eager=True, **TINY).close()
    with pytest.raises(EngineboxError, match=r"(?s)wrong results.*--enforce-eager"):
        LLM(gpu.model().bundle, **TINY)


def test_a_sampler_that_reads_the_wrong_mask_stops_the_load(gpu, monkeypatch):
    def draw(self, draws, right=logits.DeviceLogits.draw):
        return right(self, draws._replace(masks=bytes(byte ^ 0xFF for byte in draws.masks)))

    monkeypatch.setattr(logits.DeviceLogits, "draw", draw)
    with pytest.raises(
        EngineboxError, match=r"sampler gives wrong results.*the host \[.*--skip-engine-check"
    ):
        LLM(gpu.model().bundle, **TINY)


def test_serve_stops_before_it_answers(gpu, tmp_path):
    folder = shutil.copytree(gpu.model().bundle, tmp_path / "bundle")
    manifest, reference = Bundle.read(folder).manifest, ReferenceLogits.load(folder / REFERENCE_LOGITS)
    wrong_from_decoding_on = np.concatenate([reference.logits[:2], -reference.logits[2:]])
    replace(reference, logits=wrong_from_decoding_on).save(folder / REFERENCE_LOGITS)
    (folder / "manifest.json").unlink()
    seal(folder, manifest)
    result = run("serve", folder, "--port", 0, "--max-num-seqs", 1, "--max-model-len", 4)
    assert_refused(result, "wrong results", "In a decode step", "--skip-engine-check")
    assert "http://" not in result.stderr


def test_the_self_tests_steps_build_and_check_an_engine(gpu, tmp_path, monkeypatch):
    # With the other tests' attention, whose kernels are compiled already.
    monkeypatch.setattr(self_test_steps, "_DTYPE", "float16")
    monkeypatch.setattr(tiny_checkpoint, "_HEAD_DIM", 16)
    monkeypatch.setattr(tiny_checkpoint, "_HEADS", 6)
    monkeypatch.setattr(tiny_checkpoint, "_HIDDEN", 96)
    monkeypatch.setattr(reference_run, "PROBE_TOKENS", 4)
    found = [
        self_test_steps.run_step(name, str(tmp_path), "tensorrt") for name in ("build", "check", "generate")
    ]
    assert re.fullmatch(r".* for tensorrt error 0\.00\d .* chose the reference's tokens", " ".join(found))
    assert gpu.driver.calls["cuGraphLaunch"]

    monkeypatch.setattr(cuda_driver.Driver, "cuGraphLaunch", lambda self, executable, stream: None)
    with pytest.raises(EngineboxError, match=r"is allowed\. In a .* step"):
        self_test_steps.run_step("check", str(tmp_path), "tensorrt")


def test_the_self_test_reports_a_gpu_that_cannot_be_used(plug_in):
    plug_in(arch="sm75")
    assert_refused(run("doctor", "--self-test"), "setup     FAILED: The GPU", "sm75", "build     not run")
