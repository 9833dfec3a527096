"""The builder's arguments, joined with the YAML file that they name."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, Mapping, Optional

import pydantic

from ...runtime.bundle.bundle import Bundle
from ...runtime.errors import EngineboxError
from ...runtime.options import check_tensor_parallel_size
from ..models.bundle_settings import named_bundle
from ..settings.fields import Settings
from ..settings.sources import load_settings

logger = logging.getLogger(__name__)


class _Arguments(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    config: Optional[str] = None
    num_replicas: pydantic.PositiveInt = 1
    num_cpus: Optional[pydantic.NonNegativeFloat] = None
    num_gpus: Optional[float] = pydantic.Field(None, ge=0)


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
    if settings.models:
        raise EngineboxError(
            "`models` cannot be used on Ray. Make each model an application of its own, with its own route_prefix."
        )
    if not settings.model:
        raise EngineboxError("No model is named. Pass config=FILE, with a `model` in that file.")
    if settings.ssl_certfile or settings.ssl_keyfile:
        raise EngineboxError(
            "Ray's proxy faces the clients. Move ssl_certfile and ssl_keyfile to Ray Serve's http_options."
        )
    if settings.root_path:
        raise EngineboxError("Ray's proxy faces the clients. Move root_path to Ray Serve's route_prefix.")
    if (settings.host, settings.port) != (Settings.host, Settings.port):
        logger.warning("host and port have no effect on Ray. Set them in Ray Serve's http_options.")

    folder = named_bundle(settings)
    bundle = Bundle.read(folder) if folder else None
    ranks = _ranks(settings, bundle)
    num_cpus = max(settings.threads or 1, ranks) if arguments.num_cpus is None else arguments.num_cpus
    num_gpus = arguments.num_gpus
    if num_gpus is None:
        num_gpus = ranks if _needs_gpus(settings, bundle, ranks) else 0
    elif num_gpus > ranks or (ranks > 1 and 0 < num_gpus < ranks):
        raise EngineboxError(
            f"num_gpus is {num_gpus:g}, but tensor-parallel-size is {ranks}, and a replica needs a GPU for each "
            "rank. Make the two equal."
        )
    return ClusterOptions(settings, arguments.num_replicas, num_cpus, num_gpus)


def _ranks(settings: Settings, bundle: Bundle | None) -> int:
    asked = settings.tensor_parallel_size
    if bundle:
        bundle.check_tensor_parallel_size(asked)
        return bundle.manifest.tensor_parallel_size
    if asked is not None:
        check_tensor_parallel_size(asked)
    return asked or 1


def _needs_gpus(settings: Settings, bundle: Bundle | None, ranks: int) -> bool:
    """Looking for a GPU here would tell nothing: the replicas run on other machines."""
    target = settings.target or (bundle.manifest.target if bundle else None)
    if target is None:
        raise EngineboxError(
            "Ray must know whether a replica needs a GPU. Set `target` in the file, or pass "
            f"num_gpus=0 or {ranks}."
        )
    return target != "cpu"
