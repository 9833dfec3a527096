"""The tokens whose scores a request changes, kept as the bytes that a draw takes.

They are sent whole with every draw, so a backend keeps no state that a fork, a preemption or a failed step could
leave stale. That costs 12 bytes for each distinct token of a context, where attention reads kilobytes.
"""

from __future__ import annotations

import copy
import math
import struct
from typing import Iterable

from ..protocol import Job
from .draws import UNSEEN

_EDIT = struct.Struct("<ifi")


def needs_edits(job: Job) -> bool:
    return bool(job.logit_bias or job.min_tokens) or _has_penalties(job)


def _has_penalties(job: Job) -> bool:
    return bool(job.presence_penalty or job.frequency_penalty or job.repetition_penalty != 1)


class TokenEdits:
    """Follows one sequence. `records` holds its edits, of type `draws.EDIT`."""

    def __init__(self, job: Job, token_count: int) -> None:
        self._job = job
        self._token_count = token_count
        self._counts_tokens = _has_penalties(job)
        self._generated = 0

        in_prompt = set(job.prompt) if job.repetition_penalty != 1 else set()
        # A prompt may hold ids of the embedding's padding, which are never drawn.
        tokens = [token for token in in_prompt.union(job.logit_bias) if token < token_count]
        edits = [
            _EDIT.pack(token, job.logit_bias.get(token, 0), 0 if token in in_prompt else UNSEEN)
            for token in tokens
        ]
        self.records = bytearray().join(edits)
        self._offsets = dict(zip(tokens, range(0, len(self.records), _EDIT.size)))
        if job.min_tokens:
            self.ban(job.stop_token_ids)

    def copy(self) -> TokenEdits:
        twin = copy.copy(self)
        twin.records, twin._offsets = self.records.copy(), self._offsets.copy()
        return twin

    def advance(self, token_id: int) -> None:
        if self._counts_tokens and token_id < self._token_count:
            offset = self._offset_of(token_id)
            _, bias, count = _EDIT.unpack_from(self.records, offset)
            _EDIT.pack_into(self.records, offset, token_id, bias, max(count, 0) + 1)
        self._generated += 1
        if self._generated == self._job.min_tokens:
            for token in self._job.stop_token_ids:
                self._set_bias(token, self._job.logit_bias.get(token, 0))

    def ban(self, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            self._set_bias(token, -math.inf)

    def _set_bias(self, token_id: int, bias: float) -> None:
        if token_id < self._token_count:
            offset = self._offset_of(token_id)
            _, _, count = _EDIT.unpack_from(self.records, offset)
            _EDIT.pack_into(self.records, offset, token_id, bias, count)

    def _offset_of(self, token_id: int) -> int:
        offset = self._offsets.setdefault(token_id, len(self.records))
        if offset == len(self.records):
            self.records += _EDIT.pack(token_id, 0, UNSEEN)
        return offset
