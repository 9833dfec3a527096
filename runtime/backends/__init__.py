"""A backend runs the graph. It owns the KV memory and knows nothing of requests."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

from .interface import Backend, Logits

if TYPE_CHECKING:
    from ..bundle.bundle import Bundle
    from ..options import EngineOptions

__all__ = ["Backend", "Logits", "open_backend"]


def open_backend(
    bundle: Bundle, options: EngineOptions, on_failure: Callable[[str], None] | None = None
) -> Backend:
    """If one of several ranks fails, `on_failure` hears why at once, on any thread. Calls then raise DeviceError."""
    from .kv_layout import kv_layout

    # Refuses a kind of cache that we lack by name. Loading the graph would fail on it less clearly.
    kv_layout(bundle.manifest.geometry)

    # Imported here, so that each backend's libraries load only where it is used.
    if bundle.manifest.target == "cpu":
        return _open_ranks(bundle, options, on_failure)

    from .tensorrt.loading import open_checked

    return open_checked(bundle, options, lambda: _open_ranks(bundle, options, on_failure))


def _open_ranks(bundle: Bundle, options: EngineOptions, on_failure: Callable[[str], None] | None) -> Backend:
    if bundle.manifest.tensor_parallel_size > 1:
        from .parallel.lockstep import LockstepBackend

        return LockstepBackend(bundle, options, on_failure)

    from .parallel.opening import open_rank
    from .parallel.ranks import ALONE

    return open_rank(bundle, options, ALONE)
