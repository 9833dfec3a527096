"""Reads a tool's JSON Schema one value at a time, for the formats that do not write their arguments as JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Mapping

from ...grammar.json_schema import referred
from ..request import JsonSchema

_ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator")
) | {"$comment", "$defs", "$id", "$schema", "definitions"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_TEXT_KEYWORDS = {"type", "minLength", "maxLength"}
# Bounds on following $ref and anyOf, which can go round in circles.
_MAX_HOPS = 16
_MAX_ALTERNATIVES = 256

_JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def json_type(value: Any) -> str:
    """Integers count as numbers."""
    return _JSON_TYPES.get(type(value), "array")


@dataclass(frozen=True)
class ArgumentSchema:
    """A part of a tool's schema. Nobody has validated it, so a keyword that is malformed counts as unknown."""

    keywords: Mapping[str, Any]
    """Only those that constrain the value."""
    root: JsonSchema

    @classmethod
    def of_tool(cls, parameters: JsonSchema) -> ArgumentSchema:
        untyped = {key: value for key, value in parameters.items() if key != "type"}
        return cls({}, parameters).part(untyped if "$ref" in untyped else parameters)

    def part(self, schema: Any) -> ArgumentSchema:
        """A schema that stands inside this one. A plain reference is followed."""
        keywords: Mapping[str, Any] = {}
        for _ in range(_MAX_HOPS):
            if not isinstance(schema, Mapping):
                return ArgumentSchema({"not": {}} if schema is False else {}, self.root)
            keywords = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
            schema = self._referred(keywords)
            if schema is None:
                break
        return ArgumentSchema(keywords, self.root)

    def alternatives(self) -> list[ArgumentSchema]:
        """A value must fit one of these, each of which has one type where that is possible."""
        found: list[ArgumentSchema] = []
        unsplit = [self]
        for _ in range(_MAX_ALTERNATIVES):
            if not unsplit:
                return found
            schema = unsplit.pop()
            branches = schema._branches()
            unsplit += reversed(branches)
            found += [] if branches else [schema]
        return [self]

    @property
    def types(self) -> set[str]:
        """The JSON types that it allows, or nothing if it does not say."""
        if self.choices is not None:
            return set(map(json_type, self.choices))
        named = self.keywords.get("type")
        if not isinstance(named, str):
            return set()
        return {"number" if named == "integer" else named}

    @property
    def choices(self) -> list[Any] | None:
        """All the values that it allows, if it only lists them."""
        if self.keywords.keys() - {"type"} == {"const"}:
            return [self.keywords["const"]]
        listed = self.keywords.get("enum")
        if self.keywords.keys() - {"type"} != {"enum"} or not isinstance(listed, list):
            return None
        named = self.keywords.get("type")
        wanted = "number" if named == "integer" else named
        return [value for value in listed if wanted in (None, json_type(value))]

    @property
    def lengths(self) -> tuple[int, int | None] | None:
        """The least and the most characters, if it allows any string of such a length."""
        least, most = self.keywords.get("minLength", 0), self.keywords.get("maxLength")
        is_text = self.keywords.get("type") == "string" and self.keywords.keys() <= _TEXT_KEYWORDS
        if is_text and isinstance(least, int) and (most is None or isinstance(most, int)):
            return least, most
        return None

    @property
    def properties(self) -> dict[str, ArgumentSchema]:
        listed = self.keywords.get("properties")
        if not isinstance(listed, Mapping):
            return {}
        return {name: self.part(schema) for name, schema in listed.items() if schema is not False}

    @property
    def required(self) -> list[Any]:
        names = self.keywords.get("required", [])
        return names if isinstance(names, list) else [names]

    @property
    def unlisted(self) -> ArgumentSchema | None:
        """The schema of a property that is not listed, or None if there may be none."""
        schema = self.keywords.get("additionalProperties", True)
        return None if schema is False else self.part(schema)

    @property
    def is_plain_object(self) -> bool:
        """Whether it is no more than a list of properties, some of which are required."""
        names = self.properties.keys()
        has_required = all(isinstance(name, str) and name in names for name in self.required)
        return self.keywords.keys() <= _OBJECT_KEYWORDS and has_required

    def as_plain_object(self) -> ArgumentSchema:
        """Without the keywords that say more than a list of properties does."""
        kept = {key: value for key, value in self.keywords.items() if key in _OBJECT_KEYWORDS}
        return ArgumentSchema(kept, self.root)

    def standalone(self) -> JsonSchema:
        """This part as a schema of its own. If it has references, the tool's schema goes along."""
        reference = '"$ref": "#'
        if reference not in json.dumps(self.keywords, default=repr):
            return self.keywords
        root = {key: value for key, value in self.root.items() if key not in ("$id", "$schema")}
        text = json.dumps({**self.keywords, "$defs": {"tool": root}}, default=repr)
        return json.loads(text.replace(reference, reference + "/$defs/tool"))

    def _referred(self, keywords: Mapping[str, Any]) -> Any:
        """The schema that `keywords` merely stand for, if any."""
        wrapped, reference = keywords.get("allOf"), keywords.get("$ref")
        if len(keywords) != 1:
            return None
        if isinstance(wrapped, list) and len(wrapped) == 1:
            return wrapped[0]
        return referred(self.root, reference)

    def _branches(self) -> list[ArgumentSchema]:
        keywords = self.keywords
        if isinstance(keywords.get("type"), list):
            return [self.part({**keywords, "type": name}) for name in keywords["type"]]
        branches = keywords.get("anyOf", keywords.get("oneOf"))
        return list(map(self.part, branches)) if len(keywords) == 1 and isinstance(branches, list) else []
