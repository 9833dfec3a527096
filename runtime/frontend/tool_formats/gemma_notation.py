"""Gemma 4's notation for values. It is JSON with bare keys, and with a control token for quotes and no escapes."""

from __future__ import annotations

import json
import re
from typing import Any, Mapping

from ...grammar.builder import literal
from .argument_schema import ArgumentSchema
from .grammar_writer import GrammarWriter

QUOTE = '<|"|>'

_BARE_KEY = r"[A-Za-z0-9_$.-]+"
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
# Past these, the rest is written as JSON. References can go round in circles, or multiply at each level.
_MAX_DEPTH = 6
_MAX_VALUES = 500


def in_notation(value: Any) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_key(key)}:{in_notation(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(in_notation, value)) + "]"
    return json.dumps(value)


def _key(name: str) -> str:
    return name if re.fullmatch(_BARE_KEY, name) else in_notation(name)


class NotationGrammar:
    """Writes a schema's grammar. What the notation's rules cannot enforce, such as a pattern, is written as JSON."""

    def __init__(self, writer: GrammarWriter) -> None:
        self._writer = writer
        self._value_count = 0
        self._any_value: str | None = None

    def value(self, schema: ArgumentSchema, depth: int = 0) -> str:
        self._value_count += 1
        if depth > _MAX_DEPTH or self._value_count > _MAX_VALUES:
            return self._writer.json(schema.standalone())
        return self._writer.rule(" | ".join(self._form(one, depth + 1) for one in schema.alternatives()))

    def _form(self, schema: ArgumentSchema, depth: int) -> str:
        if not schema.keywords:
            return self._anything()
        if schema.choices:
            return " | ".join(self._writer.marker(in_notation(choice)) for choice in schema.choices)
        if schema.lengths:
            return self._string(schema.lengths)
        if schema.types == {"object"} and schema.is_plain_object:
            return self._object(schema, depth)
        if schema.types == {"array"} and (array := self._array(schema, depth)):
            return array
        return self._writer.json(schema.standalone())

    def _string(self, lengths: tuple[int, int | None]) -> str:
        return f"{self._writer.marker(QUOTE)} {self._writer.text_without([QUOTE], lengths, then=QUOTE)}"

    def _object(self, schema: ArgumentSchema, depth: int) -> str:
        writer, properties = self._writer, schema.properties
        if not properties and schema.unlisted:
            return _any_keys(self.value(schema.unlisted, depth))
        # From the last property back: `first` may open the object, and `later` follows a property.
        first = later = '""'
        for key in sorted(properties, key=str.lower, reverse=True):  # the order that the model was taught
            member = f'{writer.marker(_key(key))} ":" {self.value(properties[key], depth)}'
            if key in schema.required:
                first, later = writer.rule(f"{member} {later}"), writer.rule(f'"," {member} {later}')
            else:
                first, later = (
                    writer.rule(f"{member} {later} | {first}"),
                    writer.rule(f'("," {member})? {later}'),
                )
        return f'"{{" {first} "}}"'

    def _array(self, schema: ArgumentSchema, depth: int) -> str | None:
        least, most = schema.keywords.get("minItems", 0), schema.keywords.get("maxItems")
        items = schema.keywords.get("items", {})
        has_plain_bounds = isinstance(least, int) and (most is None or (isinstance(most, int) and most > 0))
        if not (
            has_plain_bounds and isinstance(items, Mapping) and schema.keywords.keys() <= _ARRAY_KEYWORDS
        ):
            return None
        item = self.value(schema.part(items), depth)
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _anything(self) -> str:
        if self._any_value is None:
            scalars = [self._string((0, None)), self._writer.json({"type": ["number", "boolean", "null"]})]
            self._any_value = self._writer.recursive_rule(
                lambda value: " | ".join([*scalars, f'"[" ({value} ("," {value})*)? "]"', _any_keys(value)])
            )
        return self._any_value


def _any_keys(value: str) -> str:
    member = f"/{_BARE_KEY}/ {literal(':')} {value}"
    return f'"{{" ({member} ("," {member})*)? "}}"'
