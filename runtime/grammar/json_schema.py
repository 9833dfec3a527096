"""Finds the way around a JSON Schema. Nobody has validated it, so what is malformed is left as it is."""

from __future__ import annotations

from typing import Any, Callable, Dict, Mapping

Schema = Dict[str, Any]

HOLD_SCHEMAS = frozenset(
    ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
)
"""One schema, or a list of them."""
_HOLD_NAMED_SCHEMAS = frozenset(("properties", "patternProperties", "$defs", "definitions"))
_TAKE_ANY_VALUE = ("const", "default")

CONSTRAINTS = frozenset(
    (
        "$ref",
        "allOf",
        "anyOf",
        "oneOf",
        "const",
        "enum",
        "patternProperties",
        "minProperties",
        "maxProperties",
    )
)
"""The keywords that can constrain an object beyond its list of properties, and that llguidance knows."""


def with_subschemas(schema: Mapping[str, Any], change: Callable[[Mapping[str, Any], str], Any]) -> Schema:
    """A copy in which `change` replaces each schema directly inside. It is also given that schema's path."""

    def changed(value: Any, path: str) -> Any:
        if isinstance(value, list):
            return [changed(item, f"{path}.{index}") for index, item in enumerate(value)]
        return change(value, path) if isinstance(value, Mapping) else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in HOLD_SCHEMAS:
            copy[keyword] = changed(value, keyword)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {name: changed(each, f"{keyword}.{name}") for name, each in value.items()}
    return copy


def without_nulls(schema: Mapping[str, Any]) -> Schema:
    """Clients write null for a keyword that is not set. It stays where it is a value, as in `const` or `enum`."""
    given = {key: value for key, value in schema.items() if value is not None or key in _TAKE_ANY_VALUE}
    for keyword in _HOLD_NAMED_SCHEMAS & given.keys():
        if isinstance(given[keyword], Mapping):
            given[keyword] = {name: each for name, each in given[keyword].items() if each is not None}
    return with_subschemas(given, lambda inner, _: without_nulls(inner))


def referred(root: Mapping[str, Any], reference: Any) -> Any:
    """What a `$ref` such as `#/$defs/Name` points to, or None."""
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, Mapping) else None
    return target
