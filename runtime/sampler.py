"""Picks each due sequence's next token: where the logits are if it can, on the host if it must."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from .draws import DRAW, NO_TOKEN, draw_token, keyed_uniforms, random_key
from .errors import DeviceError
from .logprobs import NOT_FINITE, logprobs_of, top_logprobs
from .logs import describe_fault
from .messages import Job, TopLogprobs
from .penalties import has_penalties, penalised
from .sequence import Sequence

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .backends import Logits

logger = logging.getLogger(__name__)

# Colder than this, dividing by the temperature could overflow, and the best token wins anyway.
_GREEDY_BELOW = 1e-5
_KEYED_DRAW = np.dtype([("draw", DRAW), ("key", "<u8")])


@dataclass
class Picks:
    token_ids: list[int]
    logprobs: list[float]
    top: dict[Sequence, TopLogprobs | None] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)


class Sampler:
    def __init__(self, token_count: int) -> None:
        self._token_count = token_count
        self._needs_host: set[int] = set()

    def add(self, sequence: Sequence) -> None:
        """Packs what never changes, so that a step only joins bytes."""
        job = sequence.request.job
        temperature = job.temperature if job.temperature >= _GREEDY_BELOW else 0
        draw = (0, job.top_k, temperature, job.top_p, job.min_p, 0, job.logprobs is not None)
        sequence.draw = np.array((draw, random_key(job.seed, sequence.choice)), _KEYED_DRAW).tobytes()
        if job.min_tokens or _always_needs_host(job):
            self._needs_host.add(job.id)

    def remove(self, job: Job) -> None:
        self._needs_host.discard(job.id)

    def sample(self, logits: Logits, sequences: list[Sequence], rows: list[int]) -> Picks:
        draws = self._pack(sequences, rows)
        on_host = self._host_indices(sequences) if self._needs_host else []
        try:
            token_ids, logprobs = _draw_except(logits, draws, on_host)
        except DeviceError:
            raise
        except Exception as error:
            logger.error("Sampling failed for a batch, so each row is tried alone: %s", describe_fault(error))
            on_host = list(range(len(draws)))
            token_ids, logprobs = _draw_except(logits, draws, on_host)

        picks = Picks(token_ids.tolist(), logprobs.tolist())
        for index in on_host:
            try:
                self._pick_on_host(logits.row(rows[index]), sequences[index], draws[index], picks, index)
            except DeviceError:
                raise
            except Exception as error:  # whatever it was, it must end this request only
                logger.error("Sampling failed: %s", describe_fault(error))
                picks.faults[index] = f"Sampling failed: {error}"
        if NO_TOKEN in picks.token_ids:
            for index in np.flatnonzero(np.array(picks.token_ids) == NO_TOKEN):
                picks.faults[int(index)] = NOT_FINITE
        return picks

    def _pack(self, sequences: list[Sequence], rows: list[int]) -> NDArray[np.void]:
        keyed = np.frombuffer(b"".join([sequence.draw for sequence in sequences]), _KEYED_DRAW)
        draws = keyed["draw"].copy()
        draws["row"] = rows
        if any(draws["temperature"].tolist()):
            draws["uniform"] = keyed_uniforms(keyed["key"], [sequence.computed for sequence in sequences])
        return draws

    def _host_indices(self, sequences: list[Sequence]) -> list[int]:
        def needs_host_now(sequence: Sequence) -> bool:
            job = sequence.request.job
            return sequence.generated < job.min_tokens or _always_needs_host(job)

        return [
            index
            for index, sequence in enumerate(sequences)
            if sequence.request.job.id in self._needs_host and needs_host_now(sequence)
        ]

    def _pick_on_host(
        self, row: NDArray[np.float32], sequence: Sequence, draw: np.void, picks: Picks, index: int
    ) -> None:
        scores = penalised(row, sequence)[: self._token_count]
        if sequence.guide:
            sequence.guide.forbid(scores)
        token = picks.token_ids[index] = draw_token(scores, draw)
        if token == NO_TOKEN:
            return
        if sequence.guide:
            sequence.guide.advance(token)
        wanted = sequence.request.job.logprobs
        if wanted is not None:
            logprobs = logprobs_of(row)[: self._token_count]
            picks.logprobs[index] = float(logprobs[token])
            picks.top[sequence] = top_logprobs(logprobs, wanted)


def _draw_except(
    logits: Logits, draws: NDArray[np.void], left_out: list[int]
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    if not left_out:
        return logits.draw(draws)
    token_ids, logprobs = np.zeros(len(draws), np.int32), np.zeros(len(draws), np.float32)
    others = np.delete(np.arange(len(draws)), left_out)
    if len(others):
        token_ids[others], logprobs[others] = logits.draw(draws[others])
    return token_ids, logprobs


def _always_needs_host(job: Job) -> bool:
    return bool(job.logprobs or job.grammar) or has_penalties(job)
