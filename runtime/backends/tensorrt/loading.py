"""Opens a TensorRT bundle on this machine's GPU."""

from __future__ import annotations

from ...bundle import Bundle
from ...options import EngineOptions
from .. import Backend
from .compatibility import matching_platform


def open_tensorrt(bundle: Bundle, options: EngineOptions) -> Backend:
    platform = matching_platform(bundle)  # first, as it says which package is missing

    from .backend import TensorRtBackend

    return TensorRtBackend(bundle, options, platform)
