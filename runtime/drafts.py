"""Prompt lookup: guesses that a sequence goes on as it did when its last tokens last appeared."""

from __future__ import annotations

from array import array

_MATCH_LENGTHS = (16, 8, 4, 2)
_TOKEN_BYTES = array("i").itemsize


class Lookup:
    """Follows one sequence. Its tokens are mirrored as bytes, which Python searches at memory speed."""

    def __init__(self) -> None:
        self._seen = bytearray()

    def draft(self, tokens: list[int], limit: int) -> list[int]:
        self._seen += array("i", tokens[len(self._seen) // _TOKEN_BYTES :])
        for length in _MATCH_LENGTHS:
            start = self._earlier_match(length) if length < len(tokens) else None
            if start is not None:
                # A wrong guess costs time, so a short match earns only a short draft.
                return tokens[start + length : start + length + min(limit, length - 1)]
        return []

    def _earlier_match(self, length: int) -> int | None:
        tail = self._seen[-length * _TOKEN_BYTES :]
        at = self._seen.rfind(tail, 0, -_TOKEN_BYTES)
        while at > 0 and at % _TOKEN_BYTES:
            at = self._seen.rfind(tail, 0, at + len(tail) - 1)
        return at // _TOKEN_BYTES if at >= 0 else None
