"""Reads settings from a YAML file."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ...runtime.errors import EngineboxError
from ...runtime.options import lora_module, lora_module_text
from .fields import SETTINGS, Setting
from .keys import find_key, known_names
from .reader import SettingsReader
from .values import nearest

_MODELS = "models"
_NULLS = ("", "~", "null", "Null", "NULL")


def read_config(file: Path) -> dict[str, Any]:
    """The values by their settings' names. `models`, if the file has it, holds more such dictionaries."""
    problems: list[str] = []
    values = _read_settings(_entries(file), file, problems, is_top_level=True)
    if problems:
        raise EngineboxError("\n".join(problems))
    return values


def _read_settings(
    entries: list[tuple[yaml.Node, yaml.Node]], file: Path, problems: list[str], is_top_level: bool
) -> dict[str, Any]:
    reader = SettingsReader(problems, is_for_one_model=not is_top_level)
    values: dict[str, Any] = {}
    lines: dict[object, int] = {}
    for key_node, value_node in entries:
        place, spelling = _place(file, key_node), key_node.value
        if not isinstance(spelling, str):
            problems.append(f"{place}: a key must be the name of a setting.")
            continue
        key = find_key(spelling)
        identity = (key.setting.name, key.path) if key else spelling
        if identity in lines:
            problems.append(
                f"{place}: {spelling} is set already, on line {lines[identity]}. Remove one of the two."
            )
        elif spelling == _MODELS and is_top_level:
            values[_MODELS] = _read_models(value_node, file, problems)
        elif key is None:
            problems.append(f"{place}: {_describe_unknown(spelling)}")
        elif not _is_null(value_node):
            try:
                reader.add(f"{place}: {spelling}", key, _words(key.setting, value_node))
            except ValueError as error:
                problems.append(f"{place}: {spelling} {error}.")
        lines[identity] = key_node.start_mark.line + 1
    for name, value in reader.values().items():
        if value is not None:
            values[name] = _anchored(SETTINGS[name], value, file.absolute().parent)
    return values


def _read_models(node: yaml.Node, file: Path, problems: list[str]) -> list[dict[str, Any]]:
    if _is_null(node):
        return []
    models = []
    for entry in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        is_entry = entry is not node and isinstance(entry, yaml.MappingNode)
        models.append(_read_settings(entry.value, file, problems, is_top_level=False) if is_entry else {})
        if "model" not in models[-1]:
            problems.append(
                f"{_place(file, entry)}: models must be a list, and each entry needs a line such as `- model: NAME`."
            )
    return models


def _place(file: Path, node: yaml.Node) -> str:
    return f"{file}, line {node.start_mark.line + 1}"


def _entries(file: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    # Nodes keep their lines, repeated keys and the text as typed: YAML's own types would make 0123 into 83.
    try:
        root = yaml.compose(file.read_bytes(), yaml.SafeLoader)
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
        raise EngineboxError(f"{file} is nested too deeply.") from None
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise EngineboxError(f"{file} must hold `key: value` lines, such as `port: 8000`.")
    return root.value


def _describe_unknown(key: str) -> str:
    if key == "<<":
        return "YAML's << is not read. Put what the models share at the top level."
    suggestion = str(nearest(key.replace("-", "_").lower(), known_names()))
    if "-" in key:
        suggestion = suggestion.replace("_", "-")
    return f"there is no setting {key}. The nearest is {suggestion}; `enginebox serve --help` lists them."


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.value in _NULLS


def _words(setting: Setting, node: yaml.Node) -> str | list[str]:
    """The value as it would be typed after a flag."""
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if setting.kind is dict:
        return _as_json(node)
    if isinstance(node, yaml.SequenceNode):
        return [item.value if isinstance(item, yaml.ScalarNode) else _as_json(item) for item in node.value]
    raise ValueError("cannot be nested. Put a value that starts with { in quotes")


def _as_json(node: yaml.Node) -> str:
    try:
        return json.dumps(yaml.SafeLoader("").construct_document(node), default=str)
    except (yaml.YAMLError, TypeError, ValueError):
        raise ValueError("holds something that JSON cannot") from None


def _anchored(setting: Setting, value: Any, folder: Path) -> Any:
    """Resolves a path against the config file's folder. A hub name or a template's text is left as it is."""
    if setting.path is None:
        return value
    if setting.path == "after a name":
        in_item = replace(setting, path="or name")
        return [
            lora_module_text(name, _anchored(in_item, path, folder)) for name, path in map(lora_module, value)
        ]
    path = folder / os.path.expanduser(value)
    if not os.path.exists(path):
        if setting.path == "or name" and not value.startswith((".", "~", "/")):
            return value
        if setting.path == "or template" and ("{{" in value or "{%" in value):
            return value
    return str(path)
