"""Emits the embeddings that each layer has of its own, as in Gemma 4's small models.

A layer's input is (norm(projection of the token's embedding / sqrt(hidden)) + table row * sqrt(size)) / sqrt(2).
The checkpoint has one table for all layers, which may have more elements than an int32 can count. The graph has
one for each layer.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..checkpoint.weights import Weights
from ..model.spec import LayerEmbeddings
from .target import Target


class LayerEmbeddingsEmitter:
    def __init__(self, embeddings: LayerEmbeddings, layers: int, weights: Weights, target: Target) -> None:
        self.width = layers * embeddings.size
        self._embeddings = embeddings
        self._weights = weights
        self._names = weights.names.layer_embeddings
        self._target = target
        self._writer = target.writer

    def inputs(self, embedded: str) -> str:
        """[tokens, width]: the inputs of all the layers, side by side."""
        op, target, size = self._writer.op, self._target, self._embeddings.size
        tables = self._weights.table_columns(
            self._names.table, (self._embeddings.vocab_size, self.width), size
        )
        rows = op("Concat", *(target.embedding("token_ids", table) for table in tables), axis=1)
        scaled = op("Mul", target.to_float32(rows), self._writer.constant((size / 2) ** 0.5, np.float32))
        return op("Add", self._projected(embedded), target.from_float32(scaled))

    def _projected(self, embedded: str) -> str:
        weights, writer, size = self._weights, self._writer, self._embeddings.size
        matrix = weights.linear(self._names.projection, self.width, weights.hidden_size, biased=False)
        by_layer = writer.reshape(self._target.linear(embedded, matrix), -1, size)
        norm = weights.norm(self._names.projection_norm, size=size)
        # Both divisions are folded into the norm.
        norm = replace(
            norm, epsilon=norm.epsilon * weights.hidden_size, weight=norm.weight * np.float32(0.5**0.5)
        )
        return writer.reshape(self._target.normalise(by_layer, norm), -1, self.width)

    def emit(self, layer: int, x: str, inputs: str) -> str:
        """x + norm(output(activation(gate(x)) * the layer's input)). It is small, so every rank computes it whole."""
        op, target, weights, names = self._writer.op, self._target, self._weights, self._names
        size, hidden_size = self._embeddings.size, weights.hidden_size
        gate = weights.layer_matrix(layer, names.gate, size, hidden_size, biased=False)
        layer_input = self._writer.columns(inputs, layer * size, (layer + 1) * size)
        gated = op("Mul", target.linear(x, gate, activation=self._embeddings.activation), layer_input)
        output = target.linear(
            gated, weights.layer_matrix(layer, names.output, hidden_size, size, biased=False)
        )
        return op("Add", x, target.normalise(output, weights.norm(names.after_norm, layer)))
