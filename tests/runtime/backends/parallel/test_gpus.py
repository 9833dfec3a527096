"""Ranks on GPUs. On the doubles, each rank's process has a driver of its own, and NCCL's double joins them."""

import os
import shutil
import signal
from types import SimpleNamespace

import pytest

from enginebox.runtime import LLM, EngineboxError, SamplingParams

from support import gpus
from support.checkpoints import random_ids
from support.machine_kinds import MACHINES, needs_extra
from support.oracle import assert_generates_as
from support.ranks import followers_of

TWO = ("Test double",) * 2
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "kv_cache_tokens": 64}


@pytest.mark.parametrize("kind", MACHINES)
def test_two_ranks_run_ahead_in_graphs_and_a_dead_one_frees_the_other(kind, tmp_path_factory, monkeypatch):
    from enginebox.trt_plugins import probe
    from enginebox.trt_plugins.driver import Device

    replays = []
    monkeypatch.setattr(Device, "replay", lambda *given, real=Device.replay: replays.append(real(*given)))
    with gpus.machine(tmp_path_factory, kind, names=TWO) as machine:
        if probe.count_gpus() == 1:
            monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
        made = machine.model(ranks=2)
        with LLM(made.bundle, **SMALL) as llm:
            assert_generates_as(llm, made.model, [random_ids(6), random_ids(1)], new_tokens=3, tolerance=0.03)
            assert len(replays) == 3

            stream = llm.stream(random_ids(2), SamplingParams(max_tokens=30, ignore_eos=True))
            next(stream)
            os.kill(*followers_of(os.getpid()), signal.SIGKILL)
            with pytest.raises(EngineboxError, match="Rank 1 was killed"):
                list(stream)


@needs_extra
@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("A800",), "needs 2 GPUs, and this process sees 1"),
        (("A800", "A10G", "A800"), r"mixed. 0: A800 \(sm89\), 1: A10G \(sm89\)\. .*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_too_few_or_mixed_gpus_are_named(plug_in, names, message):
    bundle = plug_in(names=names).model(ranks=2).bundle
    with pytest.raises(EngineboxError, match=message):
        LLM(bundle, **SMALL)


@needs_extra
def test_ranks_share_a_gpu_only_if_nccl_is_told_to_allow_it(plug_in, monkeypatch):
    from enginebox.trt_plugins import probe

    plug_in(names=TWO)
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    assert probe.require_gpus(3) == [0, 1, 0]


@needs_extra
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong sums", "known values gave 1024 wrong sums.*NCCL_P2P_DISABLE"),
        ("hangs", "did not finish a first all-reduce.*NCCL_P2P_DISABLE"),
        ("shm", "creating shared memory segment. /dev/shm has only 64 MiB free.*--shm-size"),
    ],
)
def test_a_broken_all_reduce_is_named_at_the_start(plug_in, monkeypatch, caplog, fault, message):
    from enginebox.runtime.backends.tensorrt import joining

    if fault == "hangs":
        monkeypatch.setattr(joining, "JOIN_SECONDS", 0.25)
    bundle = plug_in(names=TWO, nccl_fault=fault).model(ranks=2).bundle
    usage = SimpleNamespace(free=64 << 20 if fault == "shm" else 1 << 40)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(EngineboxError, match=message):
        LLM(bundle, **SMALL)
    assert ("/dev/shm has only" in caplog.text) == (fault == "shm")
    assert not followers_of(os.getpid())
