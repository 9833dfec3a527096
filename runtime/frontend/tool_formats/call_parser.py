"""Parser states that tool formats share: text until a marker opens a call, and arguments that stream as JSON."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ..deltas import ToolCallDelta
from ..reply_parser import Expectation, ReplyParser, State
from .base import ToolFormat
from .json_scanner import ObjectScanner


class CallParser(ReplyParser, ABC):
    _before_call: str | None = None
    """The characters that may stand between the opener and a call. None is any whitespace."""

    def __init__(self, tool_format: ToolFormat, expected: Expectation) -> None:
        super().__init__(expected)
        self._format = tool_format
        # The opener and the whitespace around it. They become content if no call follows.
        self._lead = ""

    @abstractmethod
    def _call(self) -> bool:
        """The state after an opener. It leads to `_open_call` or to `_not_a_call`."""

    def _answer(self) -> bool:
        return self._switch_to(self._content)

    def _content(self) -> bool:
        text, opened = self._take_before(self._format.opener)
        self._add_content(text)
        if not opened:
            return False
        self._lead = self._take_through(self._format.opener)
        return self._switch_to(self._call)

    def _extend_lead(self) -> None:
        self._lead += self._take(len(self._unread) - len(self._unread.lstrip(self._before_call)))

    def _not_a_call(self) -> bool:
        text = self._lead.rstrip()
        self._add_content(text)
        self._unread = self._lead[len(text) :] + self._unread
        self._lead = ""
        return self._switch_to(self._content)

    def _json_arguments(self, then: State) -> State:
        """A state that streams one JSON object as the open call's arguments."""
        scanner = ObjectScanner()

        def stream() -> bool:
            end = scanner.find_end(self._unread)
            self._add_arguments(self._take(len(self._unread) if end is None else end))
            return end is not None and self._switch_to(then)

        return stream

    def _after_call(self) -> bool:
        self._unread = self._unread.lstrip(" \t\r\n,;]")
        return bool(self._unread) and self._after_separators()

    def _after_separators(self) -> bool:
        """Chooses the next state, once something other than punctuation follows a call."""
        return self._switch_to(self._content)

    def _open_call(self, name: str) -> None:
        self._lead = ""
        self.call_count += 1
        if self._keeps_call:
            self._parts.append(ToolCallDelta(self.call_count - 1, self._format.new_call_id(), name))

    def _add_arguments(self, text: str) -> None:
        if not (text and self._keeps_call):
            return
        if self._parts and isinstance(self._parts[-1], ToolCallDelta):
            self._parts[-1].arguments += text
        else:
            self._parts.append(ToolCallDelta(self.call_count - 1, arguments=text))

    @property
    def _keeps_call(self) -> bool:
        return self._expected.parallel_calls or self.call_count == 1
