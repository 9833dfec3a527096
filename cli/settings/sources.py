"""Joins the sources of settings: a flag beats an ENGINEBOX_* variable, which beats the YAML file."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import Any, Mapping, Sequence

from ...runtime.errors import EngineboxError
from .fields import SETTINGS, Settings
from .values import convert, nearest

logger = logging.getLogger(__name__)

_PREFIX = "ENGINEBOX_"
_VLLM_KEY = "VLLM_API_KEY"
_OTHER_VARIABLES = ("cache", "config", "cpu_isa")
# Kubernetes sets these in every pod for each Service whose name starts with "enginebox".
_SERVICE_LINK = re.compile(r"(.*_)?(service_host|service_port(_.*)?|port_\d+_(tcp|udp|sctp)(_.*)?)")
_SERVICE_ADDRESSES = ("tcp://", "udp://", "sctp://")


def load_settings(
    config: str | os.PathLike[str] | None = None,
    flags: Mapping[str, Any] | None = None,
    command: str = "serve",
) -> Settings:
    """`config` is a YAML file, by default the one that ENGINEBOX_CONFIG names.

    One file can serve several commands: a setting that `command` does not take is checked, and then left out.
    """
    values: dict[str, Any] = {}
    config = config or os.environ.get(f"{_PREFIX}CONFIG")
    if config:
        from .config_file import read_config  # a start with no file need not wait for the YAML parser

        values.update(read_config(Path(os.path.expanduser(config))))
    overrides = {**_read_environment(), **(flags or {})}
    models = values.pop("models", ())
    values.update(overrides)
    if "api_key" not in values and (key := os.environ.get(_VLLM_KEY)):
        values["api_key"] = _variable_value(_VLLM_KEY, "api_key", key)
    if models and "model" in values:
        picked = _entry_for(values["model"], models, command)
        values, models = {**values, **picked, **overrides, "model": picked["model"]}, ()
    own = ({name: value for name, value in entry.items() if name not in overrides} for entry in models)
    return Settings(
        **_for_command(values, command), models=tuple(_for_command(entry, command) for entry in own)
    )


def _for_command(values: Mapping[str, Any], command: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if SETTINGS[name].is_for(command)}


def _entry_for(model: str, models: Sequence[Mapping[str, Any]], command: str) -> Mapping[str, Any]:
    """A MODEL beside a `models` list picks one of its entries."""
    for entry in models:
        if model in entry.get("served_model_name", ()) or entry["model"] in (model, os.path.abspath(model)):
            return entry
    raise EngineboxError(
        f"The config file has a list of models, and {model} is not among them. "
        f"Add it to the list, or {command} it without that file."
    )


def _read_environment() -> dict[str, Any]:
    values = {}
    for variable, text in os.environ.items():
        # Empty counts as unset: that is how compose files and shells pass on a variable that has no value.
        if not variable.startswith(_PREFIX) or not text:
            continue
        name = variable[len(_PREFIX) :].lower()
        if name in _OTHER_VARIABLES or _SERVICE_LINK.fullmatch(name):
            continue
        if name.endswith("port") and text.startswith(_SERVICE_ADDRESSES):
            continue
        if name not in SETTINGS:
            _report_unknown(variable, name)
            continue
        values[name] = _variable_value(variable, name, text)
    return values


def _variable_value(variable: str, name: str, text: str) -> Any:
    try:
        return convert(SETTINGS[name], text)
    except ValueError as error:
        raise EngineboxError(f"{variable} {error}.") from None


def _report_unknown(variable: str, name: str) -> None:
    """Refuses a name that looks like a typo. Any other may belong to the user's scripts, so it only warns."""
    meant = nearest(name, [*SETTINGS, *_OTHER_VARIABLES], likeness=0.8)
    if meant:
        raise EngineboxError(f"There is no setting {variable}. The nearest is {_PREFIX}{meant.upper()}.")
    logger.warning("%s is no setting of enginebox, and has no effect.", variable)
