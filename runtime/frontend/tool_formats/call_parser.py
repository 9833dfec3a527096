"""Parser states that tool formats share: text until a marker opens a call, and arguments that stream as JSON."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

from ..deltas import ReasoningDelta, ToolCallDelta
from ..reply_parser import Expectation, ReplyParser, State
from .base import ToolFormat
from .json_scanner import ObjectScanner

LONGEST_HEAD = 256
"""Characters. What has not become a tool's or an argument's name by then is text."""


class CallParser(ReplyParser, ABC):
    _before_call: str | None = None
    """The characters that may stand between the opener and a call. None is any whitespace."""

    def __init__(self, tool_format: ToolFormat, expected: Expectation) -> None:
        super().__init__(expected)
        self._format = tool_format
        self._openers = (tool_format.opener, *tool_format.other_openers) if expected.tool_names else ()
        # The opener and the whitespace around it. They become content if no call follows.
        self._lead = ""
        self._call_count = 0
        self._has_whole_call = False
        self._in_arguments = False
        self._thought_was_left_open = False
        self._repeated_length = 0
        if expected.answer_so_far:
            self._resume_call(expected.answer_so_far)

    @property
    def made_calls(self) -> bool:
        return self._has_whole_call and not self._in_arguments

    @abstractmethod
    def _call(self) -> bool:
        """The state after an opener. It leads to `_open_call` or to `_not_a_call`."""

    def _call_starts(self) -> tuple[str, ...]:
        return self._openers[:1]

    def _may_follow_opener(self, character: str) -> bool:
        return True

    def _new_parser(self) -> CallParser:
        """One for trying out a piece of an answer."""
        plain = replace(self._expected, may_think=False, is_thinking=False, answer_so_far="")
        return type(self)(self._format, plain)

    def _resume_call(self, answer: str) -> None:
        """If the prompt ends inside a call, reads that call from its start, so that it is reported whole."""
        begun = answer[max(0, answer.rfind(self._format.opener)) :]
        trial = self._new_parser()
        trial.feed(begun, is_last=False)
        is_undecided = trial._lead or trial._unread.startswith("{")
        if trial._in_arguments or (is_undecided and not trial._call_count):
            self._unread = begun
            self._repeated_length = len(begun)

    def _reasoning(self) -> bool:
        end = self._expected.reasoning.end
        text, marker = self._take_before(end, *self._call_starts())
        self._add_text(ReasoningDelta, text)
        self._extend_reasoning()
        if marker == end:
            return super()._reasoning()
        return bool(marker) and self._switch_to(self._call_in_thought)

    def _call_in_thought(self) -> bool:
        """A call in a thought that is later closed is a draft. If the reply ends first, the model meant it."""
        opener, end = self._format.opener, self._expected.reasoning.end
        text = self._unread.lstrip()
        following = text[len(opener) :].lstrip() if text.startswith(opener) else ""
        if following and not self._may_follow_opener(following[0]):
            self._add_text(ReasoningDelta, self._take_through(opener))
            return self._switch_to(self._reasoning)
        if end in text:
            return self._switch_to(super()._reasoning)
        if not self._at_end:
            return False
        trial = self._new_parser()
        trial.feed(text, is_last=True)
        if not trial._has_whole_call:
            return self._switch_to(super()._reasoning)
        self._thought_was_left_open = True
        return self._switch_to(self._answer)

    def _add_content(self, text: str) -> None:
        # What the prompt had, and was read again as a possible call, is no part of the reply.
        repeated = min(self._repeated_length, len(text))
        self._repeated_length -= repeated
        if self._thought_was_left_open:
            self._add_text(ReasoningDelta, text)
        else:
            super()._add_content(text[repeated:])

    def _answer(self) -> bool:
        return self._switch_to(self._content)

    def _content(self) -> bool:
        if not self._openers:
            return super()._answer()
        text, opener = self._take_before(*self._openers)
        self._add_content(text)
        if not opener:
            return False
        self._lead = self._take_through(opener)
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
        scanner = self._scanner()
        self._in_arguments = self._keeps_call

        def stream() -> bool:
            length, status = scanner.scan(self._unread, self._at_end)
            scanner.drop(length)
            self._add_arguments(self._take(length))
            if status == "open":
                return False
            if status == "broken":
                self._in_arguments = False
                return self._switch_to(self._after_call)
            self._close_arguments()
            return self._switch_to(then)

        return stream

    def _close_arguments(self) -> None:
        self._in_arguments = False
        self._has_whole_call |= self._keeps_call

    def _scanner(self, is_inside: bool = False) -> ObjectScanner:
        return ObjectScanner(self._format.markers, is_inside)

    def _after_call(self) -> bool:
        self._unread = self._unread.lstrip(" \t\r\n,;]}")
        for closer in self._format.closers:
            if self._unread.startswith(closer):
                self._take(len(closer))
                return True
        if not self._unread or any(map(self._could_become, self._format.closers)):
            return False
        return self._after_separators()

    def _after_separators(self) -> bool:
        """Chooses the next state, once something other than punctuation follows a call."""
        return self._switch_to(self._content)

    def _open_call(self, name: str) -> None:
        self._lead = ""
        self._repeated_length = 0
        self._call_count += 1
        if self._keeps_call:
            self._parts.append(ToolCallDelta(self._call_count - 1, self._format.new_call_id(), name))

    def _add_arguments(self, text: str) -> None:
        if not (text and self._keeps_call):
            return
        if self._parts and isinstance(self._parts[-1], ToolCallDelta):
            self._parts[-1].arguments += text
        else:
            self._parts.append(ToolCallDelta(self._call_count - 1, arguments=text))

    @property
    def _keeps_call(self) -> bool:
        return self._expected.parallel_calls or self._call_count == 1
