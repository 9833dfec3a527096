"""What formats share in which a call is one JSON object: `{"name": ..., "arguments": {...}}`."""

from __future__ import annotations

import json
import re
from typing import Any

from ...grammar.builder import literal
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
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"')
_CALL_KEYS = ("type", "name", "arguments", "parameters")


class JsonCallFormat(ToolFormat):
    arguments_key = "arguments"

    def call_grammar(self, writer: GrammarWriter, name: str, parameters: JsonSchema) -> str:
        head = f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '
        return f'{literal(head)} {writer.json(parameters)} "}}"'

    def _as_json(self, name: str, arguments: Any) -> str:
        return json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)


class JsonCallParser(CallParser):
    def _call(self) -> bool:
        self._extend_lead()
        if head := _HEAD.match(self._unread):
            if not self._is_tool(head[1]):
                return self._not_a_call()
            self._take(head.end())
            self._open_call(head[1])
            return self._switch_to(self._json_arguments(then=self._rest_of_call))

        first_key = _FIRST_KEY.match(self._unread)
        if self._unread[:1] not in ("", "{") or (first_key and first_key[1] not in _CALL_KEYS):
            return self._not_a_call()
        end = ObjectScanner().find_end(self._unread)
        if end is not None:
            return self._whole_call(end)
        return self._at_end and self._not_a_call()

    def _whole_call(self, end: int) -> bool:
        """Reads a call that could not be streamed: it has no arguments, or has them before its name."""
        try:
            call = json.loads(self._unread[:end])
        except (ValueError, RecursionError):
            return self._not_a_call()
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not (isinstance(name, str) and name.isprintable() and self._is_tool(name)):
            return self._not_a_call()
        self._take(end)
        self._open_call(name)
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self._add_arguments(text.encode(errors="backslashreplace").decode())  # it may hold a lone surrogate
        return self._switch_to(self._after_call)

    def _is_tool(self, name: str) -> bool:
        """After an opener, any name makes a call: the caller can then tell the model that it is unknown."""
        return True

    def _rest_of_call(self) -> bool:
        """Skips any keys that follow the arguments."""
        end = self._end_of_call()
        if end is None:
            return False
        self._take(end)
        return self._switch_to(self._after_call)

    def _end_of_call(self) -> int | None:
        return ObjectScanner(depth=1).find_end(self._unread)

    def _after_separators(self) -> bool:
        return self._switch_to(self._call if self._unread[0] == "{" else self._content)
