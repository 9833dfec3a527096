"""The builder's arguments, joined with the YAML file that they name."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, Mapping, Optional

import pydantic

from ...runtime.bundle.bundle import Bundle
from ...runtime.errors import EngineboxError
from ..models.bundle_settings import named_bundle
from ..settings.fields import Settings
from ..settings.sources import load_settings

logger = logging.getLogger(__name__)


class _Arguments(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    config: Optional[str] = None
    num_replicas: pydantic.PositiveInt = 1
    num_cpus: Optional[pydantic.NonNegativeFloat] = None
    num_gpus: Optional[float] = pydantic.Field(None, ge=0, le=1)


@dataclass(frozen=True)
class ClusterOptions:
    settings: Settings
    num_replicas: int
    num_cpus: float
    num_gpus: float


def read_options(given: Mapping[str, Any]) -> ClusterOptions:
    try:
        arguments = _Arguments.model_validate(given)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise EngineboxError(
            f"{problem['loc'][0]}: {problem['msg']}. The arguments are {', '.join(_Arguments.model_fields)}."
        ) from None

    settings = load_settings(arguments.config)
    if not settings.model:
        raise EngineboxError("No model is named. Pass config=FILE, with a `model` in that file.")
    if settings.ssl_certfile or settings.ssl_keyfile:
        raise EngineboxError(
            "Ray's proxy faces the clients. Move ssl_certfile and ssl_keyfile to Ray Serve's http_options."
        )
    if (settings.host, settings.port) != (Settings.host, Settings.port):
        logger.warning("host and port have no effect on Ray. Set them in Ray Serve's http_options.")

    num_cpus = (settings.threads or 1) if arguments.num_cpus is None else arguments.num_cpus
    num_gpus = _gpus_needed(settings) if arguments.num_gpus is None else arguments.num_gpus
    return ClusterOptions(settings, arguments.num_replicas, num_cpus, num_gpus)


def _gpus_needed(settings: Settings) -> int:
    """Looking for a GPU here would tell nothing: the replicas run on other machines."""
    folder = named_bundle(settings)
    target = settings.target or (Bundle.read(folder).manifest.target if folder else None)
    if target is None:
        raise EngineboxError(
            "Ray must know whether a replica needs a GPU. Set `target` in the file, or pass num_gpus=0 or 1."
        )
    return int(target != "cpu")
