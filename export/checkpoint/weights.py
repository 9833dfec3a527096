"""Reads a model's weights by their role, so that the graph need not know how a family names or stores them.

`Weights` reads what lies outside the layers, and any single module of a layer. `layer_weights.py` builds on it
for each kind of sublayer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...runtime.errors import EngineboxError
from ..model.columns import take_columns
from ..model.matrix import Matrix, Origin
from ..model.names import WeightNames
from ..model.ranks import Axis, Share
from ..model.spec import DecoderSpec, EncoderPositions, NormKind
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
        self.hidden_size = spec.hidden_size
        self._packed = packed
        self._quantizer = quantizer
        self._embedding_size = spec.state_size

    def embedding(self) -> Matrix:
        return self._quantised_table(self._embedding())

    def lm_head(self) -> Matrix:
        """A tied head is returned under the embedding's name, so that the writer stores it only once."""
        name = self._stored_head()
        if self._spec.tied_head and name is None:
            return self.embedding()
        head = self._matrix(name or self.names.lm_head[0], self._spec.vocab_size, self._embedding_size)
        # If the config says tied but the stored head differs, the stored head wins, as in transformers.
        if self._spec.tied_head and not head.scaling:
            embedding = self._embedding()
            if not embedding.scaling and np.array_equal(head.values, embedding.values):
                head = embedding
        return self._quantised_table(head)

    def position_embedding(self) -> Matrix:
        if self._spec.encoder_positions:
            return self._positions_by_type(self._spec.encoder_positions)
        unused = self.names.unused_position_rows
        table = self._matrix(
            self.names.position_embedding, self._spec.max_positions + unused, self._spec.hidden_size
        )
        return table.rows(slice(unused, None))

    def table_columns(self, name: str, shape: tuple[int, int], width: int) -> Iterator[Matrix]:
        """A table that may be larger than the memory, as tables of `width` columns."""
        packed = self._packed.read(name, *shape) if self._packed and self._packed.holds(name) else None
        for start in range(0, shape[1], width):
            if packed:
                part = take_columns(packed, np.arange(start, start + width))
            else:
                part = Matrix(name, self._tensors.read_columns(f"{name}.weight", shape, start, start + width))
            yield self._quantised_table(replace(part, name=f"{name}.{start // width}"))

    def project_in(self) -> Matrix:
        return self.linear(self.names.project_in, self._spec.hidden_size, self._embedding_size, biased=False)

    def project_out(self) -> Matrix:
        return self.linear(self.names.project_out, self._embedding_size, self._spec.hidden_size, biased=False)

    def linear(self, name: str, outputs: int, inputs: int, biased: bool) -> Matrix:
        """A module outside the layers."""
        matrix = _adaptable(self._matrix(name, outputs, inputs), name, Share.of(outputs), Share.of(inputs))
        return replace(matrix, bias=self._vector(f"{name}.bias", outputs)) if biased else matrix

    def norm(self, module: str, layer: int | None = None, size: int | None = None) -> Norm:
        spec = self._spec
        name = module if layer is None else self.name_in_layer(layer, module)
        length = size or spec.hidden_size
        weight = self._vector(f"{name}.weight", length) + np.float32(self.names.norm_offset)
        bias = self._vector(f"{name}.bias", length) if spec.norm_bias else None
        return Norm(name, spec.norm, spec.norm_epsilon, weight, bias)

    def layer_matrix(
        self, layer: int, module: str, outputs: Axis, inputs: Axis, biased: bool, wide_inputs: bool = False
    ) -> Matrix:
        """A linear module of a layer, or a rank's share of it, rounded if --quantize asks for that.

        `PackedReader.read` explains `wide_inputs`.
        """
        rows, columns = Share.of(outputs), Share.of(inputs)
        matrix = self._stored_layer_matrix(layer, module, rows.whole, columns.whole, biased, wide_inputs)
        name = self.name_in_layer(layer, dict(self.names.in_adapters).get(module, module))
        return _adaptable(self.share_of(matrix, rows, columns), name, rows, columns)

    def share_of(self, matrix: Matrix, rows: Share, columns: Share) -> Matrix:
        """Part of a stored matrix, rounded if --quantize asks for that, to the same weights as the whole would be."""
        quantizer = None if matrix.name.endswith(self.names.unrounded) else self._quantizer
        if not rows.is_whole:
            matrix = matrix.rows(rows.indices)
        if columns.is_whole:
            return quantizer.layer(matrix) if quantizer else matrix
        if columns.start:  # the ranks' outputs are summed, so only one adds the bias
            matrix = replace(matrix, bias=None)
        if quantizer and _is_whole_groups(columns, quantizer.group_size):
            return quantizer.layer(take_columns(matrix, columns.indices))
        return take_columns(quantizer.layer(matrix) if quantizer else matrix, columns.indices)

    def fused_expert(
        self, layer: int, module: str, expert: int, shape: tuple[int, int, int], biased: bool
    ) -> Matrix:
        """One expert of a tensor whose `shape` is [experts, outputs, inputs], as stored: see `share_of`."""
        name, transposed = self.name_in_layer(layer, module), self.names.experts.transposed
        count, outputs, inputs = shape
        if self._packed and self._packed.holds(name):
            matrix = self._packed.read_expert(name, expert, *shape, transposed)
        else:
            tensor = f"{name}.weight" if f"{name}.weight" in self._tensors else name
            values = self._tensors.read_floats(
                tensor, (count, inputs, outputs) if transposed else shape, expert
            )
            matrix = Matrix(f"{name}.{expert}", np.ascontiguousarray(values.T) if transposed else values)
        if biased:
            bias = self._tensors.read_floats(f"{name}_bias", (count, outputs), expert)
            matrix = replace(matrix, bias=bias.astype(np.float32))
        return matrix

    def layer_tensor(self, layer: int, tensor: str, shape: tuple[int, ...]) -> Array:
        return self._tensors.read_floats(self.name_in_layer(layer, tensor), shape).astype(np.float32)

    def layer_vector(self, layer: int, tensor: str, length: Axis) -> Array:
        return self.vector(self.name_in_layer(layer, tensor), length)

    def holds(self, name: str) -> bool:
        """Whether the checkpoint has this tensor, or a linear module of this name."""
        return name in self._tensors or self._has_matrix(name)

    def input_projections(
        self, layer: int, modules: tuple[str, ...], sizes: tuple[Axis, ...], biased: bool
    ) -> list[Matrix]:
        """Matrices that all read the hidden state: one for each of `sizes`, or one if `modules` names a fused one."""
        stored_sizes = sizes if len(modules) > 1 else (Share.joined(sizes),)
        return [
            self.layer_matrix(layer, module, size, self.hidden_size, biased)
            for module, size in zip(modules, stored_sizes, strict=True)
        ]

    def hidden_values(self, layer: int, output_module: str, size: Axis) -> Share:
        """Which of an MLP's hidden values a rank computes. Any will do, so in act-order it takes whole groups."""
        share = Share.of(size)
        if share.is_whole or not self._packed:
            return share
        return share.in_order(self._packed.input_order(self.name_in_layer(layer, output_module), share.whole))

    def activation_divisors(self, layer: int, size: Axis) -> Array | None:
        """Some quantised checkpoints divide an MLP's hidden values, and scale its output matrix to match."""
        share = Share.of(size)
        mlp = self.name_in_layer(layer, self.names.mlp_output).rpartition(".")[0]
        divisors = self._packed.activation_divisors(mlp, share.whole) if self._packed else None
        return None if divisors is None else divisors[share.indices]

    def vector(self, name: str, length: Axis) -> Array:
        """A tensor by its whole name, or a rank's share of it, in float32."""
        share = Share.of(length)
        return self._vector(name, share.whole)[share.indices]

    def name_in_layer(self, layer: int, module: str) -> str:
        return f"{self.names.layer.format(layer)}.{module}"

    def _stored_layer_matrix(
        self, layer: int, module: str, outputs: int, inputs: int, biased: bool, wide_inputs: bool
    ) -> Matrix:
        name = self.name_in_layer(layer, module)
        matrix = self._matrix(name, outputs, inputs, self.names.transposed, wide_inputs)
        if biased:
            return replace(matrix, bias=self._vector(f"{name}.bias", outputs))
        # GPTQ's tools save a bias of zeros where the model has none.
        if matrix.scaling and f"{name}.bias" in self._tensors and self._vector(f"{name}.bias", outputs).any():
            raise EngineboxError(
                f"The checkpoint has {name}.bias, but its config has no such bias. "
                "Check that the config belongs to these weights."
            )
        return matrix

    def _positions_by_type(self, positions: EncoderPositions) -> Matrix:
        """The two embeddings' sum, for each type in turn: a row for each position, and then one for padding."""
        names, first = self.names, self.names.unused_position_rows
        table = self._matrix(names.position_embedding, positions.stored_rows, self.hidden_size)
        types = self._matrix(names.token_type_embedding, positions.token_types, self.hidden_size)
        rows = [*range(first, first + self._spec.max_positions), positions.padding_id or 0]
        sums = table.widened("float32").values[rows] + types.widened("float32").values[:2, None]
        return Matrix(table.name, sums.reshape(-1, self.hidden_size))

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

    def _matrix(
        self, name: str, outputs: int, inputs: int, transposed: bool = False, wide_inputs: bool = False
    ) -> Matrix:
        if self._packed and self._packed.holds(name):
            return self._packed.read(name, outputs, inputs, wide_inputs)
        if transposed:
            return Matrix(name, self._tensors.read_floats(f"{name}.weight", (inputs, outputs)).T)
        return Matrix(name, self._tensors.read_floats(f"{name}.weight", (outputs, inputs)))

    def _vector(self, name: str, length: int) -> Array:
        return self._tensors.read_floats(name, (length,)).astype(np.float32)


def _adaptable(matrix: Matrix, module: str, rows: Share, columns: Share) -> Matrix:
    origin = Origin(module, (rows.whole, columns.whole), rows.indices, columns.indices)
    return replace(matrix, origins=(origin,))


def _is_whole_groups(columns: Share, group_size: int | None) -> bool:
    return group_size is not None and columns.start % group_size == 0 and columns.stop % group_size == 0
