"""The CPU's GatedDeltaNet alone, beside the recurrence in float64."""

import numpy as np
import pytest

from enginebox.runtime.backends.cpu.library import supported_instruction_sets

from support.delta_net import RAGGED, Problem, attributes
from support.delta_net_operator import Operator

pytestmark = pytest.mark.parametrize("instruction_set", supported_instruction_sets())


@pytest.mark.parametrize("net", [RAGGED, attributes(2, 6, 128, 128), attributes(3, 3, 7, 41, taps=2)])
def test_it_equals_the_recurrence_whatever_the_chunks_the_batch_and_the_threads(
    tmp_path, instruction_set, net
):
    problem = Problem(net)
    sequence, neighbour = problem.sequence(40), problem.sequence(3)
    (whole,) = Operator(tmp_path / "one", instruction_set, problem, threads=1).run([sequence], [(-1, 0)])
    np.testing.assert_allclose(whole, problem.expected(sequence), rtol=1e-4, atol=2e-5)

    operator = Operator(tmp_path / "three", instruction_set, problem, threads=3)
    slots = [-1, 0, 0, 1, 1, 0, 2, 2]
    results = [
        operator.run([neighbour, chunk], [(-1, 3), slots[index : index + 2]])[1]
        for index, chunk in enumerate(sequence.split([1, 1, 2, 0, 1, 30, 5]))
    ]
    np.testing.assert_array_equal(np.concatenate(results), whole)


def test_a_state_that_is_only_read_stays_as_it_was(tmp_path, instruction_set):
    problem = Problem(RAGGED)
    operator = Operator(tmp_path, instruction_set, problem, threads=2)
    start, rest = problem.sequence(9).split([5, 4])
    operator.run([start], [(-1, 0)])
    before = operator.pool.copy()
    kept, dropped = operator.run([rest, rest], [(0, 1), (0, -1)])
    np.testing.assert_array_equal(kept, dropped)
    np.testing.assert_array_equal(operator.pool[[0, 2, 3]], before[[0, 2, 3]])


def test_wrong_slots_are_refused(tmp_path, instruction_set):
    problem = Problem(RAGGED)
    operator = Operator(tmp_path, instruction_set, problem, threads=1)
    for slots, message in [
        ([(0, 4), (1, 1)], "outside the state pool"),
        ([(0, 0), (0, 1)], "that another uses"),
        ([(0, 2), (1, 2)], "that another uses"),
    ]:
        with pytest.raises(Exception, match=message):
            operator.run([problem.sequence(1)] * 2, slots)
    assert np.isnan(operator.pool).all()
