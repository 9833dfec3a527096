"""A model whose engine has been started. This module is quick to import, so the rest loads while the model does."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Iterator

from ..runtime.bundle.bundle import Bundle
from ..runtime.errors import EngineboxError
from .engine.process import EngineProcess
from .options import ServerOptions


@dataclass(frozen=True)
class StartingModel:
    bundle: Bundle
    process: EngineProcess
    options: ServerOptions
    label: str | None
    """Tells it from the other models in messages, logs and metrics. None if there is no `models` list."""


@contextlib.contextmanager
def errors_about(label: str | None) -> Iterator[None]:
    try:
        yield
    except EngineboxError as error:
        if label is None:
            raise
        raise EngineboxError(f"{label}: {error}") from None
