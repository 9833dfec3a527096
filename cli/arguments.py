"""The command line, made from the settings."""

from __future__ import annotations

import argparse
import dataclasses
import typing
from importlib import metadata
from typing import Any

from ..runtime.options import flag
from .settings import Settings

_COMMANDS = {
    "serve": "answer OpenAI clients with a model, exporting it first if need be",
    "export": "turn a checkpoint into a bundle, or rebuild a bundle's TensorRT engine",
    "inspect": "describe a checkpoint or bundle, and forecast its memory",
    "doctor": "report the driver, GPU and TensorRT, and the target that would be chosen",
}


def parse(arguments: list[str]) -> tuple[str, Settings]:
    parser = argparse.ArgumentParser(
        prog="enginebox", description="Serve a language model behind the OpenAI API."
    )
    parser.add_argument("--version", action="version", version=metadata.version("enginebox"))
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {name: _add_command(subparsers, name) for name in _COMMANDS}

    given = vars(parser.parse_args(arguments))
    command = given.pop("command")
    positional = given.pop("MODEL", None)
    if positional is not None and given.setdefault("model", positional) != positional:
        commands[command].error(f"two models were named: {positional} and {given['model']}")
    if command != "doctor" and "model" not in given:
        commands[command].error("name a MODEL: a hub name, a checkpoint folder or a bundle")
    return command, Settings(**given)


def _add_command(subparsers: Any, command: str) -> argparse.ArgumentParser:
    # No abbreviations: a flag added later would break the scripts that use them.
    parser = subparsers.add_parser(
        command,
        help=_COMMANDS[command],
        description=_COMMANDS[command],
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    types = typing.get_type_hints(Settings)
    for field in dataclasses.fields(Settings):
        if command in field.metadata["commands"]:
            _add_flag(parser, field, types[field.name])
    return parser


def _add_flag(parser: argparse.ArgumentParser, field: dataclasses.Field[Any], kind: Any) -> None:
    description = field.metadata["help"]
    if typing.get_origin(kind) is typing.Union:
        kind = typing.get_args(kind)[0]
    if field.name == "model":
        parser.add_argument("MODEL", nargs="?", help=description)
        description = "the same, as a flag"
    elif field.default not in (None, False):
        description += f" (default: {field.default})"

    def add(name: str, shown: str, *short: str, **options: Any) -> None:
        parser.add_argument(*short, flag(name), dest=field.name, help=shown, **options)
        for spelling in {f"--{name}", f"--{name}".replace("--no_", "--no-")} - {flag(name)}:
            parser.add_argument(spelling, dest=field.name, help=argparse.SUPPRESS, **options)

    if kind is bool:
        add(field.name, description, action="store_true")
        add(f"no_{field.name}", "turn that off" if field.default else argparse.SUPPRESS, action="store_false")
    elif typing.get_origin(kind) is list:
        add(field.name, description, nargs="+", metavar="NAME")
    else:
        short = ["-o"] if field.name == "output" else []
        choices = field.metadata["choices"]
        metavar = None if choices else {int: "N", float: "X"}.get(kind, field.name.split("_")[-1].upper())
        add(field.name, description, *short, type=kind, choices=choices, metavar=metavar)
