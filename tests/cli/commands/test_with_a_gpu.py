"""The enginebox command on machines with a GPU: export, serve, rebuild, doctor and inspect."""

import json
import re

import pytest

pytest.importorskip("triton")

from enginebox.export.rebuild import rebuild_engine
from enginebox.runtime import LLM
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.bundle.disk_cache import cache_root

from support.checkpoints import random_ids
from support.command import COMMAND_WITHOUT_TORCH, assert_refused, run, serving
from support.oracle import assert_greedy

SMALL = ("--max-num-seqs", 2, "--kv-cache-tokens", 64)


def assert_answers(server, model):
    prompt = random_ids(5)
    reply = server.complete(prompt, max_tokens=3, logprobs=0, ignore_eos=True, return_token_ids=True)
    (choice,) = reply["choices"]
    assert_greedy(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"], 0.03)


def succeeding(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_checkpoint_is_served_on_the_gpu_by_default(machine):
    made = machine.model()
    with serving(made.checkpoint, *SMALL, command=COMMAND_WITHOUT_TORCH) as server:
        assert_answers(server, made.model)
        assert f"The target is {machine.target}, because there is a GPU" in server.log


def test_an_engine_for_another_machine_is_rebuilt_once(plug_in):
    made = plug_in().model()
    plug_in(arch="sm80", version="11.9.0.1")
    with serving(made.bundle, *SMALL) as server:
        assert_answers(server, made.model)
        assert re.search(r"11\.4\.0\.106, sm89.*11\.9\.0\.1, sm80.*Rebuilding it", server.log)
    # The second start finds the new engine, and gets as far as refusing an option.
    second = run("serve", made.bundle, "--port", 0, "--kv-cache-dtype", "fp8")
    assert_refused(second, "Using the cached bundle", "fp8 needs sm89", "sm80")


def test_rebuilding_keeps_the_timing_cache_and_survives_a_damaged_one(plug_in, tmp_path):
    bundle = Bundle.open(plug_in().model().bundle)
    timings = cache_root() / "timings/11.4.0.106-sm89-cu13"
    for name, before, after in (("first", b"damaged", b"t"), ("second", b"tt", b"ttt")):
        timings.write_bytes(before)
        rebuild_engine(bundle, tmp_path / name, "tensorrt", None, keep_graph=True)
        assert timings.read_bytes() == after
    assert Bundle.open(tmp_path / "second").manifest.files.keys() == bundle.manifest.files.keys()


@pytest.mark.parametrize(
    ("description", "words"),
    [
        ({"tensorrt": None}, ["no TensorRT", "pip install", "--target cpu"]),
        ({"cuda_version": 12080}, ["CUDA 12.8", "driver 580"]),
        ({"arch": "sm75"}, ["sm75", "--target cpu"]),
        ({"version": "10.13.0"}, ["10.13.0", "11 is needed"]),
        ({"tensorrt": "tensorrt_rtx", "arch": "sm90"}, ["sm90", "TensorRT-RTX", "'.[tensorrt]'"]),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_doctor_and_serve(plug_in, tiny_llama, description, words):
    plug_in(**description)
    assert_refused(run("doctor"), "Test double", *words)
    assert_refused(run("serve", tiny_llama.checkpoint, "--port", 0), *words)


def test_doctor_reports_a_sound_machine(plug_in):
    plug_in(arch="sm90", memory_bytes=80 << 30)
    said = succeeding("doctor")
    for line in (
        "GPU +Test double, sm90, 80.0 GiB",
        "Driver .*13.0",
        "TensorRT +11.4",
        "target is tensorrt,",
    ):
        assert re.search(line, said), said


def test_without_a_gpu(plug_in):
    gpu = plug_in()
    bundle = gpu.model().bundle
    plug_in(has_card=False)
    assert "target is cpu, because no NVIDIA GPU" in succeeding("doctor")
    assert_refused(run("serve", bundle, "--port", 0), "needs an NVIDIA GPU", "--target cpu")
    said = succeeding("inspect", bundle)
    assert "TensorRT 11.4.0.106, sm89" in said and "Tokens that fit (24 GiB)" in said
    assert re.search("Reference logits +stored", said)


def test_inspect_forecasts_the_pool_that_serving_gets(plug_in):
    made = plug_in(memory_bytes=80 << 30).model()
    with LLM(made.bundle, max_num_seqs=2) as llm:
        tokens = llm._backend.capacity.num_blocks * 16
    for model in (made.bundle, made.checkpoint):
        forecast = re.search(r"Tokens that fit \(Test double\) +about (\d+)", succeeding("inspect", model))
        assert int(forecast[1]) == pytest.approx(tokens, rel=0.03)


def test_inspect_needs_only_a_config(plug_in, tmp_path):
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    plug_in(has_card=False)
    said = succeeding("inspect", tmp_path, "--target", "tensorrt")
    # Llama-3-8B has 8.03 billion parameters.
    for line in (
        "Weights +15.0 GiB",
        "KV per token +128.0 KiB",
        r"build +about 23\.4 GiB",
        r"\(16 GiB\) +none",
    ):
        assert re.search(line, said), said

    fitting = {}
    for cuda_version in (12020, 12040):
        plug_in(memory_bytes=24 << 30, cuda_version=cuda_version)
        said = succeeding("inspect", tmp_path, "--target", "tensorrt")
        fitting[cuda_version] = int(re.search(r"Test double\) +about (\d+)", said)[1])
    # On driver 535 its CUDA graphs take about 1 GiB.
    assert fitting[12040] - fitting[12020] == pytest.approx((1 << 30) // (128 << 10), rel=0.1)


def test_another_architecture_is_forecast_but_not_served(plug_in, tmp_path):
    plug_in()
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}'
    )
    assert_refused(run("serve", tmp_path, "--port", 0, "--gpu-arch", "8.6"), "--gpu-arch 8.6", "sm89")
    assert "6.5 GiB in float16" in succeeding("inspect", tmp_path, "--gpu-arch", "sm86")
