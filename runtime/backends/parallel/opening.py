"""Opens one rank's backend. Each backend's libraries are imported only where it is used."""

from __future__ import annotations

from ...bundle.bundle import Bundle
from ...options import EngineOptions
from ..interface import Backend
from .ranks import Ranks


def open_rank(bundle: Bundle, options: EngineOptions, ranks: Ranks) -> Backend:
    own = bundle.for_rank(ranks.rank)
    if bundle.manifest.target == "cpu":
        from ..cpu.backend import CpuBackend

        return CpuBackend(own, options, ranks)

    from ..tensorrt.backend import TensorRtBackend
    from ..tensorrt.compatibility import Platform

    return TensorRtBackend(own, options, Platform.for_bundle(bundle, bundle.manifest.target), ranks)
