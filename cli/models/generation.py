"""Joins --generation-config and --override-generation-config."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any, Mapping

from ...export.checkpoint.files import read_json
from ...runtime.errors import EngineboxError, RequestError
from ...runtime.sampling.defaults import GENERATION_KEYS, NEUTRAL_SAMPLING, sampling_defaults
from ..settings.fields import Settings

logger = logging.getLogger(__name__)

_KEYS_OF_NO_EFFECT = (
    "_from_model_config",
    "bos_token_id",
    "pad_token_id",
    "transformers_version",
    "use_cache",
)


def generation_overrides(settings: Settings) -> dict[str, Any]:
    """What replaces the bundle's defaults."""
    overrides = settings.override_generation_config or {}
    if unknown := _unknown_keys(overrides):
        raise EngineboxError(
            f"--override-generation-config cannot set {unknown}. It takes {', '.join(GENERATION_KEYS)}."
        )
    return {**_from_source(settings.generation_config), **_checked(overrides, "--override-generation-config")}


def _from_source(source: str) -> dict[str, Any]:
    if source == "auto":
        return {}
    if source == "vllm":
        return dict(NEUTRAL_SAMPLING)
    file = Path(os.path.expanduser(source), "generation_config.json")
    if not os.path.isfile(file):
        raise EngineboxError(
            f"--generation-config takes auto, vllm or a folder that holds a {file.name}, not {source}."
        )
    stored = read_json(file)
    if unknown := _unknown_keys(stored):
        logger.warning("%s sets %s, which the server does not apply.", file, unknown)
    return {**NEUTRAL_SAMPLING, **_checked(stored, str(file))}


def _unknown_keys(config: Mapping[str, Any]) -> str:
    known = GENERATION_KEYS + _KEYS_OF_NO_EFFECT
    return ", ".join(key for key, value in config.items() if value is not None and key not in known)


def _checked(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    try:
        return sampling_defaults(config)
    except RequestError as error:
        raise EngineboxError(f"In {source}, {error}") from None
