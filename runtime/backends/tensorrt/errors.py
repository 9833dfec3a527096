"""The plugin's package knows nothing of ours, so its errors are translated at this border."""

from __future__ import annotations

import contextlib
from typing import Iterator

from ....trt_plugins.errors import GpuError
from ...errors import EngineboxError


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except GpuError as error:
        raise EngineboxError(str(error)) from error
