"""GLM's format: `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value>...</tool_call>`."""

from __future__ import annotations

import re
from typing import Any

from ...grammar.builder import literal
from ..request import JsonSchema
from .grammar_writer import GrammarWriter
from .tagged import TaggedFormat, written_arguments

_KEY, _KEY_END, _VALUE = "<arg_key>", "</arg_key>", "<arg_value>"
_CLOSER = "</tool_call>"
_GAP = '"\\n"?'  # GLM-4.5 writes each tag on a line of its own, and GLM-4.7 does not


class Glm(TaggedFormat):
    name = "GLM"
    opener = "<tool_call>"
    closers = (_CLOSER,)
    value_closer = "</arg_value>"
    other_markers = (_KEY, _KEY_END, _VALUE, value_closer)
    head = re.compile(rf"([\w.-]+)\s*(?={_KEY}|{_CLOSER})")
    key = re.compile(rf"{_KEY}([^<>]*){_KEY_END}\s*{_VALUE}")
    value_ends = {value_closer: (_KEY, _CLOSER), _CLOSER: (opener,)}  # noqa: RUF012

    def is_mentioned_in(self, template: str) -> bool:
        return self.opener in template and _KEY in template

    def argument_grammar(self, writer: GrammarWriter, key: str, value: str) -> str:
        marker = writer.marker
        return f"{marker(_KEY)} {key} {marker(_KEY_END)} {_GAP} {marker(_VALUE)} {value} {_GAP}"

    def call_grammar(self, writer: GrammarWriter, name: str, parameters: JsonSchema) -> str:
        arguments = self._arguments_grammar(writer, name, parameters)
        return f"{literal(name)} {_GAP} {arguments} {writer.marker(_CLOSER)}"

    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        more = f" ({_GAP} {writer.marker(self.opener)} {call})*" if several else ""
        return f"{opening} {call}{more}"

    def write_call(self, name: str, arguments: Any) -> str:
        written = written_arguments(arguments, "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n")
        return f"{self.opener}{name}\n{written}{_CLOSER}"
