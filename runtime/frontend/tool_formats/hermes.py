"""The format of Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from __future__ import annotations

import re
from typing import Any

from ..reply_parser import Expectation, ReplyParser
from .base import PROBE_VALUE
from .grammar_writer import GrammarWriter
from .json_calls import JsonCallFormat, JsonCallParser

_CLOSER = "</tool_call>"


class Hermes(JsonCallFormat):
    name = "Hermes"
    opener = "<tool_call>"
    other_markers = (_CLOSER,)

    def detect(self, rendered_call: str) -> bool:
        return bool(re.search(rf"<tool_call>\s*\{{[^<]*{PROBE_VALUE}", rendered_call))

    def call_parser(self, expected: Expectation) -> ReplyParser:
        return _Parser(self, expected)

    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        closed_call = f'"\\n" {call} "\\n" {writer.marker(_CLOSER)}'
        more = f' ("\\n" {writer.marker(self.opener)} {closed_call})*' if several else ""
        return f"{opening} {closed_call}{more}"

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{self.opener}\n{self._as_json(name, arguments)}\n{_CLOSER}"


class _Parser(JsonCallParser):
    def _end_of_call(self) -> int | None:
        end = super()._end_of_call()
        closer = self._unread.find(_CLOSER)
        forgot_last_brace = closer >= 0 and (end is None or closer < end)
        return closer if forgot_last_brace else end

    def _after_separators(self) -> bool:
        if self._unread.startswith(_CLOSER):
            self._take(len(_CLOSER))
            return True
        if self._could_become(_CLOSER):
            return False
        return super()._after_separators()
