"""Guesses that a sequence goes on as it did when its last tokens last appeared. vLLM calls this ngram."""

from __future__ import annotations

from array import array

from ..schedule import Schedule
from ..sequence import Sequence
from .speculation import Proposer

_MATCH_LENGTHS = (16, 8, 4, 2)
_TOKEN_BYTES = array("i").itemsize


class PromptLookup(Proposer):
    def propose(self, limits: dict[Sequence, int], schedule: Schedule) -> dict[Sequence, list[int]]:
        return {sequence: _draft(sequence, limit) for sequence, limit in limits.items()}


def _draft(sequence: Sequence, limit: int) -> list[int]:
    tokens = sequence.tokens
    # The token behind a placeholder is guessed too, and left out of the draft.
    unknown = int(tokens[-1] < 0)
    known = len(tokens) - unknown
    # The tokens are mirrored as bytes, which Python searches at memory speed.
    seen = sequence.draft_state = sequence.draft_state or bytearray()
    seen += array("i", tokens[len(seen) // _TOKEN_BYTES : known])
    for length in _MATCH_LENGTHS:
        start = _earlier_match(seen, length) if length < known else None
        if start is not None:
            # A wrong guess costs time, so a short match earns only a short draft.
            count = min(limit, length - 1 - unknown)
            first = start + length + unknown
            return tokens[first : min(first + count, known)]
    return []


def _earlier_match(seen: bytearray, length: int) -> int | None:
    tail = seen[-length * _TOKEN_BYTES :]
    at = seen.rfind(tail, 0, -_TOKEN_BYTES)
    while at > 0 and at % _TOKEN_BYTES:
        at = seen.rfind(tail, 0, at + len(tail) - 1)
    return at // _TOKEN_BYTES if at >= 0 else None
