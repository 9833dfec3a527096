import os
import threading

import pytest

from enginebox.runtime.backends.parallel.placement import numa_nodes, pinned, place_ranks

NODES = [frozenset({0, 1}), frozenset({2, 3}), frozenset({4, 5}), frozenset({6, 7})]


def test_nodes_hold_only_allowed_cpus_and_those_with_none_are_left_out(tmp_path):
    for node, names in enumerate([["cpu10", "cpu11"], ["cpu0", "cpu1"], ["cpu2"], []]):
        for name in [*names, "cpulist", "cpumap"]:
            (tmp_path / f"node{node}" / name).mkdir(parents=True)
    assert numa_nodes({0, 1, 10}, tmp_path) == [{0, 1}, {10}]


@pytest.mark.parametrize(("threads", "shares"), [(6, [2, 2, 2]), (8, [3, 3, 2]), (1, [1, 1, 1])])
def test_threads_are_the_total(threads, shares):
    assert place_ranks(3, threads, NODES[:1]) == [(share, set()) for share in shares]


@pytest.mark.parametrize(
    ("nodes", "cpus"),
    [
        (NODES[:2], [{0, 1}, {2, 3}]),
        (NODES[:2], [{0, 1}, {0, 1}, {2, 3}, {2, 3}]),
        (NODES, [{0, 1, 2, 3}, {4, 5, 6, 7}]),
        (NODES[:2], [set(), set(), set()]),
        ([frozenset({0, 1, 2}), frozenset({3})], [set(), set()]),
    ],
)
def test_ranks_are_pinned_where_the_nodes_can_be_shared_evenly(nodes, cpus, caplog):
    assert [placement.cpus for placement in place_ranks(len(cpus), 8, nodes)] == cpus
    assert ("not pinned" in caplog.text) == (not cpus[0])


def test_new_threads_stay_pinned_and_the_caller_does_not():
    allowed = os.sched_getaffinity(0)
    may_end = threading.Event()
    with pinned(frozenset({min(allowed)})):
        thread = threading.Thread(target=may_end.wait)
        thread.start()
    theirs = os.sched_getaffinity(thread.native_id)
    may_end.set()
    assert theirs == {min(allowed)} and os.sched_getaffinity(0) == allowed
