"""How much processor and memory this process may use, a container's limits included."""

from __future__ import annotations

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_PROC = Path("/proc")
_CPUS = Path("/sys/devices/system/cpu")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores: two threads on one core only fight over its vector units."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = {
        " ".join(_words(_CPUS / f"cpu{cpu}/topology/thread_siblings_list")) or cpu
        for cpu in os.sched_getaffinity(0)
    }
    version_1 = _words(cgroup / "cpu/cpu.cfs_quota_us") + _words(cgroup / "cpu/cpu.cfs_period_us")
    quota = _words(cgroup / "cpu.max") or version_1
    if len(quota) == 2 and quota[0].isdigit():
        # Rounded down: threads that wait by spinning use a quota up, and then all are stalled.
        return max(1, min(len(siblings), math.floor(int(quota[0]) / int(quota[1]))))
    return len(siblings)


def usable_memory(cgroup: Path = _CGROUP, proc: Path = _PROC) -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_memory_limits(cgroup, proc, "memory.max", "memory.limit_in_bytes")])


def usable_memory_and_swap(cgroup: Path = _CGROUP, proc: Path = _PROC) -> int:
    """Version 2 of cgroups limits swap by itself, and version 1 the sum."""
    swap = min([_meminfo(proc, "SwapTotal") or 0, *_memory_limits(cgroup, proc, "memory.swap.max")])
    total = usable_memory(cgroup, proc) + swap
    return min([total, *_memory_limits(cgroup, proc, "memory.memsw.limit_in_bytes")])


def available_memory() -> int:
    """What other programs leave, up to this process's limit."""
    usable = usable_memory()
    return min(usable, _meminfo(_PROC, "MemAvailable") or usable)


def _memory_limits(cgroup: Path, proc: Path, *names: str) -> list[int]:
    """Of this process's group and all above it. A container's is the root; systemd's and Slurm's lie deeper."""
    folders = [cgroup, cgroup / "memory"]
    for membership in _words(proc / "self/cgroup"):
        controllers, _, path = membership.partition(":")[2].partition(":")
        if controllers in ("", "memory"):
            group = Path(path.lstrip("/"))
            folders += [cgroup / controllers / level for level in (group, *group.parents)]
    limits = [limit for folder in folders for name in names for limit in _words(folder / name)]
    return [int(limit) for limit in limits if limit.isdigit()]


def _meminfo(proc: Path, name: str) -> int | None:
    words = _words(proc / "meminfo")
    return int(words[words.index(f"{name}:") + 1]) << 10 if f"{name}:" in words else None


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
