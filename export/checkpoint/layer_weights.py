"""Reads the weights of one sublayer, and puts their rows in the order that the graph expects."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..model.matrix import Matrix, stacked
from ..model.ranks import Share
from ..model.spec import Attention, Mlp
from ..tensors import Array
from .weights import Norm, Weights


@dataclass(frozen=True)
class AttentionWeights:
    weights: Weights
    layer: int
    attention: Attention

    def qkv(self) -> list[Matrix]:
        """All queries, then all keys, then all values, then any gates: as one matrix if they are encoded alike."""
        attention, names = self.attention, self.weights.names
        queries, keys = (
            attention.heads.times(attention.head_dim),
            attention.kv_heads.times(attention.head_dim),
        )
        if attention.output_gate:
            queries = queries.times(2)
        sizes = (queries.times(3),) if names.qkv_by_head else (queries, keys, keys)
        count = len(attention.projection_sizes)
        modules = names.qkv[:count]
        parts = self.weights.input_projections(self.layer, modules, sizes[:count], attention.qkv_bias)
        if attention.output_gate:
            fused = parts[0]
            by_head = np.arange(fused.outputs).reshape(attention.num_heads, 2, -1)
            gates = replace(fused.rows(by_head[:, 1].ravel()), name=f"{fused.name}.gates")
            parts = [fused.rows(by_head[:, 0].ravel()), *parts[1:], gates]
        if names.qkv_by_head:
            by_head = np.arange(parts[0].outputs).reshape(attention.num_heads, 3, -1)
            parts = [parts[0].rows(by_head.swapaxes(0, 1).ravel())]
        if names.interleaved_rotary:
            for index in (0, 1):
                pairs = np.arange(parts[index].outputs).reshape(-1, attention.head_dim // 2, 2)
                halves = parts[index].rows(pairs.swapaxes(1, 2).ravel())
                # Adapters are trained in transformers, which has the rows in this order already.
                parts[index] = replace(halves, origins=parts[index].origins)
        return stacked(self.weights.name_in_layer(self.layer, "+".join(modules)), parts)

    def query_norm(self) -> Norm:
        return self.weights.norm(self.weights.names.query_norm, self.layer, self.attention.head_dim)

    def key_norm(self) -> Norm:
        return self.weights.norm(self.weights.names.key_norm, self.layer, self.attention.head_dim)

    def norm_of_all_heads(self) -> Norm:
        """With a row of weights for each head of the queries, keys and values."""
        attention, query, key = self.attention, self.query_norm(), self.key_norm()
        counts = attention.num_heads, attention.num_kv_heads, attention.num_kv_heads
        weight = np.repeat([query.weight, key.weight, np.ones_like(key.weight)], counts, axis=0)
        return replace(query, weight=weight)

    def sinks(self) -> Array:
        return self.weights.layer_vector(self.layer, self.weights.names.attention_sinks, self.attention.heads)

    def output(self) -> Matrix:
        weights, attention = self.weights, self.attention
        shape = weights.hidden_size, attention.heads.times(attention.head_dim)
        return weights.layer_matrix(self.layer, weights.names.attention_output, *shape, attention.output_bias)


@dataclass(frozen=True)
class MlpWeights:
    weights: Weights
    layer: int
    mlp: Mlp

    def input(self) -> list[Matrix]:
        """The gate, if there is one, and then the up projection: as one matrix if they are encoded alike."""
        modules = self.weights.names.mlp_input
        sizes = (self._hidden(),) * len(self.mlp.input_sizes)
        parts = self.weights.input_projections(self.layer, modules, sizes, self.mlp.bias)
        return stacked(self.weights.name_in_layer(self.layer, "+".join(modules)), parts)

    def output(self) -> Matrix:
        weights, mlp = self.weights, self.mlp
        return weights.layer_matrix(
            self.layer, weights.names.mlp_output, weights.hidden_size, self._hidden(), mlp.bias
        )

    def activation_divisors(self) -> Array | None:
        return self.weights.activation_divisors(self.layer, self._hidden())

    def _hidden(self) -> Share:
        weights, mlp = self.weights, self.mlp
        return weights.hidden_values(self.layer, weights.names.mlp_output, mlp.share or mlp.size)
