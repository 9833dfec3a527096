"""Packs a matrix in panels, for the CPU's kernels.

A panel holds the weights of 32 outputs, input by input, so that the kernel reads it straight through. Each output
is one lane of the panel. runtime/backends/cpu/ops/matmul/panels.h reads this layout.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..model.matrix import Matrix, Scaling, converted
from ..tensors import NUMPY_TYPES, Array
from . import fixed_point

PANEL_WIDTH = 32
_HALF_PANEL = PANEL_WIDTH // 2
_PANELS_AT_ONCE = 16
_GROUP_MULTIPLE = 16
_PAIRED_ROW_BYTES = 8
_PAIRED_FP4_EXCESS = 512  # Fp4Format unpacks to integers that are this many times the weights

# The order of lanes for bfloat16: lane j beside lane j + 16, so that the two share a 32-bit word.
_PAIRED = np.arange(PANEL_WIDTH).reshape(2, _HALF_PANEL).T.ravel()


@dataclass(frozen=True)
class StoredTensor:
    """Its bytes are those of the pieces, one after another. They may be computed only as they are read."""

    dtype: Any
    shape: Sequence[int]
    pieces: Iterable[Array]

    @classmethod
    def of(cls, values: Array) -> StoredTensor:
        return cls(values.dtype, values.shape, [values])


@dataclass(frozen=True)
class PackedMatrix:
    weight: StoredTensor
    code: str = "none"
    group_size: int = 0
    global_scale: float = 1.0
    scales: StoredTensor | None = None
    zeros: StoredTensor | None = None
    input_order: StoredTensor | None = None
    bias: StoredTensor | None = None

    @property
    def tensors(self) -> dict[str, StoredTensor | None]:
        """In the order in which the operators take them."""
        return {name: getattr(self, name) for name in ("weight", "scales", "zeros", "input_order", "bias")}


@dataclass(frozen=True)
class PanelPacker:
    dtype: str | None
    """With none, each weight keeps the type that it was stored in."""
    is_float32: bool
    """The integer kernel rounds its inputs to 16 bits, so a float32 model never uses it."""
    widen: Callable[[Matrix, str, str], Matrix]
    """`Target.widen`."""

    def pack(self, matrix: Matrix, gated: bool) -> PackedMatrix:
        rows, scaling = panel_rows(matrix.outputs, gated), matrix.scaling
        if scaling and scaling.group_size % _GROUP_MULTIPLE and scaling.group_size < matrix.inputs:
            matrix = self.widen(matrix, "float32", f"groups must be a multiple of {_GROUP_MULTIPLE} long")
        packed = (
            self._quantised(matrix, matrix.scaling, rows) if matrix.scaling else self._floats(matrix, rows)
        )
        if matrix.bias is None:
            return packed
        return replace(packed, bias=StoredTensor.of(matrix.bias[rows.ravel()]))

    def _floats(self, matrix: Matrix, rows: Array) -> PackedMatrix:
        dtype = self.dtype or matrix.values.dtype.name
        if (stored := fixed_point.FORMATS.get(dtype)) and self._suits_integer_kernel(matrix):
            matrix = matrix.widened(dtype)
            if (scales := stored.group_scales(matrix.values)) is not None:
                return _in_fixed_point(matrix, stored, scales, rows)
        if dtype == "bfloat16":
            rows = rows[:, _PAIRED]

        def pieces() -> Iterator[Array]:
            for panels in _some_panels_at_a_time(matrix.values, rows):
                floats = converted(matrix.name, panels, dtype)
                # As plain integers, which NumPy transposes much faster than bfloat16.
                yield floats.view(f"u{floats.itemsize}").swapaxes(1, 2)

        return PackedMatrix(
            StoredTensor(NUMPY_TYPES[dtype], (len(rows), matrix.inputs, PANEL_WIDTH), pieces())
        )

    def _suits_integer_kernel(self, matrix: Matrix) -> bool:
        return not self.is_float32 and matrix.inputs % _GROUP_MULTIPLE == 0

    def _quantised(self, matrix: Matrix, scaling: Scaling, rows: Array) -> PackedMatrix:
        is_nibbles = matrix.code in ("int4", "fp4")
        is_paired = matrix.code != "fp8" and self._suits_integer_kernel(matrix)

        def pieces() -> Iterator[Array]:
            for panels in _some_panels_at_a_time(matrix.values.view(np.uint8), rows):
                if scaling.rounds_inputs:
                    yield _in_quads(panels)
                elif is_paired:
                    yield _in_pairs(panels, matrix.code)
                elif is_nibbles:
                    yield (panels[:, :_HALF_PANEL] & 15 | panels[:, _HALF_PANEL:] << 4).swapaxes(1, 2)
                else:
                    yield panels.swapaxes(1, 2)

        shape = [len(rows), matrix.inputs, _HALF_PANEL if is_nibbles else PANEL_WIDTH]
        if is_paired:
            shape = [shape[2] // _PAIRED_ROW_BYTES, *shape[:2], _PAIRED_ROW_BYTES]
        stored = _plane_by_plane(pieces()) if is_paired else pieces()
        scales, factor = _narrowest_exact(scaling.scales)
        if is_paired and matrix.code == "fp4":
            factor /= _PAIRED_FP4_EXCESS
        layout = "-quads" if scaling.rounds_inputs else "-pairs" if is_paired else ""
        return PackedMatrix(
            StoredTensor(np.uint8, shape, stored),
            code=f"{matrix.code}{layout}",
            group_size=-(-scaling.group_size // _GROUP_MULTIPLE) * _GROUP_MULTIPLE,
            global_scale=scaling.global_scale * factor,
            scales=_by_panel(scales, rows),
            zeros=None if scaling.zeros is None else _by_panel(scaling.zeros, rows),
            input_order=None if scaling.input_order is None else StoredTensor.of(scaling.input_order),
        )


def panel_rows(outputs: int, gated: bool) -> Array:
    """Which row of the matrix each lane of each panel holds. Spare lanes repeat the last row."""
    if not gated:
        lanes = np.arange(-(-outputs // PANEL_WIDTH) * PANEL_WIDTH)
        return np.minimum(lanes, outputs - 1).reshape(-1, PANEL_WIDTH)
    half = outputs // 2
    gate = np.minimum(np.arange(-(-half // _HALF_PANEL) * _HALF_PANEL), half - 1).reshape(-1, _HALF_PANEL)
    return np.concatenate([gate, gate + half], axis=1)


def _in_fixed_point(matrix: Matrix, stored: fixed_point.Format, scales: Array, rows: Array) -> PackedMatrix:
    pieces = (stored.pack(matrix.values[panel], scales[panel]) for panel in rows[:, None])
    shape = (stored.planes, len(rows), matrix.inputs, stored.row_bytes)
    weight = StoredTensor(np.uint8, shape, _plane_by_plane(pieces))
    narrow, factor = _narrowest_exact(scales)
    return PackedMatrix(weight, stored.code, fixed_point.GROUP_SIZE, factor, _by_panel(narrow, rows))


def _by_panel(per_group: Array, rows: Array) -> StoredTensor:
    """From [outputs, groups] to [panels, groups, 32]."""
    return StoredTensor.of(per_group[rows].swapaxes(1, 2))


def _some_panels_at_a_time(values: Array, rows: Array) -> Iterator[Array]:
    for start in range(0, len(rows), _PANELS_AT_ONCE):
        yield values[rows[start : start + _PANELS_AT_ONCE]]


def _plane_by_plane(pieces: Iterable[Array]) -> Iterator[Array]:
    """Each piece holds some panels' part of every plane. The file needs all of one plane before the next."""
    kept = list(pieces)
    for plane in range(len(kept[0])):
        yield from (piece[plane] for piece in kept)


