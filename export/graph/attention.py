"""Emits attention over the paged KV cache."""

from __future__ import annotations

import numpy as np

from ..checkpoint.layer_weights import AttentionWeights
from ..checkpoint.weights import Norm, Weights
from ..model.spec import Attention, QueryScaling, Rotary
from .emitter import Emitter
from .target import Target


class AttentionEmitter(Emitter[Attention]):
    def __init__(self, weights: Weights, target: Target) -> None:
        super().__init__(weights, target)
        self._angles: dict[Rotary, str] = {}
        self._query_factors: dict[tuple[QueryScaling, tuple[int, ...]], str] = {}
        self._zeros: dict[int, str] = {}

    def emit(self, attention: Attention, layer: int, x: str, norm: Norm | None, residual: str | None) -> str:
        op, target = self._writer.op, self._target
        weights = AttentionWeights(self._weights, layer, attention)
        parts = [target.linear(x, matrix, norm) for matrix in weights.qkv()]
        qkv = parts[0] if len(parts) == 1 else op("Concat", *parts, axis=1)
        projected, qkv_width = qkv, sum(attention.qkv_sizes)
        if attention.output_gate:
            qkv = self._writer.columns(projected, 0, qkv_width)
        if attention.values_from_keys:
            keys = self._writer.columns(qkv, attention.qkv_sizes[0], sum(attention.qkv_sizes[:2]))
            qkv = op("Concat", qkv, keys, axis=1)
        if attention.qkv_clip:
            qkv = op("Clip", qkv, target.scalar(-attention.qkv_clip), target.scalar(attention.qkv_clip))
        if attention.qk_norm:
            qkv = self._normalise_heads(attention, weights, qkv)
        if attention.query_scaling:
            qkv = op("Mul", qkv, self._factors_by_position(attention.query_scaling, attention.qkv_sizes))

        if attention.kv_source is None:
            attended = self._attend(attention, layer, weights, qkv)
        else:
            attended = self._attend_from_logit_rows(attention, layer, weights, qkv)
        if attention.output_gate:
            gates = self._writer.columns(projected, qkv_width, qkv_width + attention.qkv_sizes[0])
            attended = op("Mul", attended, op("Sigmoid", gates))
        return target.linear(attended, weights.output(), residual=residual)

    def _attend(self, attention: Attention, layer: int, weights: AttentionWeights, qkv: str) -> str:
        rotary = attention.rotary
        if attention.bidirectional:  # it keeps no keys or values, so every layer writes over those of layer 0
            layer = 0
        return self._target.attention(
            [qkv, "slots", "query_starts", "context_lens", "block_tables", self._position_terms(attention)],
            {
                "layer": layer if attention.kv_source is None else attention.kv_source,
                "num_heads": attention.num_heads,
                "num_kv_heads": attention.num_kv_heads,
                "head_dim": attention.head_dim,
                "rotary_dim": 2 * len(rotary.frequencies) if rotary else 0,
                "alibi": int(attention.alibi_slopes is not None),
                "window": attention.window or 0,
                "scale": float(attention.scale),
                "rotary_gain": float(rotary.gain) if rotary else 1.0,
                "soft_cap": float(attention.soft_cap or 0),
                "bidirectional": int(attention.bidirectional),
            },
            sinks=self._writer.constant(weights.sinks(), np.float32) if attention.sinks else None,
        )

    def _attend_from_logit_rows(
        self, attention: Attention, layer: int, weights: AttentionWeights, queries: str
    ) -> str:
        """The operator takes a query for every token, so the tokens that were dropped get zeros."""
        writer, width = self._writer, attention.qkv_sizes[0]
        if width not in self._zeros:
            self._zeros[width] = self._target.zeros(width)
        places = writer.reshape(writer.cast("logit_rows", np.int64), -1, 1)
        attended = self._attend(
            attention, layer, weights, writer.op("ScatterND", self._zeros[width], places, queries)
        )
        return writer.op("Gather", attended, "logit_rows", axis=0)

    def _normalise_heads(self, attention: Attention, weights: AttentionWeights, qkv: str) -> str:
        """Normalises each head of the queries and the keys, and of the values if the spec says so."""
        writer, width = self._writer, sum(attention.qkv_sizes)
        if attention.kv_source is not None or attention.value_norm:  # every head, so all in one go
            norm = weights.norm_of_all_heads() if attention.kv_source is None else weights.query_norm()
            heads = writer.reshape(qkv, -1, width // attention.head_dim, attention.head_dim)
            return writer.reshape(self._target.normalise(heads, norm), -1, width)

        norms = weights.query_norm(), weights.key_norm(), None
        parts = []
        start = 0
        for size, part_norm in zip(attention.qkv_sizes, norms, strict=True):
            part = writer.columns(qkv, start, start + size)
            if part_norm:
                heads = writer.reshape(part, -1, attention.head_dim)
                part = writer.reshape(self._target.normalise(heads, part_norm), -1, size)
            parts.append(part)
            start += size
        return writer.op("Concat", *parts, axis=1)

    def _factors_by_position(self, scaling: QueryScaling, qkv_sizes: tuple[int, ...]) -> str:
        """[tokens, qkv], with ones for the keys and values. The layers share it, so each needs only one node."""
        if (scaling, qkv_sizes) not in self._query_factors:
            op, constant = self._writer.op, self._writer.constant
            periods = op("Div", op("Abs", "positions"), constant([scaling.period], np.int32))
            table = constant(np.reshape(scaling.factors, (-1, 1)), np.float32)
            is_query = constant([np.arange(sum(qkv_sizes)) < qkv_sizes[0]], np.bool_)
            factors = op("Where", is_query, op("Gather", table, periods, axis=0), constant([[1]], np.float32))
            self._query_factors[scaling, qkv_sizes] = self._target.from_float32(factors)
        return self._query_factors[scaling, qkv_sizes]

    def _position_terms(self, attention: Attention) -> str | None:
        """What tells the operator of positions: rotary angles, ALiBi's slopes, or nothing if they are learned."""
        if attention.rotary:
            return self._rotary_angles(attention.rotary)
        if attention.alibi_slopes:
            return self._writer.constant(attention.alibi_slopes, np.float32)
        return None

    def _rotary_angles(self, rotary: Rotary) -> str:
        """[tokens, frequencies] in float32, shared by the layers that rotate alike."""
        if rotary not in self._angles:
            op, constant = self._writer.op, self._writer.constant
            positions = self._writer.reshape(self._writer.cast("positions", np.float32), -1, 1)
            frequencies = constant([rotary.frequencies], np.float32)
            if rotary.long_frequencies:
                # The engine negates the positions of a sequence that has outgrown LongRoPE's short frequencies.
                is_long = op("Less", positions, constant(0, np.float32))
                frequencies = op(
                    "Where", is_long, constant([rotary.long_frequencies], np.float32), frequencies
                )
                positions = op("Abs", positions)
            self._angles[rotary] = op("Mul", positions, frequencies)
        return self._angles[rotary]
