"""A model small enough for thousands of steps, whose logits depend on every token and position so far.

Each cached token and each state is a checksum of its sequence up to there. So the backend can tell when a block table
or a state slot leads to anything but the sequence's own past, and the logits are the same whatever its layers are.
"""

import dataclasses
import functools
import itertools
import zlib
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

from enginebox.runtime.backends.cpu.backend import HostLogits
from enginebox.runtime.backends.step import FIRST_PLACEHOLDER, NO_STATE
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.bundle.manifest import (
    BLOCK_SIZE,
    GenerationDefaults,
    Geometry,
    Manifest,
    Source,
    Vision,
    Vocabulary,
)
from enginebox.runtime.engine.drafts.draft_model import DraftModel
from enginebox.runtime.engine.drafts.draft_runner import DraftRunner
from enginebox.runtime.engine.engine import Engine
from enginebox.runtime.frontend.admission import Admission
from enginebox.runtime.options import Adapter, Capacity, EngineOptions
from enginebox.runtime.sampling.draws import most_draws

VOCAB_SIZE = 12
EOS = 0
MAX_LENGTH = 160
TOY_GRAMMAR = "toy"
TOY_ADAPTERS = tuple(Adapter(name, folder="", rank=1, digest=name) for name in "abc")


@functools.lru_cache(1 << 12)  # most tests compute each context twice, to compare two ways of doing so
def _logits_after(checksum, last_token):
    """Mostly a cycle, so that drafts often hit, yet any wrong token or position changes every logit."""
    noise = np.random.default_rng(checksum).normal(size=VOCAB_SIZE)
    noise[last_token % (VOCAB_SIZE - 1) + 1] += 2.5
    noise[EOS] -= 1
    return noise.astype(np.float32)


def _require(holds, fault):
    if not holds:
        pytest.fail(fault)  # the engine would take an AssertionError for a failed step, and try again


