"""Writes a model's experts to a file of their own, one at a time. trt_plugins/expert_weights.py has its layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ...trt_plugins.expert_weights import GATE_RUN, PLAIN_CHUNK_INPUTS, ExpertLayer, ExpertMatrix, write_index
from ...trt_plugins.interface import PRODUCT_MULTIPLE
from ...trt_plugins.packed_weights import pack_weights
from ..checkpoint.expert_weights import ExpertWeights
from ..model.matrix import FP4_GROUP_SIZE, Matrix, converted, in_groups
from ..tensors import Array
from .fp4_scales import with_fp8_scales

Widen = Callable[[Matrix, str, str], Matrix]
"""`Target.widen`"""

_PADDING = -1


class _Encoding(NamedTuple):
    """What one kernel must be able to assume of a matrix in all of a layer's experts."""

    code: str | None
    group_size: int
    is_reordered: bool = False

    @classmethod
    def of(cls, matrix: Matrix) -> _Encoding:
        scaling = matrix.scaling
        if scaling is None or _is_odd_fp4(matrix):
            return cls(None, matrix.inputs)
        group_size = FP4_GROUP_SIZE if matrix.code == "fp4" else min(scaling.group_size, matrix.inputs)
        return cls(matrix.code, group_size, scaling.input_order is not None)

    def admitting(self, matrix: Matrix) -> _Encoding:
        other = self.of(matrix)
        if other.code != self.code:
            return _Encoding(None, matrix.inputs)
        sizes = [size for size in (self.group_size, other.group_size) if size < matrix.inputs]
        return _Encoding(
            self.code, math.gcd(*sizes) or matrix.inputs, self.is_reordered or other.is_reordered
        )

    def columns(self, inputs: int) -> Array:
        """The matrix's column for each stored one. Padding fills each group up to a length that the kernels take."""
        counted_from_one = np.arange(1, inputs + 1, dtype=np.int32)
        if self.group_size % PRODUCT_MULTIPLE:
            counted_from_one = in_groups(counted_from_one, self.group_size)
        return in_groups(counted_from_one, PRODUCT_MULTIPLE).ravel() - 1

    def stored(self, dtype: str, outputs: int, inputs: int) -> ExpertMatrix:
        return ExpertMatrix(
            self.code, dtype, _aligned(outputs), len(self.columns(inputs)), _aligned(self.group_size)
        )


