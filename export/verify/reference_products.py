"""NumPy versions of what a TensorRT graph does with quantised numbers, beyond ONNX's own operators."""

from __future__ import annotations

import numpy as np

from ...trt_plugins.interface import ProductAttributes
from ...trt_plugins.packed_weights import FP4_SHORTFALL, FP8_SHORTFALL, INT4_BIAS, PackedWeights
from ..model.matrix import (
    CODE_TYPES,
    FP4_GROUP_SIZE,
    LARGEST_FP8,
    SMALLEST_TOKEN_SCALE,
    Activations,
    in_groups,
)
from ..tensors import Array

_LARGEST_FP4 = 6.0
_BAND_WEIGHTS = 1 << 19
# What each pattern of bits stands for. Looking it up is several times faster than converting it.
_VALUES = {
    "int4": np.arange(-8, 8, dtype=np.float32),
    "int8": np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32),
    "fp4": np.arange(16, dtype=np.uint8).view(CODE_TYPES["fp4"]).astype(np.float32),
    "fp8": np.arange(256, dtype=np.uint8).view(CODE_TYPES["fp8"]).astype(np.float32),
}


def fp4_codes_and_scales(x: Array, global_scale: float) -> tuple[Array, Array]:
    """x is about code * scale * global_scale, with an FP8 scale for each 16 along the last axis."""
    groups = in_groups(x.astype(np.float32), FP4_GROUP_SIZE)
    exact_scales = np.abs(groups).max(-1) / np.float32(_LARGEST_FP4) / np.float32(global_scale)
    scales = np.minimum(exact_scales, LARGEST_FP8).astype(CODE_TYPES["fp8"])
    steps = scales.astype(np.float32)[..., None] * np.float32(global_scale)
    scaled = np.divide(groups, steps, out=np.zeros_like(groups), where=steps > 0)
    return np.clip(scaled, -_LARGEST_FP4, _LARGEST_FP4).astype(CODE_TYPES["fp4"]).reshape(x.shape), scales


def rounded_activations(x: Array, code: str, activations: Activations) -> Array:
    """The float32 values that a W8A8 or W4A4 product takes `x` for."""
    if code == "fp4":
        assert activations.scale
        codes, scales = fp4_codes_and_scales(x, activations.scale)
        steps = np.repeat(scales.astype(np.float32), FP4_GROUP_SIZE, axis=-1) * np.float32(activations.scale)
        return codes.astype(np.float32) * steps
    scale = activations.scale or np.maximum(
        np.abs(x).max(-1, keepdims=True) / LARGEST_FP8, SMALLEST_TOKEN_SCALE
    )
    return np.clip(x / scale, -LARGEST_FP8, LARGEST_FP8).astype(CODE_TYPES["fp8"]).astype(np.float32) * scale


def packed_product(x: Array, weights: PackedWeights, product: ProductAttributes) -> Array:
    """In float32, a band of outputs at a time."""
    x = x.astype(np.float32)
    result = np.empty((len(x), product.output_size), np.float32)
    height = max(1, _BAND_WEIGHTS // product.input_size)
    for start in range(0, product.output_size, height):
        band = slice(start, start + height)
        result[:, band] = x @ _unpacked(weights.codes[:, band], weights.scales[:, band], product).T
    return result * weights.row_scales


def _unpacked(code_words: Array, scale_words: Array, product: ProductAttributes) -> Array:
    """[outputs, inputs], without the row scales."""
    code, dtype, bits = product.code_name, product.dtype, 16 // product.planes
    halves = np.ascontiguousarray(code_words.swapaxes(0, 1)).view(np.uint16)
    fields = np.stack([halves >> bits * plane & 2**bits - 1 for plane in range(product.planes)], axis=2)
    values = _VALUES[code].take(fields).reshape(len(halves), -1, product.plane_inputs)

    by_output = np.ascontiguousarray(scale_words.T)
    if code == "fp4":
        values *= _VALUES["fp8"].take(by_output.view(np.uint8))[:, :, None] / FP4_SHORTFALL
    else:
        starts = np.minimum(np.arange(values.shape[1]) * product.plane_inputs, product.input_size - 1)
        pairs = by_output.view(dtype).astype(np.float32).reshape(len(halves), -1, 2)
        scales, offsets = np.split(pairs[:, starts // product.group_size], 2, axis=2)
        values -= offsets - (INT4_BIAS[dtype] if code == "int4" else 0)
        values *= scales / (FP8_SHORTFALL[dtype] if code == "fp8" else 1)
    return values.reshape(len(halves), -1)[:, : product.input_size]
