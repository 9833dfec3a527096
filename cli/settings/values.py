"""Converts text to a setting's value. Flags, variables and files all use this, so they accept the same forms."""

from __future__ import annotations

import difflib
import json
import math
import re
from typing import Any, Iterable

from .fields import Setting

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_SIZE = re.compile(r"(\d{1,12}(?:\.\d+)?)([kKmM])")
_MULTIPLIERS = {"k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}  # as in vLLM


def convert(setting: Setting, given: str | list[str]) -> Any:
    """Raises a ValueError such as "is empty", before which the caller puts the flag, variable or key."""
    if setting.kind is list:
        texts = [given] if isinstance(given, str) else given
        if setting.secret:
            return [_text(text).strip() for text in texts or [""]]
        return [item for text in texts for item in _items(text)] or None
    if not isinstance(given, str):
        raise ValueError("takes one value, not a list")
    text = _text(given).strip()  # a secret made with `echo` ends in a line break
    if setting.kind is str and setting.path == "or template":
        return given
    if text in setting.aliases:
        return setting.aliases[text]
    if setting.kind is dict:
        return _object(text)
    if setting.kind is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"must be true or false, not {text!r}")
        return _BOOLEANS[text.lower()]
    if setting.kind in (int, float):
        return _number(text, setting.kind)
    if setting.choices and text not in setting.choices:
        raise ValueError(f"must be one of {', '.join(setting.choices)}, not {text!r}")
    return text


def member_value(given: str | list[str]) -> Any:
    """The value of a dotted flag, such as --hf-overrides.rope_theta: JSON if it is that, and otherwise text."""
    if not isinstance(given, str):
        return given
    try:
        return json.loads(given.lower() if given in ("True", "False") else given)
    except (ValueError, RecursionError):
        return _size(given) or given


def nearest(word: str, known: Iterable[str], likeness: float = 0.0) -> str | None:
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=likeness)
    return matches[0] if matches else None


def _text(given: str) -> str:
    if not given.strip():
        raise ValueError("is empty")
    if "\0" in given:
        raise ValueError("holds a NUL character")
    return given


def _object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("""must be a JSON object, such as '{"key": 1}' with its quotes""")
    return value


def _size(text: str) -> int | None:
    match = _SIZE.fullmatch(text)
    return round(float(match[1]) * _MULTIPLIERS[match[2]]) if match else None


def _number(text: str, kind: type) -> Any:
    if kind is int and (size := _size(text)):
        return size
    try:
        number = kind(text)
        if math.isfinite(number):
            return number
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"must be a {'whole ' if kind is int else ''}number, not {text!r}")


def _items(text: str) -> list[str]:
    """Splits a list written with commas, which suits a variable, or as JSON, which is how vLLM takes it."""
    if re.match(r'\s*{\s*"', text):  # a JSON object is one item
        return [text]
    if not text.lstrip().startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    try:
        items = json.loads(text)
    except ValueError:
        items = None
    if items is None or not all(isinstance(item, str) and item for item in items):
        raise ValueError(f"must be names with commas between, or a JSON list of strings, not {text!r}")
    return items
