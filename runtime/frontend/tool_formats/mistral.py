"""Mistral's two formats: `[TOOL_CALLS][{"name": ...}, ...]`, and since tokenizer v11 `[TOOL_CALLS]name[ARGS]{...}`."""

from __future__ import annotations

import hashlib
import json
import re
import secrets
from typing import Any

from ...grammar.builder import literal
from ..reply_parser import Expectation, ReplyParser
from ..request import JsonSchema
from .base import ToolFormat, Turn
from .call_parser import LONGEST_HEAD, CallParser
from .grammar_writer import GrammarWriter
from .json_calls import ListedCallFormat

_ID_LENGTH = 9
_ARGS = "[ARGS]"
_NAMED_HEAD = re.compile(r"([\w.-]+)\s*(?:\[CALL_ID\]\w*\s*)?\[ARGS\]\s*(?=\{)")


class _Mistral(ToolFormat):
    """Mistral's chat templates refuse any call id that is not nine letters and digits."""

    name = "Mistral"
    opener = "[TOOL_CALLS]"

    def new_call_id(self) -> str:
        return secrets.token_hex(_ID_LENGTH)[:_ID_LENGTH]

    def adapt_history(self, turns: list[Turn]) -> list[Turn]:
        for turn in turns:
            if "tool_call_id" in turn:
                turn["tool_call_id"] = _short_id(turn["tool_call_id"])
            for call in turn.get("tool_calls", ()):
                call["id"] = _short_id(call["id"])
        return turns


def _short_id(given: str) -> str:
    if len(given) == _ID_LENGTH and given.isascii() and given.isalnum():
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:_ID_LENGTH]


class MistralListed(_Mistral, ListedCallFormat):
    """The format of tokenizers before v11."""


class MistralNamed(_Mistral):
    """Each call has its own opener, and its name stands outside the JSON."""

    other_markers = (_ARGS, "[CALL_ID]")

    def is_mentioned_in(self, template: str) -> bool:
        return _ARGS in template

    def call_parser(self, expected: Expectation) -> ReplyParser:
        return _NamedParser(self, expected)

    def call_grammar(self, writer: GrammarWriter, name: str, parameters: JsonSchema) -> str:
        return f"{literal(name)} {writer.marker(_ARGS)} {writer.json(parameters)}"

    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        more = f" ({writer.marker(self.opener)} {call})*" if several else ""
        return f"{opening} {call}{more}"

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{self.opener}{name}{_ARGS}{json.dumps(arguments, ensure_ascii=False)}"


class _NamedParser(CallParser):
    def _call(self) -> bool:
        self._extend_lead()
        head = _NAMED_HEAD.match(self._unread)
        if head and head.end() < LONGEST_HEAD:
            self._take(head.end())
            self._open_call(head[1])
            return self._switch_to(self._json_arguments(then=self._after_call))
        if self._at_end or len(self._unread) >= LONGEST_HEAD:
            return self._not_a_call()
        return False
