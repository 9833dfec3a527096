"""Beam search, with the scoring and the stopping rule of transformers' default."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..protocol import FinishReason, Job, Token, TopLogprobs
from .sampler import Answers, DrawBatch
from .scheduler import Scheduler
from .sequence import Sequence


class _Link(NamedTuple):
    """A beam's last token. Beams share the links before it."""

    score: float
    token_id: int
    logprob: float
    top: TopLogprobs | None
    previous: _Link | None


class _Asked(NamedTuple):
    """Where a beam's answers are."""

    candidates: list[int]
    top: int | None


class BeamSearch:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._asked: dict[Sequence, _Asked] = {}
        self._ends: dict[Sequence, _Link] = {}
        self._finished: list[tuple[float, _Link, FinishReason]] = []

    def ask(self, batch: DrawBatch, beam: Sequence, row: int) -> None:
        """Each beam offers enough to fill the search alone, even if all of its best tokens are stop tokens."""
        job = self._job
        candidates = [batch.candidates(beam, row, may_stop=True)]
        if job.stop_token_ids:
            candidates.append(batch.candidates(beam, row, may_stop=False))
        self._asked[beam] = _Asked(candidates, batch.score(job, row, token_id=0) if job.logprobs else None)

    def advance(self, answers: Answers, scheduler: Scheduler) -> bool:
        """Returns whether the search goes on."""
        job = self._job
        beams = list(self._asked)
        length = beams[0].generated + 1
        divisor = length**job.length_penalty
        candidates = [(link, beam) for beam in beams for link in self._continuations(answers, beam)]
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
        self._replace_beams(beams, going_on, scheduler)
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

    def _continuations(self, answers: Answers, beam: Sequence) -> list[_Link]:
        asked, end = self._asked.pop(beam), self._ends.get(beam)
        top = None if asked.top is None else answers.top(asked.top, self._job.logprobs)
        so_far = np.float32(end.score if end else 0)
        links: dict[int, _Link] = {}
        for index in asked.candidates:
            answers.token_id(index)
            for token_id, logprob, score in answers.ranked[index, : self._job.beam_width].tolist():
                links.setdefault(
                    token_id, _Link(float(so_far + np.float32(score)), token_id, logprob, top, end)
                )
        return list(links.values())

    def _replace_beams(
        self, old: list[Sequence], chosen: list[tuple[_Link, Sequence]], scheduler: Scheduler
    ) -> None:
        self._ends = {}
        for link, parent in chosen:
            beam = scheduler.fork(parent, choice=0) if parent in self._ends else parent
            self._ends[beam] = link
        for beam, link in self._ends.items():
            beam.append(link.token_id)
        for beam in old:
            if beam not in self._ends:
                scheduler.finish(beam)
