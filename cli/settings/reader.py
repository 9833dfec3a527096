"""Turns the flags of a command line, or the keys of a YAML mapping, into values of our settings."""

from __future__ import annotations

import json
import logging
from typing import Any

from .fields import SETTINGS
from .keys import Key
from .values import convert, member_value

logger = logging.getLogger(__name__)


class SettingsReader:
    """It adds what is wrong to `problems` and goes on, so that the user learns of everything in one try."""

    def __init__(self, problems: list[str], is_for_one_model: bool = False) -> None:
        self._problems = problems
        self._is_for_one_model = is_for_one_model
        self._given: dict[str, tuple[str, Key, Any]] = {}
        self._values: dict[str, Any] = {}
        self._labels: dict[str, str] = {}

    def add(self, label: str, key: Key, given: str | list[str]) -> None:
        """`label` stands for the key in messages. A later value replaces an earlier one, or joins an object."""
        name = key.setting.name
        try:
            value = _nested(key.path, member_value(given)) if key.path else convert(key.setting, given)
        except ValueError as error:
            self._problems.append(f"{label} {error}.")
            return
        if name in self._given and (key.path or self._given[name][1].path):
            value = _merged(self._given[name][2], value)
        self._given[name] = label, key, (not value if key.is_negated else value)

    def values(self) -> dict[str, Any]:
        for name, (label, key, value) in self._given.items():
            if key.is_vllms:
                self._judge(label, name, value)
            else:
                self._set(label, name, value)
        return self._values

    def _judge(self, label: str, name: str, value: Any) -> None:
        from .vllm_flags import VLLM_FLAGS
        from .vllm_rules import Refused

        try:
            verdict = VLLM_FLAGS[name].rule(value)
        except Refused as reason:
            self._problems.append(f"{label} is refused. {reason}")
            return
        if verdict.note:
            logger.log(verdict.level, "%s %s", label, verdict.note)
        for ours, asked in verdict.settings.items():
            try:
                text = asked if isinstance(asked, str) else json.dumps(asked)
                self._set(label, ours, convert(SETTINGS[ours], text))
            except ValueError as error:
                self._problems.append(f"{label} sets {ours}, which {error}.")

    def _set(self, label: str, name: str, value: Any) -> None:
        if self._is_for_one_model and not SETTINGS[name].per_model:
            self._problems.append(
                f"{label} is for the whole server. Move it out of models, to the top level."
            )
        elif self._values.setdefault(name, value) != value:
            self._problems.append(f"{label} contradicts {self._labels[name]}. Remove one of the two.")
        self._labels[name] = label


def _nested(path: tuple[str, ...], value: Any) -> Any:
    return {path[0]: _nested(path[1:], value)} if path else value


def _merged(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return {**earlier, **{key: _merged(earlier.get(key), value) for key, value in later.items()}}
