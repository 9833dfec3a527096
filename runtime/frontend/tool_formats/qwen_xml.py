"""The format of Qwen3-Coder and Qwen3.5: `<tool_call><function=name><parameter=key>value</parameter>...`."""

from __future__ import annotations

import re
from typing import Any

from ...grammar.builder import literal
from ..reply_parser import Expectation, ReplyParser
from ..request import JsonSchema
from .call_parser import LONGEST_HEAD
from .grammar_writer import ANY_TEXT, GrammarWriter
from .tagged import TaggedFormat, TaggedParser, written_arguments

_FUNCTION = "<function="
_FUNCTION_END = "</function>"
_PARAMETER = "<parameter="
_CLOSER = "</tool_call>"
_NAME = re.compile(r"([^<>\n]+)>")


class QwenXml(TaggedFormat):
    name = "Qwen XML"
    opener = "<tool_call>"
    other_openers = (_FUNCTION,)  # after text, Qwen3-Coder often leaves the opener out
    closers = (_FUNCTION_END, _CLOSER)
    head = re.compile(_FUNCTION + _NAME.pattern)
    key = re.compile(_PARAMETER + _NAME.pattern)
    value_closer = "</parameter>"
    padding = "\n"
    value_ends = {value_closer: (_PARAMETER, *closers), _FUNCTION_END: (_CLOSER,)}  # noqa: RUF012

    def is_mentioned_in(self, template: str) -> bool:
        return all(marker in template for marker in (self.opener, _FUNCTION, _PARAMETER))

    def call_parser(self, expected: Expectation) -> ReplyParser:
        return _Parser(self, expected)

    def argument_grammar(self, writer: GrammarWriter, key: str, value: str) -> str:
        return f'{literal(_PARAMETER)} {key} ">\\n" {value} "\\n"'

    def call_grammar(self, writer: GrammarWriter, name: str, parameters: JsonSchema) -> str:
        arguments = self._arguments_grammar(writer, name, parameters)
        return f'{literal(name)} ">\\n" {arguments} {literal(_FUNCTION_END)} "\\n" {writer.marker(_CLOSER)}'

    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        return self._calls(writer, call, several, f'{opening} "\\n" {literal(_FUNCTION)}')

    def text_or_calls_grammar(self, writer: GrammarWriter, call: str, several: bool) -> str:
        opened = self.calls_grammar(writer, call, several, writer.text_through_marker(self.opener))
        bare = self._calls(writer, call, several, writer.text_through_marker(_FUNCTION))
        return f"{ANY_TEXT} | {opened} | {bare}"

    def write_call(self, name: str, arguments: Any) -> str:
        written = written_arguments(arguments, "<parameter={key}>\n{value}\n</parameter>\n")
        return f"{self.opener}\n{_FUNCTION}{name}>\n{written}{_FUNCTION_END}\n{_CLOSER}"

    def _calls(self, writer: GrammarWriter, call: str, several: bool, up_to_name: str) -> str:
        more = f' ("\\n" {writer.marker(self.opener)} "\\n" {literal(_FUNCTION)} {call})*' if several else ""
        return f"{up_to_name} {call}{more}"


class _Parser(TaggedParser):
    def _call(self) -> bool:
        if not self._lead.endswith(_FUNCTION):
            return super()._call()
        # With no opener, only a tool's name tells a call from text.
        name = _NAME.match(self._unread[:LONGEST_HEAD])
        if name and name[1] in self._expected.tool_names:
            self._take(name.end())
            return self._open_arguments(name[1])
        return (bool(name) or self._at_end or len(self._unread) >= LONGEST_HEAD) and self._not_a_call()

    def _may_follow_opener(self, character: str) -> bool:
        return character == "<"
