"""Quantises plain weights by rounding. It needs no calibration text, and each row is treated alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...runtime.errors import EngineboxError
from ..model.matrix import CODE_TYPES, Matrix, Scaling, converted, in_groups, row_bands
from ..options import ExportOptions
from ..tensors import Array

_LARGEST_CODE = {"int8": 127, "fp8": 448}
_INT4_STEPS = 15
# Shares of a group's range to try: clipping its extremes leaves finer steps for all the rest.
_INT4_RANGES = (1.0, 0.96, 0.92, 0.88, 0.84)
# The smallest normal float16. TensorRT takes no scale of zero.
_SMALLEST_SCALE = 2.0**-14


@dataclass(frozen=True)
class Quantizer:
    code: str
    int4_group_size: int
    scale_dtype: str
    """Scales are rounded to the type that they are stored in before any weight is rounded by them."""
    quantizes_tables: bool
    byte_group_size: int | None = None
    """How many 8-bit weights share a scale. None is a whole row."""
    rounds_inputs: bool = False
    """Whether int4 layers round their inputs to 8 bits, which adds little to the error of their weights."""

    @classmethod
    def for_options(cls, options: ExportOptions, dtype: str) -> Quantizer | None:
        if options.quantize is None:
            return None
        if options.target == "cpu":
            rounds_inputs = options.quantize == "int4" and dtype != "float32"
            return cls(
                options.quantize,
                32,
                "float16",
                quantizes_tables=True,
                byte_group_size=64,
                rounds_inputs=rounds_inputs,
            )
        # TensorRT's smallest documented group, and it cannot look rows up in a quantised table.
        return cls(options.quantize, 64, dtype, quantizes_tables=False)

    @property
    def group_size(self) -> int | None:
        """How many weights of a layer share a scale. None is a whole row."""
        return self.int4_group_size if self.code == "int4" else self.byte_group_size

    def layer(self, matrix: Matrix) -> Matrix:
        return self._int4(matrix) if self.code == "int4" else self._bytes(matrix, self.code)

    def table(self, matrix: Matrix) -> Matrix:
        """The embedding or the LM head, where four bits cost too much accuracy."""
        return self._bytes(matrix, "int8") if self.quantizes_tables else matrix

    def _bytes(self, matrix: Matrix, code: str) -> Matrix:
        size = self.byte_group_size or matrix.inputs
        groups = -(-matrix.inputs // size)
        codes = np.empty(matrix.values.shape, CODE_TYPES[code])
        scales = np.empty((matrix.outputs, groups), np.float32)
        largest = _LARGEST_CODE[code]
        for rows in row_bands(matrix.values):
            weights = _finite_groups(matrix.name, matrix.values[rows], size)
            scales[rows] = self._stored(matrix.name, np.abs(weights).max(2) / largest)
            scaled = np.clip(weights / scales[rows, :, None], -largest, largest)
            scaled = scaled.reshape(len(weights), -1)[:, : matrix.inputs]
            codes[rows] = np.rint(scaled) if code == "int8" else scaled
        return Matrix(matrix.name, codes, matrix.bias, Scaling(scales, size))

    def _int4(self, matrix: Matrix) -> Matrix:
        size = self.int4_group_size
        groups = -(-matrix.inputs // size)
        codes = np.empty(matrix.values.shape, CODE_TYPES["int4"])
        scales = np.empty((matrix.outputs, groups), np.float32)
        zeros = np.empty((matrix.outputs, groups), np.int8)
        for rows in row_bands(matrix.values):
            weights = _finite_groups(matrix.name, matrix.values[rows], size)
            # One group to a column: NumPy reduces over the first axis far faster than over a short last one.
            columns = np.ascontiguousarray(weights.reshape(-1, size).T)
            scale, zero = self._best_grid(matrix.name, columns)
            rounded = _int4_codes(columns, scale, zero).astype(np.int8)
            codes[rows] = rounded.T.reshape(len(weights), -1)[:, : matrix.inputs]
            scales[rows], zeros[rows] = scale.reshape(-1, groups), zero.reshape(-1, groups)
        scaling = Scaling(scales, size, zeros, rounds_inputs=self.rounds_inputs and matrix.inputs % size == 0)
        return Matrix(matrix.name, codes, matrix.bias, scaling)

    def _best_grid(self, name: str, columns: Array) -> tuple[Array, Array]:
        """The scale and zero with the least squared error, for each column."""
        low, high = np.minimum(columns.min(0), 0), np.maximum(columns.max(0), 0)
        scales, zeros, errors = [], [], []
        for share in _INT4_RANGES:
            scale = self._stored(name, (high - low) * (share / _INT4_STEPS))
            zero = np.clip(np.rint(-0.5 - (low + high) / (2 * scale)), -8, 7)
            error = (_int4_codes(columns, scale, zero) - zero) * scale - columns
            scales.append(scale)
            zeros.append(zero)
            errors.append(np.einsum("ij,ij->j", error, error))
        best = np.argmin(errors, axis=0)
        return np.choose(best, scales), np.choose(best, zeros)

    def _stored(self, name: str, scales: Array) -> Array:
        return converted(name, np.maximum(scales, _SMALLEST_SCALE), self.scale_dtype).astype(np.float32)


def _finite_groups(name: str, values: Array, size: int) -> Array:
    groups = in_groups(values.astype(np.float32), size)
    if not np.isfinite(groups).all():
        raise EngineboxError(
            f"{name} holds NaN or infinite values. Download it again, or use another checkpoint."
        )
    return groups


def _int4_codes(columns: Array, scale: Array, zero: Array) -> Array:
    return np.clip(np.rint(columns / scale) + zero, -8, 7)