class ExpertFile:
    """It is complete after each layer, and a model without experts never creates it."""

    def __init__(self, path: Path, dtype: str, widen: Widen) -> None:
        self._path = path
        self._dtype = dtype
        self._widen = widen
        self._layers: list[ExpertLayer] = []

    def add(self, weights: ExpertWeights) -> int:
        """Returns the layer's number in the file."""
        with self._path.open("r+b" if self._layers else "wb") as file:
            self._layers.append(self._write(file, weights))
            write_index(file, self._layers)
            file.truncate()
        return len(self._layers) - 1

    def _write(self, file: BinaryIO, weights: ExpertWeights) -> ExpertLayer:
        """In the first expert's encodings. If another needs more general ones, which is rare, it starts again."""
        encodings: list[_Encoding] = []
        expert = 0
        while expert < weights.experts.count:
            matrices = [weights.gate_up(expert), weights.down(expert)]
            known = encodings or map(_Encoding.of, matrices)
            needed = [each.admitting(matrix) for each, matrix in zip(known, matrices, strict=True)]
            if needed != encodings:
                encodings = needed
                layer = self._layout(weights, *encodings)
                file.seek(layer.offset)
                if expert > 0:
                    expert = 0
                    continue
            file.write(self._record(layer, encodings, matrices).data)
            expert += 1
        return layer

    def _layout(self, weights: ExpertWeights, gate_up: _Encoding, down: _Encoding) -> ExpertLayer:
        spec, hidden_size = weights.experts, weights.hidden_size
        stored_down = down.stored(self._dtype, hidden_size, spec.size)
        stored_gate_up = gate_up.stored(self._dtype, 2 * stored_down.inputs, hidden_size)
        layer = ExpertLayer(
            offset=sum(layer.size for layer in self._layers),
            experts=spec.count,
            top_k=spec.routing.top_k,
            hidden_size=hidden_size,
            gate_up=stored_gate_up,
            down=stored_down,
            gathers=gate_up.is_reordered or stored_gate_up.inputs != hidden_size,
            activation=spec.activation,
        )
        return replace(layer, limit=spec.clamp.limit, alpha=spec.clamp.alpha) if spec.clamp else layer

    def _record(self, layer: ExpertLayer, encodings: list[_Encoding], matrices: list[Matrix]) -> Array:
        gate_up, down = map(self._in_code, matrices, encodings)
        columns, down_columns = encodings[0].columns(gate_up.inputs), encodings[1].columns(down.inputs)
        # Gate and up give their outputs in the order, and with the padding, in which down wants its inputs.
        units = _sources(down, down_columns).reshape(-1, 1, GATE_RUN)
        rows = np.where(units == _PADDING, _PADDING, units + np.array([[0], [down.inputs]])).ravel()
        down_rows = in_groups(np.arange(1, down.outputs + 1), PRODUCT_MULTIPLE).ravel() - 1

        record = np.zeros(1, layer.record)
        _pack(record["gate_up"], layer.gate_up, gate_up, rows, columns)
        _pack(record["down"], layer.down, down, down_rows, down_columns)
        if layer.gathers:
            record["sources"] = _sources(gate_up, columns)
        return record.view(np.uint8)

    def _in_code(self, matrix: Matrix, encoding: _Encoding) -> Matrix:
        if matrix.scaling is None or encoding.code:
            return matrix
        reason = "the experts of a layer share one kernel on a GPU, and these differ in their type"
        if _is_odd_fp4(matrix):
            reason = "FP4 on a GPU must be NVFP4 or MXFP4"
        return self._widen(matrix, self._dtype, reason)


def _pack(record: Array, stored: ExpertMatrix, matrix: Matrix, rows: Array, columns: Array) -> None:
    """A padding row gives zero. A padding column holds any weights, since its input is always zero."""
    matrix = matrix.rows(rows)
    scaling, product = matrix.scaling, stored.product
    if scaling and product:
        codes, scales, zeros = matrix.values.view(np.uint8), scaling.scales, scaling.zeros
        factors: float | Array = scaling.global_scale
        if matrix.code == "fp4":
            codes, scales, factors = with_fp8_scales(matrix)
        else:
            groups = columns[:: stored.group_size] // scaling.group_size
            scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
        packed = pack_weights(product, _taken(codes, columns), scales, zeros, factors)
        for name, values in packed._asdict().items():
            record[name] = values
    else:
        values = in_groups(converted(matrix.name, matrix.values, stored.dtype), PLAIN_CHUNK_INPUTS)
        record["codes"] = values.view(np.int32).swapaxes(0, 1)
        record["row_scales"] = 1
    if matrix.bias is not None:
        record["biases"] = matrix.bias
    for name in ("row_scales", "biases"):
        record[name][:, rows == _PADDING] = 0


def _sources(matrix: Matrix, columns: Array) -> Array:
    """The input that each stored column multiplies."""
    order = matrix.scaling.input_order if matrix.scaling else None
    return columns if order is None else np.where(columns == _PADDING, _PADDING, order[columns])


def _taken(codes: Array, columns: Array) -> Array:
    return codes if len(columns) == codes.shape[1] else codes.take(columns, axis=1)


def _is_odd_fp4(matrix: Matrix) -> bool:
    if matrix.scaling is None or matrix.code != "fp4":
        return False
    return matrix.scaling.group_size != FP4_GROUP_SIZE and not matrix.is_mxfp4


def _aligned(size: int) -> int:
    return size + -size % PRODUCT_MULTIPLE
