"""What only the doubles can show of the TensorRT backend: which calls it makes, and how it meets faults."""

import contextlib
import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("triton")

from doubles import cuda_driver

from enginebox.runtime import LLM, SamplingParams
from enginebox.runtime.backends import open_backend
from enginebox.runtime.backends.step import step_over
from enginebox.runtime.backends.tensorrt import logits, sizing
from enginebox.runtime.backends.tensorrt.backend import TensorRtBackend
from enginebox.runtime.backends.tensorrt.compatibility import matching_platform
from enginebox.runtime.backends.tensorrt.graphs import GraphKeys
from enginebox.runtime.bundle.bundle import PLAN, Bundle
from enginebox.runtime.bundle.disk_cache import cache_root
from enginebox.runtime.errors import DeviceError, EngineboxError
from enginebox.runtime.options import Capacity, EngineOptions
from enginebox.trt_plugins.paged_attention import PagedAttention

from support.checkpoints import random_ids
from support.oracle import assert_generates_as

SMALL = {"max_num_seqs": 2, "kv_cache_tokens": 64}
PREFILL, DECODE = step_over([5, 6, 7], 0, 2), step_over([5, 6, 7], 2, 3)


@pytest.fixture
def gpu(plug_in):
    return plug_in()


def opened(bundle, **options):
    return contextlib.closing(open_backend(Bundle.read(bundle), EngineOptions(**SMALL | options)))


def answer(backend):
    backend.run(PREFILL)
    return backend.run(DECODE).row(0).copy()


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "logprobs": 0},
        {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "logit_bias": {7: 2}, "min_tokens": 2},
        {"echo": True, "logprobs": 3},
        {"use_beam_search": True, "n": 2, "logprobs": 1},
        {"structured_outputs": {"regex": "[a-z]{30}"}},
    ],
)
def test_every_step_is_a_graph_and_no_logits_leave_the_device(gpu, monkeypatch, fields):
    with LLM(gpu.model().bundle, **SMALL) as llm:
        monkeypatch.delattr(logits.DeviceLogits, "row")
        calls = gpu.driver.calls
        calls.clear()
        (result,) = llm.generate([[5, 6]], SamplingParams(max_tokens=3, seed=0, **fields))
        assert len(result.choices[0].token_ids) == calls["cuGraphLaunch"] == 3
        assert calls["cuLaunchKernel"] <= 6  # to draw, and to feed tokens or copy blocks
        assert calls["cuStreamSynchronize"] == calls["cuMemAlloc"] == calls["cuMemHostAlloc"] == 0


def test_the_next_step_is_on_the_stream_whenever_the_host_waits(gpu, monkeypatch):
    queued = []

    def wait(self, *arguments, real=logits.DeviceLogits._wait):
        drawn = real(self, *arguments)
        queued.append(gpu.driver.queued > 0)
        return drawn

    params = SamplingParams(max_tokens=4, repetition_penalty=1.1, structured_outputs={"regex": "[a-z]{40}"})
    with LLM(gpu.model().bundle, **SMALL) as llm:
        monkeypatch.setattr(logits.DeviceLogits, "_wait", wait)
        llm.generate([[5, 6]], params)
    assert queued == [True, True, True, False]


def test_edits_that_overflow_their_buffer_take_several_launches(gpu, monkeypatch):
    made = gpu.model()
    bias = {token: token % 7 / 2 for token in range(made.model.config.vocab_size)}
    params = SamplingParams(max_tokens=2, n=2, seed=1, logit_bias=bias, ignore_eos=True)
    answers, launches = [], []
    for room in (10**6, 1):
        monkeypatch.setattr(logits, "_EDITS_PER_ROW", room)
        with LLM(made.bundle, **SMALL) as llm:
            gpu.driver.launched.clear()
            answers.append([choice.token_ids for choice in llm.generate([[5]], params)[0].choices])
            launches.append(gpu.driver.launched["draw_tokens"])
    assert answers[0] == answers[1] and launches == [2, 4]


def test_every_kernel_has_run_before_the_first_request(gpu):
    with opened(gpu.model().bundle):
        kernels = {
            "write_cache",
            "prefill",
            "decode",
            "merge_splits",
            "copy_blocks",
            "draw_tokens",
            "feed_tokens",
        }
        assert set(gpu.driver.launched) == kernels
        assert gpu.driver.calls["cuGraphUpload"] == gpu.driver.calls["cuStreamBeginCapture"] > 0


