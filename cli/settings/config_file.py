"""Reads settings from a YAML file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import yaml

from ...runtime.errors import EngineboxError
from .fields import SETTINGS, Setting
from .values import convert, nearest

_MODELS = "models"
_NULLS = ("", "~", "null", "Null", "NULL")


def read_config(file: Path) -> dict[str, Any]:
    """The values by their settings' names. `models`, if the file has it, holds more such dictionaries."""
    return _read_settings(_entries(file), file, is_top_level=True)


def _read_settings(
    entries: list[tuple[yaml.Node, yaml.Node]], file: Path, is_top_level: bool
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key_node, value_node in entries:
        place = _place(file, key_node)
        key = key_node.value
        if not isinstance(key, str):
            raise EngineboxError(f"{place}: a key must be the name of a setting.")
        setting, negated = (None, False) if key == _MODELS and is_top_level else _setting_for(key, place)
        name = setting.name if setting else _MODELS
        if name in lines:
            raise EngineboxError(
                f"{place}: {key} is set already, on line {lines[name]}. Remove one of the two."
            )
        lines[name] = key_node.start_mark.line + 1
        if setting is None:
            values[name] = _read_models(value_node, file)
            continue
        if not (is_top_level or setting.per_model):
            raise EngineboxError(
                f"{place}: {key} is for the whole server. Move it out of models, to the top level."
            )
        try:
            value = _value(setting, value_node)
        except ValueError as error:
            raise EngineboxError(f"{place}: {key} {error}.") from None
        if value is not None:
            values[setting.name] = not value if negated else _anchored(setting, value, file.absolute().parent)
    return values


def _read_models(node: yaml.Node, file: Path) -> list[dict[str, Any]]:
    if _is_null(node):
        return []
    models = []
    for entry in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        is_entry = entry is not node and isinstance(entry, yaml.MappingNode)
        models.append(_read_settings(entry.value, file, is_top_level=False) if is_entry else {})
        if "model" not in models[-1]:
            raise EngineboxError(
                f"{_place(file, entry)}: models must be a list, and each entry needs a line such as `- model: NAME`."
            )
    return models


def _place(file: Path, node: yaml.Node) -> str:
    return f"{file}, line {node.start_mark.line + 1}"


def _entries(file: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    # Nodes keep their lines, repeated keys and the text as typed: YAML's own types would make 0123 into 83.
    try:
        root = yaml.compose(file.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise EngineboxError(f"Cannot read the config file {file}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # str(error) would quote the line, which may hold the API key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise EngineboxError(f"{file}, line {line}: this is not valid YAML: {problem}.") from None
    except yaml.YAMLError:
        raise EngineboxError(f"{file} is not readable text. Save it as UTF-8.") from None
    except RecursionError:
        raise EngineboxError(f"{file} is nested too deeply. Settings are flat `key: value` lines.") from None
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise EngineboxError(f"{file} must hold `key: value` lines, such as `port: 8000`.")
    return root.value


def _setting_for(key: str, place: str) -> tuple[Setting, bool]:
    """The setting, and whether the key is its `no-` form."""
    name = key.replace("-", "_")
    if name in SETTINGS:
        return SETTINGS[name], False
    opposite = SETTINGS.get(name[3:]) if name.startswith("no_") else None
    if opposite and opposite.kind is bool:
        return opposite, True
    if key == "<<":
        raise EngineboxError(f"{place}: YAML's << is not read. Put what the models share at the top level.")
    suggestion = str(nearest(name.lower(), SETTINGS))
    if "-" in key:
        suggestion = suggestion.replace("_", "-")
    raise EngineboxError(
        f"{place}: there is no setting {key}. The nearest is {suggestion}; `enginebox serve --help` lists them."
    )


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.value in _NULLS


def _value(setting: Setting, node: yaml.Node) -> Any:
    if _is_null(node):
        return None
    if isinstance(node, yaml.ScalarNode):
        return convert(setting, node.value)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return convert(setting, [item.value for item in node.value])
    raise ValueError("cannot be nested. Put a value that starts with { in quotes")


def _anchored(setting: Setting, value: Any, folder: Path) -> Any:
    """Resolves a path against the config file's folder. A hub name or a template's text is left as it is."""
    if setting.path is None:
        return value
    path = folder / os.path.expanduser(value)
    if not os.path.exists(path):
        if setting.path == "or name" and not value.startswith((".", "~", "/")):
            return value
        if setting.path == "or template" and ("{{" in value or "{%" in value):
            return value
    return str(path)
