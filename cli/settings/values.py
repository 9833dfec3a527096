"""Converts text to a setting's value. Flags, variables and files all use this, so they accept the same forms."""

from __future__ import annotations

import difflib
import json
import math
from typing import Any, Iterable

from .fields import Setting

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def convert(setting: Setting, given: str | list[str]) -> Any:
    """Raises a ValueError such as "is empty", before which the caller puts the flag, variable or key."""
    if setting.kind is list:
        texts = [given] if isinstance(given, str) else given
        return [item for text in texts for item in _items(text)] or None
    if not isinstance(given, str):
        raise ValueError("takes one value, not a list")
    if not given.strip():
        raise ValueError("is empty")
    if "\0" in given:
        raise ValueError("holds a NUL character")
    if setting.kind is str and setting.path == "or template":
        return given
    text = given.strip()  # a secret made with `echo` ends in a line break
    if setting.kind is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"must be true or false, not {text!r}")
        return _BOOLEANS[text.lower()]
    if setting.kind in (int, float):
        return _number(text, setting.kind)
    if setting.choices and text not in setting.choices:
        raise ValueError(f"must be one of {', '.join(setting.choices)}, not {text!r}")
    return text


def nearest(word: str, known: Iterable[str], likeness: float = 0.0) -> str | None:
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=likeness)
    return matches[0] if matches else None


def _number(text: str, kind: type) -> Any:
    try:
        number = kind(text)
        if math.isfinite(number):
            return number
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"must be a {'whole ' if kind is int else ''}number, not {text!r}")


def _items(text: str) -> list[str]:
    """Splits a list written with commas, which suits a variable, or as JSON, which is how vLLM takes it."""
    if not text.lstrip().startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    try:
        items = json.loads(text)
    except ValueError:
        items = None
    if items is None or not all(isinstance(item, str) and item for item in items):
        raise ValueError(f"must be names with commas between, or a JSON list of strings, not {text!r}")
    return items