def test_enforce_eager_captures_nothing(gpu):
    with opened(gpu.model().bundle, enforce_eager=True) as backend:
        assert np.isfinite(answer(backend)).all()
    assert gpu.driver.calls["cuStreamBeginCapture"] == gpu.driver.calls["cuGraphLaunch"] == 0


@pytest.mark.parametrize(
    "call", ["cuStreamBeginCapture", "cuStreamIsCapturing", "cuGraphInstantiateWithFlags"]
)
def test_an_engine_that_cannot_be_captured_still_runs(gpu, caplog, monkeypatch, call):
    def admit(name, admit=gpu.driver.admit):
        if name == call and (gpu.driver.is_capturing or name != "cuStreamIsCapturing"):
            raise cuda_driver.Refusal(cuda_driver.CAPTURE_UNSUPPORTED)
        admit(name)

    monkeypatch.setattr(gpu.driver, "admit", admit)
    with opened(gpu.model().bundle) as backend:
        assert np.isfinite(answer(backend)).all()
    assert "CUDA graphs cannot be used" in caplog.text


def test_rtx_replays_graphs_and_keeps_its_compiled_kernels(plug_in):
    gpu = plug_in(tensorrt="tensorrt_rtx")
    made = gpu.model()
    with LLM(made.bundle, **SMALL) as llm:
        assert_generates_as(llm, made.model, [random_ids(3)], new_tokens=3, tolerance=0.03)
    assert gpu.driver.calls["cuGraphLaunch"] == 3

    (stored,) = (cache_root() / "jit").iterdir()
    sound = stored.read_bytes()
    stored.write_bytes(b"damaged")
    LLM(made.bundle, **SMALL).close()
    assert stored.read_bytes() == sound


def test_any_thread_may_step(gpu):
    with opened(gpu.model().bundle) as backend, ThreadPoolExecutor(1) as other:
        assert np.array_equal(other.submit(answer, backend).result(), answer(backend))


def test_closing_frees_everything(gpu):
    with opened(gpu.model().bundle) as backend:
        answer(backend)
    assert gpu.driver.held == 0


def test_the_pool_takes_what_the_share_leaves(plug_in):
    total = 8 << 30
    gpu = plug_in(memory_bytes=total)
    tokens = {}
    for dtype in ("auto", "fp8"):
        options = {"kv_cache_tokens": None, "gpu_memory_utilization": 0.5, "kv_cache_dtype": dtype}
        with opened(gpu.model().bundle, **options) as backend:
            taken = gpu.driver.device_memory.used + sizing.HEADROOM_BYTES
            assert taken == pytest.approx(total / 2, abs=1 << 20)
            tokens[dtype] = backend.capacity.num_blocks
    assert tokens["fp8"] == pytest.approx(2 * tokens["auto"], abs=1)


def test_an_old_drivers_graphs_come_out_of_the_share(plug_in):
    total = 4 << 30
    gpu = plug_in(memory_bytes=total)
    bundle = Bundle.read(gpu.model().bundle)
    platform = matching_platform(bundle)
    platform = dataclasses.replace(platform, gpu=dataclasses.replace(platform.gpu, cuda_version=12020))
    gpu.driver.cuda_version = 12020
    options = EngineOptions(max_num_seqs=2, gpu_memory_utilization=0.5)
    with contextlib.closing(TensorRtBackend(bundle, options, platform)):
        taken = total - gpu.driver.free_bytes
        assert taken > gpu.driver.device_memory.used + (8 << 20)
        assert taken + sizing.HEADROOM_BYTES == pytest.approx(total / 2, abs=1 << 20)


def test_other_programs_memory_is_left_alone(plug_in):
    gpu = plug_in(memory_bytes=8 << 30)
    gpu.driver.device_memory.allocate(6 << 30)
    with opened(gpu.model().bundle, kv_cache_tokens=None) as backend:
        assert 1 << 30 < backend.pools.kv.bytes < 2 << 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_tokens": 10**8}, "--kv-cache-tokens 100000000 needs"),
        ({"kv_cache_tokens": None, "gpu_memory_utilization": 0.1}, "No GPU memory is left"),
        ({"max_num_seqs": 1025}, "--max-num-seqs is 1025.*at most 1024"),
        ({"max_num_batched_tokens": 8193}, "--max-num-batched-tokens is 8193.*at most 8192"),
        ({"kv_cache_dtype": "bfloat16"}, "does not suit a float16 engine"),
    ],
)
def test_options_that_cannot_be_met_are_refused_by_name(gpu, options, message):
    with pytest.raises(EngineboxError, match=message):
        opened(gpu.model().bundle, **options)
    assert gpu.driver.held == 0


