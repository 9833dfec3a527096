"""What only the doubles can show of the TensorRT backend: which calls it makes, and how it meets faults."""

import contextlib
import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("triton")

from doubles import cuda_driver

from enginebox.export.verify import step_over
from enginebox.runtime import LLM, SamplingParams
from enginebox.runtime.backends import open_backend
from enginebox.runtime.backends.tensorrt import sizing
from enginebox.runtime.bundle import PLAN, Bundle
from enginebox.runtime.cache import cache_root
from enginebox.runtime.errors import DeviceError, EngineboxError
from enginebox.runtime.options import EngineOptions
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


def test_a_decode_step_is_one_graph_and_copies_no_logits(gpu):
    params = SamplingParams(max_tokens=5, temperature=0.7, top_k=9, top_p=0.9, logprobs=0, ignore_eos=True)
    with LLM(gpu.model().bundle, **SMALL) as llm:
        gpu.driver.calls.clear()
        llm.generate([[5]], params)
        calls = gpu.driver.calls
        # The one launch draws the token, and the one copy fetches it.
        assert calls["cuGraphLaunch"] == calls["cuLaunchKernel"] == calls["cuMemcpyDtoHAsync"] == 5
        assert calls["cuMemAlloc"] == calls["cuMemHostAlloc"] == 0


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
    assert gpu.driver.calls["cuGraphLaunch"] == 2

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


def test_other_programs_memory_is_left_alone(plug_in):
    gpu = plug_in(memory_bytes=8 << 30)
    gpu.driver.device_memory.allocate(6 << 30)
    with opened(gpu.model().bundle, kv_cache_tokens=None) as backend:
        assert 1 << 30 < backend.attention.pool_bytes < 2 << 30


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


@pytest.mark.parametrize("most", [1, 3, 8, 100, 256, 1024])
def test_every_batch_has_a_graph_that_is_not_much_larger(most):
    sizes = sizing.graph_sizes(most)
    assert sizes == sorted(set(sizes)) and sizes[-1] == most
    for batch in range(1, most + 1):
        assert min(size for size in sizes if size >= batch) <= 1.6 * batch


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
    with opened(gpu.model().bundle) as backend:
        expected = answer(backend)
        with monkeypatch.context() as patch:
            patch.setattr(PagedAttention, "enqueue", lambda *_: 1 / 0)
            with pytest.raises(EngineboxError, match="plugin failed: ZeroDivisionError") as caught:
                backend.run(PREFILL)
        assert not isinstance(caught.value, DeviceError)
        assert np.array_equal(answer(backend), expected)


@pytest.mark.parametrize("call", ["cuLaunchKernel", "cuGraphLaunch", "cuMemcpy2DAsync", "cuMemcpyDtoHAsync"])
def test_a_refused_call_fails_one_step(gpu, call):
    with opened(gpu.model().bundle) as backend:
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
