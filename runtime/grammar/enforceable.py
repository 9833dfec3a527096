"""Rewrites a JSON Schema so that llguidance takes it.

A keyword that llguidance lacks is put another way where that is possible, and is otherwise left out. Putting it
another way may allow fewer values, but never one that the schema forbids.
"""

from __future__ import annotations

import functools
import json
import re
from typing import Any, Mapping, NamedTuple

from .json_schema import HOLD_SCHEMAS, Schema, referred, with_subschemas, without_nulls
from .matcher import schema_error

_NEVER_ENFORCED = frozenset(
    (
        *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
        *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
        *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    )
)
# Whether these can be enforced depends on their values, so llguidance is asked.
_SOMETIMES_ENFORCED = frozenset(
    (
        *("format", "pattern", "patternProperties", "minProperties", "maxProperties"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    )
)
_ALWAYS_KEPT = frozenset(
    (
        *("type", "const", "enum", "required", "minLength", "maxLength", "minItems", "maxItems"),
        *("$ref", "$id", "id", "$anchor", "$schema"),
        *HOLD_SCHEMAS,
    )
)
# Its words for a value that is valid, but beyond it. Any other fault is the caller's, and is refused later.
_BEYOND_IT = re.compile(
    "not supported|only supported|Unknown format|unrecognized escape|Failed to generate|too many digits|not disjoint"
)
_MAX_QUESTIONS = 256
"""For one schema, since each compiles a grammar. The keywords after them stay as they are."""
_MAX_COPIED_CHARS = 1 << 14
"""Listing a dict's keys copies the schema of its values, which could multiply at every level."""

_FORMATS_OF_ANY_STRING = ("binary", "password", "path", "file-path", "directory-path")
_FORMAT_PATTERNS = {
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    **{
        f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
        for version in range(1, 9)
    },
}
# Some releases of pydantic describe a Decimal with a look-ahead, and then any limits on its digits.
_DECIMAL_START = r"^(?!^[-+.]*$)[+-]?0*"
_ANY_DECIMAL = _DECIMAL_START + r"\d*\.?\d*$"
_PLAIN_DECIMAL = r"^[+-]?\d+(\.\d+)?$"


class _Union(NamedTuple):
    schema: Schema
    prefix: str
    discriminator: Any


class Enforceable:
    def __init__(self, schema: Mapping[str, Any], request_field: str) -> None:
        self.left_out: list[str] = []
        """The path of each keyword that `self.schema` does not enforce."""
        self._request_field = request_field
        self._original = without_nulls(schema)
        self._questions: set[str] = set()
        self._copied_chars = 0
        self._unions: list[_Union] = []
        self.schema = self._rewritten(self._original, "")
        self._rewrite_unions()

    def _rewritten(self, given: Mapping[str, Any], prefix: str) -> Schema:
        schema = {key: value for key, value in given.items() if not _is_annotation(key, value)}
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        _spell_out_format(schema)
        self._spell_out_decimal(schema, prefix)
        self._list_property_names(schema)
        for keyword in list(schema):
            if keyword in _NEVER_ENFORCED or self._is_beyond_llguidance(schema, keyword):
                del schema[keyword]
                self.left_out.append(prefix + keyword)
        schema = with_subschemas(schema, lambda inner, path: self._rewritten(inner, f"{prefix}{path}."))
        if isinstance(schema.get("oneOf"), list) and "anyOf" not in schema:
            self._unions.append(_Union(schema, prefix, given.get("discriminator")))
        return schema

    def _spell_out_decimal(self, schema: Schema, prefix: str) -> None:
        pattern = schema.get("pattern")
        if isinstance(pattern, str) and pattern.startswith(_DECIMAL_START):
            schema["pattern"] = _PLAIN_DECIMAL
            if pattern != _ANY_DECIMAL:
                self.left_out.append(f"{prefix}pattern")

    def _list_property_names(self, schema: Schema) -> None:
        """A dict whose keys are those of an enum is an object with optional properties."""
        names = self._followed(schema.get("propertyNames"), self._original)
        listed = names.get("enum") if names.keys() <= {"enum", "type", "title", "description"} else None
        is_dict = not schema.keys() & {"properties", "patternProperties"}
        values = schema.get("additionalProperties", True)
        if not (is_dict and isinstance(listed, list) and all(isinstance(name, str) for name in listed)):
            return
        self._copied_chars += len(listed) * len(json.dumps(values))
        if self._copied_chars <= _MAX_COPIED_CHARS:
            del schema["propertyNames"]
            schema.update(properties=dict.fromkeys(listed, values), additionalProperties=False)

    def _is_beyond_llguidance(self, schema: Schema, keyword: str) -> bool:
        if keyword not in _SOMETIMES_ENFORCED:
            return False
        question = json.dumps(_alone(schema, keyword))
        self._questions.add(question)
        if len(self._questions) > _MAX_QUESTIONS:
            return False
        return bool(_BEYOND_IT.search(_remembered_error(question, self._request_field)))

    def _rewrite_unions(self) -> None:
        """llguidance takes `oneOf` only if it can prove that no value fits two branches."""
        untagged = []
        for union, prefix, discriminator in self._unions:
            tag = discriminator.get("propertyName") if isinstance(discriminator, Mapping) else None
            if isinstance(tag, str) and self._require_tag(union, tag):
                union["anyOf"] = union.pop("oneOf")
            else:
                untagged.append((union, prefix))
        if untagged and "oneOf" in _remembered_error(json.dumps(self.schema), self._request_field):
            for union, prefix in untagged:
                union["anyOf"] = union.pop("oneOf")
                self.left_out.append(f"{prefix}oneOf")

    def _require_tag(self, union: Schema, tag: str) -> bool:
        """A tag that has a default is not listed as required, but without it nobody can tell the branch."""
        all_have_it = True
        unvisited, seen = [union], set()
        while unvisited:
            schema = self._followed(unvisited.pop(), self.schema)
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            branches = schema.get("oneOf", schema.get("anyOf"))
            properties, required = schema.get("properties"), schema.get("required", [])
            if isinstance(branches, list):
                unvisited += branches
            elif isinstance(properties, Mapping) and tag in properties and isinstance(required, list):
                schema["required"] = required if tag in required else [*required, tag]
            else:
                all_have_it = False
        return all_have_it

    @staticmethod
    def _followed(schema: Any, root: Schema) -> Schema:
        """What `schema` refers to, or else itself. It is empty if that is no object."""
        if isinstance(schema, dict) and "$ref" in schema:
            schema = referred(root, schema["$ref"])
        return schema if isinstance(schema, dict) else {}


_remembered_error = functools.lru_cache(64)(schema_error)


def _is_annotation(key: str, value: Any) -> bool:
    """Beside a recursive `$ref`, llguidance refuses one that it does not know."""
    if key in _ALWAYS_KEPT or key in _SOMETIMES_ENFORCED or key in _NEVER_ENFORCED:
        return False
    may_hold_schemas = isinstance(value, Mapping) and key not in ("discriminator", "default")
    return not may_hold_schemas


def _spell_out_format(schema: Schema) -> None:
    name = schema.get("format")
    if name in _FORMATS_OF_ANY_STRING:
        del schema["format"]
    elif isinstance(name, str) and name in _FORMAT_PATTERNS and "pattern" not in schema:
        schema["pattern"] = _FORMAT_PATTERNS[schema.pop("format")]


def _alone(schema: Schema, keyword: str) -> Schema:
    """A small schema with only that keyword, and what decides whether it can be enforced."""
    kept = ["type", keyword]
    if keyword in ("minProperties", "maxProperties"):
        kept += ["properties", "required"]
    return with_subschemas({key: schema[key] for key in kept if key in schema}, lambda *_: {})
