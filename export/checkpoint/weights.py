"""A model's weights by role. Every quirk of storage ends here."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...runtime.errors import EngineboxError
from ..model.matrix import Matrix, stacked
from ..model.spec import DecoderSpec, NormKind, WeightNames
from ..quantization.packed import PackedReader
from ..quantization.rounding import Quantizer
from ..tensors import Array, Tensors


@dataclass(frozen=True)
class Norm:
    name: str
    kind: NormKind
    epsilon: float
    weight: Array  # float32
    bias: Array | None


class Weights:
    """Each call reads from disk, so that no more than one layer is ever in memory."""

    def __init__(
        self,
        tensors: Tensors,
        spec: DecoderSpec,
        names: WeightNames,
        packed: PackedReader | None = None,
        quantizer: Quantizer | None = None,
    ) -> None:
        self._tensors = tensors
        self._spec = spec
        self.names = names
        self._packed = packed
        self._quantizer = quantizer
        self._embedding_size = spec.embedding_size or spec.hidden_size

    def embedding(self) -> Matrix:
        return self._quantised_table(self._embedding())

    def lm_head(self) -> Matrix:
        """A tied head comes under the embedding's name, and so is stored once."""
        name = self._stored_head()
        if self._spec.tied_head and name is None:
            return self.embedding()
        head = self._matrix(name or self.names.lm_head[0], self._spec.vocab_size, self._embedding_size)
        # Like transformers, believe the tensors over the config where they differ.
        if self._spec.tied_head and not head.scaling:
            embedding = self._embedding()
            if not embedding.scaling and np.array_equal(head.values, embedding.values):
                head = embedding
        return self._quantised_table(head)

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

    def linear(self, name: str, outputs: int, inputs: int, biased: bool) -> Matrix:
        """A module outside the layers."""
        matrix = self._matrix(name, outputs, inputs)
        return replace(matrix, bias=self._vector(f"{name}.bias", outputs)) if biased else matrix

    def norm(self, module: str, layer: int | None = None, size: int | None = None) -> Norm:
        spec = self._spec
        name = module if layer is None else self._in_layer(layer, module)
        length = size or spec.hidden_size
        weight = self._vector(f"{name}.weight", length) + np.float32(self.names.norm_offset)
        bias = self._vector(f"{name}.bias", length) if spec.norm_bias else None
        return Norm(name, spec.norm, spec.norm_epsilon, weight, bias)

    def qkv(self, layer: int) -> list[Matrix]:
        """All queries, then all keys, then all values: as one matrix if they are encoded alike."""
        spec = self._spec
        parts = self._parts(layer, self.names.qkv, spec.qkv_sizes, spec.qkv_bias)
        if self.names.qkv_by_head:
            by_head = np.arange(parts[0].outputs).reshape(spec.num_heads, 3, -1)
            parts = [parts[0].rows(by_head.swapaxes(0, 1).ravel())]
        if self.names.interleaved_rotary:
            for index in (0, 1):
                pairs = np.arange(parts[index].outputs).reshape(-1, spec.head_dim // 2, 2)
                parts[index] = parts[index].rows(pairs.swapaxes(1, 2).ravel())
        return stacked(self._in_layer(layer, "+".join(self.names.qkv)), parts)

    def attention_output(self, layer: int) -> Matrix:
        spec = self._spec
        return self._layer_matrix(
            layer, self.names.attention_output, spec.hidden_size, spec.qkv_sizes[0], spec.output_bias
        )

    def mlp_input(self, layer: int) -> list[Matrix]:
        """When gated, the gate and then up: as one matrix if they are encoded alike."""
        sizes = (self._spec.mlp_size,) * (2 if self._spec.gated else 1)
        parts = self._parts(layer, self.names.mlp_input, sizes, self._spec.mlp_bias)
        return stacked(self._in_layer(layer, "+".join(self.names.mlp_input)), parts)

    def mlp_output(self, layer: int) -> Matrix:
        spec = self._spec
        return self._layer_matrix(
            layer, self.names.mlp_output, spec.hidden_size, spec.mlp_size, spec.mlp_bias
        )

    def _embedding(self) -> Matrix:
        name = self.names.embedding
        if self._spec.tied_head and not self._has_matrix(name):
            name = self._stored_head() or name  # of two tied tensors, either may have been kept
        return self._matrix(name, self._spec.vocab_size, self._embedding_size)

    def _quantised_table(self, table: Matrix) -> Matrix:
        return self._quantizer.table(table) if self._quantizer else table

    def _stored_head(self) -> str | None:
        return next(filter(self._has_matrix, self.names.lm_head), None)

    def _has_matrix(self, name: str) -> bool:
        return f"{name}.weight" in self._tensors or bool(self._packed and self._packed.holds(name))

    def _in_layer(self, layer: int, module: str) -> str:
        return f"{self.names.layer.format(layer)}.{module}"

    def _parts(
        self, layer: int, modules: tuple[str, ...], sizes: tuple[int, ...], biased: bool
    ) -> list[Matrix]:
        stored_sizes = sizes if len(modules) > 1 else (sum(sizes),)
        return [
            self._layer_matrix(layer, module, size, self._spec.hidden_size, biased)
            for module, size in zip(modules, stored_sizes, strict=True)
        ]

    def _layer_matrix(self, layer: int, module: str, outputs: int, inputs: int, biased: bool) -> Matrix:
        name = self._in_layer(layer, module)
        matrix = self._matrix(name, outputs, inputs, self.names.transposed)
        if biased:
            matrix = replace(matrix, bias=self._vector(f"{name}.bias", outputs))
        # GPTQ's tools save a bias of zeros where the model has none.
        elif (
            matrix.scaling and f"{name}.bias" in self._tensors and self._vector(f"{name}.bias", outputs).any()
        ):
            raise EngineboxError(
                f"The checkpoint has {name}.bias, but its config has no such bias. Check the config."
            )
        return self._quantizer.layer(matrix) if self._quantizer else matrix

    def _matrix(self, name: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        if self._packed and self._packed.holds(name):
            return self._packed.read(name, outputs, inputs)
        if transposed:
            return Matrix(name, self._tensors.read_floats(f"{name}.weight", (inputs, outputs)).T)
        return Matrix(name, self._tensors.read_floats(f"{name}.weight", (outputs, inputs)))

    def _vector(self, name: str, length: int) -> Array:
        return self._tensors.read_floats(name, (length,)).astype(np.float32)
