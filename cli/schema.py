"""The config file's JSON Schema, for editors. `python -m enginebox.cli.schema` prints it."""

from __future__ import annotations

import json
from typing import Any

from .settings.fields import SETTINGS, Setting

# A quoted number or truth value is read as one, so an editor must not mark it.
_FORMS: dict[type, dict[str, Any]] = {
    str: {"type": ["string", "number", "null"]},
    int: {"type": ["integer", "string", "null"], "pattern": r"^[-+]?\d[\d_]*$"},
    float: {"type": ["number", "string", "null"], "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"},
    bool: {"enum": [True, False, "true", "false", "yes", "no", "on", "off", 1, 0, None]},
    list: {"type": ["array", "string", "null"], "items": {"type": "string"}},
}


def schema() -> dict[str, Any]:
    properties = {}
    for name, setting in SETTINGS.items():
        properties[name.replace("_", "-")] = _property(setting)
        if setting.default is True:
            opposite = f"turns {name.replace('_', '-')} off"
            properties[f"no-{name.replace('_', '-')}"] = {"description": opposite, **_FORMS[bool]}
    with_underscores = {
        f"^{key.replace('-', '[-_]')}$": {"$ref": f"#/properties/{key}"} for key in properties if "-" in key
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "enginebox settings",
        "type": "object",
        "properties": properties,
        "patternProperties": with_underscores,
        "additionalProperties": False,
    }


def _property(setting: Setting) -> dict[str, Any]:
    form = {"enum": [*setting.choices, None]} if setting.choices else _FORMS[setting.kind]
    default = {} if setting.default is None else {"default": setting.default}
    return {"description": setting.description, **form, **default}


def schema_text() -> str:
    return json.dumps(schema(), indent=2) + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
