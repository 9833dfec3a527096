"""What the engine may expect of any backend. The oracle is transformers, on each sequence alone."""

import contextlib
import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest

from enginebox.runtime.backends import open_backend
from enginebox.runtime.bundle import Bundle
from enginebox.runtime.draws import DRAW, draw_token, log_total
from enginebox.runtime.manifest import BLOCK_SIZE, blocks_for
from enginebox.runtime.options import EngineOptions
from enginebox.runtime.step import Step

from support import gpus
from support.checkpoints import random_ids
from support.oracle import reference_logprobs

BLOCKS = 24
OPTIONS = EngineOptions(max_num_seqs=6, max_num_batched_tokens=128, kv_cache_tokens=BLOCKS * BLOCK_SIZE)


@dataclass
class Sequence:
    tokens: list[int]
    blocks: list[int]
    computed: int = 0


class Session:
    """Hands out blocks in a shuffled order, and checks every step's logits."""

    def __init__(self, backend, model, tolerance):
        self.backend = backend
        self._model, self._tolerance = model, tolerance
        self.free = random.Random(0).sample(range(BLOCKS), BLOCKS)

    def sequence(self, length):
        return Sequence(random_ids(length, seed=length), [self.free.pop() for _ in range(blocks_for(length))])

    def run(self, chunks, rows=None, copies=()):
        """`chunks` are (sequence, count of new tokens). By default each one's last row is wanted."""
        owned = [(each, each.computed + offset) for each, count in chunks for offset in range(count)]
        starts = list(itertools.accumulate((count for _, count in chunks), initial=0))
        rows = [end - 1 for end in starts[1:]] if rows is None else rows
        for each, count in chunks:
            each.computed += count
        # Entries past a sequence's end name a block full of NaN.
        tables = np.full((len(chunks), blocks_for(max(each.computed for each, _ in chunks))), self.free[0])
        for table, (each, _) in zip(tables, chunks, strict=True):
            table[: blocks_for(each.computed)] = each.blocks[: blocks_for(each.computed)]
        arrays = {
            "token_ids": [each.tokens[at] for each, at in owned],
            "positions": [at for _, at in owned],
            "slots": [each.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for each, at in owned],
            "query_starts": starts,
            "context_lens": [each.computed for each, _ in chunks],
            "block_tables": tables,
            "logit_rows": rows,
        }
        arrays = {name: np.array(values, np.int32) for name, values in arrays.items()}
        logits = self.backend.run(Step(**arrays, block_copies=list(copies)))

        for index, (each, at) in enumerate(owned[row] for row in rows):
            row = logits.row(index)
            expected = reference_logprobs(self._model, each.tokens[: at + 1])[-1]
            np.testing.assert_allclose(row - log_total(row), expected, rtol=0, atol=self._tolerance)
        return logits


@pytest.fixture(params=["cpu", *gpus.MACHINES])
def session(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        if request.param == "cpu":
            made, tolerance = request.getfixturevalue("tiny_llama"), 2e-4
        else:
            made, tolerance = stack.enter_context(gpus.machine(tmp_path_factory, request.param)).model(), 3e-2
        backend = stack.enter_context(contextlib.closing(open_backend(Bundle.open(made.bundle), OPTIONS)))
        assert backend.capacity.num_blocks == BLOCKS
        _fill_pool_with_nan(backend, is_cpu=request.param == "cpu")
        yield Session(backend, made.model, tolerance)


def _fill_pool_with_nan(backend, is_cpu):
    if is_cpu:
        backend.pool[...] = np.nan
        return
    from support.kernels import upload

    upload(backend.device, np.full(backend.attention.pool_bytes, 0xFF, np.uint8), to=backend.attention.pool)


def test_lengths_around_block_edges(session):
    sequences = [session.sequence(length + 3) for length in (1, 14, 15, 16, 31)]
    session.run([(each, len(each.tokens) - 3) for each in sequences])
    # Five rows and then three, neither of which is the size of a CUDA graph.
    session.run([(each, 1) for each in sequences])
    session.run([(each, 1) for each in sequences[::-2]])
    session.run([(each, 1) for each in sequences[1:3]])


def test_prompt_chunks_share_a_step_with_decoding(session):
    long, short = session.sequence(70), session.sequence(6)
    session.run([(short, 3), (long, 15)])
    session.run([(long, 18), (short, 1)])
    session.run([(short, 1), (long, 36)])
    session.run([(long, 1), (short, 1)])


def test_steps_may_want_no_rows_or_any_rows(session):
    first, second = session.sequence(20), session.sequence(9)
    session.run([(first, 9)], rows=[])
    session.run([(first, 1), (second, 1)], rows=[])
    session.run([(first, 1), (second, 1)], rows=[1])
    session.run([(first, 9), (second, 7)], rows=[0, 1, 4, 8, 9, 15])


def test_forks_share_full_blocks_and_copy_the_last_before_writing(session):
    parent = session.sequence(22)
    session.run([(parent, 20)])
    forks = [
        Sequence(parent.tokens[:20] + [token] * 2, [parent.blocks[0], session.free.pop()], 20)
        for token in (7, 8)
    ]
    chunks = [(each, 1) for each in (parent, *forks)]
    session.run(chunks, copies=[(parent.blocks[1], each.blocks[1]) for each in forks])
    session.run(chunks)


def test_a_freed_block_keeps_nothing_of_its_last_holder(session):
    first = session.sequence(18)
    session.run([(first, 18)])
    second = Sequence(random_ids(4), first.blocks[:1])
    session.run([(second, 3)])
    session.run([(second, 1)])


def test_draws_follow_their_definition(session):
    logits = session.run([(session.sequence(3), 3), (session.sequence(2), 2)])
    settings = [
        (0, 0, 1, 0),
        (0, 1, 1, 0),
        (5, 2, 1, 0),
        (0, 1, 0.7, 0),
        (0, 1.3, 1, 0.2),
        (30, 0.8, 0.9, 0.01),
    ]
    draws = np.array([(index % 2, *each, 0.13 + index / 7, 1) for index, each in enumerate(settings)], DRAW)
    token_ids, logprobs = logits.draw(draws)
    for draw, token, logprob in zip(draws, token_ids, logprobs, strict=True):
        row = logits.row(int(draw["row"]))
        assert token == draw_token(row, draw)
        assert logprob == pytest.approx(row[token] - log_total(row), abs=1e-4)
