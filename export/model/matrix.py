"""A linear layer's parameters, free of how any checkpoint or target stores them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from ...runtime.errors import EngineboxError
from ..tensors import NUMPY_TYPES, Array

CODE_TYPES: dict[str, Any] = {
    "int8": np.int8,
    "int4": ml_dtypes.int4,
    "fp8": ml_dtypes.float8_e4m3fn,
    "fp4": ml_dtypes.float4_e2m1fn,
}
_CODE_OF = {np.dtype(kind): code for code, kind in CODE_TYPES.items()}

FP4_GROUP_SIZE = 16
ALIGNED_INPUTS = {"fp8": 16, "fp4": 32}
"""Tensor cores take FP8 and FP4 in rows of whole 16 bytes."""
MX_GROUP_SIZE = 32
LARGEST_FP8 = 448.0
SMALLEST_TOKEN_SCALE = 1e-20
"""Stands in for the scale of a token whose activations are all zero."""


@dataclass(frozen=True)
class Activations:
    """How a layer quantises its inputs to the code of its weights, FP8 or FP4."""

    scale: float | None
    """For FP8 the one scale, or None if each token has its own. For FP4 the global scale, as a multiplier."""


@dataclass(frozen=True)
class Scaling:
    """weight = (code - zero) * scale * global_scale, with a scale and zero for each group of columns."""

    scales: Array  # [outputs, groups], float32
    group_size: int
    zeros: Array | None = None  # [outputs, groups], int8
    global_scale: float = 1.0
    input_order: Array | None = None
    """Column k of the codes belongs to input `input_order[k]`."""
    rounds_inputs: bool = False
    """Whether the layer may round each group of its inputs to 8 bits."""
    activations: Activations | None = None


@dataclass(frozen=True)
class Origin:
    """Where a matrix holds one of the checkpoint's modules, so that an adapter of that module can follow it there."""

    module: str
    shape: tuple[int, int]
    rows: Array
    """For each of the matrix's outputs, which of the module's it is, or -1."""
    columns: Array
    """The same for its inputs."""


@dataclass(frozen=True)
class Matrix:
    name: str
    values: Array  # [outputs, inputs]: floats or, with a scaling, one code per byte
    bias: Array | None = None  # [outputs], float32
    scaling: Scaling | None = None
    sources: Array | None = None
    """If given, column k reads input `sources[k] - 1`, or a zero where `sources[k]` is 0."""
    origins: tuple[Origin, ...] = ()
    """Empty if no adapter can change it."""

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def inputs(self) -> int:
        return self.values.shape[1]

    @property
    def code(self) -> str | None:
        return _CODE_OF[self.values.dtype] if self.scaling else None

    @property
    def is_nvfp4(self) -> bool:
        if not self.scaling or self.code != "fp4" or self.scaling.group_size != FP4_GROUP_SIZE:
            return False
        scales = self.scaling.scales
        return np.array_equal(scales.astype(CODE_TYPES["fp8"]).astype(np.float32), scales)

    @property
    def is_mxfp4(self) -> bool:
        if not self.scaling or self.code != "fp4" or self.scaling.group_size != MX_GROUP_SIZE:
            return False
        return bool((np.frexp(self.scaling.scales)[0] == 0.5).all())

    def rows(self, index: slice | Array) -> Matrix:
        scaling = self.scaling
        if scaling:
            zeros = None if scaling.zeros is None else scaling.zeros[index]
            scaling = replace(scaling, scales=scaling.scales[index], zeros=zeros)
        bias = None if self.bias is None else self.bias[index]
        origins = tuple(replace(origin, rows=origin.rows[index]) for origin in self.origins)
        return replace(self, values=self.values[index], bias=bias, scaling=scaling, origins=origins)

    def widened(self, dtype: str) -> Matrix:
        """The same layer with plain weights."""
        scaling = self.scaling
        if scaling is None:
            return replace(self, values=converted(self.name, self.values, dtype))
        groups = np.arange(self.inputs) // scaling.group_size
        columns = slice(None) if scaling.input_order is None else scaling.input_order
        values = np.empty(self.values.shape, NUMPY_TYPES[dtype])
        for rows in row_bands(self.values):
            weights = self.values[rows].astype(np.float32)
            if scaling.zeros is not None:
                weights -= scaling.zeros[rows][:, groups]
            weights *= (scaling.scales[rows] * np.float32(scaling.global_scale))[:, groups]
            values[rows, columns] = converted(self.name, weights, dtype)
        return replace(self, values=values, scaling=None)


def row_bands(values: Array) -> list[slice]:
    """Slices of rows, each small enough that float32 copies of it stay in the processor's cache."""
    height = max(1, (1 << 17) // values.shape[1])
    return [slice(start, start + height) for start in range(0, len(values), height)]


def in_groups(values: Array, size: int) -> Array:
    """Splits the last axis into [groups, size]. Zeros fill the last group."""
    if missing := -values.shape[-1] % size:
        values = np.concatenate([values, np.zeros((*values.shape[:-1], missing), values.dtype)], axis=-1)
    return values.reshape(*values.shape[:-1], -1, size)


def stacked(name: str, parts: Sequence[Matrix]) -> list[Matrix]:
    """Joins the parts into one matrix with all their outputs, in order. Parts encoded differently stay apart."""
    if len(parts) == 1 or len(set(map(_encoding, parts))) > 1:
        return list(parts)
    scaling = parts[0].scaling
    if scaling:
        scalings = [part.scaling for part in parts if part.scaling]
        zeros = None
        if any(each.zeros is not None for each in scalings):
            zeros = np.concatenate(
                [
                    np.zeros(each.scales.shape, np.int8) if each.zeros is None else each.zeros
                    for each in scalings
                ]
            )
        scaling = replace(scaling, scales=np.concatenate([each.scales for each in scalings]), zeros=zeros)
    biases = [part.bias for part in parts if part.bias is not None]
    values = np.concatenate([part.values for part in parts])
    bias = np.concatenate(biases) if biases else None
    return [Matrix(name, values, bias, scaling, origins=_stacked_origins(parts))]


def _stacked_origins(parts: Sequence[Matrix]) -> tuple[Origin, ...]:
    """One for each module, even if it lies in several parts."""
    outputs = sum(part.outputs for part in parts)
    origins: dict[str, Origin] = {}
    start = 0
    for part in parts:
        for origin in part.origins:
            joined = origins.setdefault(origin.module, replace(origin, rows=np.full(outputs, -1)))
            joined.rows[start : start + part.outputs] = origin.rows
        start += part.outputs
    return tuple(origins.values())


def _encoding(matrix: Matrix) -> tuple[object, ...]:
    scaling = matrix.scaling
    if scaling is None:
        return (matrix.values.dtype,)
    order = None if scaling.input_order is None else scaling.input_order.tobytes()
    return matrix.values.dtype, scaling.group_size, scaling.global_scale, scaling.activations, order


def converted(name: str, values: Array, dtype: str) -> Array:
    if values.dtype.name == dtype:
        return values
    with np.errstate(over="ignore"):
        result = values.astype(NUMPY_TYPES[dtype])
    if dtype == "float16" and np.isinf(result).any():
        raise EngineboxError(f"{name} has values too large for float16. Export with --dtype bfloat16.")
    return result