def test_the_engines_own_limits_are_within_its_profiles(gpu):
    with opened(
        gpu.model().bundle, max_num_seqs=1024, max_num_batched_tokens=8192, enforce_eager=True
    ) as backend:
        assert np.isfinite(answer(backend)).all()


def test_fp8_is_refused_before_sm89():
    with pytest.raises(EngineboxError, match=r"fp8 needs sm89 or later.*sm86"):
        sizing.cache_dtype("float16", "sm86", "fp8")


@pytest.mark.parametrize(
    ("most_sequences", "budget"), [(1, 2048), (3, 19), (100, 300), (256, 2048), (1024, 8192)]
)
@pytest.mark.parametrize("cuda_version", [12020, 13000])
def test_every_short_step_has_a_graph_that_is_not_much_larger(most_sequences, budget, cuda_version):
    keys = GraphKeys(Capacity(4096, most_sequences, budget, num_blocks=0), cuda_version)
    needed = set()
    for tokens in range(1, min(max(512, most_sequences), budget) + 1):
        for sequences in range(1, min(tokens, most_sequences) + 1):
            key = keys.for_step(tokens, sequences)
            assert tokens <= key.tokens <= min(budget, (1.25 if tokens >= 32 else 1.6) * tokens)
            assert sequences <= key.sequences <= most_sequences and key.has_prompts == (tokens > sequences)
            needed.add(key)
    assert set(keys.all()) == needed


@pytest.mark.parametrize("call", ["cuMemAlloc", "cuMemHostAlloc", "cuModuleLoadData", "cuStreamCreate"])
def test_a_failure_while_loading_frees_what_was_taken(gpu, call):
    bundle = gpu.model().bundle
    gpu.driver.failing[call] = cuda_driver.OUT_OF_MEMORY
    with pytest.raises(EngineboxError, match=f"out of memory .{call}"):
        opened(bundle)
    assert gpu.driver.held == 0


def test_tensorrts_own_reason_is_passed_on(gpu, tmp_path):
    bundle = shutil.copytree(gpu.model().bundle, tmp_path / "bundle")
    (bundle / PLAN).write_bytes(b"\xff" * 64)
    with pytest.raises(EngineboxError, match=r"failed to load .*model\.plan.*magic tag"):
        opened(bundle)


def test_an_exception_in_the_plugin_reaches_the_caller_and_spoils_nothing(gpu, monkeypatch):
    with opened(gpu.model().bundle, enforce_eager=True) as backend:
        expected = answer(backend)
        with monkeypatch.context() as patch:
            patch.setattr(PagedAttention, "enqueue", lambda *_: 1 / 0)
            with pytest.raises(EngineboxError, match="plugin failed: ZeroDivisionError") as caught:
                backend.run(PREFILL)
        assert not isinstance(caught.value, DeviceError)
        assert np.array_equal(answer(backend), expected)


@pytest.mark.parametrize("call", ["cuLaunchKernel", "cuGraphLaunch", "cuMemcpy2DAsync", "cuMemcpyDtoHAsync"])
def test_a_refused_call_fails_one_step(gpu, call):
    with opened(gpu.model().bundle, enforce_eager=call == "cuLaunchKernel") as backend:
        expected = answer(backend)
        gpu.driver.failing[call] = cuda_driver.INVALID_VALUE
        with pytest.raises(EngineboxError, match=f"{call} failed with CUDA_ERROR_INVALID_VALUE") as caught:
            answer(backend)
        assert not isinstance(caught.value, DeviceError)
        assert np.array_equal(answer(backend), expected)


def test_a_crashed_kernel_is_a_device_error_from_then_on(gpu):
    with opened(gpu.model().bundle) as backend:
        stray = dataclasses.replace(DECODE, slots=np.array([2**30], np.int32))
        with pytest.raises(DeviceError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
            backend.run(stray).row(0)
        with pytest.raises(DeviceError):
            backend.run(PREFILL)
