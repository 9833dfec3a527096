"""Stores a layer's experts for the CPU's `Experts` operator.

Each matrix is packed as it would be for `Linear`. All their tensors go into one tensor of bytes, with a directory, so
a layer of 512 experts is two weights of the graph. runtime/backends/cpu/ops/experts/stored_matrix.h reads this layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..checkpoint.expert_weights import ExpertWeights
from ..graph.onnx_writer import OnnxWriter, element_type
from ..model.matrix import Matrix
from ..tensors import Array
from .cpu_panels import PanelPacker, StoredTensor

_CACHE_LINE = 64
_TENSOR = np.dtype([("offset", "<i8"), ("type", "<i4"), ("rank", "<i4"), ("shape", "<i8", 4)])
_MATRIX = np.dtype([("code", "S24"), ("global_scale", "<f4"), ("group_size", "<i4"), ("tensors", _TENSOR, 5)])


def store_experts(writer: OnnxWriter, packer: PanelPacker, weights: ExpertWeights) -> tuple[str, str]:
    """Returns the names of the bytes and of their directory. One matrix is in memory at a time."""
    directory = np.zeros((weights.experts.count, 2), _MATRIX)
    placer = _Placer()

    def matrix_pieces(matrix: Matrix, entry: Any, gated: bool) -> Iterator[Array]:
        packed = packer.pack(matrix, gated)
        entry["code"], entry["group_size"] = packed.code, packed.group_size
        entry["global_scale"] = packed.global_scale
        for tensor, place in zip(packed.tensors.values(), entry["tensors"], strict=True):
            if tensor:
                yield from placer.place(tensor, place)

    def pieces() -> Iterator[Array]:
        for expert, (gate_up, down) in enumerate(directory):
            yield from matrix_pieces(weights.gate_up(expert), gate_up, gated=True)
            yield from matrix_pieces(weights.down(expert), down, gated=False)

    stored = writer.weight_in_pieces(f"{weights.name}.weights", element_type(np.uint8), None, pieces())
    return stored, writer.weight(f"{weights.name}.directory", directory.view(np.uint8))


class _Placer:
    """Puts tensors one after another, each at the start of a cache line."""

    def __init__(self) -> None:
        self._offset = 0

    def place(self, tensor: StoredTensor, entry: Any) -> Iterator[Array]:
        rank = len(tensor.shape)
        entry["offset"], entry["type"], entry["rank"] = self._offset, element_type(tensor.dtype), rank
        entry["shape"][:rank] = tensor.shape
        for piece in tensor.pieces:
            self._offset += piece.nbytes
            yield piece
        padding = -self._offset % _CACHE_LINE
        self._offset += padding
        yield np.zeros(padding, np.uint8)
