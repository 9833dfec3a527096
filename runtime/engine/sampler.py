"""Gathers the draws that one step's requests need, has the backend answer them, and reads the answers."""

from __future__ import annotations

import logging
import struct
from typing import TYPE_CHECKING, Callable

import numpy as np

from ..errors import DeviceError
from ..protocol import Job, TopLogprobs
from ..sampling.draws import (
    CANDIDATES,
    DRAW,
    EDIT,
    NO_TOKEN,
    SCORE,
    Draw,
    Drawn,
    Draws,
    keyed_uniforms,
    mask_bytes,
    random_key,
)
from ..sampling.host_draws import HostDraws
from ..sampling.penalties import TokenEdits, needs_edits
from ..util.logs import describe_fault
from .sequence import Sequence

if TYPE_CHECKING:
    from ..backends import Logits
    from ..grammar.matcher import GrammarMatcher

logger = logging.getLogger(__name__)

# Colder than this, dividing by the temperature could overflow, and the best token wins anyway.
_GREEDY_BELOW = 1e-5
_NOT_FINITE = "No token can be drawn: the logits are not finite."
_KEYED_DRAW = np.dtype([("draw", DRAW), ("key", "<u8")])
_KEYED_LAYOUT = struct.Struct("<" + "".join(DRAW[name].char for name in Draw._fields) + "Q")


def prepare(sequence: Sequence, token_count: int) -> None:
    """Packs the part of a sequence's draws that never changes, so that a step only joins bytes."""
    job = sequence.request.job
    draw = Draw(
        top_k=job.top_k,
        temperature=job.temperature if job.temperature >= _GREEDY_BELOW else 0,
        top_p=job.top_p,
        min_p=job.min_p,
        repetition_penalty=job.repetition_penalty,
        presence_penalty=job.presence_penalty,
        frequency_penalty=job.frequency_penalty,
        wants_logprob=job.logprobs is not None,
        top_count=min(job.logprobs or 0, token_count),
    )
    if job.beam_width:
        draw = draw._replace(kind=CANDIDATES, temperature=0, wants_logprob=True, top_count=job.beam_width)
    sequence.draw = _KEYED_LAYOUT.pack(*draw, random_key(job.seed, sequence.choice))
    if sequence.edits is None and needs_edits(job):
        sequence.edits = TokenEdits(job, token_count)


