"""Gathers every setting in one flat class, from which the flags, variables, YAML keys and schema are made.

A setting is declared once, in the package that uses it: in the `options.py` of `export`, `server` or `runtime`,
or here if only the commands read it.
"""

from __future__ import annotations

import dataclasses
import typing
from typing import Any, Dict, Mapping, Optional, Sequence, TypeVar

from ...export.options import MODEL_COMMANDS, ExportSettings
from ...runtime.options import LONGEST_THAT_FITS, EngineOptions, EngineSettings, setting
from ...server.options import ServerSettings

_Options = TypeVar("_Options", bound="ExportSettings | ServerSettings | EngineSettings")

_STORED_FORMATS = ("awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4")
# vLLM also names a format by the kernels that it reads it with.
_FORMAT_ALIASES = {
    **dict.fromkeys(("auto_awq", "awq_marlin"), "awq"),
    **dict.fromkeys(("auto_gptq", "gptq_marlin"), "gptq"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_mixed"), "modelopt"),
    "gpt_oss_mxfp4": "mxfp4",
    "None": None,
}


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

    quantization: Optional[str] = setting(
        None,
        "refuse a checkpoint that is not stored in this format; fp8 also rounds a plain one",
        MODEL_COMMANDS,
        choices=_STORED_FORMATS,
        aliases=_FORMAT_ALIASES,
        listed_after="quantize",
    )
    task: str = setting(
        "auto",
        "refuse a model that cannot do this; generate and embed also set --runner",
        choices=("auto", "generate", "embed", "score"),
        aliases={"embedding": "embed"},
        listed_after="verify",
    )
    generation_config: str = setting(
        "auto",
        "where sampling defaults come from: auto for the model, vllm for none, or a folder",
        path="or name",
        listed_after="default_chat_template_kwargs",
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
        return self.options(EngineOptions, max_model_len=None if self.fits_context else self.max_model_len)

    @property
    def fits_context(self) -> bool:
        return self.max_model_len == LONGEST_THAT_FITS


@dataclasses.dataclass(frozen=True)
class Setting:
    """One field of `Settings`, as flags, variables, files and the schema see it. Or one of vLLM's flags."""

    name: str
    kind: type
    """str, int, float, bool, list or dict: the field's annotation, without its Optional."""
    default: Any = None
    description: str = ""
    commands: tuple[str, ...] = ()
    """The commands that have a flag for it. The others accept it in a shared config file, and leave it out."""
    choices: tuple[str, ...] | None = None
    aliases: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Other words that it takes, and the values that they stand for."""
    path: str | None = None
    """Set if the value can be a path, which in a config file is relative to that file.

    It is "always", "or name" if it may be a hub name instead, or "or template" if it may be a template's text.
    A list whose items are NAME=PATH has "after a name".
    """
    secret: bool = False
    """A secret is taken as typed: commas do not make a list of it."""
    listed_after: str | None = None
    """The setting that it follows in --help and the schema, if that is not the one declared before it."""
    per_model: bool = True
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
