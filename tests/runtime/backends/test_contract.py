"""What the engine may expect of any backend. The oracle is transformers, on each sequence alone."""

import contextlib
import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers

from enginebox.runtime.backends import open_backend
from enginebox.runtime.backends.step import Step, placeholder
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.bundle.manifest import BLOCK_SIZE, blocks_for
from enginebox.runtime.options import EngineOptions
from enginebox.runtime.sampling.draws import CANDIDATES, DRAW, EDIT, SCORE, UNSEEN, Draw, Draws, mask_bytes
from enginebox.runtime.sampling.host_draws import log_total

from support import gpus
from support.checkpoints import random_ids
from support.machine_kinds import MACHINES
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

    def run(self, chunks, rows=None, copies=(), token_ids=None):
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
            "token_ids": token_ids or [each.tokens[at] for each, at in owned],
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


@pytest.fixture(params=["cpu", *MACHINES])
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
        backend.pools.kv[...] = np.nan
        return
    from support.kernels import upload

    upload(backend.device, np.full(backend.pools.kv.bytes, 0xFF, np.uint8), to=backend.pools.kv.address)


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


def test_a_step_keeps_nothing_of_a_step_with_more_sequences(session):
    session.run([(session.sequence(1), 1) for _ in range(4)], rows=[])
    # Long enough for several of a GPU's tiles, which find their sequence by searching `query_starts`.
    session.run([(session.sequence(length), length) for length in (90, 5)])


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


def token_that_transformers_draws(scores, draw):
    if draw.temperature == 0:
        return int(scores.argmax())
    warpers = [transformers.TemperatureLogitsWarper(float(draw.temperature))]
    warpers += [transformers.TopKLogitsWarper(draw.top_k)] if draw.top_k else []
    warpers += [transformers.TopPLogitsWarper(draw.top_p), transformers.MinPLogitsWarper(draw.min_p)]
    shares = transformers.LogitsProcessorList(warpers)(None, scores[None])[0].softmax(-1)
    return int((shares.cumsum(0) <= draw.uniform).sum())


def test_draws_equal_transformers(session):
    logits = session.run([(session.sequence(3), 3), (session.sequence(2), 2)])
    rows = torch.tensor(np.stack([logits.row(index).copy() for index in range(2)])).double()
    filters = [{}, {"temperature": 1}, {"temperature": 2, "top_k": 5}, {"temperature": 1, "top_p": 0.7}]
    filters += [{"temperature": 1.3, "min_p": 0.2}, {"temperature": 0.8, "top_k": 30, "top_p": 0.9}]
    draws = [
        Draw(index % 2, uniform=0.13 + index / 7, wants_logprob=True, top_count=index, **each)
        for index, each in enumerate(filters)
    ]
    draws.append(Draw(1, SCORE, token_id=9, wants_logprob=True, top_count=2))
    drawn = logits.draw(Draws(np.array(draws, DRAW), most_ranked=5))()
    for draw, token, logprob, ranked in zip(draws, *drawn, strict=True):
        logprobs = rows[draw.row].log_softmax(0)
        assert token == (9 if draw.kind == SCORE else token_that_transformers_draws(rows[draw.row], draw))
        assert logprob == pytest.approx(logprobs[token].item(), abs=1e-4)
        best = logprobs.sort(descending=True, stable=True)
        assert ranked["token_id"][: draw.top_count].tolist() == best.indices[: draw.top_count].tolist()
        np.testing.assert_allclose(
            ranked["logprob"][: draw.top_count], best.values[: draw.top_count], atol=1e-4
        )


def test_penalties_bias_and_masks_change_scores_as_in_transformers(session):
    logits = session.run([(session.sequence(3), 3)])
    row = torch.tensor(logits.row(0).copy()).double()
    in_prompt, generated, biased, forbidden = row.topk(4).indices.tolist()
    edits = np.array([(in_prompt, 0, 0), (generated, 0.25, 3), (biased, -0.5, UNSEEN)], EDIT)
    allowed = np.arange(8 * mask_bytes(len(row))) != forbidden

    def changed(scores):
        scores = scores.clone()
        scores[[generated, biased]] += torch.tensor([0.25, -0.5])
        penalise = transformers.RepetitionPenaltyLogitsProcessor(1.5)
        scores = penalise(torch.tensor([[in_prompt, generated]]), scores[None])[0]
        scores[generated] -= 0.2 + 3 * 0.1
        scores[forbidden] = -torch.inf
        return scores

    common = Draw(edit_count=3, mask=0, repetition_penalty=1.5, presence_penalty=0.2, frequency_penalty=0.1)
    draws = [common._replace(kind=CANDIDATES, wants_logprob=True, top_count=100)]
    draws += [common._replace(first_edit=3 * n, temperature=0.5, uniform=n / 9) for n in range(1, 9)]
    masks = np.packbits(allowed, bitorder="little").tobytes()
    drawn = logits.draw(Draws(np.array(draws, DRAW), edits.tobytes() * len(draws), masks, most_ranked=100))()
    expected = changed(row.log_softmax(0))
    np.testing.assert_allclose(drawn.ranked[0]["score"], expected.topk(100).values, atol=1e-4)
    np.testing.assert_allclose(
        drawn.ranked[0]["score"], expected[drawn.ranked[0]["token_id"].copy()], atol=1e-4
    )
    assert drawn.token_ids[1:] == [token_that_transformers_draws(changed(row), draw) for draw in draws[1:]]


def test_a_step_may_take_its_tokens_from_the_last_draws(session):
    if not session.backend.runs_ahead:
        pytest.skip("this backend is never given placeholders")
    first, second = session.sequence(4), session.sequence(6)
    logits = session.run([(first, 3), (second, 5)])
    first.tokens[-1], second.tokens[-1] = (int(logits.row(index).argmax()) for index in range(2))
    wait = logits.draw(Draws(np.array([Draw(row=1), Draw(row=0)], DRAW)))
    session.run([(first, 1), (second, 1)], token_ids=[placeholder(1), placeholder(0)])
    assert wait().token_ids == [second.tokens[-1], first.tokens[-1]]
