"""Splits a chat reply into reasoning, content and tool calls, the same however its text is cut up."""

from __future__ import annotations

import json
import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Callable, Collection

from .json_scanner import ObjectScanner
from .tool_formats import ToolFormat

THINK, END_THINK = "<think>", "</think>"

_JSON_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_NAMED_HEAD = re.compile(r"([\w.-]+)\s*(?:\[CALL_ID\]\w*\s*)?\[ARGS\]\s*(?=\{)")
_LONGEST_NAMED_HEAD = 256
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"')
_CALL_KEYS = ("type", "name", "arguments", "parameters")


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """As OpenAI streams them. Each index occurs once."""


@dataclass(frozen=True)
class Expectation:
    """What a request lets its replies hold."""

    may_think: bool = True
    is_thinking: bool = False
    """The prompt has already opened the thought."""
    tool_format: ToolFormat | None = None
    tool_names: Collection[str] = ()
    only_calls: bool = False
    """Then text that is no call can only be the start of one that was cut off."""
    parallel_calls: bool = True


class ReplyParser:
    """Each state takes what it can from the unread text, and returns whether to go on at once."""

    def __init__(self, expected: Expectation) -> None:
        self.call_count = 0
        self._expected = expected
        self._unread = ""
        self._is_whole = False
        self._delta = Delta()
        self._state: Callable[[], bool] = self._start if expected.may_think else self._answer_start
        if expected.is_thinking:
            self._state = self._after_space(self._thought)
        # What led up to a call. It is content after all if no call follows.
        self._lead = ""
        self._scanner = ObjectScanner()

    def feed(self, text: str, is_last: bool) -> Delta:
        self._unread += text
        self._is_whole = is_last
        self._delta = Delta()
        while self._state():
            pass
        if self._expected.only_calls:
            self._delta.content = ""
        return self._delta

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken

    def _could_become(self, marker: str) -> bool:
        return not self._is_whole and marker.startswith(self._unread.lstrip())

    def _take_before(self, marker: str) -> tuple[str, bool]:
        """Text up to the whitespace before `marker`, and whether the marker is there."""
        end = self._unread.find(marker)
        found = end >= 0
        if not found and self._is_whole:
            return self._take(len(self._unread)), False
        if not found:
            held = next(
                size for size in range(len(marker) - 1, -1, -1) if self._unread.endswith(marker[:size])
            )
            end = len(self._unread) - held
        return self._take(len(self._unread[:end].rstrip())), found

    def _take_through(self, marker: str) -> str:
        return self._take(self._unread.index(marker) + len(marker))

    def _after_space(self, state: Callable[[], bool]) -> Callable[[], bool]:
        def skip() -> bool:
            self._unread = self._unread.lstrip()
            return bool(self._unread) and self._go(state)

        return skip

    def _start(self) -> bool:
        if self._unread.lstrip().startswith(THINK):
            self._take_through(THINK)
            return self._go(self._after_space(self._thought))
        return not self._could_become(THINK) and self._go(self._answer_start)

    def _thought(self) -> bool:
        text, ended = self._take_before(END_THINK)
        self._delta.reasoning += text
        if ended:
            self._take_through(END_THINK)
        return ended and self._go(self._after_space(self._answer_start))

    def _answer_start(self) -> bool:
        tool_format = self._expected.tool_format
        if tool_format is None:
            return self._go(self._plain)
        if tool_format.bare and not self._unread.strip() and not self._is_whole:
            return False
        return self._go(self._call if tool_format.bare else self._content)

    def _plain(self) -> bool:
        self._delta.content += self._take(len(self._unread))
        return False

    def _content(self) -> bool:
        text, opened = self._take_before(self._format.opener)
        self._delta.content += text
        if opened:
            self._lead = self._take_through(self._format.opener)
        return opened and self._go(self._call)

    def _call(self) -> bool:
        skipped = " \t\r\n[" if self._format.listed else None
        self._lead += self._take(len(self._unread) - len(self._unread.lstrip(skipped)))
        head = (_NAMED_HEAD if self._format.named else _JSON_HEAD).match(self._unread)
        if self._format.named:
            head = head if head and head.end() < _LONGEST_NAMED_HEAD else None
            undecided = len(self._unread) < _LONGEST_NAMED_HEAD
        else:
            first_key = _FIRST_KEY.match(self._unread)
            undecided = self._unread[:1] in ("", "{") and (not first_key or first_key[1] in _CALL_KEYS)

        if head:
            if not self._is_tool(head[1]):
                return self._not_a_call()
            self._take(head.end())
            self._open_call(head[1])
            self._scanner = ObjectScanner()
            return self._go(self._arguments)
        end = ObjectScanner().find_end(self._unread) if undecided and not self._format.named else None
        if end is not None:
            return self._whole_call(end)
        return (self._is_whole or not undecided) and self._not_a_call()

    def _whole_call(self, end: int) -> bool:
        """For keys in an order that cannot be streamed, and for calls without arguments."""
        try:
            call = json.loads(self._unread[:end])
        except (ValueError, RecursionError):
            return self._not_a_call()
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not (isinstance(name, str) and name.isprintable() and self._is_tool(name)):
            return self._not_a_call()
        self._take(end)
        self._open_call(name)
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self._add_arguments(text.encode(errors="backslashreplace").decode())
        return self._go(self._after_call)

    def _is_tool(self, name: str) -> bool:
        # With no opener, only the name tells a call from an answer in JSON.
        return name in self._expected.tool_names or self._format.opener in self._lead or self.call_count > 0

    def _not_a_call(self) -> bool:
        self._delta.content += self._lead.rstrip()
        self._unread = self._lead[len(self._lead.rstrip()) :] + self._unread
        self._lead = ""
        return self._go(self._content)

    def _arguments(self) -> bool:
        end = self._scanner.find_end(self._unread)
        self._add_arguments(self._take(len(self._unread) if end is None else end))
        if end is None:
            return False
        return self._go(self._after_call if self._format.named else self._rest_of_call)

    def _rest_of_call(self) -> bool:
        ends = [ObjectScanner(depth=1).find_end(self._unread)]
        if self._format.closer and self._format.closer in self._unread:
            ends.append(self._unread.index(self._format.closer))  # the model forgot the last brace
        end = min((end for end in ends if end is not None), default=None)
        if end is None:
            return False
        self._take(end)
        return self._go(self._after_call)

    def _after_call(self) -> bool:
        self._unread = self._unread.lstrip(" \t\r\n,;]")
        closer = self._format.closer
        if closer and self._unread.startswith(closer):
            return bool(self._take(len(closer)))
        if not self._unread or self._could_become(closer):
            return False
        return self._go(self._call if self._unread[0] == "{" and not self._format.named else self._content)

    def _open_call(self, name: str) -> None:
        self._lead = ""
        self.call_count += 1
        if self._keeps_call:
            call_id = secrets.token_hex(5)[:9] if self._format.short_ids else f"call_{secrets.token_hex(12)}"
            function = {"name": name, "arguments": ""}
            self._delta.calls.append(
                {"index": self.call_count - 1, "id": call_id, "type": "function", "function": function}
            )

    def _add_arguments(self, text: str) -> None:
        if not (text and self._keeps_call):
            return
        calls = self._delta.calls
        if not calls:
            calls.append({"index": self.call_count - 1, "function": {"arguments": ""}})
        calls[-1]["function"]["arguments"] += text

    @property
    def _keeps_call(self) -> bool:
        return self._expected.parallel_calls or self.call_count == 1

    @property
    def _format(self) -> ToolFormat:
        assert self._expected.tool_format is not None
        return self._expected.tool_format
