"""Makes command-line flags of the settings."""

from __future__ import annotations

import argparse
from typing import Any

from ...runtime.options import flag
from .fields import SETTINGS, Setting
from .values import convert

_SHORT_FLAGS = {"output": "-o", "input_file": "-i", "output_file": "-o", "tensor_parallel_size": "-tp"}


def add_flag(parser: argparse._ActionsContainer, setting: Setting) -> None:
    """A flag that is not given is left out of the parsed arguments, so that a variable or a file can set it."""
    name, description = setting.name, setting.description
    if name == "model":
        description = "MODEL, as a flag"
    elif setting.default not in (None, False):
        description += f" (default: {setting.default})"

    def add(*flags: str, **options: Any) -> None:
        parser.add_argument(*flags, dest=name, default=argparse.SUPPRESS, **options)

    if setting.kind is bool:
        add(flag(name), action="store_true", help=description)
        add(
            flag(f"no_{name}"),
            action="store_false",
            help="turn that off" if setting.default else argparse.SUPPRESS,
        )
    else:
        flags = [_SHORT_FLAGS[name], flag(name)] if name in _SHORT_FLAGS else [flag(name)]
        nargs = "+" if setting.kind is list else None
        add(*flags, action=_StoreSetting, nargs=nargs, metavar=_placeholder(setting), help=description)


def _placeholder(setting: Setting) -> str:
    if setting.choices:
        return "{" + ",".join(setting.choices) + "}"
    return {int: "N", float: "X"}.get(setting.kind, setting.name.split("_")[-1].upper())


class _StoreSetting(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, given: Any, _: str | None = None
    ) -> None:
        try:
            setattr(namespace, self.dest, convert(SETTINGS[self.dest], given))
        except ValueError as error:
            parser.error(f"{flag(self.dest)} {error}")