class DrawBatch:
    """One step's draws. Each method that adds a draw returns its index, which later finds its answer."""

    def __init__(self, token_count: int) -> None:
        self._token_count = token_count
        self._records: list[bytes] = []
        self._rows: list[int] = []
        self._positions: list[int] = []
        self._edits: dict[int, bytes | bytearray] = {}
        self._masks: dict[int, bytes] = {}
        self._draft_tokens: dict[int, int] = {}
        self._faults: dict[int, str] = {}
        self._wait: Callable[[], Drawn] | None = None

    def sample(self, sequence: Sequence, row: int, draft: list[int] | None = None) -> int:
        """The next token. Each draft token adds a draw after this one, for the token that would follow it."""
        index = self._add(sequence.draw, row, len(sequence.tokens), sequence.edits)
        try:
            if sequence.matcher:
                self._add_mask(index, sequence.matcher)
            if draft:
                self._sample_after(draft, sequence, row)
        except Exception as error:  # whatever it was, it must end this request only
            self._note_fault(index, error)
        return index

    def score(self, job: Job, row: int, token_id: int) -> int:
        top_count = min(job.logprobs or 0, self._token_count)
        draw = Draw(kind=SCORE, token_id=token_id, wants_logprob=True, top_count=top_count)
        return self._add(_KEYED_LAYOUT.pack(*draw, 0), row, 0, None)

    def candidates(self, beam: Sequence, row: int, may_stop: bool) -> int:
        edits, job = beam.edits, beam.request.job
        if not may_stop:
            edits = edits.copy() if edits else TokenEdits(job, self._token_count)
            edits.ban(job.stop_token_ids)
        return self._add(beam.draw, row, 0, edits)

    def start(self, logits: Logits) -> bool:
        """Returns whether the backend took the draws. If not, the host has answered them."""
        if not self._records:
            return True
        draws = self._pack()
        try:
            self._wait = logits.draw(draws)
        except DeviceError:
            raise
        except Exception as error:
            logger.error("Sampling failed for a batch, so each row is tried alone: %s", describe_fault(error))
            self._answer_one_by_one(HostDraws(draws, logits.row, self._token_count))
            return False
        return True

    def wait(self) -> Answers:
        drawn = self._wait() if self._wait else Drawn([], [], np.empty((0, 0), np.void))
        for index in self._faults:
            drawn.token_ids[index] = NO_TOKEN
        return Answers(drawn, self._faults)

    def _add(self, record: bytes, row: int, position: int, edits: TokenEdits | None) -> int:
        index = len(self._records)
        self._records.append(record)
        self._rows.append(row)
        self._positions.append(position)
        if edits:
            self._edits[index] = edits.records
        return index

    def _add_mask(self, index: int, matcher: GrammarMatcher) -> None:
        self._masks[index] = matcher.allowed_tokens()[: mask_bytes(self._token_count)]

    def _sample_after(self, draft: list[int], sequence: Sequence, row: int) -> None:
        edits, matcher = sequence.edits, sequence.matcher and sequence.matcher.copy()
        for offset, token_id in enumerate(draft, 1):
            if matcher:
                # A token that cannot be drawn ends the draft: nothing after it will be read.
                if not matcher.allows(token_id):
                    return
                matcher.advance(token_id)
            if edits:
                edits = edits.copy()
                edits.advance(token_id)
            index = self._add(sequence.draw, row + offset, len(sequence.tokens) + offset, edits)
            self._draft_tokens[index] = token_id
            if matcher:
                self._add_mask(index, matcher)

    def _pack(self) -> Draws:
        keyed = np.frombuffer(b"".join(self._records), _KEYED_DRAW)
        records = keyed["draw"].copy()
        records["row"] = self._rows
        if any(records["temperature"].tolist()):
            records["uniform"] = keyed_uniforms(keyed["key"], self._positions)
        if self._edits:
            counts = records["edit_count"]
            counts[list(self._edits)] = [len(edits) // EDIT.itemsize for edits in self._edits.values()]
            records["first_edit"] = counts.cumsum() - counts
        if self._masks:
            records["mask"][list(self._masks)] = range(len(self._masks))
        if self._draft_tokens:
            records["token_id"][list(self._draft_tokens)] = list(self._draft_tokens.values())
        most_ranked = max(records["top_count"].tolist())
        return Draws(records, b"".join(self._edits.values()), b"".join(self._masks.values()), most_ranked)

    def _answer_one_by_one(self, on_host: HostDraws) -> None:
        for index in range(len(self._records)):
            try:
                on_host.answer(index)
            except DeviceError:
                raise
            except Exception as error:
                self._note_fault(index, error)
        self._wait = lambda: on_host.drawn

    def _note_fault(self, index: int, error: Exception) -> None:
        logger.error("Sampling failed: %s", describe_fault(error))
        self._faults[index] = str(error)


class Answers:
    def __init__(self, drawn: Drawn, faults: dict[int, str]) -> None:
        self.logprobs = drawn.logprobs
        self.ranked = drawn.ranked
        self._token_ids = drawn.token_ids
        self._faults = faults

    def token_id(self, index: int) -> int:
        """Raises if the draw failed, so read this before the rest of its answer."""
        token_id = self._token_ids[index]
        if token_id == NO_TOKEN:
            raise ValueError(self._faults.get(index, _NOT_FINITE))
        return token_id

    def top(self, index: int, count: int | None) -> TopLogprobs | None:
        if not count:
            return None
        return [(token_id, logprob) for token_id, logprob, _ in self.ranked[index, :count].tolist()]
