"""Emits the decoder's graph from a spec and its weights."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...runtime.backends.step import IMAGE_ROWS_NAME
from ...runtime.util.progress import progress_bar
from ..checkpoint.weights import Norm, Weights
from ..model.spec import DecoderSpec, Rotary
from .target import Target

Block = Callable[[int, str, Norm | None, str | None], str]
"""(layer, x, a norm to apply first, a residual to add last) -> result"""

_INPUT_SHAPES = {
    "token_ids": ["tokens"],
    "positions": ["tokens"],
    "slots": ["tokens"],
    "query_starts": ["sequences_and_end"],
    "context_lens": ["sequences"],
    "block_tables": ["sequences", "table_width"],
    "logit_rows": ["rows"],
}


class DecoderGraph:
    def __init__(
        self, spec: DecoderSpec, weights: Weights, target: Target, takes_images: bool = False
    ) -> None:
        self._takes_images = takes_images
        self._spec = spec
        self._weights = weights
        self._names = weights.names
        self._target = target
        self._writer = target.writer
        self._op = target.writer.op
        self._angles: dict[Rotary, str] = {}

    def emit(self) -> None:
        for name, shape in _INPUT_SHAPES.items():
            self._writer.input(name, np.int32, shape)
        with progress_bar("Writing weights", len(self._spec.layers) + 2, unit="layer") as bar:
            x = self._embed()  # [tokens, hidden]
            bar.update()
            for index in range(len(self._spec.layers)):
                x = self._layer(index, x)
                bar.update()
            self._logits(x)
            bar.update()

    def _embed(self) -> str:
        spec, weights, target = self._spec, self._weights, self._target
        x = (
            self._text_or_images()
            if self._takes_images
            else target.embedding("token_ids", weights.embedding())
        )
        if spec.embedding_scale:
            x = self._op("Mul", x, target.scalar(spec.embedding_scale))
        if spec.embedding_size:
            x = target.linear(x, weights.project_in())
        if spec.learned_positions:
            x = self._op("Add", x, target.embedding("positions", weights.position_embedding()))
        if spec.embedding_norm:
            x = target.normalise(x, weights.norm(self._names.embedding_norm))
        return x

    def _text_or_images(self) -> str:
        """The id -1 - k takes row k of the image rows."""
        writer, op, target = self._writer, self._op, self._target
        zero = writer.constant([0], np.int32)
        rows = writer.input(IMAGE_ROWS_NAME, np.float32, ["picture_row_count", self._spec.hidden_size])
        indices = op("Max", op("Sub", writer.constant([-1], np.int32), "token_ids"), zero)
        images = target.from_float32(op("Gather", rows, indices, axis=0))
        text = target.embedding(op("Max", "token_ids", zero), self._weights.embedding())
        return op("Where", writer.reshape(op("Less", "token_ids", zero), -1, 1), images, text)

    def _layer(self, index: int, x: str) -> str:
        names = self._names
        if self._spec.wiring == "parallel":
            attended = self._attention(index, x, self._weights.norm(names.attention_norm, index), x)
            x, attended = self._needed_rows(index, x), self._needed_rows(index, attended)
            return self._mlp(index, x, self._weights.norm(names.mlp_norm, index), attended)
        x = self._wired(self._attention, index, x, names.attention_norm, names.after_attention_norm)
        x = self._needed_rows(index, x)
        return self._wired(self._mlp, index, x, names.mlp_norm, names.after_mlp_norm)

    def _needed_rows(self, index: int, x: str) -> str:
        """After the last attention, rows no longer affect each other, so only those that want logits go on."""
        is_last = index == len(self._spec.layers) - 1
        return self._op("Gather", x, "logit_rows", axis=0) if is_last else x

    def _wired(self, block: Block, index: int, x: str, norm_name: str, after_norm_name: str) -> str:
        norm = self._weights.norm(norm_name, index)
        if self._spec.wiring == "post":
            return self._target.normalise(block(index, x, None, x), norm)
        if self._spec.wiring == "sandwich":
            after = self._weights.norm(after_norm_name, index)
            return self._op("Add", x, self._target.normalise(block(index, x, norm, None), after))
        return block(index, x, norm, x)

    def _attention(self, index: int, x: str, norm: Norm | None, residual: str | None) -> str:
        spec, target, layer = self._spec, self._target, self._spec.layers[index]
        parts = [target.linear(x, matrix, norm) for matrix in self._weights.qkv(index)]
        qkv = parts[0] if len(parts) == 1 else self._op("Concat", *parts, axis=1)
        if spec.qkv_clip:
            qkv = self._op("Clip", qkv, target.scalar(-spec.qkv_clip), target.scalar(spec.qkv_clip))
        if spec.qk_norm:
            qkv = self._normalise_heads(index, qkv)

        position_terms = None
        if layer.rotary:
            position_terms = self._rotary_angles(layer.rotary)
        elif spec.alibi_slopes:
            position_terms = self._writer.constant(spec.alibi_slopes, np.float32)
        attended = target.attention(
            [qkv, "slots", "query_starts", "context_lens", "block_tables", position_terms],
            {
                "layer": index,
                "num_heads": spec.num_heads,
                "num_kv_heads": spec.num_kv_heads,
                "head_dim": spec.head_dim,
                "rotary_dim": 2 * len(layer.rotary.frequencies) if layer.rotary else 0,
                "alibi": int(spec.alibi_slopes is not None),
                "window": layer.window or 0,
                "scale": float(layer.scale),
                "rotary_gain": float(layer.rotary.gain) if layer.rotary else 1.0,
                "soft_cap": float(layer.soft_cap or 0),
            },
        )
        return target.linear(attended, self._weights.attention_output(index), residual=residual)

    def _normalise_heads(self, index: int, qkv: str) -> str:
        writer, head_dim = self._writer, self._spec.head_dim
        parts = []
        start = 0
        for size, module in zip(
            self._spec.qkv_sizes, (self._names.query_norm, self._names.key_norm, None), strict=True
        ):
            part = writer.columns(qkv, start, start + size)
            if module:
                norm = self._weights.norm(module, index, head_dim)
                part = writer.reshape(
                    self._target.normalise(writer.reshape(part, -1, head_dim), norm), -1, size
                )
            parts.append(part)
            start += size
        return self._op("Concat", *parts, axis=1)

    def _rotary_angles(self, rotary: Rotary) -> str:
        """[tokens, frequencies] in float32, shared by the layers that rotate alike."""
        if rotary not in self._angles:
            op, constant = self._op, self._writer.constant
            positions = self._writer.reshape(self._writer.cast("positions", np.float32), -1, 1)
            frequencies = constant([rotary.frequencies], np.float32)
            if rotary.long_frequencies:
                # A long sequence's positions arrive negated.
                is_long = op("Less", positions, constant(0, np.float32))
                frequencies = op(
                    "Where", is_long, constant([rotary.long_frequencies], np.float32), frequencies
                )
                positions = op("Abs", positions)
            self._angles[rotary] = op("Mul", positions, frequencies)
        return self._angles[rotary]

    def _mlp(self, index: int, x: str, norm: Norm | None, residual: str | None) -> str:
        spec, target = self._spec, self._target
        hidden = target.mlp_input(x, self._weights.mlp_input(index), norm, spec.activation, spec.gated)
        return target.linear(hidden, self._weights.mlp_output(index), residual=residual)

    def _logits(self, x: str) -> str:
        spec, target = self._spec, self._target
        norm = self._weights.norm(self._names.final_norm) if spec.final_norm else None
        if spec.embedding_size:
            x, norm = target.linear(x, self._weights.project_out(), norm), None
        logits = target.to_float32(target.linear(x, self._weights.lm_head(), norm))
        if spec.logit_soft_cap:
            cap = self._writer.constant(spec.logit_soft_cap, np.float32)
            logits = self._op("Mul", self._op("Tanh", self._op("Div", logits, cap)), cap)
        return logits
