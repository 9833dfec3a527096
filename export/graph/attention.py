"""Emits causal attention over the paged KV cache."""

from __future__ import annotations

import numpy as np

from ..checkpoint.layer_weights import AttentionWeights
from ..checkpoint.weights import Norm, Weights
from ..model.spec import Attention, Rotary
from .emitter import Emitter
from .target import Target


class AttentionEmitter(Emitter[Attention]):
    def __init__(self, weights: Weights, target: Target) -> None:
        super().__init__(weights, target)
        self._angles: dict[Rotary, str] = {}

    def emit(self, attention: Attention, layer: int, x: str, norm: Norm | None, residual: str | None) -> str:
        op, target = self._writer.op, self._target
        weights = AttentionWeights(self._weights, layer, attention)
        parts = [target.linear(x, matrix, norm) for matrix in weights.qkv()]
        qkv = parts[0] if len(parts) == 1 else op("Concat", *parts, axis=1)
        if attention.qkv_clip:
            qkv = op("Clip", qkv, target.scalar(-attention.qkv_clip), target.scalar(attention.qkv_clip))
        if attention.qk_norm:
            qkv = self._normalise_heads(attention, weights, qkv)

        rotary = attention.rotary
        attended = target.attention(
            [qkv, "slots", "query_starts", "context_lens", "block_tables", self._position_terms(attention)],
            {
                "layer": layer,
                "num_heads": attention.num_heads,
                "num_kv_heads": attention.num_kv_heads,
                "head_dim": attention.head_dim,
                "rotary_dim": 2 * len(rotary.frequencies) if rotary else 0,
                "alibi": int(attention.alibi_slopes is not None),
                "window": attention.window or 0,
                "scale": float(attention.scale),
                "rotary_gain": float(rotary.gain) if rotary else 1.0,
                "soft_cap": float(attention.soft_cap or 0),
            },
        )
        return target.linear(attended, weights.output(), residual=residual)

    def _normalise_heads(self, attention: Attention, weights: AttentionWeights, qkv: str) -> str:
        """Normalises each head of the queries and the keys. The values pass through."""
        writer = self._writer
        norms = weights.query_norm(), weights.key_norm(), None
        parts = []
        start = 0
        for size, norm in zip(attention.qkv_sizes, norms, strict=True):
            part = writer.columns(qkv, start, start + size)
            if norm:
                heads = writer.reshape(part, -1, attention.head_dim)
                part = writer.reshape(self._target.normalise(heads, norm), -1, size)
            parts.append(part)
            start += size
        return writer.op("Concat", *parts, axis=1)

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