def _nibbles(panels: Array, code: str | None) -> Array:
    """Outputs j and j + 16 in one byte. Each INT4 code has 8 added."""
    nibbles = panels & 15 ^ 8 if code == "int4" else panels
    return nibbles[:, :_HALF_PANEL] | nibbles[:, _HALF_PANEL:] << 4


def _in_pairs(panels: Array, code: str | None) -> Array:
    """From [panels, 32, inputs] to the units of BiasedFormat or Fp4Format, as [planes, panels, chunks, two units]."""
    count, _, inputs = panels.shape
    if code != "int8":
        units = _nibbles(panels, code).reshape(count, _HALF_PANEL, -1, 2, 2).transpose(0, 2, 1, 4, 3)
    else:
        units = (panels ^ 128).reshape(count, 2, _HALF_PANEL, -1, 2).transpose(0, 3, 2, 4, 1)
    return units.reshape(count, inputs // _GROUP_MULTIPLE, -1, 128).transpose(2, 0, 1, 3)


def _in_quads(panels: Array) -> Array:
    """Like `_in_pairs`, but for QuadFormat, which keeps the codes of four neighbouring inputs together."""
    count, _, inputs = panels.shape
    words = _nibbles(panels, "int4").view(np.uint32)
    return words.swapaxes(1, 2).reshape(count, inputs // _GROUP_MULTIPLE, 2, -1).transpose(2, 0, 1, 3)


def _narrowest_exact(scales: Array) -> tuple[Array, float]:
    """float16 scales and a power of two to multiply them by, if that loses nothing; else float32."""
    factor = 2.0 ** (math.frexp(float(np.abs(scales).max()))[1] - 15)
    narrow = (scales / np.float32(factor)).astype(np.float16)
    is_exact = np.array_equal(narrow.astype(np.float32) * np.float32(factor), scales)
    return (narrow, factor) if is_exact else (scales, 1.0)
