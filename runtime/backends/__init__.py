"""A backend runs the graph. It owns the KV memory and knows nothing of requests."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .interface import Backend, Logits

if TYPE_CHECKING:
    from ..bundle.bundle import Bundle
    from ..options import EngineOptions

__all__ = ["Backend", "Logits", "open_backend"]


def open_backend(bundle: Bundle, options: EngineOptions) -> Backend:
    from .kv_layout import kv_layout

    # Refuses a kind of cache that we lack by name. Loading the graph would fail on it less clearly.
    kv_layout(bundle.manifest.geometry)

    # Imported here, so that each backend's libraries load only where it is used.
    if bundle.manifest.target == "cpu":
        from .cpu.backend import CpuBackend

        return CpuBackend(bundle, options)

    from .tensorrt.loading import open_tensorrt

    return open_tensorrt(bundle, options)
