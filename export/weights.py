"""A model's weights by role. Every quirk of storage ends here."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .matrix import Matrix, stacked
from .spec import DecoderSpec, NormKind, WeightNames
from .tensors import Array, Tensors


@dataclass(frozen=True)
class Norm:
    name: str
    kind: NormKind
    epsilon: float
    weight: Array  # float32
    bias: Array | None


class Weights:
    """Each call reads from disk, so that no more than one layer is ever in memory."""

    def __init__(self, tensors: Tensors, spec: DecoderSpec, names: WeightNames) -> None:
        self._tensors = tensors
        self._spec = spec
        self.names = names
        self._embedding_size = spec.embedding_size or spec.hidden_size

    def embedding(self) -> Matrix:
        name = self.names.embedding
        if self._spec.tied_head and f"{name}.weight" not in self._tensors:
            name = self._stored_head() or name  # of two tied tensors, either may have been kept
        return self._matrix(name, self._spec.vocab_size, self._embedding_size)

    def lm_head(self) -> Matrix:
        """A tied head comes under the embedding's name, and so is stored once."""
        name = self._stored_head()
        if self._spec.tied_head and name is None:
            return self.embedding()
        head = self._matrix(name or self.names.lm_head[0], self._spec.vocab_size, self._embedding_size)
        if self._spec.tied_head:
            embedding = self.embedding()
            # Like transformers, believe the tensors over the config where they differ.
            if np.array_equal(head.values, embedding.values):
                return embedding
        return head

    def position_embedding(self) -> Matrix:
        unused = self.names.unused_position_rows
        table = self._matrix(
            self.names.position_embedding, self._spec.max_positions + unused, self._spec.hidden_size
        )
        return table.rows(slice(unused, None))

    def project_in(self) -> Matrix:
        return self._matrix(self.names.project_in, self._spec.hidden_size, self._embedding_size)

    def project_out(self) -> Matrix:
        return self._matrix(self.names.project_out, self._embedding_size, self._spec.hidden_size)

    def norm(self, module: str, layer: int | None = None, size: int | None = None) -> Norm:
        spec = self._spec
        name = module if layer is None else self._in_layer(layer, module)
        length = size or spec.hidden_size
        weight = self._vector(f"{name}.weight", length) + np.float32(self.names.norm_offset)
        bias = self._vector(f"{name}.bias", length) if spec.norm_bias else None
        return Norm(name, spec.norm, spec.norm_epsilon, weight, bias)

    def qkv(self, layer: int) -> Matrix:
        """All queries, then all keys, then all values."""
        spec = self._spec
        matrix = self._fused(layer, self.names.qkv, spec.qkv_sizes, spec.qkv_bias)
        rows = np.arange(matrix.outputs)
        if self.names.qkv_by_head:
            return matrix.rows(rows.reshape(spec.num_heads, 3, -1).swapaxes(0, 1).ravel())
        if self.names.interleaved_rotary:
            rotated, values = np.split(rows, [sum(spec.qkv_sizes[:2])])
            halves = rotated.reshape(-1, spec.head_dim // 2, 2).swapaxes(1, 2).ravel()
            return matrix.rows(np.concatenate([halves, values]))
        return matrix

    def attention_output(self, layer: int) -> Matrix:
        spec = self._spec
        return self._layer_matrix(
            layer, self.names.attention_output, spec.hidden_size, spec.qkv_sizes[0], spec.output_bias
        )

    def mlp_input(self, layer: int) -> Matrix:
        """When gated: all of the gate, then all of up."""
        sizes = (self._spec.mlp_size,) * (2 if self._spec.gated else 1)
        return self._fused(layer, self.names.mlp_input, sizes, self._spec.mlp_bias)

    def mlp_output(self, layer: int) -> Matrix:
        spec = self._spec
        return self._layer_matrix(
            layer, self.names.mlp_output, spec.hidden_size, spec.mlp_size, spec.mlp_bias
        )

    def _stored_head(self) -> str | None:
        return next((name for name in self.names.lm_head if f"{name}.weight" in self._tensors), None)

    def _in_layer(self, layer: int, module: str) -> str:
        return f"{self.names.layer.format(layer)}.{module}"

    def _fused(self, layer: int, modules: tuple[str, ...], sizes: tuple[int, ...], biased: bool) -> Matrix:
        stored_sizes = sizes if len(modules) > 1 else (sum(sizes),)
        parts = [
            self._layer_matrix(layer, module, size, self._spec.hidden_size, biased)
            for module, size in zip(modules, stored_sizes, strict=True)
        ]
        return stacked(self._in_layer(layer, "+".join(modules)), parts)

    def _layer_matrix(self, layer: int, module: str, outputs: int, inputs: int, biased: bool) -> Matrix:
        name = self._in_layer(layer, module)
        matrix = self._matrix(name, outputs, inputs, self.names.transposed)
        return replace(matrix, bias=self._vector(f"{name}.bias", outputs)) if biased else matrix

    def _matrix(self, name: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        if transposed:
            return Matrix(name, self._tensors.read_floats(f"{name}.weight", (inputs, outputs)).T)
        return Matrix(name, self._tensors.read_floats(f"{name}.weight", (outputs, inputs)))

    def _vector(self, name: str, length: int) -> Array:
        return self._tensors.read_floats(name, (length,)).astype(np.float32)
