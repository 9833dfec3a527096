"""The config file's JSON Schema, for editors. `python -m enginebox.cli.schema` prints it."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, Iterator

from .settings.fields import SETTINGS, Setting

# A quoted number or truth value is read as one, so an editor must not mark it.
_FORMS: dict[type, dict[str, Any]] = {
    str: {"type": ["string", "number", "null"]},
    int: {"type": ["integer", "string", "null"], "pattern": r"^([-+]?\d[\d_]*|[\d.]+[kKmM])$"},
    float: {"type": ["number", "string", "null"], "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"},
    bool: {"enum": [True, False, "true", "false", "yes", "no", "on", "off", 1, 0, None]},
    list: {"type": ["array", "string", "null"], "items": {"type": "string"}},
    dict: {"type": ["object", "string", "null"]},
}


def schema() -> dict[str, Any]:
    keys = dict(_keys())
    for_a_model = {key: _reference(key) for key, setting in keys.items() if setting.per_model}
    properties = {key: _property(setting) for key, setting in keys.items()}
    properties["models"] = {
        "description": "several models behind one port; the top level has their defaults",
        "type": ["array", "null"],
        "items": {**_object(for_a_model), "required": ["model"]},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "enginebox settings",
        **_object(properties),
    }


def _keys() -> Iterator[tuple[str, Setting]]:
    for name, setting in SETTINGS.items():
        key = name.replace("_", "-")
        yield key, setting
        if setting.default is True:
            yield f"no-{key}", replace(setting, description=f"turns {key} off", default=None)


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    with_underscores = {f"^{key.replace('-', '[-_]')}$": _reference(key) for key in properties if "-" in key}
    return {
        "type": "object",
        "properties": properties,
        "patternProperties": with_underscores,
        "additionalProperties": False,
    }


def _reference(key: str) -> dict[str, str]:
    return {"$ref": f"#/properties/{key}"}


def _property(setting: Setting) -> dict[str, Any]:
    form = {"enum": [*setting.choices, None]} if setting.choices else _FORMS[setting.kind]
    if setting.aliases:
        form = {"anyOf": [form, {"enum": [*setting.aliases]}]}
    default = {} if setting.default is None else {"default": setting.default}
    return {"description": setting.description, **form, **default}


def schema_text() -> str:
    return json.dumps(schema(), indent=2) + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
