"""Reads the layers of quantised checkpoints: GPTQ, AWQ, compressed-tensors and plain FP8."""

from __future__ import annotations

from dataclasses import replace

import ml_dtypes
import numpy as np

from ...runtime.errors import EngineboxError
from ...trt_plugins.interface import supports_fp4, supports_fp8
from ..model.matrix import CODE_TYPES, Activations, Matrix, Scaling
from ..tensors import Array, Tensors
from .config import PackedFormat

# AWQ's words hold their eight columns in the order 0, 2, 4, 6, 1, 3, 5, 7. This undoes it.
_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
# Tensor cores take FP8 and FP4 in rows of whole 16 bytes. Outputs that are ragged too are padded at every step.
_ALIGNED_INPUTS = {"fp8": 16, "fp4": 32}
_ALIGNED_OUTPUTS = 16


class PackedReader:
    """Which layers are quantised, and to how many bits, shows in their tensors."""

    def __init__(self, tensors: Tensors, packed_format: PackedFormat) -> None:
        self._tensors = tensors
        self.format = packed_format
        self.shapes: dict[str, tuple[int, int]] = {}
        """The layers read so far."""
        self.activations: dict[str, tuple[str, Activations]] = {}
        """Those of them that quantise their inputs, with the code."""
        self.gpu_arch: str | None = None
        """Layers are read with their activations' scheme only if this GPU can compute in it."""

    def holds(self, name: str) -> bool:
        suffixes = (
            ("qweight",) if self.format.method in ("gptq", "awq") else ("weight_scale", "weight_scale_inv")
        )
        return any(f"{name}.{suffix}" in self._tensors for suffix in suffixes)

    def read(self, name: str, outputs: int, inputs: int) -> Matrix:
        self.shapes[name] = outputs, inputs
        if self.format.method == "gptq":
            values, scaling = self._gptq(name, outputs, inputs)
        elif self.format.method == "awq":
            values, scaling = self._awq(name, outputs, inputs)
        elif f"{name}.weight_global_scale" in self._tensors:
            values, scaling = self._nvfp4(name, outputs, inputs)
        elif f"{name}.weight_packed" in self._tensors:
            values, scaling = self._packed_integers(name, outputs, inputs)
        else:
            values, scaling = self._bytes(name, outputs, inputs)

        if scaling.zeros is not None and not scaling.zeros.any():
            scaling = replace(scaling, zeros=None)
        for suffix in ("g_idx", "weight_g_idx"):
            if f"{name}.{suffix}" in self._tensors:
                values, scaling = self._in_group_order(f"{name}.{suffix}", values, scaling)
        matrix = Matrix(name, values, None, scaling)
        if matrix.code and (activations := self._activations(matrix, scaling)):
            self.activations[name] = matrix.code, activations
            return replace(matrix, scaling=replace(scaling, activations=activations))
        return matrix

    def _activations(self, matrix: Matrix, scaling: Scaling) -> Activations | None:
        arch, schemes = self.gpu_arch, self.format.activation_schemes
        if arch is None or matrix.code not in _ALIGNED_INPUTS:
            return None
        if matrix.inputs % _ALIGNED_INPUTS[matrix.code] or matrix.outputs % _ALIGNED_OUTPUTS:
            return None
        if "nvfp4" in schemes and supports_fp4(arch) and matrix.is_nvfp4:
            divisor = self._input_scale(f"{matrix.name}.input_global_scale")
            return Activations(1 / divisor) if divisor else None
        if matrix.code == "fp8" and supports_fp8(arch) and scaling.group_size == matrix.inputs:
            if "fp8-static" in schemes and (scale := self._input_scale(f"{matrix.name}.input_scale")):
                return Activations(scale)
            if "fp8-dynamic" in schemes:
                return Activations(None)
        return None

    def _input_scale(self, name: str) -> float | None:
        if name not in self._tensors:
            return None
        stored = self._tensors.read(name)
        if stored.size != 1:
            raise _misshapen(name, stored)
        scale: float = stored.astype(np.float32).item()
        if not 0 < scale < np.inf:
            raise EngineboxError(
                f"{name} is {scale}, so the checkpoint's activations were not calibrated. Use another "
                "checkpoint, or remove that tensor to keep the layer's activations in 16 bits."
            )
        return scale

    def _gptq(self, name: str, outputs: int, inputs: int) -> tuple[Array, Scaling]:
        words = self._words(f"{name}.qweight").T
        bits = _bits(f"{name}.qweight", words, outputs, inputs)
        scaling = self._scaling(f"{name}.scales", outputs, inputs, transposed=True)
        groups = scaling.scales.shape[1]
        zeros = _fields(self._words(f"{name}.qzeros", (groups, outputs * bits // 32)), bits).T
        if self.format.zeros_are_one_less:
            zeros = (zeros + 1) & (2**bits - 1)
        return _codes(_fields(words, bits)[:, :inputs], bits), replace(scaling, zeros=_signed(zeros, bits))

    def _awq(self, name: str, outputs: int, inputs: int) -> tuple[Array, Scaling]:
        def columns(suffix: str, rows: int) -> Array:
            nibbles = _fields(self._words(f"{name}.{suffix}", (rows, outputs // 8)), 4)
            return nibbles.reshape(rows, -1, 8)[:, :, _AWQ_NIBBLE_OF_COLUMN].reshape(rows, -1).T

        scaling = self._scaling(f"{name}.scales", outputs, inputs, transposed=True)
        zeros = _signed(columns("qzeros", scaling.scales.shape[1]), 4)
        return _codes(columns("qweight", inputs), 4), replace(scaling, zeros=zeros)

    def _packed_integers(self, name: str, outputs: int, inputs: int) -> tuple[Array, Scaling]:
        words = self._words(f"{name}.weight_packed")
        bits = _bits(f"{name}.weight_packed", words, outputs, inputs)
        scaling = self._scaling(f"{name}.weight_scale", outputs, inputs)
        if f"{name}.weight_zero_point" in self._tensors:
            zeros = self._tensors.read(f"{name}.weight_zero_point")
            if zeros.dtype == np.int32:  # packed down the rows
                zeros = _signed(_fields(zeros.T, bits).T[:outputs], bits)
            scaling = _with_zeros(name, scaling, zeros)
        return _codes(_fields(words, bits)[:, :inputs], bits), scaling

    def _nvfp4(self, name: str, outputs: int, inputs: int) -> tuple[Array, Scaling]:
        pairs = self._tensors.read(f"{name}.weight_packed", (outputs, inputs // 2))
        divisor = self._tensors.read(f"{name}.weight_global_scale").astype(np.float32)
        if divisor.size != 1 or pairs.dtype != np.uint8:
            raise _misshapen(f"{name}.weight_global_scale", divisor)
        scaling = self._scaling(f"{name}.weight_scale", outputs, inputs)
        return _fields(pairs, 4).view(ml_dtypes.float4_e2m1fn), replace(
            scaling, global_scale=1 / divisor.item()
        )

    def _bytes(self, name: str, outputs: int, inputs: int) -> tuple[Array, Scaling]:
        values = self._tensors.read(f"{name}.weight", (outputs, inputs))
        if values.dtype not in (CODE_TYPES["int8"], CODE_TYPES["fp8"]):
            raise EngineboxError(
                f"{name}.weight has a scale, but is stored as {values.dtype.name}. Use a checkpoint that was "
                "saved compressed, to int8 or float8_e4m3fn."
            )
        # Despite its name, weight_scale_inv multiplies too.
        suffix = "weight_scale" if f"{name}.weight_scale" in self._tensors else "weight_scale_inv"
        scaling = self._scaling(f"{name}.{suffix}", outputs, inputs)
        if f"{name}.weight_zero_point" in self._tensors:
            scaling = _with_zeros(name, scaling, self._tensors.read(f"{name}.weight_zero_point"))
        return values, scaling

    def _scaling(self, name: str, outputs: int, inputs: int, transposed: bool = False) -> Scaling:
        """Scales per tensor, row, group or block all become scales per row and group."""
        stored = self._tensors.read(name)
        if stored.dtype.kind in "iu" or stored.ndim > 2:
            raise _misshapen(name, stored)
        scales = stored.astype(np.float32)
        scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales.T if transposed else scales
        height = _span(outputs, scales.shape[0], self.format.block_heights)
        group_size = _span(inputs, scales.shape[1], self.format.group_sizes)
        if height is None or group_size is None:
            raise _misshapen(name, stored)
        return Scaling(scales[np.arange(outputs) // height], group_size)

    def _words(self, name: str, shape: tuple[int, ...] | None = None) -> Array:
        words = self._tensors.read(name, shape)
        if words.dtype != np.int32 or words.ndim != 2:
            raise _misshapen(name, words)
        return words

    def _in_group_order(self, name: str, values: Array, scaling: Scaling) -> tuple[Array, Scaling]:
        """Act-order scatters each group over the inputs. Sorting the columns brings it together again."""
        group_of = self._tensors.read(name, (values.shape[1],))
        in_order = np.arange(len(group_of)) // scaling.group_size
        if np.array_equal(group_of, in_order) or (group_of == -1).all():
            return values, scaling
        order = np.argsort(group_of, kind="stable").astype(np.int32)
        if not np.array_equal(group_of[order], in_order):
            raise EngineboxError(
                f"{name} does not put {scaling.group_size} inputs in each group. Use another checkpoint."
            )
        return np.take(values, order, axis=1), replace(scaling, input_order=order)


def _span(length: int, count: int, configured: frozenset[int]) -> int | None:
    """How much of `length` each of `count` scales covers. The last may cover less."""
    if count in (1, length):
        return length // count
    return next((size for size in sorted(configured) if -(-length // size) == count), None)


def _bits(name: str, words: Array, outputs: int, inputs: int) -> int:
    for bits in (4, 8):
        if words.shape == (outputs, -(-inputs * bits // 32)):
            return bits
    raise _misshapen(name, words)


def _fields(words: Array, bits: int) -> Array:
    """Unsigned fields along the last axis, the lowest bits first."""
    raw = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return raw
    return np.stack([raw & 15, raw >> 4], axis=-1).reshape(len(raw), -1)


def _signed(fields: Array, bits: int) -> Array:
    return (fields - np.uint8(2 ** (bits - 1))).view(np.int8)


def _codes(fields: Array, bits: int) -> Array:
    return _signed(fields, bits).astype(CODE_TYPES[f"int{bits}"], order="C")


def _with_zeros(name: str, scaling: Scaling, zeros: Array) -> Scaling:
    if not zeros.astype(np.float32).any():
        return scaling
    if zeros.dtype != np.int8 or zeros.size not in (1, scaling.scales.size):
        raise _misshapen(f"{name}.weight_zero_point", zeros)
    return replace(scaling, zeros=np.resize(zeros, scaling.scales.shape))


def _misshapen(name: str, tensor: Array) -> EngineboxError:
    return EngineboxError(
        f"{name} is {tensor.dtype.name} of shape {list(tensor.shape)}, which does not fit the config and its "
        "quantization_config. Check that the config belongs to these weights."
    )
