"""Parses the command line. The flags of the commands that load a model are generated from the settings."""

from __future__ import annotations

import argparse
import importlib
from types import ModuleType
from typing import Any

from .settings.fields import SETTINGS, Settings
from .settings.flags import add_flag
from .settings.sources import load_settings
from .settings.values import nearest

_COMMANDS = {
    "serve": "answer OpenAI clients with a model, exporting it first if need be",
    "export": "turn a checkpoint into a bundle, or rebuild a bundle's TensorRT engine",
    "run-batch": "answer a file of requests, with no server",
    "chat": "talk to a running server in the terminal",
    "bench": "measure a running server's speed",
    "inspect": "describe a checkpoint or bundle, and forecast its memory",
    "doctor": "report the driver, GPU and TensorRT, and the target that would be chosen",
}
# These take no settings. Each one's module adds its own arguments, and is run with them.
_CLIENT_COMMANDS = ("chat", "bench")


def command_module(command: str) -> ModuleType:
    """Imports a command only when it is run, so that none pays for the libraries of the others."""
    return importlib.import_module(f"{__package__}.commands.{command.replace('-', '_')}")


def parse(arguments: list[str]) -> tuple[str, Settings | argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="enginebox", description="Serve a language model behind the OpenAI API."
    )
    parser.add_argument(
        "--version", action=_ShowVersion, nargs=0, dest=argparse.SUPPRESS, help="show the version and exit"
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, description in _COMMANDS.items():
        # No abbreviations: a flag added later would break the scripts that use them.
        subparsers.add_parser(name, help=description, description=description, allow_abbrev=False)
    if arguments and arguments[0] in _COMMANDS:
        _add_arguments(subparsers.choices[arguments[0]], arguments[0])

    parsed, unknown = parser.parse_known_args([_with_dashes(argument) for argument in arguments])
    command = parsed.command
    parser = subparsers.choices[command]
    if unknown:
        parser.error(_describe_unknown(unknown[0], parser))
    if command == "doctor":
        return "self_test" if parsed.self_test else command, Settings()
    return command, parsed if command in _CLIENT_COMMANDS else _settings(parser, vars(parsed))


def _settings(parser: argparse.ArgumentParser, given: dict[str, Any]) -> Settings:
    command, config, positional = given.pop("command"), given.pop("config", None), given.pop("MODEL", None)
    if positional is not None and given.setdefault("model", positional) != positional:
        parser.error(f"two models were named: {positional} and {given['model']}")
    settings = load_settings(config, given, command)
    if settings.models and command not in ("serve", "run-batch"):
        parser.error(f"the config file has a list of models, and {command} takes one. Name it as MODEL")
    if not (settings.model or settings.models):
        parser.error("name a MODEL (a hub name, a checkpoint folder or a bundle), here or in a --config file")
    return settings


def _with_dashes(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def _describe_unknown(argument: str, parser: argparse.ArgumentParser) -> str:
    if not argument.startswith("-"):
        return f"{argument} belongs to no flag"
    name = argument.partition("=")[0]
    meant = nearest(name, parser._option_string_actions, likeness=0.75)
    return f"there is no flag {name}" + (f". The nearest is {meant}" if meant else "")


def _add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    if command in _CLIENT_COMMANDS:
        command_module(command).add_arguments(parser)
    elif command == "doctor":
        parser.add_argument(
            "--self-test",
            action="store_true",
            help="also build and check a tiny model, and print a report for a bug",
        )
    else:
        parser.usage = "%(prog)s [MODEL] [--config FILE] [options]"
        parser.add_argument("MODEL", nargs="?", help=SETTINGS["model"].description)
        parser.add_argument("--config", metavar="FILE", help="a YAML file whose keys are these flags' names")
        for setting in SETTINGS.values():
            if setting.is_for(command):
                add_flag(parser, setting)


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata  # slow to import, and every start would pay

        print(metadata.version("enginebox"))
        parser.exit()
