"""Takes some of a matrix's columns, without changing the value of any weight."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..tensors import Array
from .matrix import ALIGNED_INPUTS, Matrix, Scaling

# The shortest group that the kernels of both backends take.
_GROUP_MULTIPLE = 16


def take_columns(matrix: Matrix, inputs: Array) -> Matrix:
    """The layer that reads only these of the matrix's inputs, in this order."""
    scaling = matrix.scaling
    if scaling is None:
        return replace(matrix, values=_taken(matrix.values, inputs))
    columns = inputs if scaling.input_order is None else np.argsort(scaling.input_order)[inputs]
    groups = columns // scaling.group_size
    length = _run_length(groups)
    if length == len(groups) or length % _GROUP_MULTIPLE == 0 or length == scaling.group_size:
        return _regrouped(matrix, scaling, columns, groups[::length], length)

    sources, length = _gathered_groups(groups)
    part = _regrouped(matrix, scaling, columns[np.maximum(sources, 1) - 1], np.unique(groups), length)
    return replace(part, sources=sources)


def _run_length(groups: Array) -> int:
    """The longest runs, all equal but the last, that the columns can be cut into without mixing two groups."""
    changes = np.flatnonzero(np.diff(groups)) + 1
    return math.gcd(*changes.tolist()) or len(groups)


def _gathered_groups(groups: Array) -> tuple[Array, int]:
    """`Matrix.sources` that bring each group's columns together, and the length that all groups are filled to."""
    _, counts = np.unique(groups, return_counts=True)
    length = -(-int(counts.max()) // _GROUP_MULTIPLE) * _GROUP_MULTIPLE
    sources = np.zeros((len(counts), length), np.int32)
    sources[np.arange(length) < counts[:, None]] = np.argsort(groups, kind="stable") + 1
    return sources.ravel(), length


def _regrouped(matrix: Matrix, scaling: Scaling, columns: Array, groups: Array, group_size: int) -> Matrix:
    has_same_groups = group_size == scaling.group_size and len(columns) % group_size == 0
    is_aligned = len(columns) % ALIGNED_INPUTS.get(str(matrix.code), 1) == 0
    if matrix.code == "fp4" and group_size < scaling.group_size and len(groups) == 1:
        group_size = scaling.group_size  # a short last group is still NVFP4
    scaling = replace(
        scaling,
        scales=_taken(scaling.scales, groups),
        zeros=None if scaling.zeros is None else _taken(scaling.zeros, groups),
        group_size=group_size,
        input_order=None,
        rounds_inputs=scaling.rounds_inputs and has_same_groups,
        activations=scaling.activations if is_aligned else None,
    )
    return replace(matrix, values=_taken(matrix.values, columns), scaling=scaling)


def _taken(values: Array, columns: Array) -> Array:
    """A copy, so that the rest can be freed."""
    if (np.diff(columns) == 1).all():
        return values[:, columns[0] : columns[-1] + 1].copy()
    return np.take(values, columns, axis=1)
