"""Gemma 4's format: `<|tool_call>call:name{key:<|"|>text<|"|>,count:7}<tool_call|>`."""

from __future__ import annotations

import json
import re
from typing import Any

from ...grammar.builder import literal
from ..reply_parser import Expectation, ReplyParser, partial_marker_length
from ..request import JsonSchema
from .argument_schema import ArgumentSchema
from .base import ToolFormat, Turn
from .call_parser import LONGEST_HEAD, CallParser
from .gemma_notation import QUOTE, NotationGrammar, in_notation
from .grammar_writer import GrammarWriter
from .history import move_text_to_reasoning, with_object_arguments

_CLOSER = "<tool_call|>"
_HEAD = re.compile(r"call:\s*([\w.:-]+)\s*(?=\{)")
_BARE_KEY = re.compile(r"(?s).[^:,{}\[\]<]*")
_BARE_VALUE = re.compile(r"(?s).[^,}\]<]*")
_JSON_STRING = re.compile(r'(?s)"(?:[^"\\]|\\.)*"')
_JSON_WORD = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}


class Gemma(ToolFormat):
    name = "Gemma 4"
    opener = "<|tool_call>"
    closers = (_CLOSER,)
    other_markers = (QUOTE,)
    stop_marker = "<|tool_response>"

    def call_parser(self, expected: Expectation) -> ReplyParser:
        return _Parser(self, expected)

    def call_grammar(self, writer: GrammarWriter, name: str, parameters: JsonSchema) -> str:
        arguments = NotationGrammar(writer).value(ArgumentSchema.of_tool(parameters))
        return f'"call:" {literal(name)} {arguments} {writer.marker(_CLOSER)}'

    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        more = f" ({writer.marker(self.opener)} {call})*" if several else ""
        return f"{opening} {call}{more}"

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{self.opener}call:{name}{in_notation(arguments)}{_CLOSER}"

    def adapt_history(self, turns: list[Turn]) -> list[Turn]:
        """The template writes a turn's text after its calls' results, and then closes the turn.

        While the model is still in that turn, no new one is opened for it, so its reply would be garbled.
        """
        last_user = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        for turn in turns[last_user:-1]:
            if turn.get("tool_calls"):
                move_text_to_reasoning(turn)
        return with_object_arguments(turns)


class _Parser(CallParser):
    """Translates the arguments into JSON as they arrive. Parts that are JSON already pass through."""

    def _call(self) -> bool:
        self._extend_lead()
        head = _HEAD.match(self._unread[:LONGEST_HEAD])
        if not head:
            return (self._at_end or len(self._unread) >= LONGEST_HEAD) and self._not_a_call()
        self._take(head.end())
        self._open_call(head[1])
        self._in_arguments = self._keeps_call
        self._brackets: list[str] = []
        self._expects_key = False
        return self._switch_to(self._element)

    def _may_follow_opener(self, character: str) -> bool:
        return character == "c"

    def _element(self) -> bool:
        text = self._unread = self._unread.lstrip()
        if text.startswith(QUOTE):
            self._take(len(QUOTE))
            self._add_arguments('"')
            return self._switch_to(self._string)
        if text.startswith((_CLOSER, self._format.opener)):
            self._in_arguments = False  # a bracket was left open
            return self._switch_to(self._after_call)
        if not text or any(map(self._could_become, (QUOTE, _CLOSER, self._format.opener))):
            return False
        if text[0] in _PUNCTUATION:
            return self._punctuation(self._take(1))
        return self._json_string() if text[0] == '"' else self._bare_word()

    def _punctuation(self, mark: str) -> bool:
        self._add_arguments(_PUNCTUATION[mark])
        if mark in "{[":
            self._brackets.append(mark)
        elif mark in "}]":
            self._brackets.pop()
        if not self._brackets:
            self._close_arguments()
            return self._switch_to(self._after_call)
        self._expects_key = mark in "{," and self._brackets[-1] == "{"
        return True

    def _string(self) -> bool:
        text, quote, _ = self._unread.partition(QUOTE)
        held = 0 if quote or self._at_end else partial_marker_length(text, [QUOTE])
        self._add_arguments(json.dumps(self._take(len(text) - held), ensure_ascii=False)[1:-1])
        if not quote:
            return False
        self._take(len(QUOTE))
        self._add_arguments('"')
        return self._switch_to(self._element)

    def _json_string(self) -> bool:
        string = _JSON_STRING.match(self._unread)
        if string or self._at_end:
            self._add_arguments(self._take(string.end() if string else len(self._unread)))
        return bool(string)

    def _bare_word(self) -> bool:
        found = (_BARE_KEY if self._expects_key else _BARE_VALUE).match(self._unread)
        assert found is not None
        if found.end() == len(self._unread) and not self._at_end:
            return False
        word = self._take(found.end()).rstrip()
        if not self._expects_key and word == "None":  # as the first templates printed a null
            word = "null"
        is_json = not self._expects_key and _JSON_WORD.fullmatch(word)
        self._add_arguments(word if is_json else json.dumps(word, ensure_ascii=False))
        return True
