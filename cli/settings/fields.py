"""Gathers every setting in one flat class, from which the flags, variables, YAML keys and schema are made.

A setting is declared once, in the package that uses it: in the `options.py` of `export`, `server` or `runtime`,
or here if only the commands read it.
"""

from __future__ import annotations

import dataclasses
import typing
from typing import Any, Dict, Optional, Sequence, TypeVar

from ...export.options import MODEL_COMMANDS, ExportSettings
from ...runtime.options import EngineOptions, EngineSettings, setting
from ...server.options import ServerSettings

_Options = TypeVar("_Options", bound="ExportSettings | ServerSettings | EngineSettings")


@dataclasses.dataclass(frozen=True)
class _Locations:
    """Where the model comes from, and where its bundle goes."""

    model: Optional[str] = setting(
        None, "a hub name, a checkpoint folder or a bundle", MODEL_COMMANDS, path="or name"
    )
    output: Optional[str] = setting(None, "the new folder to put the bundle in", ("export",), path="always")
    revision: Optional[str] = setting(None, "a branch, tag or commit on the hub", MODEL_COMMANDS)
    tokenizer: Optional[str] = setting(
        None, "take the tokenizer from this hub name or folder", ("export", "serve"), path="or name"
    )
    download_dir: Optional[str] = setting(
        None, "where to keep downloads (default: the hub's cache)", MODEL_COMMANDS, path="always"
    )


# A dataclass takes the fields of its last base first, so --help lists these groups from right to left.
@dataclasses.dataclass(frozen=True)
class Settings(EngineSettings, ServerSettings, ExportSettings, _Locations):
    """All that the user set. Values have the right types, and are checked further when `options` hands them on."""

    verify: bool = setting(
        False,
        "run the bundle beside transformers, and fail if they disagree",
        ("export",),
        listed_after="tensor_parallel_size",
    )

    input_file: Optional[str] = setting(
        None, "the requests, in OpenAI's batch format", ("run-batch",), path="always", per_model=False
    )
    output_file: Optional[str] = setting(
        None,
        "where the results go; a second run adds the missing ones",
        ("run-batch",),
        path="always",
        per_model=False,
    )

    models: Sequence[Dict[str, Any]] = ()
    """From a config file's `models` list: the settings in which each model differs from these."""

    def options(self, kind: type[_Options], **resolved: Any) -> _Options:
        """One package's share of the settings. `resolved` holds the values that the command worked out itself."""
        names = [field.name for field in dataclasses.fields(kind) if field.name in SETTINGS]
        return kind(**{**{name: getattr(self, name) for name in names}, **resolved})

    def engine_options(self) -> EngineOptions:
        return self.options(EngineOptions)


@dataclasses.dataclass(frozen=True)
class Setting:
    """One field of `Settings`, as flags, variables, files and the schema see it."""

    name: str
    kind: type
    """str, int, float, bool or list: the field's annotation, without its Optional."""
    default: Any
    description: str
    commands: tuple[str, ...]
    """The commands that have a flag for it. The others accept it in a shared config file, and leave it out."""
    choices: tuple[str, ...] | None
    path: str | None
    """Set if the value can be a path, which in a config file is relative to that file.

    It is "always", "or name" if it may be a hub name instead, or "or template" if it may be a template's text.
    """
    listed_after: str | None
    """The setting that it follows in --help and the schema, if that is not the one declared before it."""
    per_model: bool
    """False if it concerns the whole server, so that an entry of `models` cannot have it."""

    def is_for(self, command: str) -> bool:
        """run-batch loads its models as serve does, but listens on no port."""
        is_borrowed = command == "run-batch" and "serve" in self.commands and self.per_model
        return is_borrowed or command in self.commands


def _kind(annotation: Any) -> type:
    if typing.get_origin(annotation) is typing.Union:
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


def _listed_settings() -> list[Setting]:
    annotations = typing.get_type_hints(Settings)
    listed: list[Setting] = []
    for field in dataclasses.fields(Settings):
        if not field.metadata:
            continue
        entry = Setting(field.name, _kind(annotations[field.name]), field.default, **field.metadata)
        names = [earlier.name for earlier in listed]
        place = names.index(entry.listed_after) + 1 if entry.listed_after else len(listed)
        listed.insert(place, entry)
    return listed


SETTINGS = {entry.name: entry for entry in _listed_settings()}
