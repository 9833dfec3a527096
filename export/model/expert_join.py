"""Joins an expert's gate and up projections, which the experts' kernels multiply as one matrix."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from .matrix import Matrix, stacked

logger = logging.getLogger(__name__)


def joined(name: str, gate: Matrix, up: Matrix) -> Matrix:
    parts = [gate, up]
    if gate.scaling and up.scaling and gate.scaling.global_scale != up.scaling.global_scale:
        parts = [_without_global_scale(part) for part in parts]
    matrix, *others = stacked(name, parts)
    if not others:
        return matrix
    logger.warning("Widened %s to float32: its halves differ in their type, group size or act-order.", name)
    return stacked(name, [part.widened("float32") for part in parts])[0]


def _without_global_scale(matrix: Matrix) -> Matrix:
    scaling = matrix.scaling
    assert scaling
    scales = scaling.scales * np.float32(scaling.global_scale)
    return replace(matrix, scaling=replace(scaling, scales=scales, global_scale=1.0))
