"""Turns the layers' cache specs into the layout of the KV pool, for both backends and for `enginebox inspect`.

Layers with the same window form *groups*, and a sequence has a block table for each group. A block holds 16 tokens
of one group's layers. All blocks are the same size, so any group can take one that another has given back.

The pool is [planes, blocks, width]. A plane holds one layer of each group, or several narrow ones side by side.
"""

from __future__ import annotations

from typing import NamedTuple, Optional, Sequence

from ..bundle.manifest import (
    FULL_CACHE,
    RECURRENT_CACHE,
    SHARED_CACHE,
    WINDOW_CACHE,
    CacheSpec,
    Geometry,
)
from ..errors import EngineboxError

_KV_KINDS = (FULL_CACHE, WINDOW_CACHE)
_KINDS = (*_KV_KINDS, SHARED_CACHE, RECURRENT_CACHE)
_WAY_OUT = "Upgrade enginebox, or export the model again with this version."
# Each group costs the host a block table at every step. One more must save this share of the memory.
_WORTH_OF_A_GROUP = 0.02

Window = Optional[int]


class KVLayout(NamedTuple):
    windows: tuple[Window, ...]
    """Of each group. None keeps every token."""
    groups: list[list[list[int]]]
    """The numbers of the layers in each plane of each group."""
    specs: tuple[CacheSpec, ...]

    @property
    def num_planes(self) -> int:
        return max(map(len, self.groups))

    def places(self, sizes: Sequence[int]) -> tuple[dict[int, tuple[int, int, int]], int]:
        """Each layer's group, plane and offset, and the planes' width, given the room that each layer takes."""
        places, width = {}, 0
        for group, planes in enumerate(self.groups):
            for plane, layers in enumerate(planes):
                offset = 0
                for layer in layers:
                    places[layer] = group, plane, offset
                    offset += sizes[layer]
                width = max(width, offset)
        return places, width


def kv_layout(geometry: Geometry, context_length: int | None = None) -> KVLayout:
    """Refuses the specs that such a pool cannot hold. A window that no sequence can outgrow counts as none."""
    _check(geometry)
    specs = geometry.cache_specs
    longest = context_length or geometry.max_positions
    by_window: dict[Window, list[int]] = {}
    for layer, spec in enumerate(specs):
        if spec.kind in _KV_KINDS:
            slides = geometry.cache_groups and spec.window and spec.window < longest
            by_window.setdefault(spec.window if slides else None, []).append(layer)

    widths = [spec.num_kv_heads * spec.head_dim for spec in specs]
    planes = {window: _side_by_side(layers, widths) for window, layers in by_window.items()}
    size = _group_size({window: len(each) for window, each in planes.items()})
    starts = [(window, start) for window, each in planes.items() for start in range(0, len(each), size)]
    return KVLayout(
        tuple(window for window, _ in starts),
        [planes[window][start : start + size] for window, start in starts],
        specs,
    )


def _side_by_side(layers: list[int], widths: list[int]) -> list[list[int]]:
    """Fills planes that are as wide as the model's widest layer."""
    planes: list[list[int]] = []
    room = 0
    for layer in sorted(layers, key=lambda layer: -widths[layer]):
        if widths[layer] > room:
            planes.append([])
            room = max(widths)
        planes[-1].append(layer)
        room -= widths[layer]
    return planes


def _group_size(counts: dict[Window, int]) -> int:
    """How many planes a group has. Where that does not divide a window's count, its last group has some unused."""

    def cost(size: int) -> float:
        groups = {window: -(-count // size) for window, count in counts.items()}
        waste = size * sum(groups.values()) / sum(counts.values())
        if None in counts:  # in a long context, these layers are nearly all that counts
            waste = max(waste, size * groups[None] / counts[None])
        return waste + _WORTH_OF_A_GROUP * sum(groups.values())

    return min(range(1, max(counts.values()) + 1), key=cost)


def _check(geometry: Geometry) -> None:
    specs = geometry.cache_specs
    if len(specs) != geometry.num_layers:
        raise EngineboxError(
            f"The model has {geometry.num_layers} layers, but geometry.cache in its manifest describes "
            f"{len(specs)}. {_WAY_OUT}"
        )
    for layer, spec in enumerate(specs):
        if fault := _fault_of(spec, specs[:layer], geometry):
            raise EngineboxError(f"Layer {layer} {fault}. {_WAY_OUT}")
    if not any(spec.kind in _KV_KINDS for spec in specs):
        raise EngineboxError(f"This enginebox needs a model with at least one attention layer. {_WAY_OUT}")


def _fault_of(spec: CacheSpec, earlier: tuple[CacheSpec, ...], geometry: Geometry) -> str | None:
    if spec.kind not in _KINDS:
        return f"needs a cache of kind {spec.kind!r}, and this enginebox has only {', '.join(_KINDS)}"
    if spec.kind == RECURRENT_CACHE:
        return None if spec.state_size > 0 else "is recurrent, and has no state_size"
    if spec.kind == SHARED_CACHE:
        sources = [layer for layer, each in enumerate(earlier) if each.kind in _KV_KINDS]
        return None if spec.source in sources else f"shares layer {spec.source}'s cache, which is not there"
    heads = spec.num_kv_heads, spec.head_dim
    if min(heads) < 1 or not (geometry.cache_groups or heads == (geometry.num_kv_heads, geometry.head_dim)):
        return f"caches {spec.num_kv_heads} KV heads of {spec.head_dim}, which its graph cannot address"
    return None
