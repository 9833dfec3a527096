"""Picks each due sequence's next token: where the logits are if it can, on the host if it must."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from .draws import DRAW, NO_TOKEN, draw_token, keyed_uniforms, log_total
from .messages import Job
from .sequence import Sequence

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .backends import Logits

logger = logging.getLogger(__name__)

# Colder than this, dividing by the temperature could overflow, and the best token wins anyway.
_GREEDY_BELOW = 1e-5
# JSON has no infinity; OpenAI reports impossible tokens this way.
_LOWEST_LOGPROB = -9999.0


@dataclass
class Picks:
    token_ids: list[int]
    logprobs: list[float]
    top: dict[int, list[tuple[int, float]]] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)


class Sampler:
    def __init__(self, token_count: int) -> None:
        self._token_count = token_count
        # Packed once per job, so that a step only joins bytes.
        self._draws: dict[int, bytes] = {}
        self._needs_host: set[int] = set()

    def add(self, job: Job) -> None:
        temperature = job.temperature if job.temperature >= _GREEDY_BELOW else 0
        draw = (0, job.top_k, temperature, job.top_p, job.min_p, 0, job.logprobs is not None)
        self._draws[job.id] = np.array(draw, DRAW).tobytes()
        if job.logprobs or job.min_tokens or _reshapes_logits(job):
            self._needs_host.add(job.id)

    def remove(self, job: Job) -> None:
        del self._draws[job.id]
        self._needs_host.discard(job.id)

    def sample(self, logits: Logits, sequences: list[Sequence], rows: list[int]) -> Picks:
        jobs = [sequence.request.job for sequence in sequences]
        draws = np.frombuffer(bytearray().join([self._draws[job.id] for job in jobs]), DRAW)
        draws["row"] = rows
        if draws["temperature"].any():
            draws["uniform"] = keyed_uniforms(
                np.array([job.seed for job in jobs], np.uint64),
                [sequence.choice for sequence in sequences],
                [sequence.computed for sequence in sequences],
            )

        on_host = self._host_indices(sequences) if self._needs_host else []
        in_place = np.delete(np.arange(len(draws)), on_host) if on_host else slice(None)
        token_ids = np.zeros(len(draws), np.int32)
        logprobs = np.zeros(len(draws), np.float32)
        if len(on_host) < len(draws):
            token_ids[in_place], logprobs[in_place] = logits.draw(draws[in_place])

        picks = Picks(token_ids.tolist(), logprobs.tolist())
        for index in on_host:
            row = logits.row(rows[index])
            try:
                self._pick_on_host(row, sequences[index], draws[index], picks, index)
            except Exception as error:  # whatever it was, it must end this request only
                logger.exception("Sampling failed")
                picks.faults[index] = f"Sampling failed: {error}"
        if NO_TOKEN in picks.token_ids:
            for index in np.flatnonzero(np.array(picks.token_ids) == NO_TOKEN):
                picks.faults[int(index)] = "No token can be drawn: the logits are not finite."
        return picks

    def _host_indices(self, sequences: list[Sequence]) -> list[int]:
        def needs_host_now(sequence: Sequence) -> bool:
            job = sequence.request.job
            return bool(job.logprobs) or sequence.generated < job.min_tokens or _reshapes_logits(job)

        return [
            index
            for index, sequence in enumerate(sequences)
            if sequence.request.job.id in self._needs_host and needs_host_now(sequence)
        ]

    def _pick_on_host(
        self, row: NDArray[np.float32], sequence: Sequence, draw: np.void, picks: Picks, index: int
    ) -> None:
        wanted = sequence.request.job.logprobs
        token = picks.token_ids[index] = draw_token(_reshaped(row, sequence)[: self._token_count], draw)
        if wanted is None or token == NO_TOKEN:
            return
        # Logprobs are the model's own, before penalties and temperature.
        logprobs = np.maximum(row[: self._token_count] - np.float32(log_total(row)), _LOWEST_LOGPROB)
        picks.logprobs[index] = float(logprobs[token])
        if wanted:
            picks.top[index] = top_logprobs(logprobs, wanted)


def top_logprobs(logprobs: NDArray[np.float32], count: int) -> list[tuple[int, float]]:
    count = min(count, len(logprobs))
    best = np.sort(np.argpartition(logprobs, -count)[-count:])
    ranked = best[np.argsort(-logprobs[best], kind="stable")]
    return list(zip(ranked.tolist(), logprobs[ranked].tolist()))


def _reshapes_logits(job: Job) -> bool:
    return bool(
        job.logit_bias or job.presence_penalty or job.frequency_penalty or job.repetition_penalty != 1
    )


def _reshaped(row: NDArray[np.float32], sequence: Sequence) -> NDArray[np.float32]:
    job = sequence.request.job
    logits = row.copy()
    if job.logit_bias:
        logits[list(job.logit_bias)] += np.array(list(job.logit_bias.values()), np.float32)
    if job.repetition_penalty != 1:
        seen = np.unique(sequence.tokens)
        penalty = np.float32(job.repetition_penalty)
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if (job.presence_penalty or job.frequency_penalty) and sequence.generated:
        produced, counts = np.unique(sequence.tokens[len(job.prompt) :], return_counts=True)
        logits[produced] -= (job.presence_penalty + job.frequency_penalty * counts).astype(np.float32)
    if sequence.generated < job.min_tokens:
        logits[job.stop_token_ids] = -np.inf
    return logits
