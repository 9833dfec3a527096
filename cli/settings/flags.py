"""Makes command-line flags of the settings."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple, Sequence

from ...runtime.options import flag
from .fields import Setting
from .keys import Key, find_key

_SHORT_FLAGS = {"output": "-o", "input_file": "-i", "output_file": "-o", "tensor_parallel_size": "-tp"}


GIVEN = "given"
"""In the parsed arguments: a `GivenFlag` for each flag, in order."""


class GivenFlag(NamedTuple):
    label: str
    key: Key
    words: str | list[str]
    """As they were typed, and not yet checked."""


def add_flag(parser: argparse._ActionsContainer, setting: Setting) -> None:
    name, description = setting.name, setting.description
    if name == "model":
        description = "MODEL, as a flag"
    elif setting.default not in (None, False):
        description += f" (default: {setting.default})"

    flags = [_SHORT_FLAGS[name], flag(name)] if name in _SHORT_FLAGS else [flag(name)]
    _add(parser, flags, Key(setting), description)
    if setting.kind is bool:
        description = "turn that off" if setting.default else argparse.SUPPRESS
        _add(parser, [flag(f"no_{name}")], Key(setting, is_negated=True), description)


def add_other_flags(parser: argparse.ArgumentParser, arguments: Sequence[str], command: str) -> None:
    """Adds vLLM's flags and dotted ones, but only those among `arguments`: there are hundreds."""
    for argument in arguments:
        name = "-O" if argument.startswith("-O") else argument.partition("=")[0]
        if name.startswith("-") and name not in parser._option_string_actions:
            key = find_key(name[2:] if name.startswith("--") else name)
            if key and (key.is_vllms or key.setting.is_for(command)):
                _add(parser, [name], key, argparse.SUPPRESS)


def _add(parser: argparse._ActionsContainer, flags: list[str], key: Key, description: str) -> None:
    counts: dict[type, Any] = {bool: 0, list: "+"}
    parser.add_argument(
        *flags,
        dest=GIVEN,
        default=(),
        action=_Record,
        const=key,
        nargs=counts.get(key.setting.kind),
        metavar=_placeholder(key.setting),
        help=description,
    )


def _placeholder(setting: Setting) -> str:
    if setting.choices:
        return "{" + ",".join(setting.choices) + "}"
    return {int: "N", float: "X", dict: "JSON"}.get(setting.kind, setting.name.split("_")[-1].upper())


class _Record(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, given: Any, _: str | None = None
    ) -> None:
        label = self.option_strings[-1].partition(".")[0]
        entry = GivenFlag(label, self.const, "true" if self.nargs == 0 else given)
        setattr(namespace, GIVEN, [*getattr(namespace, GIVEN), entry])
