"""Shares the processors out among ranks on the CPU."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import Iterator, NamedTuple

from ...options import EngineOptions

logger = logging.getLogger(__name__)

_NODES = Path("/sys/devices/system/node")


class Placement(NamedTuple):
    threads: int | None = None
    cpus: frozenset[int] = frozenset()
    """Empty if the rank may run anywhere."""

    def applied_to(self, options: EngineOptions) -> EngineOptions:
        return dataclasses.replace(options, threads=self.threads)


def numa_nodes(allowed: set[int], folder: Path = _NODES) -> list[frozenset[int]]:
    """The allowed CPUs of each node that has any."""
    nodes = [
        frozenset(allowed & {int(cpu.name[len("cpu") :]) for cpu in node.glob("cpu[0-9]*")})
        for node in folder.glob("node[0-9]*")
    ]
    return sorted(filter(None, nodes), key=min)


def place_ranks(ranks: int, threads: int, nodes: list[frozenset[int]]) -> list[Placement]:
    """`threads` is the total, but each rank has at least one."""
    is_pinned = len(nodes) > 1
    # The ranks have equal work, so the one with the fewest cores would hold up all.
    is_even = is_pinned and (ranks % len(nodes) == 0 or len(nodes) % ranks == 0)
    if is_pinned and not (is_even and len(set(map(len, nodes))) == 1):
        sizes = ", ".join(str(len(node)) for node in nodes)
        logger.warning(
            "%d ranks cannot share NUMA nodes of %s CPUs evenly, so they are not pinned.", ranks, sizes
        )
        is_pinned = False

    placements = []
    for rank in range(ranks):
        first = rank * len(nodes) // ranks
        own_nodes = nodes[first : first + max(1, len(nodes) // ranks)] if is_pinned else []
        share = threads // ranks + (rank < threads % ranks)
        placements.append(Placement(max(1, share), frozenset().union(*own_nodes)))
    return placements


@contextlib.contextmanager
def pinned(cpus: frozenset[int]) -> Iterator[None]:
    """This thread, for now. Threads that it starts stay pinned, and memory that they first touch stays near."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