class ToyBackend:
    description = "a toy"
    runs_ahead = False

    def __init__(self, capacity):
        self.capacity = capacity
        self.steps = []
        self.slow_images = None
        """If this is a list, images wait in it until they are called."""
        self._pool = np.full((capacity.blocks_of_all_groups, BLOCK_SIZE, 4), -1, np.int32)
        """A token, its position, its group and the checksum."""
        self._states = [None] * capacity.num_state_slots

    def encode_image(self, inputs):
        """A patch's first value is the token that it stands for."""
        future = Future()

        def finish():
            if future.set_running_or_notify_cancel():
                future.set_result(inputs["patches"][:, :1])

        finish() if self.slow_images is None else self.slow_images.append(finish)
        return future

    def run(self, step):
        if step.image_rows is not None:
            in_image = step.token_ids < 0
            step.token_ids[in_image] = step.image_rows[-1 - step.token_ids[in_image], 0]
        self._check_limits(step)
        self.steps.append(step)
        for source, destination in step.block_copies:
            self._pool[destination] = self._pool[source]
        slots = np.atleast_2d(step.slots)
        # The sequences of a step run in parallel, so none may see what another writes.
        self._pool.reshape(-1, 4)[slots] = -1
        checksums = []
        # An adapter changes what a token leaves behind, as if it were another token.
        adapted = step.token_ids + VOCAB_SIZE * (step.adapter_of_each_token + 1)
        tokens = np.stack([adapted, step.positions], axis=1)
        for sequence, (start, end) in enumerate(itertools.pairwise(step.query_starts.tolist())):
            checksum = self._past(step, sequence, slots[:, start:end])
            for token in tokens[start:end]:
                checksum = zlib.crc32(token, checksum)
                checksums.append(checksum)
            if self._states and step.state_slots[sequence, 1] != NO_STATE:
                self._states[step.state_slots[sequence, 1]] = checksum
        cached = self._pool.reshape(-1, 4)
        cached[slots, :2] = tokens
        cached[slots, 2] = np.arange(len(slots))[:, None]
        cached[slots, 3] = np.uint32(checksums).view(np.int32)
        rows = [_logits_after(checksums[row], int(step.token_ids[row])) for row in step.logit_rows]
        return HostLogits(np.array(rows, np.float32).reshape(-1, VOCAB_SIZE), VOCAB_SIZE)

    def _check_limits(self, step):
        capacity = self.capacity
        _require(len(step.token_ids) <= capacity.max_num_batched_tokens, "too many tokens")
        _require(len(step.context_lens) <= capacity.max_running, "too many sequences")
        _require(len(step.logit_rows) <= capacity.max_num_seqs, "too many rows")
        _require(len(set(step.slots.ravel().tolist())) == step.slots.size, "a slot is written twice")
        _require(step.context_lens.max() <= capacity.max_model_len, "too long a context")
        _require(step.token_ids.min() >= 0, "a placeholder is left")
        if self._states:
            users = Counter(slot for pair in step.state_slots.tolist() for slot in set(pair))
            _require(all(users[slot] == 1 for slot in step.state_slots[:, 1]), "a shared state is written")

    def _past(self, step, sequence, slots):
        """The checksum of the sequence's earlier tokens, on which all of its groups and its state must agree."""
        length = step.context_lens[sequence]
        computed = length - slots.shape[1]
        tables = step.block_tables[..., sequence, :].reshape(len(slots), -1)
        found = set() if computed else {0}
        for group, window in enumerate(self.capacity.windows):
            # As the kernels do, it reads from the start of the block in which the window starts.
            first = max(0, computed - (window or length) + 1) // BLOCK_SIZE * BLOCK_SIZE
            at = np.arange(first, length)
            places = tables[group, at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
            _require(places.min() >= 0, "a block that was given back is read")
            _require((places[computed - first :] == slots[group]).all(), "the slots are not the table's")
            if computed:
                seen = self._pool.reshape(-1, 4)[places[: computed - first]]
                oldest, newest = seen[[0, -1], 3].view(np.uint32).tolist()
                is_whole = zlib.crc32(seen[1:, :2].tobytes(), oldest) == newest
                is_in_place = (seen[:, 2] == group).all() and abs(seen[0, 1]) == first
                _require(is_whole and is_in_place, "a block holds something else")
                found.add(newest)
        if self._states:
            slot = step.state_slots[sequence, 0]
            found.add(0 if slot == NO_STATE else self._states[slot])
        _require(len(found) == 1, "the groups and the state do not tell of the same past")
        return found.pop()


class TimedDraftModel(DraftModel):
    """Steps take the time that `seconds` and `draft_seconds` give for their tokens, whatever the clock says."""

    def __init__(self, backend, seconds=lambda tokens: 1 + tokens / 100, draft_seconds=lambda tokens: 0.01):
        geometry = Geometry(1, 1, 1, 1, VOCAB_SIZE, MAX_LENGTH)
        super().__init__(DraftRunner(backend, geometry, VOCAB_SIZE, prefix_caching=True))
        self._seconds = seconds
        add = self.runner.times.add
        self.runner.times.add = lambda tokens, _: add(tokens, draft_seconds(tokens))

    def note_step(self, tokens, _):
        super().note_step(tokens, self._seconds(tokens))


class RunningAhead:
    """Makes a backend behave as a GPU's: it is given placeholders, and a step's logits last until the next."""

    runs_ahead = True

    def __init__(self, backend):
        self._backend = backend
        self.capacity, self.steps = backend.capacity, backend.steps
        self.encode_image = backend.encode_image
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
    windows=(None,),
    state_slots=0,
    backend=ToyBackend,
    runs_ahead=False,
    sampling_defaults=None,
    beside_streams=0,
    draft_model=None,
    takes_images=False,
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
        vision=Vision(1, 1, 8, (0, 0, 0), (1, 1, 1), 1, 1, 1, 1) if takes_images else None,
        tools={},
    )
    toy = backend(Capacity(MAX_LENGTH, batch_slots, budget, blocks, windows, state_slots, beside_streams))
    toy = RunningAhead(toy) if runs_ahead else toy
    options = EngineOptions(adapters=TOY_ADAPTERS, **options)
    engine = Engine(toy, Bundle(Path("toy"), manifest), options, draft_model)
    engine._grammars.compile = lambda grammar, real=engine._grammars.compile: (
        ToyMatcher() if grammar == TOY_GRAMMAR else real(grammar)
    )
    return engine, toy, Admission(manifest, toy.capacity)


def run_to_end(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events
