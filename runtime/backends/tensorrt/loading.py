"""Opens a TensorRT bundle on this machine's GPUs."""

from __future__ import annotations

from typing import Callable

from ....trt_plugins import probe
from ....trt_plugins.errors import GpuError
from ...bundle.bundle import Bundle
from ...errors import EngineboxError
from ...options import EngineOptions
from ..interface import Backend
from .compatibility import matching_platform
from .first_load import check_on_first_load


def open_checked(bundle: Bundle, options: EngineOptions, open_ranks: Callable[[], Backend]) -> Backend:
    """Checks the machine before any rank starts, and the engine once all have."""
    platform = matching_platform(bundle)  # first, as it says which package is missing
    try:
        probe.require_gpus(bundle.manifest.tensor_parallel_size)
    except GpuError as error:
        raise EngineboxError(str(error)) from None

    backend = open_ranks()
    try:
        if not options.skip_engine_check:
            check_on_first_load(backend, bundle, options, platform.gpu)
    except BaseException:
        backend.close()
        raise
    return backend
