"""How much processor and memory this process may use, a container's limits included."""

from __future__ import annotations

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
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


def usable_memory(cgroup: Path = _CGROUP) -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _words(cgroup / "memory.max") + _words(cgroup / "memory/memory.limit_in_bytes")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
