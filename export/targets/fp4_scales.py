"""Gives the scales of an FP4 matrix the one form that the GPU's kernels read."""

from __future__ import annotations

import logging

import numpy as np

from ...runtime.errors import EngineboxError
from ..model.matrix import CODE_TYPES, FP4_GROUP_SIZE, Matrix, in_groups
from ..tensors import Array

logger = logging.getLogger(__name__)

# FP8 holds the powers of two between these.
_LOWEST, _HIGHEST = 2.0**-9, 2.0**8
# The highest FP8 number with each of the eight mantissas.
_HIGHEST_BY_MANTISSA = (256, 288, 320, 352, 384, 416, 448, 240)


def with_fp8_scales(matrix: Matrix) -> tuple[Array, Array, Array]:
    """The codes' bits, the bits of an FP8 scale for each 16 of them, and a factor for each row."""
    scaling = matrix.scaling
    assert scaling
    codes, scales = matrix.values.view(np.uint8), scaling.scales
    if matrix.is_nvfp4:
        units = np.ones(matrix.outputs)
    elif matrix.is_mxfp4:
        units = scales.max(1).astype(np.float64) / _HIGHEST
        scales = scales / units[:, None]
        if scales.min() < _LOWEST:
            codes = _rescaled(matrix, np.minimum(scales / _LOWEST, 1), scaling.group_size)
        columns = np.arange(0, matrix.inputs, FP4_GROUP_SIZE) // scaling.group_size
        scales = np.maximum(scales, _LOWEST)[:, columns]
    else:
        units = _folded_global_scales(matrix, scales, scaling.group_size)
        scales = scales / units[:, None]
    return codes, scales.astype(CODE_TYPES["fp8"]).view(np.uint8), units * scaling.global_scale


def _folded_global_scales(matrix: Matrix, scales: Array, group_size: int) -> Array:
    """For NVFP4 whose global scales were multiplied in: a factor for each row that leaves its scales in FP8."""
    largest = np.where(scales.any(1), scales.max(1), 1).astype(np.float64)
    units = np.zeros(len(scales))
    for highest in _HIGHEST_BY_MANTISSA:
        (rows,) = np.nonzero(units == 0)
        relative = scales[rows] * (highest / largest[rows, None])
        rounded = relative.astype(CODE_TYPES["fp8"]).astype(np.float64)
        fitting = rows[np.isclose(rounded, relative, rtol=1e-6, atol=0).all(1)]
        units[fitting] = largest[fitting] / highest
    if group_size != FP4_GROUP_SIZE or not units.all():
        raise EngineboxError(
            f"{matrix.name} is FP4, but neither NVFP4 nor MXFP4, which a GPU needs. Use --target cpu, or "
            "another checkpoint."
        )
    return units


def _rescaled(matrix: Matrix, factors: Array, group_size: int) -> Array:
    logger.warning(
        "Rounded %d groups of %s, whose scales are under a 100,000th of the largest in their row.",
        np.count_nonzero(factors != 1),
        matrix.name,
    )
    values = in_groups(matrix.values.astype(np.float32), group_size) * factors[..., None].astype(np.float32)
    return values.astype(CODE_TYPES["fp4"]).view(np.uint8).reshape(matrix.outputs, -1)[:, : matrix.inputs]
