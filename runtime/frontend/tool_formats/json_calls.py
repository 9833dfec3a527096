"""What formats share in which a call is one JSON object: `{"name": ..., "arguments": {...}}`."""

from __future__ import annotations

import json
import re
from typing import Any, Mapping, Sequence

from ...grammar.builder import literal
from ..reply_parser import Expectation, ReplyParser, State
from ..request import JsonSchema
from .base import ToolFormat
from .call_parser import CallParser
from .grammar_writer import GrammarWriter
from .json_scanner import ObjectScanner

# A call up to the start of its arguments, with its keys in the order that lets those stream.
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_SEPARATORS = " \t\r\n,;"


class JsonCallFormat(ToolFormat):
    arguments_key = "arguments"

    def call_parser(self, expected: Expectation) -> ReplyParser:
        return JsonCallParser(self, expected)

    def call_grammar(self, writer: GrammarWriter, name: str, parameters: JsonSchema) -> str:
        head = f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '
        return f'{literal(head)} {writer.json(parameters)} "}}"'

    def _as_json(self, name: str, arguments: Any) -> str:
        return json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)


class ListedCallFormat(JsonCallFormat):
    """One opener, then a JSON array of calls."""

    def call_parser(self, expected: Expectation) -> ReplyParser:
        return ListedCallParser(self, expected)

    def calls_grammar(self, writer: GrammarWriter, call: str, several: bool, opening: str) -> str:
        more = f'(", " {call})*' if several else ""
        return f'{opening} " "? "[" {call} {more} "]"'

    def write_call(self, name: str, arguments: Any) -> str:
        return self.write_calls([{"name": name, "arguments": arguments}])

    def write_calls(self, functions: Sequence[Mapping[str, Any]]) -> str:
        return f"{self.opener}[{', '.join(self._as_json(**function) for function in functions)}]"


class JsonCallParser(CallParser):
    def _call(self) -> bool:
        self._extend_lead()
        if self._unread.startswith("{"):
            scanner = self._scanner()
            return self._switch_to(lambda: self._object(scanner))
        return (bool(self._unread) or self._at_end) and self._not_a_call()

    def _may_follow_opener(self, character: str) -> bool:
        return character in "{["

    def _object(self, scanner: ObjectScanner) -> bool:
        if head := _HEAD.match(self._unread):
            if not self._is_tool(head[1]):
                return self._not_a_call()
            self._take(head.end())
            self._open_call(head[1])
            return self._switch_to(self._json_arguments(then=self._rest_of_call()))
        length, status = scanner.scan(self._unread, self._at_end)
        if status == "open":
            return self._at_end and self._not_a_call()
        return self._whole_call(length)

    def _whole_call(self, end: int) -> bool:
        """Reads a call that could not be streamed: it has no arguments, or has them before its name."""
        try:
            call = json.loads(self._unread[:end])
        except (ValueError, RecursionError):
            return self._malformed_call(end)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not (isinstance(name, str) and name.isprintable() and self._is_tool(name)):
            return self._malformed_call(end)
        self._take(end)
        self._open_call(name)
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self._add_arguments(text.encode(errors="backslashreplace").decode())  # it may hold a lone surrogate
        self._close_arguments()
        return self._switch_to(self._after_call)

    def _malformed_call(self, end: int) -> bool:
        """It becomes content. In a list, the next call follows it with no opener."""
        self._add_content(self._lead + self._take(end))
        self._lead = ""
        return self._switch_to(self._after_malformed_call)

    def _after_malformed_call(self) -> bool:
        rest = self._unread.lstrip(_SEPARATORS)
        if rest.startswith("{"):
            self._lead = self._take(len(self._unread) - len(rest))
            return self._switch_to(self._call)
        return (bool(rest) or self._at_end) and self._switch_to(self._content)

    def _is_tool(self, name: str) -> bool:
        """After an opener, any name makes a call: the caller can then tell the model that it is unknown."""
        return True

    def _rest_of_call(self) -> State:
        """A state that skips any keys that follow the arguments."""
        scanner = self._scanner(is_inside=True)

        def skip() -> bool:
            length, status = scanner.scan(self._unread, self._at_end)
            scanner.drop(length)
            self._take(length)
            return status != "open" and self._switch_to(self._after_call)

        return skip

    def _after_separators(self) -> bool:
        return self._switch_to(self._call if self._unread[0] == "{" else self._content)


class ListedCallParser(JsonCallParser):
    _before_call = " \t\r\n["
