"""Llama 3's format: `{"name": ..., "parameters": {...}}`, at the start of the reply or after `<|python_tag|>`."""

from __future__ import annotations

import re
from typing import Any

from ..reply_parser import Expectation, ReplyParser
from .base import Turn
from .grammar_writer import GrammarWriter
from .history import one_call_per_turn
from .json_calls import JsonCallFormat, JsonCallParser
from .json_scanner import CALL_START, ObjectScanner

_TEXT_THAT_IS_NO_OBJECT = r"/\s*[^{\s](?s:.*)/"
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"')
_CALL_KEYS = ("type", "name", "arguments", "parameters")


class Llama3(JsonCallFormat):
    name = "Llama 3"
    opener = "<|python_tag|>"
    arguments_key = "parameters"

    def call_parser(self, expected: Expectation) -> ReplyParser:
        return _Parser(self, expected)

    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        return call  # only one, since Llama's templates refuse a turn with several calls

    def text_or_calls_grammar(self, writer: GrammarWriter, call: str, several: bool) -> str:
        return f"{_TEXT_THAT_IS_NO_OBJECT} | {call}"

    def write_call(self, name: str, arguments: Any) -> str:
        return self._as_json(name, arguments)

    def adapt_history(self, turns: list[Turn]) -> list[Turn]:
        return one_call_per_turn(turns)  # the model may still make several calls at once


class _Parser(JsonCallParser):
    def _answer(self) -> bool:
        if not self._unread.strip() and not self._at_end:
            return False
        return self._switch_to(self._call)

    def _call_starts(self) -> tuple[str, ...]:
        return self._format.opener, CALL_START

    def _object(self, scanner: ObjectScanner) -> bool:
        first_key = _FIRST_KEY.match(self._unread)
        if first_key and first_key[1] not in _CALL_KEYS and not self._expects_call:
            return self._not_a_call()  # at once, so that an answer in JSON streams
        return super()._object(scanner)

    def _is_tool(self, name: str) -> bool:
        # With no opener, only the name tells a call from an answer that happens to be JSON.
        return name in self._expected.tool_names or self._expects_call

    @property
    def _expects_call(self) -> bool:
        return self._format.opener in self._lead or self._call_count > 0
