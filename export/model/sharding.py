"""The pass that turns a model's spec into one rank's."""

from __future__ import annotations

from dataclasses import replace

from .ranks import IndivisibleError, Rank
from .spec import DecoderSpec, Layer


def shard(spec: DecoderSpec, rank: Rank) -> DecoderSpec:
    if rank.count == 1:
        return spec
    layers = tuple(_layer(layer, rank) for layer in spec.layers)
    return replace(spec, layers=layers, rank=rank)


def _layer(layer: Layer, rank: Rank) -> Layer:
    return replace(layer, mixer=layer.mixer.shard(rank), feed_forward=layer.feed_forward.shard(rank))


def possible_sizes(spec: DecoderSpec) -> list[int]:
    """The numbers of ranks that this model can be divided among."""
    most = max(attention.num_heads for attention in spec.attentions)
    return [size for size in range(1, most + 1) if _divides(spec, size)]


def _divides(spec: DecoderSpec, size: int) -> bool:
    try:
        shard(spec, Rank(0, size))
    except IndivisibleError:
        return False
    return True
