"""Turns the layers' cache specs into the layout of the KV pool, for both backends and for `enginebox inspect`."""

from __future__ import annotations

from typing import NamedTuple

from ..bundle.manifest import FULL_CACHE, WINDOW_CACHE, Geometry
from ..errors import EngineboxError

_KINDS = (FULL_CACHE, WINDOW_CACHE)
_WAY_OUT = "Upgrade enginebox, or export the model again with this version."


class KVLayout(NamedTuple):
    """The pool is one array, with the same blocks for every layer. Each backend chooses how a head is stored.

    A layer with a window takes as much room as a full one, because all layers share a sequence's block table.
    """

    num_layers: int
    num_kv_heads: int
    head_dim: int


def kv_layout(geometry: Geometry) -> KVLayout:
    """Refuses the specs that such a pool cannot hold."""
    specs = geometry.cache_specs
    if len(specs) != geometry.num_layers:
        raise EngineboxError(
            f"The model has {geometry.num_layers} layers, but geometry.cache in its manifest describes "
            f"{len(specs)}. {_WAY_OUT}"
        )
    for layer, spec in enumerate(specs):
        if spec.kind not in _KINDS:
            raise EngineboxError(
                f"Layer {layer} needs a cache of kind {spec.kind!r}, and the backends of this enginebox have "
                f"only {' and '.join(_KINDS)}. {_WAY_OUT}"
            )
        if (spec.num_kv_heads, spec.head_dim) != (geometry.num_kv_heads, geometry.head_dim):
            raise EngineboxError(
                f"Layer {layer} caches {spec.num_kv_heads} KV heads of {spec.head_dim}, and the backends of this "
                f"enginebox need every layer to have the model's {geometry.num_kv_heads} of {geometry.head_dim}. "
                f"{_WAY_OUT}"
            )
    return KVLayout(len(specs), geometry.num_kv_heads, geometry.head_dim)
