"""The AllReduce operator by itself. Threads play the ranks, each with a session and a mapping of its own."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from enginebox.runtime.backends.cpu.library import supported_instruction_sets
from enginebox.runtime.backends.cpu.session import Session
from enginebox.runtime.backends.cpu.shared_memory import join_ranks
from enginebox.runtime.backends.parallel.ranks import Ranks

GRAPH = """
<ir_version: 9, opset_import: ["enginebox": 1]>
sum (float[rows, width] x) => (float[rows, width] y) { y = enginebox.AllReduce(x) }
"""


class Rank(Ranks):
    def __init__(self, rank, size, memory_file, folder, instruction_set):
        self.rank, self.size, self.memory_file = rank, size, memory_file
        self._memory = join_ranks(self, instruction_set)
        self._session = Session(
            folder / "graph.onnx", folder / "weights", instruction_set, threads=1 + rank % 2
        )

    def on_end(self, stop_waiting):
        self.stop_waiting = stop_waiting

    def sum(self, x):
        return self._session.run({"x": x})


@pytest.fixture(params=supported_instruction_sets())
def ranks(request, tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH), tmp_path / "graph.onnx")
    (tmp_path / "weights").touch()
    memory_file = os.memfd_create("test")
    yield [Rank(rank, 3, memory_file, tmp_path, request.param) for rank in range(3)]
    os.close(memory_file)


def test_every_rank_gets_the_sum_in_the_order_of_the_ranks(ranks):
    random = np.random.default_rng(0)
    # The large one takes three rounds, so both sets of buffers are used again within it.
    shapes = [(1, 1), (0, 5), (3, 37), (601, 1001), *[(1, 72)] * 50]
    terms = [random.standard_normal((3, *shape), np.float32) for shape in shapes]
    with ThreadPoolExecutor(3) as pool:
        for sums in pool.map(lambda rank: [rank.sum(each[rank.rank]) for each in terms], ranks):
            for total, (first, second, third) in zip(sums, terms, strict=True):
                np.testing.assert_array_equal(total, first + second + third)


def test_ranks_that_are_out_of_step_all_fail(ranks):
    with ThreadPoolExecutor(3) as pool:
        sums = [pool.submit(rank.sum, np.ones((1 + rank.rank // 2, 8), np.float32)) for rank in ranks]
    assert all("out of step" in str(each.exception()) for each in sums)


def test_a_rank_that_waits_for_ever_can_be_freed(ranks):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ranks[0].sum, np.ones((1, 8), np.float32))
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        ranks[0].stop_waiting()
    assert "given up" in str(waiting.exception())
