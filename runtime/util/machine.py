"""How much processor and memory this process may use, the limits of its cgroups included."""

from __future__ import annotations

import os
from pathlib import Path

from .cgroups import CGROUP, PROC, enclosing_groups, read_lines

_CPUS = Path("/sys/devices/system/cpu")


def usable_cores(cgroup: Path = CGROUP, proc: Path = PROC) -> int:
    """Physical cores: two threads on one core only fight over its vector units."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = {
        " ".join(_words(_CPUS / f"cpu{cpu}/topology/thread_siblings_list")) or cpu
        for cpu in os.sched_getaffinity(0)
    }
    cores = len(siblings)
    for group in enclosing_groups("cpu", cgroup, proc):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        quota = _words(group / "cpu.max") or version_1
        if len(quota) == 2 and quota[0].isdigit():
            # Rounded down: threads that wait by spinning use a quota up, and then all are stalled.
            cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(cores, 1)


def usable_memory(cgroup: Path = CGROUP, proc: Path = PROC) -> int:
    """Past memory.high a process is not killed, but it is slowed to a crawl."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    names = "memory.max", "memory.high", "memory.limit_in_bytes", "hierarchical_memory_limit"
    return min([installed, *_memory_limits(cgroup, proc, *names)])


def usable_memory_and_swap(cgroup: Path = CGROUP, proc: Path = PROC) -> int:
    """Version 2 of cgroups limits swap by itself, and version 1 the sum."""
    swap = min([_meminfo(proc, "SwapTotal") or 0, *_memory_limits(cgroup, proc, "memory.swap.max")])
    sums = _memory_limits(cgroup, proc, "memory.memsw.limit_in_bytes", "hierarchical_memsw_limit")
    return min([usable_memory(cgroup, proc) + swap, *sums])


def available_memory() -> int:
    """What other programs leave, up to this process's limit."""
    usable = usable_memory()
    return min(usable, _meminfo(PROC, "MemAvailable") or usable)


def _memory_limits(cgroup: Path, proc: Path, *names: str) -> list[int]:
    """Each name is a file or a row of memory.stat, where version 1 gives the limits of parents that are hidden."""
    limits = []
    for group in enclosing_groups("memory", cgroup, proc):
        limits += [limit for name in names for limit in _words(group / name)]
        rows = [line.partition(" ") for line in read_lines(group / "memory.stat")]
        limits += [limit for name, _, limit in rows if name in names]
    return [int(limit) for limit in limits if limit.isdigit()]


def _meminfo(proc: Path, name: str) -> int | None:
    words = _words(proc / "meminfo")
    return int(words[words.index(f"{name}:") + 1]) << 10 if f"{name}:" in words else None


def _words(file: Path) -> list[str]:
    return " ".join(read_lines(file)).split()
