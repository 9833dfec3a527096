"""A model small enough for thousands of steps, whose logits depend on all that its block table leads to."""

import dataclasses
import functools
import zlib
from pathlib import Path

import numpy as np

from enginebox.runtime.backends.cpu.backend import HostLogits
from enginebox.runtime.backends.step import FIRST_PLACEHOLDER
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.bundle.manifest import (
    BLOCK_SIZE,
    GenerationDefaults,
    Geometry,
    Manifest,
    Source,
    Vocabulary,
)
from enginebox.runtime.engine.engine import Engine
from enginebox.runtime.frontend.admission import Admission
from enginebox.runtime.options import Capacity, EngineOptions
from enginebox.runtime.sampling.draws import most_draws

VOCAB_SIZE = 12
EOS = 0
MAX_LENGTH = 160
TOY_GRAMMAR = "toy"


def toy_logits(context):
    """Mostly a cycle, so that drafts often hit, yet any wrong token or position changes every logit."""
    return _logits_after(zlib.crc32(context.tobytes()), int(context[-1, 0]))


@functools.lru_cache(1 << 12)  # most tests compute each context twice, to compare two ways of doing so
def _logits_after(checksum, last_token):
    noise = np.random.default_rng(checksum).normal(size=VOCAB_SIZE)
    noise[last_token % (VOCAB_SIZE - 1) + 1] += 2.5
    noise[EOS] -= 1
    return noise.astype(np.float32)


class ToyBackend:
    description = "a toy"
    runs_ahead = False

    def __init__(self, capacity):
        self.capacity = capacity
        self.steps = []
        self._pool = np.full((capacity.num_blocks, BLOCK_SIZE, 2), -1, np.int32)

    def run(self, step):
        assert len(step.token_ids) <= self.capacity.max_num_batched_tokens
        assert max(len(step.context_lens), len(step.logit_rows)) <= self.capacity.max_num_seqs
        assert len(set(step.slots.tolist())) == len(step.slots)
        assert step.context_lens.max() <= self.capacity.max_model_len
        assert step.token_ids.min() >= 0
        self.steps.append(step)
        for source, destination in step.block_copies:
            self._pool[destination] = self._pool[source]
        self._pool.reshape(-1, 2)[step.slots] = np.stack([step.token_ids, step.positions], axis=1)
        rows = []
        for row in step.logit_rows:
            table = step.block_tables[np.searchsorted(step.query_starts, row, side="right") - 1]
            rows.append(toy_logits(self._pool[table].reshape(-1, 2)[: abs(step.positions[row]) + 1]))
        return HostLogits(np.array(rows, np.float32).reshape(-1, VOCAB_SIZE), VOCAB_SIZE)


class RunningAhead:
    """Makes a backend behave as a GPU's: it is given placeholders, and a step's logits last until the next."""

    runs_ahead = True

    def __init__(self, backend):
        self._backend = backend
        self.capacity, self.steps = backend.capacity, backend.steps
        self.is_unread = False
        self.steps_queued_in_time = 0
        """Those that came before the host had waited for the step before."""

    def run(self, step):
        self.steps_queued_in_time += self.is_unread
        token_ids = step.token_ids.copy()
        for index in np.flatnonzero(token_ids <= FIRST_PLACEHOLDER):
            token_ids[index] = max(self._drawn.token_ids[FIRST_PLACEHOLDER - token_ids[index]], 0)
        self._logits = None
        self._logits = self._backend.run(dataclasses.replace(step, token_ids=token_ids))
        return self

    def draw(self, draws):
        assert not self.is_unread and len(draws.records) <= most_draws(self.capacity.max_num_seqs)
        self._drawn = self._logits.draw(draws)()
        self.is_unread = True
        return self._wait

    def row(self, index):
        return self._logits.row(index)

    def _wait(self):
        self.is_unread = False
        return self._drawn


class ToyMatcher:
    """A grammar whose state depends on every token so far, and which forbids two tokens at a time."""

    def __init__(self, state=0):
        self._state = state

    def copy(self):
        return ToyMatcher(self._state)

    def allows(self, token_id):
        return token_id not in (self._state % VOCAB_SIZE, self._state // 7 % VOCAB_SIZE)

    def allowed_tokens(self):
        return sum(self.allows(token) << token for token in range(VOCAB_SIZE)).to_bytes(4, "little")

    def advance(self, token_id):
        assert self.allows(token_id)
        self._state = (self._state * 31 + token_id + 1) % 1009


def toy_engine(
    blocks=64,
    batch_slots=16,
    budget=64,
    short_length=None,
    backend=ToyBackend,
    runs_ahead=False,
    sampling_defaults=None,
    **options,
):
    """The engine, its backend, and the admission that makes its jobs."""
    manifest = Manifest(
        target="cpu",
        dtype="float32",
        source=Source("toy", None, "toy"),
        geometry=Geometry(1, 1, 1, 1, VOCAB_SIZE, MAX_LENGTH, short_length),
        vocabulary=Vocabulary(VOCAB_SIZE, 1, {}),
        generation=GenerationDefaults([EOS], **sampling_defaults or {}),
        tools={},
    )
    toy = backend(Capacity(MAX_LENGTH, batch_slots, budget, blocks))
    toy = RunningAhead(toy) if runs_ahead else toy
    engine = Engine(toy, Bundle(Path("toy"), manifest), EngineOptions(**options))
    engine._grammars.compile = lambda grammar, real=engine._grammars.compile: (
        ToyMatcher() if grammar == TOY_GRAMMAR else real(grammar)
    )
    return engine, toy, Admission(manifest, toy.capacity)


def run_to_end(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events
