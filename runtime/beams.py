"""Beam search, with the scoring and the stopping rule of transformers' default."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .logprobs import best_ids, logprobs_of, top_logprobs
from .messages import FinishReason, Job, Token, TopLogprobs
from .penalties import penalised
from .scheduler import Scheduler
from .sequence import Sequence

if TYPE_CHECKING:
    from .backends import Logits


class _Link(NamedTuple):
    """A beam's last token. Beams share the links before it."""

    score: float
    token_id: int
    logprob: float
    top: TopLogprobs | None
    previous: _Link | None


class BeamSearch:
    def __init__(self, job: Job, token_count: int) -> None:
        self._job = job
        self._token_count = token_count
        self._ends: dict[Sequence, _Link] = {}
        self._finished: list[tuple[float, _Link, FinishReason]] = []

    def advance(self, logits: Logits, beams: list[tuple[Sequence, int]], scheduler: Scheduler) -> bool:
        """Takes each beam with its row of logits. Returns whether the search goes on."""
        job = self._job
        length = beams[0][0].generated + 1
        divisor = length**job.length_penalty
        candidates = [(link, beam) for beam, row in beams for link in self._continuations(logits, beam, row)]
        candidates.sort(key=lambda candidate: -candidate[0].score)

        going_on = []
        for rank, (link, beam) in enumerate(candidates):
            stops = link.token_id in beam.request.stop_token_ids
            if not stops and length < job.max_tokens:
                going_on.append((link, beam))
            elif rank < job.beam_width:
                self._finished.append((link.score / divisor, link, "stop" if stops else "length"))
        self._finished.sort(key=lambda finished: -finished[0])
        del self._finished[job.beam_width :], going_on[job.beam_width :]

        if not going_on:
            return False
        if len(self._finished) == job.beam_width and going_on[0][0].score / divisor <= self._finished[-1][0]:
            return False
        self._replace_beams([beam for beam, _ in beams], going_on, scheduler)
        return True

    def results(self) -> list[Token]:
        """The best `n` beams, each as a choice."""
        tokens: list[Token] = []
        for choice, (_, last, reason) in enumerate(self._finished[: self._job.n]):
            backwards = []
            link: _Link | None = last
            while link:
                backwards.append(Token(self._job.id, choice, link.token_id, link.logprob, None, link.top))
                link = link.previous
            backwards[0].finish_reason = reason
            tokens += reversed(backwards)
        return tokens

    def _continuations(self, logits: Logits, beam: Sequence, row: int) -> list[_Link]:
        job = self._job
        end = self._ends.get(beam)
        logprobs = logprobs_of(logits.row(row))
        scores = penalised(logprobs, beam)[: self._token_count] + np.float32(end.score if end else 0)
        top = top_logprobs(logprobs[: self._token_count], job.logprobs)
        # Enough for this beam alone to fill the search, even if every stop token is among its best.
        best = best_ids(scores, job.beam_width + len(job.stop_token_ids))
        return [_Link(float(scores[token]), int(token), float(logprobs[token]), top, end) for token in best]

    def _replace_beams(
        self, old: list[Sequence], chosen: list[tuple[_Link, Sequence]], scheduler: Scheduler
    ) -> None:
        self._ends = {}
        for link, parent in chosen:
            beam = scheduler.fork(parent, choice=0) if parent in self._ends else parent
            self._ends[beam] = link
        for beam, link in self._ends.items():
            beam.tokens.append(link.token_id)
        for beam in old:
            if beam not in self._ends:
                scheduler.finish(beam)
