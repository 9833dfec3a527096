"""Finds where a JSON object ends, or breaks off, in text that arrives piece by piece."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple, Sequence

from ..reply_parser import partial_marker_length

CALL_START = '{"name"'

_ESCAPED_QUOTE = '\\"'
_SIGNIFICANT = r'\\["\\]|[{}\[\]":,;]'
_NOT_SPACE = re.compile(r"\S")


class Scan(NamedTuple):
    length: int
    """How much of the text is certain to belong to the object."""
    status: Literal["open", "closed", "broken"]


class ObjectScanner:
    """Tracks only brackets and strings, which is enough to keep a malformed call from swallowing the next.

    An object breaks off at one of `markers`, or at a bracket that JSON does not allow there. A marker may also
    stand in a string, so it counts there only if the string does not go on to end as JSON requires.
    """

    def __init__(self, markers: Sequence[str], is_inside: bool = False) -> None:
        self._markers = markers
        self._pattern = re.compile("|".join([*map(re.escape, markers), _SIGNIFICANT]))
        self._brackets = ["{"] if is_inside else []
        self._previous = ""
        self._in_string = False
        self._marker_in_string: int | None = None
        self._position = 0

    def scan(self, text: str, at_end: bool) -> Scan:
        """`text` is the last call's, with more at its end and without what was dropped."""
        undecided = (*self._markers, CALL_START, _ESCAPED_QUOTE)
        limit = len(text) - (0 if at_end else partial_marker_length(text, undecided))
        while (match := self._pattern.search(text, self._position)) and match.start() < limit:
            result = self._within_string(match, at_end) if self._in_string else self._outside_string(match)
            if result:
                return result
            self._position = match.end()
        self._position = max(self._position, limit)
        if self._marker_in_string is None:
            return Scan(self._position, "open")
        return Scan(self._marker_in_string, "broken" if at_end else "open")

    def drop(self, count: int) -> None:
        """Says that the caller has taken this many characters from the start of the text."""
        self._position -= count
        if self._marker_in_string is not None:
            self._marker_in_string -= count

    def _within_string(self, match: re.Match[str], at_end: bool) -> Scan | None:
        if match[0] == '"':
            if self._marker_in_string is not None:
                following = _NOT_SPACE.search(match.string, match.end())
                if following is None and not at_end:
                    return Scan(self._marker_in_string, "open")
                if following and following[0] not in ",:}]":
                    return Scan(self._marker_in_string, "broken")
            self._in_string, self._marker_in_string = False, None
        elif self._marker_in_string is None and match.string.startswith(
            (*self._markers, CALL_START), match.start()
        ):
            self._marker_in_string = match.start()
        return None

    def _outside_string(self, match: re.Match[str]) -> Scan | None:
        found, brackets = match[0], self._brackets
        in_place_of_key = found == "{" and brackets[-1:] == ["{"] and self._previous != ":"
        if found in self._markers or in_place_of_key or (found == "]" and "[" not in brackets):
            return Scan(match.start(), "broken")
        self._previous = found
        if found == '"':
            self._in_string = True
        elif found in ("{", "["):
            brackets.append(found)
        elif found in ("}", "]"):
            while brackets.pop() + found not in ("{}", "[]"):
                pass  # the model left an inner bracket open
        return None if brackets else Scan(match.end(), "closed")
