"""Harmony, the format of gpt-oss. A reply is a run of messages, and each one's header says what it holds.

<|channel|>analysis<|message|>reasoning<|end|>
<|start|>assistant<|channel|>commentary to=functions.name <|constrain|>json<|message|>{...}<|call|>
<|start|>assistant<|channel|>final<|message|>content<|return|>
"""

from __future__ import annotations

import json
import re
from typing import Any

from ...grammar.builder import literal
from ..chat import text_part
from ..deltas import ContentDelta, ReasoningDelta
from ..markup import HARMONY_ANALYSIS
from ..reply_parser import Expectation, ReplyParser, State, partial_marker_length
from ..request import JsonSchema
from .base import ToolFormat, Turn
from .call_parser import LONGEST_HEAD, CallParser
from .grammar_writer import ANY_TEXT, GrammarWriter
from .history import move_text_to_reasoning, one_call_per_turn, text_of

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, "to=")
_BODY_END = re.compile("|".join(map(re.escape, (*_ENDS, _START))))
_RECIPIENT = re.compile(r"\bto=(functions\.)?([\w.-]+)")
_NAMED_CHANNEL = re.compile(re.escape(_CHANNEL) + r"\s*(\w+)")


class Harmony(ToolFormat):
    name = "Harmony"
    opener = f"{_CHANNEL}commentary to=functions."
    closers = _ENDS
    other_markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE)
    stop_marker = "<|call|>"
    answer_marker = _MESSAGE
    reasoning_efforts = ("low", "medium", "high")

    def parser(self, expected: Expectation) -> ReplyParser:
        return self.call_parser(expected)  # even a plain answer has a header

    def call_parser(self, expected: Expectation) -> ReplyParser:
        return _Parser(self, expected)

    def visible_markers(self, expected: Expectation) -> tuple[str, ...]:
        return self.markers

    def answer_grammar(self, writer: GrammarWriter, answer: str) -> str:
        return f"{writer.marker(_CHANNEL + 'final')} {_content_type(writer)} ({answer})"

    def call_grammar(self, writer: GrammarWriter, name: str, parameters: JsonSchema) -> str:
        return f"{literal(name)} {_content_type(writer)} {writer.json(parameters)}"

    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        return f"{opening} {call}"  # a call ends the model's turn

    def text_or_calls_grammar(self, writer: GrammarWriter, call: str, several: bool) -> str:
        header = writer.marker(f"{_CHANNEL}commentary{_MESSAGE}")
        preamble = f"{header} {writer.text_through_marker(HARMONY_ANALYSIS.end)}"
        return f"{self.answer_grammar(writer, ANY_TEXT)} | ({preamble})? {writer.marker(self.opener)} {call}"

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{self.opener}{name} {_CONSTRAIN}json{_MESSAGE}{json.dumps(arguments, ensure_ascii=False)}"

    def adapt_history(self, turns: list[Turn]) -> list[Turn]:
        """The template drops all but one turn of instructions and one call of a turn, and refuses some turns."""
        instructions = [turn for turn in turns if turn["role"] in ("system", "developer")]
        dialogue = [turn for turn in turns if turn["role"] not in ("system", "developer")]
        for turn in dialogue:
            if turn.get("tool_calls") and turn.get("reasoning_content"):
                move_text_to_reasoning(turn)
        if len(instructions) > 1:
            instructions = [
                {**instructions[0], "content": [text_part("\n\n".join(map(text_of, instructions)))]}
            ]
        return one_call_per_turn([*instructions, *dialogue])


def _content_type(writer: GrammarWriter) -> str:
    """The end of a header, which may say that JSON follows."""
    return f'(" " ({writer.marker(_CONSTRAIN)})? "json")? {writer.marker(_MESSAGE)}'


class _Parser(CallParser):
    def __init__(self, tool_format: ToolFormat, expected: Expectation) -> None:
        super().__init__(tool_format, expected)
        self._kinds_written: set[type] = set()

    def _start(self) -> bool:
        text = self._unread.lstrip()
        if text.startswith(_HEADER_STARTS):
            return self._switch_to(self._call)
        if any(map(self._could_become, _HEADER_STARTS)):
            return False
        return self._switch_to(self._answer)

    def _reasoning(self) -> bool:
        return self._switch_to(self._body(ReasoningDelta))

    def _answer(self) -> bool:
        return self._switch_to(self._body(ContentDelta))

    def _call(self) -> bool:
        """Reads any message's header. One that is cut off is dropped."""
        header, found, _ = self._unread[:LONGEST_HEAD].partition(_MESSAGE)
        if not found:
            return len(self._unread) >= LONGEST_HEAD and self._switch_to(self._answer)
        self._take_through(_MESSAGE)
        recipient, channel = _RECIPIENT.search(header), _NAMED_CHANNEL.search(header)
        tool_names = self._expected.tool_names
        if recipient and tool_names and (recipient[1] or recipient[2] in tool_names):
            self._open_call(recipient[2])
            return self._switch_to(self._after_whitespace(self._arguments))
        # A message to a built-in tool, such as python, is part of the model's reasoning.
        is_built_in = recipient and not recipient[1] and recipient[2] != "assistant"
        is_reasoning = is_built_in or (channel and channel[1] == "analysis")
        return self._switch_to(self._reasoning if is_reasoning else self._answer)

    def _arguments(self) -> bool:
        return self._switch_to(self._json_arguments(then=self._after_call))

    def _after_separators(self) -> bool:
        return self._switch_to(self._start)

    def _body(self, kind: type[ContentDelta | ReasoningDelta]) -> State:
        separator = "\n" if kind in self._kinds_written else ""

        def read() -> bool:
            nonlocal separator
            end = _BODY_END.search(self._unread)
            held = 0 if self._at_end else partial_marker_length(self._unread, (*_ENDS, _START))
            if text := self._take(end.start() if end else len(self._unread) - held):
                self._kinds_written.add(kind)
                self._add_body(kind, separator + text)
                separator = ""
            if end and end[0] != _START:
                self._take_through(end[0])
            if kind is ReasoningDelta:
                self._extend_reasoning()
            return bool(end) and self._switch_to(self._start)

        return read

    def _add_body(self, kind: type[ContentDelta | ReasoningDelta], text: str) -> None:
        if kind is ContentDelta:
            self._add_content(text)
        else:
            self._add_text(kind, text)
