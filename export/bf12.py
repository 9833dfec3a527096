"""Stores bfloat16 panels in 12 bits a weight, losing nothing. runtime/backends/cpu/ops/bf12.h has the layout."""

from __future__ import annotations

import numpy as np

from .tensors import Array

PLANES, ROW_BYTES = 3, 16
_TOPS = 8
_SAMPLED_WEIGHTS = 1 << 18
# A stray costs 68 bytes and some time. Trained weights have about one in 150 rows.
_MOST_STRAYS = 0.05
_STORED_ORDER = np.r_[0:8, 16:24, 8:16, 24:32]
_STRAY = 0xFF


def exponent_tops(values: Array) -> Array | None:
    """The matrix's commonest high bytes, signs aside, or None if they would leave too many strays."""
    sample = values[:: max(1, values.size // _SAMPLED_WEIGHTS)].view(np.uint16)
    counts = np.bincount((sample >> 8 & 0x7F).ravel(), minlength=0x80)
    tops = np.sort(np.argsort(counts, kind="stable")[-_TOPS:])
    others = 1 - counts[tops].sum() / sample.size
    return tops.astype(np.uint8) if 32 * others <= _MOST_STRAYS else None


class Packer:
    """Takes a matrix's panels in order, and keeps their strays."""

    def __init__(self, tops: Array) -> None:
        self._nibble_of = np.full(0x100, _STRAY, np.uint8)
        self._nibble_of[np.concatenate([tops, tops | 0x80])] = np.arange(2 * _TOPS)
        self._rows: list[Array] = []
        self._inputs: list[Array] = []
        self._counts: list[Array] = []

    def packed(self, panels: Array) -> Array:
        """From [panels, inputs, 32] uint16 to [3, panels, inputs, 16] uint8."""
        stored = panels.take(_STORED_ORDER, axis=2).view(np.uint8)
        nibbles = self._nibble_of.take(stored[..., 1::2])
        is_stray = np.zeros(panels.shape[:2], bool)
        is_stray.flat[np.flatnonzero(nibbles == _STRAY) // 32] = True
        self._rows.append(panels[is_stray])
        self._inputs.append(is_stray.nonzero()[1])
        self._counts.append(is_stray.sum(axis=1))
        return np.stack(
            [stored[..., :32:2], stored[..., 32::2], nibbles[..., :16] & 15 | nibbles[..., 16:] << 4]
        )

    def strays(self) -> tuple[Array, Array]:
        """The rows and their index. A last row that no panel has keeps them from being empty."""
        rows = np.concatenate([*self._rows, np.zeros((1, 32), np.uint16)])
        starts = np.cumsum(np.concatenate([[0], *self._counts]))
        return rows, np.concatenate([starts, *self._inputs, [0]]).astype(np.int32)
