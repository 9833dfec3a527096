"""Measures a JSON body as it arrives. Parsing blocks the event loop, so a costly body is refused unparsed."""

from __future__ import annotations

import itertools

from ..monitoring.reports import RefusalReason

MAX_BYTES = 32 << 20
MAX_DEPTH = 128
MAX_VALUES = 1 << 20
MAX_STRUCTURES = 1 << 16
"""Objects, arrays and keys, which cost far more than plain values do."""

_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(_DEPTH_CHANGE))
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_TOO_MANY_DIGITS = b"0" * 400  # parsing an integer takes time quadratic in its digits


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: RefusalReason) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Refusal(413, f"The body is larger than {MAX_BYTES >> 20} MB. Send less.", "body_too_large")


class BodyMeter:
    def __init__(self) -> None:
        self.size = 0
        self._depth = 0
        self._values = 0
        self._structures = 0
        self._in_string = False
        self._open_escape = b""

    def feed(self, piece: bytes) -> None:
        self.size += len(piece)
        check_size(self.size)
        if b"\0" in piece:  # probably UTF-16, which Python's parser accepts but this meter cannot measure
            raise Refusal(400, "The body is not JSON in UTF-8: it holds a NUL byte.", "invalid_json")
        syntax = self._outside_strings(piece)

        brackets = syntax.translate(None, _ALL_BUT_BRACKETS)
        depths = list(itertools.accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=self._depth))
        self._depth = depths[-1]
        self._values += syntax.count(b",")
        self._structures += brackets.count(b"[") + brackets.count(b"{") + syntax.count(b":")
        if min(depths) < 0:
            raise Refusal(400, "The body is not valid JSON: it closes more than it opens.", "invalid_json")
        if max(depths) > MAX_DEPTH:
            raise _too_complex(f"is nested more than {MAX_DEPTH} deep")
        if self._values >= MAX_VALUES:
            raise _too_complex(f"has more than {MAX_VALUES} values")
        if self._structures > MAX_STRUCTURES:
            raise _too_complex(f"has more than {MAX_STRUCTURES} objects, arrays and keys")
        if _TOO_MANY_DIGITS in syntax.translate(_DIGITS_TO_ZERO):
            raise _too_complex(f"has a number of {len(_TOO_MANY_DIGITS)} digits or more")

    def _outside_strings(self, piece: bytes) -> bytes:
        """`piece` without its JSON strings. A string or an escape may continue from the last piece."""
        text = (self._open_escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        outside = parts[self._in_string :: 2]
        self._in_string ^= len(parts) % 2 == 0
        return b"".join(outside)


def _too_complex(reason: str) -> Refusal:
    return Refusal(400, f"The body {reason}. Send a simpler one.", "body_too_complex")
