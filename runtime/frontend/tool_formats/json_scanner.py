"""Finds where a JSON object ends, in text that arrives piece by piece."""

from __future__ import annotations

import re

_SIGNIFICANT = re.compile(r'[{}\[\]"\\]')


class ObjectScanner:
    """Tracks only brackets and strings. It does not check that the JSON is valid."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = False
        self._skip = 0

    def find_end(self, piece: str) -> int | None:
        """The index just after the object, if it ends in this piece."""
        position = self._skip
        while match := _SIGNIFICANT.search(piece, position):
            position = match.end()
            character = match[0]
            if character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                position += character == "\\"
            elif character != "\\":
                self._depth += 1 if character in "{[" else -1
                if self._depth == 0:
                    return position
        self._skip = max(0, position - len(piece))
        return None
