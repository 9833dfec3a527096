"""A linear layer's parameters, free of how any checkpoint or target stores them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..runtime.errors import EngineboxError
from .tensors import NUMPY_TYPES, Array


@dataclass(frozen=True)
class Matrix:
    name: str
    values: Array  # [outputs, inputs]
    bias: Array | None = None  # [outputs], float32

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def inputs(self) -> int:
        return self.values.shape[1]

    def rows(self, index: slice | Array) -> Matrix:
        return Matrix(self.name, self.values[index], None if self.bias is None else self.bias[index])


def stacked(name: str, parts: Sequence[Matrix]) -> Matrix:
    """One layer that gives all the parts' outputs, in order."""
    if len(parts) == 1:
        return parts[0]
    mixed = len({part.values.dtype for part in parts}) > 1
    values = np.concatenate([part.values.astype(np.float32) if mixed else part.values for part in parts])
    biases = [part.bias for part in parts if part.bias is not None]
    return Matrix(name, values, np.concatenate(biases) if biases else None)


def converted(name: str, values: Array, dtype: str) -> Array:
    if values.dtype.name == dtype:
        return values
    with np.errstate(over="ignore"):
        result = values.astype(NUMPY_TYPES[dtype])
    if dtype == "float16" and np.isinf(result).any():
        raise EngineboxError(f"{name} has values too large for float16. Export with --dtype bfloat16.")
    return result
