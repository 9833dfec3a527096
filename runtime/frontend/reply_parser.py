"""Splits a chat reply into reasoning and content. The parsers in tool_formats/ extend it to find calls."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Callable, Collection, Mapping, Sequence

from .deltas import ContentDelta, Part, ReasoningDelta
from .markup import THINK_TAGS, ReasoningMarkers
from .request import JsonSchema

State = Callable[[], bool]


@dataclass(frozen=True)
class Expectation:
    """What the replies to one request may contain."""

    reasoning: ReasoningMarkers = THINK_TAGS
    may_think: bool = True
    """False if the prompt has closed the reasoning, or begun the answer."""
    is_thinking: bool = False
    """True if the prompt has opened it."""
    continues_thought: bool = False
    """The prompt has some of the reasoning too, so whitespace at the reply's start is part of it."""
    answer_so_far: str = ""
    """What the prompt has of the answer, which may end in the middle of a call."""
    tool_names: Collection[str] = ()
    parameters: Mapping[str, JsonSchema] = field(default_factory=dict)
    """Each tool's schema, for formats in which an argument's text does not show its type."""
    strict_tools: Collection[str] = ()
    only_calls: bool = False
    """A grammar forces calls. Any other text is then the start of a call that was cut off, and is dropped."""
    parallel_calls: bool = True


class ReplyParser:
    """A state machine over streamed text. Its output is the same wherever the text is cut into pieces.

    A state is a method that consumes what it can of `_unread`. It returns True to run the current state
    again at once, or False to wait for more text.
    """

    def __init__(self, expected: Expectation) -> None:
        self._expected = expected
        self.reasoning_length = 0
        """How many characters at the start of the reply are reasoning, with its markers."""
        self._fed_length = 0
        self._unread = ""
        self._at_end = False
        self._parts: list[Part] = []
        self._state: State = self._start if expected.may_think else self._answer
        if expected.is_thinking:
            self._state = (
                self._reasoning if expected.continues_thought else self._after_whitespace(self._reasoning)
            )

    @property
    def made_calls(self) -> bool:
        """Whether the reply has a whole call, and did not end in the middle of another."""
        return False

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._unread += text
        self._fed_length += len(text)
        self._at_end = is_last
        self._parts = []
        while self._state():
            pass
        return self._parts

    def _start(self) -> bool:
        marker = self._expected.reasoning.start
        if self._unread.lstrip().startswith(marker):
            self._take_through(marker)
            self._extend_reasoning()
            return self._switch_to(self._after_whitespace(self._reasoning))
        if self._could_become(marker):
            return False
        return self._switch_to(self._answer)

    def _reasoning(self) -> bool:
        marker = self._expected.reasoning.end
        text, ended = self._take_before(marker)
        self._add_text(ReasoningDelta, text)
        if ended:
            self._take_through(marker)
        self._extend_reasoning()
        return bool(ended) and self._switch_to(self._after_whitespace(self._answer))

    def _extend_reasoning(self) -> None:
        """Counts all that has been read as reasoning."""
        self.reasoning_length = self._fed_length - len(self._unread)

    def _answer(self) -> bool:
        """The state after any reasoning."""
        self._add_content(self._take(len(self._unread)))
        return False

    def _after_whitespace(self, state: State) -> State:
        def skip() -> bool:
            self._unread = self._unread.lstrip()
            return bool(self._unread) and self._switch_to(state)

        return skip

    def _switch_to(self, state: State) -> bool:
        self._state = state
        return True

    def _add_content(self, text: str) -> None:
        if not self._expected.only_calls:
            self._add_text(ContentDelta, text)

    def _add_text(self, kind: type[ContentDelta | ReasoningDelta], text: str) -> None:
        if self._parts and isinstance(self._parts[-1], kind):
            self._parts[-1].text += text
        elif text:
            self._parts.append(kind(text))

    def _could_become(self, marker: str) -> bool:
        return not self._at_end and marker.startswith(self._unread.lstrip())

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken

    def _take_through(self, marker: str) -> str:
        return self._take(self._unread.index(marker) + len(marker))

    def _take_before(self, *markers: str) -> tuple[str, str | None]:
        """The text that is certain to come before the first of `markers`, and that marker if it has arrived.

        Whitespace before the marker is left unread, and so is an ending that could be a marker's start.
        """
        arrived = [marker for marker in markers if marker in self._unread]
        found = min(arrived, key=self._unread.index, default=None)
        if found:
            end = self._unread.index(found)
        elif self._at_end:
            return self._take(len(self._unread)), None
        else:
            end = len(self._unread) - partial_marker_length(self._unread, markers)
        return self._take(len(self._unread[:end].rstrip())), found


def marker_pieces(marker: str) -> list[str]:
    """Cuts a marker such as `<|channel|>final` into what may be control tokens, and the text between them."""
    return list(filter(None, re.split(r"(<\|[^<>]*>)", marker)))


def partial_marker_length(text: str, markers: Sequence[str]) -> int:
    """The length of the longest ending of `text` that more text could make into one of `markers`."""
    sizes = (size for marker in markers for size in range(len(marker)) if text.endswith(marker[:size]))
    return max(sizes, default=0)
