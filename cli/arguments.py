"""Parses the command line. The flags of the commands that load a model are generated from the settings."""

from __future__ import annotations

import argparse
import importlib
import re
from types import ModuleType
from typing import Any, Sequence

from ..runtime.errors import EngineboxError
from ..runtime.options import flag
from .settings.fields import SETTINGS, Settings
from .settings.flags import GIVEN, GivenFlag, add_flag, add_other_flags
from .settings.keys import known_names
from .settings.reader import SettingsReader
from .settings.sources import load_settings
from .settings.values import nearest

_COMMANDS = {
    "serve": "answer OpenAI clients with a model, exporting it first if need be",
    "export": "turn a checkpoint into a bundle, or rebuild a bundle's TensorRT engine",
    "run-batch": "answer a file of requests, with no server",
    "chat": "talk to a running server in the terminal",
    "bench": "measure a running server's speed",
    "inspect": "describe a checkpoint or bundle, and forecast its memory",
    "cache": "list the bundles in the cache, or remove those that are not in use",
    "doctor": "report the driver, GPU and TensorRT, and the target that would be chosen",
}
# These take no settings. Each one's module adds its own arguments, and is run with them.
_SELF_PARSING_COMMANDS = ("chat", "bench", "cache")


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
    arguments = [_with_dashes(argument) for argument in arguments]
    if arguments and arguments[0] in _COMMANDS:
        _add_arguments(subparsers.choices[arguments[0]], arguments[0], arguments)

    parsed, unknown = parser.parse_known_args(arguments)
    command = parsed.command
    parser = subparsers.choices[command]
    takes_settings = "MODEL" in parsed
    problems = _describe_unknown(unknown, parser, takes_settings)
    if takes_settings:
        return command, _settings(parser, parsed, problems)
    # A command that parses for itself may still have some of the settings' flags.
    vars(parsed).update(_flag_values(vars(parsed).pop(GIVEN, ()), problems))
    if problems:
        parser.error("\n".join(problems))
    if command == "doctor":
        return "self_test" if parsed.self_test else command, Settings()
    return command, parsed


def _settings(parser: argparse.ArgumentParser, parsed: argparse.Namespace, problems: list[str]) -> Settings:
    for _, key, words in parsed.given:
        if key.setting.secret and _ends_with_model(words, parsed):
            parsed.MODEL = words.pop()
    command, given = parsed.command, _flag_values(parsed.given, problems)
    if parsed.MODEL is not None and given.setdefault("model", parsed.MODEL) != parsed.MODEL:
        problems.append(f"two models were named: {parsed.MODEL} and {given['model']}")
    try:
        settings = load_settings(parsed.config, given, command)
    except EngineboxError as error:
        if not problems:
            raise
        problems.append(str(error))
    if problems:
        parser.error("\n".join(problems))
    if settings.models and command not in ("serve", "run-batch"):
        parser.error(f"the config file has a list of models, and {command} takes one. Name it as MODEL")
    if not (settings.model or settings.models):
        parser.error("name a MODEL (a hub name, a checkpoint folder or a bundle), here or in a --config file")
    return settings


def _flag_values(given: Sequence[GivenFlag], problems: list[str]) -> dict[str, Any]:
    reader = SettingsReader(problems)
    for label, key, words in given:
        reader.add(label, key, words)
    return reader.values()


def _ends_with_model(keys: list[str], parsed: argparse.Namespace) -> bool:
    """`--api-key KEY MODEL` had its meaning before the flag took several keys, and keeps it."""
    if parsed.MODEL is not None or len(keys) < 2:
        return False
    named = [words for _, key, words in parsed.given if key.setting.name == "model"]
    if named:
        return bool(named[-1] == keys[-1])
    return len(keys) == 2 or not parsed.config


def _with_dashes(argument: str) -> str:
    """What follows a dot is a key of a JSON object, and keeps its underscores."""
    return re.sub(r"^--[^=.]*", lambda name: name[0].replace("_", "-"), argument)


def _describe_unknown(
    arguments: list[str], parser: argparse.ArgumentParser, takes_settings: bool
) -> list[str]:
    names = [argument.partition("=")[0] for argument in arguments if re.match("-+[a-zA-Z]", argument)]
    if not names:  # beside an unknown flag, other words may be its values
        return [f"{argument} belongs to no flag" for argument in arguments]
    known = [*parser._option_string_actions]
    if takes_settings:
        known += [flag(name) for name in known_names() if name not in SETTINGS]
    problems = []
    for name in names:
        meant = nearest(name, known, likeness=0.75)
        problems.append(f"there is no flag {name}" + (f". The nearest is {meant}" if meant else ""))
    return problems


def _add_arguments(parser: argparse.ArgumentParser, command: str, arguments: list[str]) -> None:
    if command in _SELF_PARSING_COMMANDS:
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
        add_other_flags(parser, arguments, command)
        parser.epilog = "vLLM's other flags are honoured, accepted or refused: see docs/from-vllm.md."


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata  # slow to import, and every start would pay

        print(metadata.version("enginebox"))
        parser.exit()
