"""Turns a value that stands between tags into JSON. Only its schema tells the number 7 from the string "7"."""

from __future__ import annotations

import ast
import contextlib
import json
import warnings
from typing import Any

import msgspec

from .argument_schema import ArgumentSchema, json_type


def as_written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class ValueReader:
    """Each method returns the JSON text that has become certain."""

    def __init__(self, schema: ArgumentSchema, is_enforced: bool) -> None:
        alternatives = schema.alternatives()
        self._types = {name for one in alternatives for name in one.types}
        self._takes_any_type = not all(one.types for one in alternatives)
        self._choices = [choice for one in alternatives for choice in one.choices or ()]
        # A grammar can hold a string to a pattern or a format only as JSON, so there it has quotes.
        self._may_be_quoted = is_enforced and any(
            one.keywords and not (one.lengths or one.choices) and one.types <= {"string"}
            for one in alternatives
        )
        self._streams = self._types == {"string"} and not (self._takes_any_type or self._may_be_quoted)
        self._pieces: list[str] = []

    def opening(self) -> str:
        return '"' if self._streams else ""

    def add(self, text: str) -> str:
        if self._streams:
            return json.dumps(text, ensure_ascii=False)[1:-1]
        self._pieces.append(text)
        return ""

    def closing(self) -> str:
        if self._streams:
            return '"'
        text = "".join(self._pieces)
        typed = None if text in self._choices else _as_json(text.strip())
        if typed and self._allows(json_type(msgspec.json.decode(typed))):
            return typed
        return json.dumps(text, ensure_ascii=False)

    def _allows(self, type_name: str) -> bool:
        if type_name == "string":
            return self._may_be_quoted
        return self._takes_any_type or type_name in self._types or "string" not in self._types


def _as_json(text: str) -> str | None:
    """`text` if it is JSON. Some templates print values as Python does, so models write True and ['a'] too."""
    with contextlib.suppress(msgspec.MsgspecError, RecursionError):
        msgspec.json.decode(text)
        return text
    if text not in ("True", "False", "None") and not text.startswith(("[", "{")):
        return None
    unreadable = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, msgspec.MsgspecError)
    with contextlib.suppress(*unreadable), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of an unknown escape
        converted = json.dumps(ast.literal_eval(text), ensure_ascii=False)
        msgspec.json.decode(converted)
        return converted
    return None
