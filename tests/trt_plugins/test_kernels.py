"""The compiled kernels' numbers, through the real launch path."""

import contextlib
import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from doubles import interpreter

from enginebox.runtime.backends.step import placeholder
from enginebox.runtime.backends.tensorrt.logits import DeviceLogits
from enginebox.runtime.sampling.draws import DRAW, Draw, Draws
from enginebox.trt_plugins.driver import Device
from enginebox.trt_plugins.interface import supports_fp8

from support import device_draws, gpus, kernels
from support.kernels import CASES
from support.machine_kinds import DRIVERS

# Slow to compile, and test_cubins.py compiles these head sizes and options, or other cases here do.
ONLY_INTERPRETED = ("96-window", "128-fp8", "128-plain", "256-window-soft-cap")


@pytest.fixture(params=DRIVERS)
def gpu(request, tmp_path_factory, tmp_path):
    # The plain case is there for the tiles that sm90 alone gets.
    case = request.node.callspec.params.get("case")
    card = {"arch": "sm90" if case == "128-plain" else "sm89", "memory_bytes": 16 << 30}
    real_compiler = case not in ONLY_INTERPRETED
    with (
        gpus.machine(tmp_path_factory, request.param, real_compiler=real_compiler, **card) as machine,
        contextlib.closing(Device()) as device,
    ):

        def check(function, name, *arguments):
            if CASES[name].fp8 and not supports_fp8(machine.arch):
                pytest.skip(f"{machine.arch} has no FP8")
            function(device, load(CASES[name]), CASES[name], *arguments)

        load = functools.partial(kernels.load_kernels, device, gpu_arch=machine.arch, folder=tmp_path)
        yield SimpleNamespace(check=check, load=load, device=device, driver=machine.driver)


@pytest.mark.parametrize("case", CASES)
def test_prefill_and_decode_rows_in_one_step(gpu, case):
    gpu.check(kernels.check_attention, case, kernels.MIXED_STEP)


@pytest.mark.parametrize("case", CASES)
def test_a_long_context_is_split(gpu, case):
    gpu.check(kernels.check_attention, case, kernels.SPLIT_STEP)
    assert gpu.driver is None or gpu.driver.launched["merge_splits"] == 1


@pytest.mark.parametrize("gpu", DRIVERS[1:], indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_long_prompts(gpu, case):
    gpu.check(kernels.check_attention, case, kernels.LONG_STEP)


def test_a_large_batch_is_not_split(gpu):
    count = 4 * gpu.device.multiprocessors
    gpu.check(kernels.check_attention, "64-groups-of-3", [(9 * row % 80, 1) for row in range(count)])
    assert gpu.driver is None or "merge_splits" not in gpu.driver.launched


@pytest.mark.parametrize("case", ["64-groups-of-3", "128-fp8"])
def test_offsets_are_64_bits_wide(gpu, case):
    gpu.check(kernels.check_far_blocks, case)


@pytest.mark.parametrize("case", ["32-alibi", "96-window"])
def test_a_graph_serves_other_lengths(gpu, case):
    gpu.check(kernels.check_replay, case)


@pytest.mark.parametrize("case", ["80-partly-rotary", "128-fp8"])
def test_blocks_are_copied_in_every_layer(gpu, case):
    gpu.check(kernels.check_block_copies, case)


def test_draws_equal_those_on_the_host(gpu):
    device_draws.check_draws(gpu.device, gpu.load(CASES["32-alibi"]), vocab_size=9001)


def test_placeholders_are_replaced_anywhere_in_a_long_step(gpu):
    logits = DeviceLogits(gpu.device, gpu.load(CASES["32-alibi"]), vocab_size=8, token_count=8, max_rows=2)
    kernels.upload(gpu.device, np.eye(8, dtype=np.float32)[[5, 3]], to=logits.address)
    logits.draw(Draws(np.array([Draw(row=0), Draw(row=1)], DRAW)))
    token_ids = kernels.upload(gpu.device, np.array([placeholder(1), 7, placeholder(0)] * 400, np.int32))
    logits.feed(token_ids, 1200)
    assert kernels.download(gpu.device, token_ids, (1200,), torch.int32).tolist() == [3, 7, 5] * 400


@pytest.mark.parametrize("gpu", DRIVERS[:1], indirect=True)
@pytest.mark.parametrize(
    ("spread", "fields", "most_passes"),
    [
        (4, {"wants_logprob": False}, 1.1),
        (4, {"wants_logprob": False, "temperature": 0.7, "top_k": 20, "top_p": 0.8}, 2.1),
        (4, {"temperature": 1, "top_p": 0.9, "top_count": 5, "edit_count": 500}, 6),
        (
            0.5,
            {"wants_logprob": False, "temperature": 1, "top_p": 0.9},
            7.5,
        ),  # nearly flat, so the worst case
    ],
)
def test_the_sampler_reads_a_row_only_a_few_times(gpu, spread, fields, most_passes):
    vocab_size = 50_000
    logits = np.random.default_rng(0).normal(0, spread, (1, vocab_size)).astype(np.float32)
    wanted = device_draws.DrawList(logits, vocab_size)
    wanted.add(0, **fields)
    cubins = gpu.load(CASES["32-alibi"])
    interpreter.traffic.clear()
    device_draws.draw_on_device(gpu.device, cubins, logits, wanted.draws(), vocab_size)
    assert 1 <= interpreter.traffic["bytes read"] / logits.nbytes < most_passes
