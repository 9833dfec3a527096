"""Gives the scales of any FP4 matrix the one form that the GPU's kernels read."""

from __future__ import annotations

import logging

import numpy as np

from ..model.matrix import CODE_TYPES, FP4_GROUP_SIZE, Matrix, in_groups
from ..tensors import Array

logger = logging.getLogger(__name__)

# FP8 holds the powers of two between these.
_LOWEST, _HIGHEST = 2.0**-9, 2.0**8


def with_fp8_scales(matrix: Matrix) -> tuple[Array, Array, Array]:
    """For NVFP4 or MXFP4: the codes' bits, the bits of an FP8 scale for each 16 of them, and a factor for each row."""
    scaling = matrix.scaling
    assert scaling
    codes, scales = matrix.values.view(np.uint8), scaling.scales
    row_factors = np.full(matrix.outputs, scaling.global_scale)
    if not matrix.is_nvfp4:
        groups = in_groups(codes, scaling.group_size)
        # A group of zeros may have any scale, and often has the lowest of all.
        scales = np.where((groups & 7).any(-1), scales.astype(np.float64), 0)
        units = np.where(scales.any(1), scales.max(1), 1) / _HIGHEST
        scales /= units[:, None]
        row_factors *= units
        if (is_faint := (scales > 0) & (scales < _LOWEST)).any():
            codes = _rescaled(matrix, groups, np.where(is_faint, scales / _LOWEST, 1))
            scales[is_faint] = _LOWEST
        scales = scales[:, np.arange(0, matrix.inputs, FP4_GROUP_SIZE) // scaling.group_size]
    return codes, scales.astype(CODE_TYPES["fp8"]).view(np.uint8), row_factors


def _rescaled(matrix: Matrix, groups: Array, factors: Array) -> Array:
    logger.warning(
        "Rounded %d groups of %s, whose scales are under a 100,000th of the largest in their row.",
        np.count_nonzero(factors != 1),
        matrix.name,
    )
    values = groups.view(CODE_TYPES["fp4"]).astype(np.float32) * factors[..., None].astype(np.float32)
    return values.astype(CODE_TYPES["fp4"]).view(np.uint8).reshape(matrix.outputs, -1)[:, : matrix.inputs]
