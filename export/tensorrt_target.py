"""Linear layers for TensorRT: standard operations, which its compiler fuses by itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..trt_plugins.interface import PLUGIN_NAME, PLUGIN_NAMESPACE, PLUGIN_VERSION, supports_fp4, supports_fp8
from .matrix import CODE_TYPES, Matrix, Scaling, converted
from .onnx_writer import DOMAIN, OnnxWriter, element_type
from .spec import Activation
from .target import Target
from .tensors import NUMPY_TYPES, Array
from .weights import Norm

_FP4_GROUP_SIZE = 16
# The usual INT4 groups. TensorRT-RTX's builder takes any, but mainline's cannot be asked without a GPU.
_MAINLINE_INT4_GROUP_SIZES = (128, 64)
_SMALLEST_FLOAT16 = 2.0**-24


def packing_obstacle(
    code: str | None, group_size: int, inputs: int, is_rtx: bool, gpu_arch: str | None
) -> str | None:
    """Why TensorRT cannot keep weights of this format packed, if it cannot."""
    if code == "fp8" and gpu_arch and not supports_fp8(gpu_arch):
        return f"{gpu_arch} has no FP8"
    if code == "fp4" and gpu_arch and not supports_fp4(gpu_arch):
        return f"{gpu_arch} has no FP4"
    if code == "fp4" and group_size != _FP4_GROUP_SIZE:
        return f"TensorRT takes FP4 only in groups of {_FP4_GROUP_SIZE}"
    if inputs % group_size or (code == "int4" and inputs % 2):
        return "TensorRT takes only rows that divide into whole groups"
    if code == "int4" and not is_rtx and _mainline_int4_group(group_size) is None:
        return "INT4 goes to mainline TensorRT only in groups of 64 or 128"
    if code in ("int8", "fp8") and group_size < inputs and not is_rtx:
        return "8-bit weights go to mainline TensorRT only with one scale to a row"
    return None


def _mainline_int4_group(group_size: int) -> int | None:
    return next((size for size in _MAINLINE_INT4_GROUP_SIZES if group_size % size == 0), None)


class TensorRtTarget(Target):
    def __init__(self, writer: OnnxWriter, dtype: str, is_rtx: bool, gpu_arch: str) -> None:
        super().__init__(writer, NUMPY_TYPES[dtype])
        self._dtype = dtype
        self._is_rtx = is_rtx
        self._gpu_arch = gpu_arch

    def embedding(self, ids: str, table: Matrix) -> str:
        if table.scaling:
            table = self.widen(table, self._dtype, "TensorRT cannot look rows up in a quantised embedding")
        return self.writer.op("Gather", self._stored(f"{table.name}.weight", table.values), ids, axis=0)

    def linear(
        self,
        x: str,
        matrix: Matrix,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        residual: str | None = None,
    ) -> str:
        writer = self.writer
        if norm:
            x = self.normalise(x, norm)
        bias = None if matrix.bias is None else self._stored(f"{matrix.name}.bias", matrix.bias)
        if matrix.scaling and (obstacle := self._obstacle(matrix, matrix.scaling)):
            matrix = self.widen(matrix, self._dtype, obstacle)
        if matrix.scaling:
            y = self._quantised_product(x, matrix, matrix.scaling, bias)
        else:
            y = writer.op("Gemm", x, self._stored(f"{matrix.name}.weight", matrix.values), bias, transB=1)
        if activation and gated:
            half = matrix.outputs // 2
            gate = self._activate(writer.columns(y, 0, half), activation)
            y = writer.op("Mul", gate, writer.columns(y, half, 2 * half))
        elif activation:
            y = self._activate(y, activation)
        return writer.op("Add", residual, y) if residual else y

    def attention(self, inputs: list[str | None], attributes: dict[str, Any]) -> str:
        # The pool is no input: TensorRT may copy aliased tensors, so the backend hands it to the plugin.
        return self.writer.op(
            PLUGIN_NAME,
            *inputs,
            domain=DOMAIN,
            plugin_version=PLUGIN_VERSION,
            plugin_namespace=PLUGIN_NAMESPACE,
            **attributes,
        )

    def _obstacle(self, matrix: Matrix, scaling: Scaling) -> str | None:
        """Why TensorRT cannot keep this weight packed, if it cannot."""
        obstacle = packing_obstacle(
            matrix.code, scaling.group_size, matrix.inputs, self._is_rtx, self._gpu_arch
        )
        if obstacle is None and (scaling.scales < 0).any():
            return "TensorRT takes no negative scales"
        return obstacle

    def _block_size(self, matrix: Matrix, scaling: Scaling) -> int | None:
        """The group size to give TensorRT. None is one scale to a row."""
        if matrix.code == "int4" and not self._is_rtx:
            return _mainline_int4_group(scaling.group_size)
        is_by_row = matrix.code in ("int8", "fp8") and scaling.group_size == matrix.inputs
        return None if is_by_row else scaling.group_size

    def _quantised_product(self, x: str, matrix: Matrix, scaling: Scaling, bias: str | None) -> str:
        writer = self.writer
        if scaling.input_order is not None:
            x = writer.op(
                "Gather", x, writer.weight(f"{matrix.name}.input_order", scaling.input_order), axis=1
            )
        y = writer.op("Gemm", x, self._dequantised(matrix, scaling), bias, transB=1)
        if scaling.zeros is None:
            return y
        # TensorRT has no zero points. Their whole effect is a small product with each group's sum of inputs.
        grouped = writer.reshape(self.to_float32(x), -1, scaling.zeros.shape[1], scaling.group_size)
        sums = writer.op("ReduceSum", grouped, writer.constant([2], np.int64), keepdims=0)
        offsets = self._stored(f"{matrix.name}.offsets", scaling.zeros * scaling.scales)
        return writer.op("Sub", y, writer.op("Gemm", self.from_float32(sums), offsets, transB=1))

    def _dequantised(self, matrix: Matrix, scaling: Scaling) -> str:
        writer, name = self.writer, matrix.name
        raw: Array = matrix.values.view(np.uint8)
        if matrix.code in ("int4", "fp4"):
            raw = raw[:, ::2] & 15 | raw[:, 1::2] << 4
        codes = writer.weight_in_pieces(
            f"{name}.codes", element_type(matrix.values.dtype), matrix.values.shape, [raw]
        )
        block_size = self._block_size(matrix, scaling)
        if matrix.code == "fp4":
            writer.allow_fp4()
            small_scales = writer.weight(f"{name}.scales", scaling.scales.astype(CODE_TYPES["fp8"]))
            scales = writer.op(
                "DequantizeLinear", small_scales, writer.constant(scaling.global_scale, np.float32)
            )
            return self.from_float32(
                writer.op("DequantizeLinear", codes, scales, axis=1, block_size=block_size)
            )

        positive = np.maximum(scaling.scales, _SMALLEST_FLOAT16)
        if block_size is None:
            return writer.op(
                "DequantizeLinear", codes, self._stored(f"{name}.scales", positive[:, 0]), axis=0
            )
        scales = self._stored(f"{name}.scales", np.repeat(positive, scaling.group_size // block_size, axis=1))
        return writer.op("DequantizeLinear", codes, scales, axis=1, block_size=block_size)

    def _stored(self, name: str, values: Array) -> str:
        return name if name in self.writer else self.writer.weight(name, converted(name, values, self._dtype))

    def _activate(self, x: str, activation: Activation) -> str:
        op = self.writer.op
        if activation == "silu":
            return op("Mul", x, op("Sigmoid", x))
        if activation == "relu":
            return op("Relu", x)
        # In float32, because the tanh form cubes its input.
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        return self.from_float32(op("Gelu", self.to_float32(x), approximate=approximate))
