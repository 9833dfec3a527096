"""The format of Granite 3: `<|tool_call|>[{"name": ..., "arguments": {...}}, ...]`. Granite 4 writes Hermes's."""

from __future__ import annotations

from ..reply_parser import Expectation, ReplyParser
from .json_calls import ListedCallFormat, ListedCallParser

_RESPONSE, _RESPONSE_END = "<response>", "</response>"


class Granite(ListedCallFormat):
    name = "Granite"
    opener = "<|tool_call|>"
    other_openers = ("<tool_call>",)  # Granite 3.1 spells it so, in plain text
    thinking_switch = "thinking"

    def parser(self, expected: Expectation) -> ReplyParser:
        return self.call_parser(expected)

    def call_parser(self, expected: Expectation) -> ReplyParser:
        return _Parser(self, expected)


class _Parser(ListedCallParser):
    """After a thought, Granite 3.3 also puts tags around its answer."""

    def _answer(self) -> bool:
        if self.reasoning_length and self._unread.startswith(_RESPONSE):
            self._take(len(_RESPONSE))
            return self._switch_to(self._after_whitespace(self._response))
        if self.reasoning_length and self._could_become(_RESPONSE):
            return False
        return super()._answer()

    def _response(self) -> bool:
        text, marker = self._take_before(_RESPONSE_END, *self._openers)
        self._add_content(text)
        if marker == _RESPONSE_END:
            self._take_through(marker)
            return self._switch_to(self._after_whitespace(self._content))
        return bool(marker) and self._switch_to(self._content)
