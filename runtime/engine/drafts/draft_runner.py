"""Runs a draft model, whose KV cache follows the sequences that it guesses for.

A sequence's *shadow* holds its tokens in that cache. A shadow is made only when its sequence first gets a draft, and
catches up only before a draft, so the draft model costs nothing while drafts do not pay. Guesses are computed by a
*scout*, which borrows the shadow's blocks and commits nothing.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np

from ...backends import Backend
from ...bundle.manifest import Geometry, blocks_for
from ...protocol import Job
from ...sampling.draws import DRAW, NO_TOKEN, Draw, Draws
from ..packing import pack
from ..recurrent_cache import cache_manager
from ..schedule import Schedule
from ..sequence import Request, Sequence
from .step_times import StepTimes


class Guess(NamedTuple):
    token_id: int
    confidence: float
    """Its probability, to the draft model."""


class DraftRunner:
    """Call `first_guesses`, then `next_guesses` any number of times, and then `end_round`."""

    def __init__(self, backend: Backend, geometry: Geometry, token_count: int, prefix_caching: bool) -> None:
        """`token_count` is that of the model that the guesses are for."""
        capacity = backend.capacity
        self.backend = backend
        self.times = StepTimes()
        self.cache = cache_manager(capacity, prefix_caching)
        # Past its short length, a model would have to compute all of a sequence again.
        self.max_length = min(capacity.max_model_len, geometry.short_length or capacity.max_model_len)
        self._step_tokens = capacity.prompt_tokens_beside_streams or capacity.max_num_batched_tokens
        self._vocab_size = geometry.vocab_size
        self._token_count = token_count
        self._shadows: dict[Sequence, Sequence] = {}
        self._scouts: dict[Sequence, Sequence] = {}

    def seconds_to_catch_up(self, sequence: Sequence) -> float:
        shadow = self._shadows.get(sequence)
        behind = len(sequence.tokens) - (shadow.computed if shadow else 0)
        full_steps, rest = divmod(behind, self._step_tokens)
        return full_steps * self.times.seconds(self._step_tokens) + self.times.seconds(rest)

    def first_guesses(self, sequences: list[Sequence]) -> dict[Sequence, Guess]:
        """One step, so that a long prompt stalls nobody. Those that are still behind after it get no guess."""
        schedule = Schedule(self._step_tokens)
        shadows = {sequence: shadow for sequence in sequences if (shadow := self._shadow_of(sequence))}
        for sequence, shadow in sorted(shadows.items(), key=lambda pair: pair[1].pending):
            count = min(self.cache.longest_chunk(shadow), schedule.budget)
            if not self.cache.can_allocate([(shadow, count)]):
                self.release(sequence)
            elif count > 0:
                schedule.block_copies += self.cache.allocate(shadow, count)
                schedule.chunks.append((shadow, count))
                schedule.budget -= count
        guesses = self._run(schedule)
        for shadow, count in schedule.chunks:
            self.cache.commit(shadow, count)
        return {sequence: guesses[shadow] for sequence, shadow in shadows.items() if shadow in guesses}

    def next_guesses(self, latest: dict[Sequence, int], most: int) -> dict[Sequence, Guess]:
        """What follows the latest guess of each, where there is room. No draft will be longer than `most`."""
        schedule = Schedule()
        groups = len(self.backend.capacity.windows)
        for sequence, token_id in latest.items():
            shadow = self._shadows[sequence]
            scout = self._scouts.get(sequence) or self._send_scout(sequence, most - 1)
            if scout and scout.computed < scout.request.max_length:
                scout.tokens.append(token_id)
                scout.blocks = shadow.blocks[: blocks_for(len(scout.tokens)) * groups]
                schedule.chunks.append((scout, 1))
        guesses = self._run(schedule)
        for scout, _ in schedule.chunks:
            scout.computed += 1
            scout.state = scout.next_state
        return {sequence: guesses[scout] for sequence, scout in self._scouts.items() if scout in guesses}

    def end_round(self) -> None:
        for sequence in self._scouts:
            self.cache.end_draft(self._shadows[sequence])
        self._scouts.clear()

    def time_a_step(self) -> None:
        sequence = Request(Job(0, [0])).sequences[0]
        self.first_guesses([sequence])
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self._scouts.pop(sequence, None)
        if shadow := self._shadows.pop(sequence, None):
            self.cache.release(shadow)

    def release_stopped(self) -> None:
        """The shadows of sequences that have finished or been preempted."""
        for sequence in [sequence for sequence in self._shadows if not sequence.blocks]:
            self.release(sequence)

    def release_all(self) -> None:
        for sequence in list(self._shadows):
            self.release(sequence)

    def _shadow_of(self, sequence: Sequence) -> Sequence | None:
        if shadow := self._shadows.get(sequence):
            shadow.tokens += self._readable(sequence.tokens[len(shadow.tokens) :])
            return shadow
        if len(self._shadows) >= self.backend.capacity.max_running:
            return None
        job = sequence.request.job
        request = Request(Job(job.id, self._readable(sequence.tokens), cache_salt=job.cache_salt))
        shadow = request.sequences[0]
        prefix = self.cache.cached_prefix(shadow)
        if not self.cache.can_start(request, prefix):
            return None
        self.cache.start(shadow, prefix)
        self._shadows[sequence] = shadow
        return shadow

    def _readable(self, tokens: list[int]) -> list[int]:
        """The draft model may lack a few of the added tokens."""
        return [token_id if token_id < self._vocab_size else 0 for token_id in tokens]

    def _send_scout(self, sequence: Sequence, tokens: int) -> Sequence | None:
        shadow = self._shadows[sequence]
        tokens = min(tokens, self.cache.longest_draft(shadow), self.max_length - shadow.computed)
        if tokens < 1:
            return None
        self.cache.allocate_draft(shadow, tokens - 1)  # copies nothing, since shadows share only full blocks
        scout = self._scouts[sequence] = Request(Job(0, shadow.tokens, max_tokens=tokens)).sequences[0]
        scout.computed, scout.state, scout.next_state = shadow.computed, shadow.state, shadow.next_state
        return scout

    def _run(self, schedule: Schedule) -> dict[Sequence, Guess]:
        if not schedule.chunks:
            return {}
        began = time.monotonic()
        schedule.assign_rows()
        step = pack(schedule, self.backend.capacity)
        logits = self.backend.run(step)
        if not schedule.rows:
            if not self.backend.runs_ahead:
                self.times.add(len(step.token_ids), time.monotonic() - began)
            return {}
        draws = [Draw(row=rows.start, wants_logprob=True) for rows in schedule.rows.values()]
        drawn = logits.draw(Draws(np.array(draws, DRAW)))()
        self.times.add(len(step.token_ids), time.monotonic() - began)
        return {
            sequence: Guess(token_id, math.exp(logprob))
            for sequence, token_id, logprob in zip(schedule.rows, drawn.token_ids, drawn.logprobs)
            if token_id != NO_TOKEN and token_id < self._token_count
        }
