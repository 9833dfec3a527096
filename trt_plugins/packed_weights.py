"""Lays a quantised matrix out for the PackedProduct kernels. It needs only NumPy.

The inputs are cut into chunks, and a chunk into planes of 16 or 32 inputs: four planes of 4-bit codes, or two of
8-bit ones. All three tensors run over the outputs, so a tile of any width reads one stretch of memory.

- `codes` is int32 [chunks, outputs, plane_inputs / 2]. Read as uint16, element i holds input i of every plane, the
  first plane in the lowest bits. So a shift and a mask give two neighbouring inputs, as the tensor cores want them.
  INT4 codes have 8 added.
- `scales` is int32 [groups, outputs]. The low half is the scale, in the model's type. The high half is what to
  subtract from an integer code. For FP4 it is [chunks, outputs], and holds the planes' four FP8 scales.
- `row_scales` is float32 [outputs], and multiplies the sums. It keeps `scales` in the range of float16.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .interface import ProductAttributes

if TYPE_CHECKING:
    from numpy.typing import NDArray

FP8_SHORTFALL = {"float16": 2.0**8, "bfloat16": 2.0**120}
"""FP8's bits, moved into a 16-bit float, stand for a number that is this many times too small."""
INT4_BIAS = {"float16": 1024 + 8, "bfloat16": 128 + 8}
"""How much too large an INT4 code is when the kernel has made a float of it."""
FP4_SHORTFALL = 2.0**8
"""How many times too small the kernel leaves an FP4 weight."""


class PackedWeights(NamedTuple):
    codes: NDArray[np.int32]
    scales: NDArray[np.int32]
    row_scales: NDArray[np.float32]


def pack_weights(
    product: ProductAttributes,
    codes: NDArray[np.uint8],
    scales: NDArray[Any],
    zeros: NDArray[np.int8] | None = None,
    global_scale: float | NDArray[Any] = 1.0,
) -> PackedWeights:
    """`codes` has each weight's bits in a byte, [outputs, inputs]. `scales` and `zeros` are [outputs, groups].

    The scales are float32 or, for FP4, the bits of FP8 numbers. `global_scale` may be one for each output.
    """
    if product.code_name == "fp4":
        words = _padded(scales, product.chunks * product.planes).view(np.int32)
        row_scales = np.full(product.output_size, FP4_SHORTFALL)
    else:
        words, row_scales = _scale_words(product.code_name, product.dtype, scales, zeros)
    return PackedWeights(
        _code_words(product, codes),
        np.ascontiguousarray(words.T),
        (row_scales * global_scale).astype(np.float32),
    )


def _code_words(product: ProductAttributes, codes: NDArray[np.uint8]) -> NDArray[np.int32]:
    bits = 16 // product.planes
    by_plane = _padded(codes, product.chunks * product.chunk_inputs).reshape(
        product.output_size, product.chunks, product.planes, product.plane_inputs
    )
    halves = np.zeros((product.chunks, product.output_size, product.plane_inputs), np.uint16)
    for plane in range(product.planes):
        fields = by_plane[:, :, plane].swapaxes(0, 1) & (2**bits - 1)
        halves |= fields.astype(np.uint16) << bits * plane
    if product.code_name == "int4":
        halves ^= 0x8888
    return halves.view(np.int32)


def _scale_words(
    code: str, dtype: str, scales: NDArray[np.float32], zeros: NDArray[np.int8] | None
) -> tuple[NDArray[np.int32], NDArray[Any]]:
    if scales.shape[1] == 1:
        row_scales, relative = scales[:, 0], np.ones_like(scales)
    else:
        # A power of two, so that scales that came in the model's type stay exact.
        row_scales = 2.0 ** np.frexp(np.abs(scales).max(1))[1]
        relative = scales / row_scales[:, None]
    offsets = np.zeros(scales.shape) if zeros is None else zeros.astype(np.float64)
    if code == "fp8":
        relative = relative * FP8_SHORTFALL[dtype]
    elif code == "int4":
        offsets += INT4_BIAS[dtype]
    halves = np.stack([_float_bits(relative, dtype), _float_bits(offsets, dtype)], axis=-1)
    return np.ascontiguousarray(halves).view(np.int32)[..., 0], row_scales


def _float_bits(values: NDArray[Any], dtype: str) -> NDArray[np.uint16]:
    if dtype == "float16":
        return values.astype(np.float16).view(np.uint16)
    # NumPy has no bfloat16. It is the upper half of a float32, here rounded to nearest even.
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _padded(values: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    if values.shape[1] < width:
        values = np.pad(values, ((0, 0), (0, width - values.shape[1])))
    return np.ascontiguousarray(values)
