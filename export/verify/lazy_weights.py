"""A graph's weights, read from disk and dequantised only when asked for, and only the rows that are asked for."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import ExternalDataInfo
from onnx.reference.op_run import OpRun

from ..tensors import Array

_BAND_VALUES = 1 << 20
_ROW_WISE_OPERATORS = ("Cast", "DequantizeLinear")


class LazyWeight(ABC):
    shape: tuple[int, ...]

    @abstractmethod
    def rows(self, start: int, end: int) -> Array: ...

    def whole(self) -> Array:
        return self.rows(0, self.shape[0])

    def bands(self) -> list[tuple[int, int]]:
        """Ranges of rows that take a few megabytes in float32."""
        count = self.shape[0]
        height = max(1, _BAND_VALUES // math.prod(self.shape[1:]))
        return [(start, min(start + height, count)) for start in range(0, count, height)]


class StoredWeight(LazyWeight):
    """Read, not mapped: mapped pages would count towards the process's memory until the end."""

    def __init__(self, tensor: TensorProto, folder: Path) -> None:
        place = ExternalDataInfo(tensor)
        self.shape = tuple(tensor.dims)
        self._data_type = tensor.data_type
        self._file = folder / place.location
        self._offset = place.offset or 0
        self._row_bytes = (place.length or 0) // self.shape[0]

    def rows(self, start: int, end: int) -> Array:
        with self._file.open("rb") as file:
            file.seek(self._offset + start * self._row_bytes)
            raw = file.read((end - start) * self._row_bytes)
        dims = (end - start, *self.shape[1:])
        return numpy_helper.to_array(TensorProto(data_type=self._data_type, dims=dims, raw_data=raw))


class DerivedWeight(LazyWeight):
    """The result of an operation whose every row depends only on the same row of its inputs."""

    def __init__(self, operation: OpRun, inputs: list[Any]) -> None:
        self.shape = inputs[0].shape
        self._operation = operation
        self._inputs = inputs

    @staticmethod
    def can_defer(operation: OpRun, inputs: list[Any]) -> bool:
        weight, *others = inputs
        if operation.op_type not in _ROW_WISE_OPERATORS or not isinstance(weight, LazyWeight):
            return False

        def goes_by_row(other: Any) -> bool:
            if not isinstance(other, LazyWeight):
                return other is None or other.size == 1
            # A vector of scales belongs to the rows only on axis 0, though its length may fit either axis.
            is_along_rows = len(other.shape) > 1 or getattr(operation, "axis", None) == 0
            return is_along_rows and other.shape[0] == weight.shape[0]

        return all(map(goes_by_row, others))

    def rows(self, start: int, end: int) -> Array:
        inputs = [each.rows(start, end) if isinstance(each, LazyWeight) else each for each in self._inputs]
        return self._operation.run(*inputs)[0]
