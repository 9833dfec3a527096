"""Emits a gated delta net."""

from __future__ import annotations

from dataclasses import asdict

from ...trt_plugins.interface import DeltaNetAttributes
from ..checkpoint.delta_net_weights import DeltaNetWeights
from ..checkpoint.weights import Norm
from ..model.spec import GatedDeltaNet
from .emitter import Emitter


class DeltaNetEmitter(Emitter[GatedDeltaNet]):
    def emit(self, net: GatedDeltaNet, layer: int, x: str, norm: Norm | None, residual: str | None) -> str:
        writer, target = self._writer, self._target
        weights = DeltaNetWeights(self._weights, layer, net)
        parts = [target.linear(x, matrix, norm) for matrix in weights.projections()]
        projected = parts[0] if len(parts) == 1 else writer.op("Concat", *parts, axis=1)
        tables = {"convolution": weights.convolution(), "decay": weights.decay(), "norm": weights.norm()}
        stored = [
            writer.weight(self._weights.name_in_layer(layer, f"delta_net.{name}"), values)
            for name, values in tables.items()
        ]
        attributes = DeltaNetAttributes(
            layer=layer,
            key_heads=net.key_heads,
            value_heads=net.value_heads,
            key_dim=net.key_dim,
            value_dim=net.value_dim,
            taps=net.taps,
            state_size=net.state_size,
            epsilon=float(net.epsilon),
        )
        inputs = [projected, *stored, "query_starts", *target.state_inputs(layer)]
        return target.linear(
            target.delta_net(inputs, asdict(attributes)), weights.output(), residual=residual
        )
