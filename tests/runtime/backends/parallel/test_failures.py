"""When one rank fails, all end, with the cause, and leave nothing behind."""

import gc
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from enginebox.runtime import LLM, EngineboxError, SamplingParams
from enginebox.runtime.backends import open_backend
from enginebox.runtime.backends.cpu.backend import CpuBackend
from enginebox.runtime.bundle.bundle import GRAPH, Bundle
from enginebox.runtime.options import EngineOptions

from support.command import has_ended, serving, wait_for
from support.faults import error_of
from support.ranks import followers_of

SHORT = SamplingParams(max_tokens=2)
LONG = {"prompt": [5, 6, 7], "max_tokens": 500, "ignore_eos": True}


def assert_nothing_is_left():
    gc.collect()
    assert not followers_of(os.getpid())
    assert "enginebox-ranks" not in Path("/proc/self/maps").read_text()
    assert not [
        link for link in Path("/proc/self/fd").iterdir() if "enginebox-ranks" in os.path.realpath(link)
    ]


def test_a_rank_that_hangs_makes_llm_raise_after_the_step_timeout(two_ranks):
    with LLM(two_ranks.bundle, threads=2, step_timeout=0.25) as llm:
        (follower,) = followers_of(os.getpid())
        os.kill(follower, signal.SIGSTOP)
        for _ in range(2):
            with pytest.raises(EngineboxError, match=r"--step-timeout of 0.25 seconds"):
                llm.generate("Hi", SHORT)
        wait_for(lambda: has_ended(follower))


def test_a_step_that_fails_on_one_rank_is_not_tried_again(two_ranks, monkeypatch):
    steps = []

    def run(_, step):
        steps.append(step)
        raise MemoryError("no room")

    monkeypatch.setattr(CpuBackend, "run", run)
    with (
        LLM(two_ranks.bundle, threads=2) as llm,
        pytest.raises(EngineboxError, match=r"Rank 0 failed.*no room"),
    ):
        llm.generate(["Hi", "Ho"], SHORT)
    assert len(steps) == 1 and not followers_of(os.getpid())


def test_a_rank_that_cannot_load_is_named_with_its_cause(two_ranks, tmp_path):
    bundle = Bundle.read(shutil.copytree(two_ranks.bundle, tmp_path / "bundle"))
    bundle.for_rank(1).file(GRAPH).write_text("junk")
    with pytest.raises(EngineboxError, match=r"^Rank 1: ONNX Runtime cannot load"):
        open_backend(bundle, EngineOptions(threads=2))
    assert not followers_of(os.getpid())


def test_an_llm_that_is_dropped_takes_its_ranks_and_their_memory_with_it(two_ranks):
    LLM(two_ranks.bundle, threads=2).generate("Hi", SHORT)
    assert_nothing_is_left()


def ranks_of(server):
    return [server.engine_pid, *followers_of(server.engine_pid)]


def test_a_rank_that_dies_ends_an_idle_server_at_once(two_ranks):
    with serving(two_ranks.bundle, "--threads", 2) as server:
        leader, follower = ranks_of(server)
        for pid in (
            leader,
            follower,
        ):  # as a terminal or a service manager would; only the server acts on them
            os.kill(pid, signal.SIGINT)
            os.kill(pid, signal.SIGTERM)
        assert server.complete("Hi", max_tokens=2)["usage"]["completion_tokens"] == 2
        os.kill(follower, signal.SIGKILL)
        assert server.process.wait(30) == 1
        assert "Rank 1 was killed" in server.log and "Traceback" not in server.log and has_ended(leader)


def test_ranks_that_all_hang_fail_the_requests_and_the_server_and_are_killed(two_ranks):
    with (
        serving(two_ranks.bundle, "--threads", 2, "--step-timeout", 2) as server,
        ThreadPoolExecutor() as pool,
    ):
        ranks = ranks_of(server)
        for pid in ranks:
            os.kill(pid, signal.SIGSTOP)
        replies = [
            pool.submit(server.post, "/v1/completions", stream=stream, **LONG) for stream in (False, True)
        ]
        assert all("--step-timeout" in error_of(reply.result()) for reply in replies)
        assert server.process.wait(30) == 1
        wait_for(lambda: all(map(has_ended, ranks)))
