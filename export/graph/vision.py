"""Emits the graph that turns one image's patches into rows for the decoder."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...runtime.util.progress import progress_bar
from ..checkpoint.layer_weights import AttentionWeights
from ..checkpoint.vision_config import VisionConfig
from ..checkpoint.weights import Weights
from ..model.matrix import Matrix
from ..model.spec import Attention, Mlp
from ..quantization.packed import PackedReader
from ..tensors import Tensors
from .mlp import MlpEmitter
from .target import Target


class VisionGraph:
    def __init__(
        self,
        config: VisionConfig,
        tensors: Tensors,
        packed: PackedReader | None,
        target: Target,
        output_size: int,
    ) -> None:
        self._config = config
        self._spec = config.tower
        self._names = config.names
        self._tensors = tensors
        self._weights = Weights(tensors, config.tower, config.names, packed)
        self._target = target
        self._writer = target.writer
        self._op = target.writer.op
        self._output_size = output_size

    def emit(self) -> None:
        x = self._embed()  # [patches, hidden]
        turn = self._cosines_and_sines()
        with progress_bar("Writing the vision tower", len(self._spec.layers), unit="layer") as bar:
            for index, layer in enumerate(self._spec.layers):
                assert isinstance(layer.mixer, Attention) and isinstance(layer.feed_forward, Mlp)
                x = self._attention(layer.mixer, index, x, turn)
                x = self._mlp(layer.feed_forward, index, x)
                bar.update()
        self._target.to_float32(self._project(x))

    def _embed(self) -> str:
        """A convolution whose stride is its size is a linear layer over whole patches."""
        size, name, target = self._config.patch_size, self._names.embedding, self._target
        kernel = self._tensors.read_floats(f"{name}.weight", (self._spec.hidden_size, 3, size, size))
        patches = self._writer.input("patches", np.float32, ["patches", 3 * size * size])
        x = target.linear(target.from_float32(patches), Matrix(name, kernel.reshape(len(kernel), -1)))
        return target.normalise(x, self._weights.norm(self._names.embedding_norm))

    def _cosines_and_sines(self) -> tuple[str, str]:
        """Of the rotary angles, which follow from each patch's row and column. [patches, 1, head_dim / 2] each."""
        writer, rotary = self._writer, self._spec.attentions[0].rotary
        assert rotary is not None
        places = writer.reshape(writer.input("patch_places", np.float32, ["patches", 2]), -1, 2, 1)
        frequencies = writer.constant(np.reshape(rotary.frequencies, (1, 2, -1)), np.float32)
        angles = writer.reshape(self._op("Mul", places, frequencies), -1, 1, len(rotary.frequencies))
        return self._op("Cos", angles), self._op("Sin", angles)

    def _attention(self, attention: Attention, index: int, x: str, turn: tuple[str, str]) -> str:
        """Unlike the decoder's, it is not causal and keeps no cache."""
        target, weights = self._target, AttentionWeights(self._weights, index, attention)
        norm = self._weights.norm(self._names.attention_norm, index)
        parts = [target.linear(x, matrix, norm) for matrix in weights.qkv()]
        if len(parts) == 1:
            width = self._spec.hidden_size
            parts = [
                self._writer.columns(parts[0], start, start + width) for start in range(0, 3 * width, width)
            ]
        queries, keys, values = parts
        queries, keys = self._rotated(attention, queries, *turn), self._rotated(attention, keys, *turn)
        attended = target.full_attention(queries, keys, values, attention.num_heads, attention.head_dim)
        return target.linear(attended, weights.output(), residual=x)

    def _rotated(self, attention: Attention, x: str, cosines: str, sines: str) -> str:
        writer, op = self._writer, self._op
        heads = writer.reshape(self._target.to_float32(x), -1, attention.num_heads, attention.head_dim)
        half = attention.head_dim // 2
        first, second = writer.columns(heads, 0, half, axis=2), writer.columns(heads, half, 2 * half, axis=2)
        turned = op(
            "Concat",
            op("Sub", op("Mul", first, cosines), op("Mul", second, sines)),
            op("Add", op("Mul", second, cosines), op("Mul", first, sines)),
            axis=2,
        )
        return self._target.from_float32(writer.reshape(turned, -1, self._spec.hidden_size))

    def _mlp(self, mlp: Mlp, index: int, x: str) -> str:
        norm = self._weights.norm(self._names.mlp_norm, index)
        return MlpEmitter(self._weights, self._target).emit(mlp, index, x, norm, residual=x)

    def _project(self, x: str) -> str:
        config, target, weights, writer = self._config, self._target, self._weights, self._writer
        width, merged, size = self._spec.hidden_size, config.merge_size**2, self._output_size
        if config.projector_norm_epsilon is not None:
            norm = replace(weights.norm(self._names.final_norm), epsilon=config.projector_norm_epsilon)
            x = target.normalise(x, norm)
        if config.merger:
            # The merger reads element 0 of each merged patch, then element 1 of each, and so on.
            by_element = self._op("Transpose", writer.reshape(x, -1, merged, width), perm=[0, 2, 1])
            x = writer.reshape(by_element, -1, width * merged)
            x = target.linear(x, weights.linear(config.merger, width, width * merged, biased=False))
        first = weights.linear(self._names.project_in, size, width, config.projector_bias)
        x = target.linear(x, first, activation=config.projector_activation)
        return target.linear(x, weights.linear(self._names.project_out, size, size, config.projector_bias))
