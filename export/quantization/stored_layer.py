"""The tensors of one quantised layer, and the unpacking that several formats share."""

from __future__ import annotations

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from ...runtime.errors import EngineboxError
from ..model.matrix import CODE_TYPES, MX_GROUP_SIZE, Scaling
from ..tensors import Array, Tensors

_BOTH_MAGNITUDES = np.uint64(0x7777777777777777)


@dataclass(frozen=True)
class StoredLayer:
    """Its tensors go by their suffix, such as "qweight"."""

    tensors: Tensors
    name: str
    outputs: int
    inputs: int
    block_heights: frozenset[int]
    group_sizes: frozenset[int]

    def tensor_name(self, suffix: str) -> str:
        return f"{self.name}.{suffix}"

    def has(self, suffix: str) -> bool:
        return self.tensor_name(suffix) in self.tensors

    def read(self, suffix: str, shape: tuple[int, ...] | None = None) -> Array:
        return self.tensors.read(self.tensor_name(suffix), shape)

    def holds_bytes(self, suffix: str) -> bool:
        return self.tensors.is_uint8(self.tensor_name(suffix))

    def words(self, suffix: str, shape: tuple[int, ...] | None = None) -> Array:
        words = self.read(suffix, shape)
        if words.dtype != np.int32 or words.ndim != 2:
            raise self.misshapen(suffix, words)
        return words

    def bits(self, suffix: str, words: Array) -> int:
        """The width of the codes in `words`, which has a row for each output."""
        for bits in (4, 8):
            if words.shape == (self.outputs, -(-self.inputs * bits // 32)):
                return bits
        raise self.misshapen(suffix, words)

    def byte_codes(self, scale_suffix: str) -> tuple[Array, Scaling]:
        """For weights that take a byte each, and so are not packed."""
        values = self.read("weight", (self.outputs, self.inputs))
        if values.dtype not in (CODE_TYPES["int8"], CODE_TYPES["fp8"]):
            raise EngineboxError(
                f"{self.tensor_name('weight')} has a scale, but is stored as {values.dtype.name}. Use a "
                "checkpoint that was saved compressed, to int8 or float8_e4m3fn."
            )
        is_mxfp8 = values.dtype == CODE_TYPES["fp8"] and self.holds_bytes(scale_suffix)
        scaling = self._powers_of_two(scale_suffix) if is_mxfp8 else self.scaling(scale_suffix)
        if self.has("weight_zero_point"):
            scaling = self.with_zeros(scaling, self.read("weight_zero_point"))
        return values, scaling

    def fp4_codes(self, suffix: str, shape: tuple[int, ...] | None = None) -> Array:
        return _unpacked_fp4(self._fp4_pairs(suffix, shape))

    def mxfp4(
        self, suffix: str, scale_suffix: str, shape: tuple[int, ...] | None = None
    ) -> tuple[Array, Scaling]:
        pairs = self._fp4_pairs(suffix, shape)
        if self.inputs % MX_GROUP_SIZE:
            raise self.misshapen(suffix, pairs)
        scales = self._powers_of_two(scale_suffix).scales
        # A group of zeros often has the lowest scale there is, which no narrow type holds beside the others.
        words = pairs.view(np.uint64)
        is_zero = (words[:, ::2] | words[:, 1::2]) & _BOTH_MAGNITUDES == 0
        usual = scales.max(where=~is_zero, initial=scales.min())
        in_row = scales.max(1, keepdims=True, where=~is_zero, initial=0)
        scales = np.where(is_zero, np.where(in_row > 0, in_row, usual), scales)
        return _unpacked_fp4(pairs), Scaling(scales, MX_GROUP_SIZE)

    def one_scale(self, suffix: str) -> float:
        stored = self.read(suffix)
        if stored.size != 1:
            raise self.misshapen(suffix, stored)
        return float(stored.astype(np.float32).item())

    def scaling(self, suffix: str, transposed: bool = False) -> Scaling:
        """Scales per tensor, row, group or block all become scales per row and group."""
        stored = self.read(suffix)
        if stored.ndim == 4 and stored.shape[1::2] == (1, 1):  # ModelOpt's blocks
            stored = stored[:, 0, :, 0]
        if stored.dtype.kind in "iu" or stored.ndim > 2:
            raise self.misshapen(suffix, stored)
        scales = stored.astype(np.float32)
        scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales.T if transposed else scales
        height = _span(self.outputs, scales.shape[0], self.block_heights)
        group_size = _span(self.inputs, scales.shape[1], self.group_sizes)
        if height is None or group_size is None:
            raise self.misshapen(suffix, stored)
        return Scaling(scales[np.arange(self.outputs) // height], group_size)

    def with_zeros(self, scaling: Scaling, zeros: Array) -> Scaling:
        if not zeros.astype(np.float32).any():
            return scaling
        if zeros.dtype != np.int8 or zeros.size not in (1, scaling.scales.size):
            raise self.misshapen("weight_zero_point", zeros)
        return replace(scaling, zeros=np.resize(zeros, scaling.scales.shape))

    def misshapen(self, suffix: str, tensor: Array) -> EngineboxError:
        return misshapen(self.tensor_name(suffix), tensor)

    def _fp4_pairs(self, suffix: str, shape: tuple[int, ...] | None) -> Array:
        pairs = self.read(suffix, shape or (self.outputs, self.inputs // 2))
        if pairs.dtype != np.uint8:
            raise self.misshapen(suffix, pairs)
        return pairs.reshape(self.outputs, -1)

    def _powers_of_two(self, suffix: str) -> Scaling:
        """The scales of the MX formats are bytes that hold only an exponent."""
        exponents = self.read(suffix, (self.outputs, -(-self.inputs // MX_GROUP_SIZE)))
        if exponents.dtype not in (np.uint8, ml_dtypes.float8_e8m0fnu):
            raise self.misshapen(suffix, exponents)
        return Scaling(exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32), MX_GROUP_SIZE)


def _span(length: int, count: int, configured: frozenset[int]) -> int | None:
    """How much of `length` each of `count` scales covers. The last may cover less."""
    if count in (1, length):
        return length // count
    return next((size for size in sorted(configured) if -(-length // size) == count), None)


def bit_fields(words: Array, bits: int) -> Array:
    """Unsigned fields along the last axis, the lowest bits first."""
    raw = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return raw
    return np.stack([raw & 15, raw >> 4], axis=-1).reshape(len(raw), -1)


def _unpacked_fp4(pairs: Array) -> Array:
    return bit_fields(pairs, 4).view(CODE_TYPES["fp4"])


def signed(fields: Array, bits: int) -> Array:
    return (fields - np.uint8(2 ** (bits - 1))).view(np.int8)


def integer_codes(fields: Array, bits: int) -> Array:
    return signed(fields, bits).astype(CODE_TYPES[f"int{bits}"], order="C")


def misshapen(name: str, tensor: Array) -> EngineboxError:
    return EngineboxError(
        f"{name} is {tensor.dtype.name} of shape {list(tensor.shape)}, which does not fit the config and its "
        "quantization_config. Check that the config belongs to these weights."
    )
