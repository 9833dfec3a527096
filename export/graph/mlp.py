"""Emits a dense MLP."""

from __future__ import annotations

from ..checkpoint.layer_weights import MlpWeights
from ..checkpoint.weights import Norm
from ..model.spec import Mlp
from .emitter import Emitter


class MlpEmitter(Emitter[Mlp]):
    def emit(self, mlp: Mlp, layer: int, x: str, norm: Norm | None, residual: str | None) -> str:
        weights = MlpWeights(self._weights, layer, mlp)
        hidden = self._target.mlp_input(x, weights.input(), norm, mlp.activation, mlp.gated)
        divisors = weights.activation_divisors()
        if divisors is not None:
            name = self._weights.name_in_layer(layer, "activation_divisors")
            stored = self._writer.weight(name, divisors.astype(self._target.activation_type))
            hidden = self._writer.op("Div", hidden, stored)
        return self._target.linear(hidden, weights.output(), residual=residual)
