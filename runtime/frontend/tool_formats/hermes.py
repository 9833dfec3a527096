"""The format of Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from __future__ import annotations

import re
from typing import Any

from .grammar_writer import GrammarWriter
from .json_calls import JsonCallFormat

_CLOSER = "</tool_call>"
# Other families put XML or a list between the same tags.
_OTHER_NOTATION = re.compile(r"<tool_call>(?:\s|\\n)*(?:\[|<function=)|<arg_key>")


class Hermes(JsonCallFormat):
    name = "Hermes"
    opener = "<tool_call>"
    closers = (_CLOSER,)

    def is_mentioned_in(self, template: str) -> bool:
        return self.opener in template and not _OTHER_NOTATION.search(template)

    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        closed_call = f'"\\n" {call} "\\n" {writer.marker(_CLOSER)}'
        more = f' ("\\n" {writer.marker(self.opener)} {closed_call})*' if several else ""
        return f"{opening} {closed_call}{more}"

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{self.opener}\n{self._as_json(name, arguments)}\n{_CLOSER}"
