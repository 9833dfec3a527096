"""Opens a TensorRT bundle on this machine's GPU."""

from __future__ import annotations

from ...bundle.bundle import Bundle
from ...options import EngineOptions
from ..interface import Backend
from .compatibility import matching_platform
from .first_load import check_on_first_load


def open_tensorrt(bundle: Bundle, options: EngineOptions) -> Backend:
    platform = matching_platform(bundle)  # first, as it says which package is missing

    from .backend import TensorRtBackend

    backend = TensorRtBackend(bundle, options, platform)
    try:
        if not options.skip_engine_check:
            check_on_first_load(backend, bundle, options, platform.gpu)
    except BaseException:
        backend.close()
        raise
    return backend
