"""Stores 16-bit float weights as integers, which the CPU multiplies twice as fast.

Each group of weights has a power of two as its scale, so only those that are small for their group are rounded.
runtime/backends/cpu/ops/matmul/integer_formats.h has the layouts.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..model.matrix import in_groups, row_bands
from ..tensors import Array

GROUP_SIZE = 128
# The Euclidean length that a group's integers may have, with room for their rounding.
_LONGEST_GROUP = 2**16 - 8
# Those left with under eight bits. Trained weights have about 3%.
_MOST_TINY_WEIGHTS = 0.25
# Outside these, a scale times an input's could leave the range of float32.
_LOWEST_SCALE, _HIGHEST_WEIGHT = 2.0**-80, 2.0**30
_LARGEST_SHIFT = 6
_BINADES_BELOW_BYTE = 9  # weights further down round to zero


@dataclass(frozen=True)
class Format:
    code: str
    planes: int
    row_bytes: int
    largest_integer: int
    pack: Callable[[Array, Array], Array]
    """From [panels, 32, inputs] weights and their groups' scales to [planes, panels, ...]."""

    def group_scales(self, values: Array) -> Array | None:
        """[outputs, groups] in float32, or None for a matrix that integers would not suit."""
        scales = np.empty((len(values), -(-values.shape[1] // GROUP_SIZE)), np.float32)
        tiny_weights = 0
        for rows in row_bands(values):
            magnitudes = in_groups(np.abs(values[rows].astype(np.float32)), GROUP_SIZE)
            largest = magnitudes.max(-1)
            if not largest.max() < _HIGHEST_WEIGHT:  # also when it is NaN
                return None
            lengths = np.sqrt(np.einsum("...k,...k", magnitudes, magnitudes))
            least_scales = np.maximum(largest / self.largest_integer, lengths / _LONGEST_GROUP)
            _, exponents = np.frexp(np.maximum(least_scales, _LOWEST_SCALE))
            scales[rows] = np.ldexp(1.0, exponents)
            is_tiny = (magnitudes > 0) & (magnitudes < 128 * scales[rows, :, None])
            tiny_weights += int(np.count_nonzero(is_tiny))
        return scales if tiny_weights <= _MOST_TINY_WEIGHTS * values.size else None


def _in_sixteen_bits(panels: Array, scales: Array) -> Array:
    count, _, inputs = panels.shape
    groups = in_groups(panels.astype(np.float32), GROUP_SIZE)
    integers = np.rint(groups / scales[..., None]).astype(np.int16)
    pairs = integers.reshape(count, 32, -1).view(np.uint32)[..., : inputs // 2]
    return pairs.swapaxes(1, 2)[None]


def _in_twelve_bits(panels: Array, scales: Array) -> Array:
    count, _, inputs = panels.shape
    bits = panels.view(np.uint16)
    lowest_weights = scales[..., None] * 2.0 ** (7 - _BINADES_BELOW_BYTE)
    lowest = (lowest_weights.view(np.uint32) >> 16).astype(np.uint16)
    places = np.maximum(in_groups(bits & 0x7FFF, GROUP_SIZE), lowest) - lowest
    codes = _CODES.take(places).reshape(count, 32, -1)[..., :inputs] | bits >> 4 & 0x800
    low, high = codes[:, :16], codes[:, 16:]
    whole_bytes = (low & 0xFF | high << 8).view(np.uint32)
    nibbles = (low >> 8 | high & 0xF00).view(np.uint32)
    nibbles = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    units = whole_bytes.reshape(count, 16, -1, 2, 4).transpose(3, 0, 2, 4, 1)
    return np.stack([*units, nibbles.reshape(count, 16, -1, 4).transpose(0, 2, 3, 1)])


def _codes() -> Array:
    """The byte, and above it the shift, for each bfloat16 magnitude from the lowest that a group tells from zero."""
    binades, fractions = np.divmod(np.arange((_BINADES_BELOW_BYTE + _LARGEST_SHIFT + 1) * 128), 128)
    shifts = binades - _BINADES_BELOW_BYTE
    whole_bytes = np.rint(np.ldexp(128.0 + fractions, np.minimum(shifts, 0))).astype(np.uint16)
    return whole_bytes | np.maximum(shifts, 0).astype(np.uint16) << 8


_CODES = _codes()

FORMATS = {
    "float16": Format("int16-pairs", 1, 64, 2**15 - 1, _in_sixteen_bits),
    "bfloat16": Format("bf12-pairs", 3, 16, 2 ** (8 + _LARGEST_SHIFT) - 1, _in_twelve_bits),
}
