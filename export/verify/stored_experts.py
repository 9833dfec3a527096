"""The Experts plugin in NumPy. It reads only the chosen experts from their file, one matrix at a time."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from ...trt_plugins.expert_weights import GATE_RUN, ExpertLayer, ExpertMatrix
from ...trt_plugins.packed_weights import PackedWeights
from ..model.matrix import in_groups
from ..model.spec import SwigluClamp
from ..tensors import Array
from .reference_experts import mixture
from .reference_products import packed_product


def stored_mixture(file: Path, layer: ExpertLayer, x: Array, expert_ids: Array, gains: Array) -> Array:
    read = partial(_read, file, layer)

    def gate_up(expert: int, rows: Array) -> Array:
        if layer.gathers:
            sources = read(expert, "sources")
            rows = np.where(sources >= 0, rows[:, sources], 0)
        runs = _product(rows, read(expert, "gate_up"), layer.gate_up).reshape(len(rows), -1, 2, GATE_RUN)
        return runs.swapaxes(1, 2).reshape(len(rows), -1)

    def down(expert: int, rows: Array) -> Array:
        return _product(rows, read(expert, "down"), layer.down)[:, : layer.hidden_size]

    clamp = None if layer.limit is None else SwigluClamp(layer.limit, layer.alpha)
    return mixture(x, expert_ids, gains, gate_up, down, layer.activation, clamp)


def _read(file: Path, layer: ExpertLayer, expert: int, field: str) -> Array:
    record = layer.record
    assert record.fields
    kind, offset = record.fields[field][:2]
    return np.fromfile(file, kind, 1, offset=layer.offset + expert * record.itemsize + offset)[0]


def _product(x: Array, stored: Array, matrix: ExpertMatrix) -> Array:
    if product := matrix.product:
        weights = PackedWeights(*(stored[name] for name in PackedWeights._fields))
        return packed_product(x, weights, product) + stored["biases"]
    chunks = stored["codes"].view(matrix.dtype)
    sums = np.zeros((len(x), matrix.outputs), np.float32)
    for inputs, chunk in zip(in_groups(x, chunks.shape[2]).swapaxes(0, 1), chunks, strict=True):
        sums += inputs @ chunk.astype(np.float32).T
    return sums * stored["row_scales"] + stored["biases"]
