"""Reads the weights of a gated delta net, and puts their rows in the order that the graph expects."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..model.matrix import Matrix, stacked
from ..model.ranks import Share
from ..model.spec import GatedDeltaNet
from ..tensors import Array
from .weights import Weights


@dataclass(frozen=True)
class DeltaNetWeights:
    weights: Weights
    layer: int
    net: GatedDeltaNet

    def projections(self) -> list[Matrix]:
        """Queries, keys, values, output gates, write strengths and time steps: as one matrix if encoded alike."""
        names, heads = self.weights.names.delta_net, self.net.heads
        if names.by_key_head:
            input_rows = [self._by_key_head([*self._channels, self._values])]
            gate_rows = [self._by_key_head([heads, heads])]
        else:
            input_rows, gate_rows = [Share.joined(self._channels), self._values], [heads, heads]
        # In pairs first, since quantised checkpoints often keep the gates in floats.
        parts = [*self._joined(names.inputs, input_rows), *self._joined(names.gates, gate_rows)]
        return self._stacked(names.inputs + names.gates, parts)

    def convolution(self) -> Array:
        """[taps, channels], with the oldest input's weights first."""
        channels = Share.joined(self._channels)
        name = f"{self.weights.names.delta_net.convolution}.weight"
        stored = self.weights.layer_tensor(self.layer, name, (channels.whole, 1, self.net.taps))
        return stored[channels.indices, 0].T

    def decay(self) -> Array:
        """[2, value heads]: the rate at which each forgets, and the bias of its time step."""
        names = self.weights.names.delta_net
        log_rates, step_bias = (
            self.weights.layer_vector(self.layer, name, self.net.heads)
            for name in (names.log_rates, names.step_bias)
        )
        return np.stack([np.exp(log_rates), step_bias])

    def norm(self) -> Array:
        """Stored as it is used, whatever the `norm_offset` of the model's other norms."""
        name = f"{self.weights.names.delta_net.norm}.weight"
        return self.weights.layer_vector(self.layer, name, self.net.value_dim)

    def output(self) -> Matrix:
        weights = self.weights
        module = weights.names.delta_net.output
        return weights.layer_matrix(self.layer, module, weights.hidden_size, self._values, biased=False)

    @property
    def _values(self) -> Share:
        return self.net.heads.times(self.net.value_dim)

    @property
    def _channels(self) -> list[Share]:
        keys = self.net.shared_heads.times(self.net.key_dim)
        return [keys, keys, self._values]

    def _by_key_head(self, parts: list[Share]) -> Share:
        """The rows of these parts, in a matrix that holds a piece of each part for each key head in turn."""
        key_heads, total = self.net.shared_heads.whole, sum(part.whole for part in parts)
        ends = np.cumsum([part.whole // key_heads for part in parts[:-1]])
        pieces = np.split(np.arange(total).reshape(key_heads, -1), ends, axis=1)
        order = np.concatenate([piece.ravel() for piece in pieces])[Share.joined(parts).indices]
        return Share(total, 0, len(order), order)

    def _joined(self, modules: tuple[str, ...], rows: list[Share]) -> list[Matrix]:
        parts = [
            self.weights.layer_matrix(self.layer, module, share, self.weights.hidden_size, biased=False)
            for module, share in zip(modules, rows, strict=True)
        ]
        return self._stacked(modules, parts)

    def _stacked(self, modules: tuple[str, ...], parts: list[Matrix]) -> list[Matrix]:
        return stacked(self.weights.name_in_layer(self.layer, "+".join(modules)), parts)
