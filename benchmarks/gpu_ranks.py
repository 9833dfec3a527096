"""gpu_check.py's part for several ranks: NCCL between processes, inside CUDA graphs too, and its latency."""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from enginebox.trt_plugins import nccl, probe
from enginebox.trt_plugins.communicator import Communicator
from enginebox.trt_plugins.driver import Device
from enginebox.trt_plugins.errors import GpuError

_SHARING_VERSION = 23000
_TIME_LIMIT_SECONDS = 300
# Llama-3-70B's width, and its two all-reduces in each of 80 layers.
_WIDTH, _PER_STEP = 8192, 160
_ROWS = (1, 32, 512)
_REPLAYS = 10


def why_not():
    """None if ranks can run here."""
    try:
        library = nccl.library()
    except GpuError as error:
        return str(error)
    if probe.count_gpus() > 1:
        return None
    version = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(version))
    return None if version.value >= _SHARING_VERSION else "There is one GPU, and sharing it needs NCCL 2.30."


def check_ranks(scratch, dry_run):
    """One rank on each GPU, or two on the only one."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(scratch), os.getenv("PYTHONPATH", "")])}
    if probe.count_gpus() == 1:
        environment["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        print("Two ranks share the GPU and take turns on it, so their timings mean nothing.")
    ranks, unique_id = max(2, probe.count_gpus()), nccl.new_unique_id()
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            command = [
                sys.executable,
                Path(__file__),
                str(rank),
                str(ranks),
                unique_id.hex(),
                str(int(dry_run)),
            ]
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(processes[-1].kill)
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            assert time.monotonic() < deadline, "The ranks hang. Try NCCL_DEBUG=INFO and NCCL_P2P_DISABLE=1."
            time.sleep(0.1)
        assert not any(statuses), f"The ranks ended with {statuses}."


def _replay_seconds(device, communicator, rank, ranks, count, sums, replays):
    """Of one all-reduce in a graph. Each replay has new terms, so a stale result shows."""
    host = np.frombuffer(device.allocate_pinned(2 * count), np.float16)
    source, to = device.allocate(host.nbytes), device.allocate(host.nbytes)
    graph = device.capture(
        lambda: [communicator.all_reduce(source, to, count, False, device.stream) for _ in range(sums)]
    )
    seconds = []
    for replay in range(replays):
        host[:] = rank + replay
        device.upload(source, host.ctypes.data, host.nbytes)
        device.synchronize()
        began = time.perf_counter()
        device.replay(graph)
        device.synchronize()
        seconds.append(time.perf_counter() - began)
        device.download(host.ctypes.data, to, host.nbytes)
        device.synchronize()
        assert (host == sum(range(ranks)) + ranks * replay).all(), f"Rank {rank} got wrong sums from a graph."
    return min(seconds) / sums


def _run_rank(rank, ranks, unique_id, dry_run):
    with contextlib.closing(Device(probe.require_gpus(ranks)[rank])) as device:
        communicator = Communicator(device, rank, ranks, unique_id)
        communicator.wait_until_joined()
        communicator.check()
        sums, replays = (2, 2) if dry_run else (_PER_STEP, _REPLAYS)
        lines = [f"\n| Rows of {_WIDTH} | All-reduce over {ranks} ranks, in a graph | {_PER_STEP} of them |"]
        for rows in _ROWS[:1] if dry_run else _ROWS:
            seconds = _replay_seconds(device, communicator, rank, ranks, rows * _WIDTH, sums, replays)
            lines.append(f"| {rows} | {seconds * 1e6:.0f} us | {seconds * _PER_STEP * 1e3:.1f} ms |")
    if rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    _run_rank(int(sys.argv[1]), int(sys.argv[2]), bytes.fromhex(sys.argv[3]), sys.argv[4] == "1")
