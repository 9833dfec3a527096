"""Helpers that every family uses to read its config and to adjust its spec."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....runtime.errors import EngineboxError
from ..names import WeightNames
from ..spec import Activation, Attention, DecoderSpec, Layer, Mlp

Model = tuple[DecoderSpec, WeightNames]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def with_attention(spec: DecoderSpec, **changes: Any) -> DecoderSpec:
    """The same model, with these fields changed in every `Attention`."""

    def changed(layer: Layer) -> Layer:
        if not isinstance(layer.mixer, Attention):
            return layer
        return replace(layer, mixer=replace(layer.mixer, **changes))

    return replace(spec, layers=tuple(map(changed, spec.layers)))


def with_mlp(spec: DecoderSpec, **changes: Any) -> DecoderSpec:
    """The same model, with these fields changed in every `Mlp`."""

    def changed(layer: Layer) -> Layer:
        if not isinstance(layer.feed_forward, Mlp):
            return layer
        return replace(layer, feed_forward=replace(layer.feed_forward, **changes))

    return replace(spec, layers=tuple(map(changed, spec.layers)))


def activation(config: Any, key: str) -> Activation:
    require(config, key, *_ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, key)]


def require(config: Any, key: str, *supported: object) -> None:
    """Refuse a switch that the graph would not follow. An absent key counts as the first supported value."""
    value = getattr(config, key, supported[0])
    if value not in supported:
        raise EngineboxError(
            f"{key} is {value!r}, which is not supported for this model type. "
            f"Supported: {', '.join(map(repr, supported))}."
        )
