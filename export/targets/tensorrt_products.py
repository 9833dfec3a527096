"""The ways in which a TensorRT graph multiplies by a matrix. None of them ever stores a quantised one widened.

docs/quantisation.md says which format takes which way, and why.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np

from ...trt_plugins.interface import (
    PLUGIN_NAMESPACE,
    PLUGIN_VERSION,
    PRODUCT_MULTIPLE,
    PRODUCT_PLUGIN_NAME,
    ProductAttributes,
    supports_fp8,
)
from ...trt_plugins.packed_weights import pack_weights
from ..graph.onnx_writer import DOMAIN, TENSORRT_DOMAIN, OnnxWriter, element_type
from ..model.matrix import (
    CODE_TYPES,
    FP4_GROUP_SIZE,
    LARGEST_FP8,
    SMALLEST_TOKEN_SCALE,
    Matrix,
    Scaling,
    converted,
    in_groups,
)
from ..tensors import NUMPY_TYPES, Array
from .fp4_scales import with_fp8_scales

# The documented groups for INT4. TensorRT-RTX's builder fuses any, but mainline's cannot be asked without a GPU.
_INT4_GROUP_SIZES = (128, 64)
_SMALLEST_FLOAT16 = 2.0**-24
# Products of FP8 or FP4 come out in this type, unscaled. They would overflow float16, and float32 is twice the bytes.
_UNSCALED_TYPE = NUMPY_TYPES["bfloat16"]


class Products:
    def __init__(self, writer: OnnxWriter, dtype: str, is_rtx: bool, gpu_arch: str) -> None:
        self._writer = writer
        self._op = writer.op
        self._dtype = dtype
        self._type = NUMPY_TYPES[dtype]
        self._is_rtx = is_rtx
        self._gpu_arch = gpu_arch

    def multiply(self, x: str, matrix: Matrix) -> str:
        """x W' + bias"""
        scaling = matrix.scaling
        bias = None if matrix.bias is None else self.stored(f"{matrix.name}.bias", matrix.bias)
        if scaling is None:
            return self.gemm(x, self.stored(f"{matrix.name}.weight", matrix.values), bias)
        if scaling.input_order is not None:
            order = self._writer.weight(f"{matrix.name}.input_order", scaling.input_order)
            x = self._op("Gather", x, order, axis=1)

        if scaling.activations and matrix.code == "fp4":
            y = self._in_fp4(x, matrix, scaling)
        elif scaling.activations:
            y = self._in_fp8(x, matrix, scaling)
        elif group_size := self._fused_group_size(matrix, scaling):
            return self.gemm(x, self._dequantised(matrix, scaling, group_size), bias)
        else:
            y = self._by_plugin(x, matrix)
        return self._biased(y, bias)

    def stored(self, name: str, values: Array) -> str:
        """In the model's type, and once however often it is asked for."""
        writer = self._writer
        return name if name in writer else writer.weight(name, converted(name, values, self._dtype))

    def gemm(self, x: str, weight: str, bias: str | None = None) -> str:
        if self._dtype != "float16":
            return self._op("Gemm", x, weight, bias, transB=1)
        # Left to itself the builder may sum in float16. It reads these casts as an order not to, and drops them.
        # With a bias between them it would take them at their word, and store the weight in float32.
        wide = [self._writer.cast(operand, np.float32) for operand in (x, weight)]
        return self._biased(self._writer.cast(self._op("Gemm", *wide, transB=1), self._type), bias)

    def _biased(self, y: str, bias: str | None) -> str:
        return self._op("Add", y, bias) if bias else y

    def _fused_group_size(self, matrix: Matrix, scaling: Scaling) -> int | None:
        """The groups in which TensorRT dequantises this matrix inside the product, if there are any."""
        group_size, inputs = scaling.group_size, matrix.inputs
        # It pads a ragged matrix at every step.
        is_ragged = matrix.outputs % PRODUCT_MULTIPLE or inputs % PRODUCT_MULTIPLE or inputs % group_size
        if is_ragged or scaling.zeros is not None or (scaling.scales < 0).any():
            return None
        if matrix.code == "int4":
            # With only one group to a row, it widens the matrix first.
            sizes = (group_size, *_INT4_GROUP_SIZES) if self._is_rtx else _INT4_GROUP_SIZES
            return next((size for size in sizes if group_size % size == 0 and size < inputs), None)
        # Mainline documents weight-only quantisation for INT4 alone.
        is_known = matrix.code == "int8" or (matrix.code == "fp8" and supports_fp8(self._gpu_arch))
        return inputs if self._is_rtx and is_known and group_size == inputs else None

    def _dequantised(self, matrix: Matrix, scaling: Scaling, group_size: int) -> str:
        codes, name = self._codes(matrix), f"{matrix.name}.scales"
        positive = np.maximum(scaling.scales, _SMALLEST_FLOAT16)
        if group_size == matrix.inputs:
            return self._op("DequantizeLinear", codes, self.stored(name, positive[:, 0]), axis=0)
        scales = self.stored(name, np.repeat(positive, scaling.group_size // group_size, axis=1))
        return self._op("DequantizeLinear", codes, scales, axis=1, block_size=group_size)

    def _in_fp8(self, x: str, matrix: Matrix, scaling: Scaling) -> str:
        """W8A8. QuantizeLinear takes no scale that is computed, so the scales are applied around it."""
        assert scaling.activations
        writer, op = self._writer, self._op
        x = writer.cast(x, np.float32)
        if scaling.activations.scale is None:
            largest = op("ReduceMax", op("Abs", x), writer.constant([1], np.int64), keepdims=1)
            scale = op("Div", largest, writer.constant(LARGEST_FP8, np.float32))
            scale = op("Max", scale, writer.constant(SMALLEST_TOKEN_SCALE, np.float32))
        else:
            scale = writer.constant(scaling.activations.scale, np.float32)
        fp8 = element_type(CODE_TYPES["fp8"])
        rounded = op("QuantizeLinear", op("Div", x, scale), writer.constant(1, np.float32), output_dtype=fp8)
        y = op("Gemm", self._unscaled(rounded), self._unscaled(self._codes(matrix)), transB=1)
        row_scales = writer.weight(f"{matrix.name}.scales", scaling.scales[:, 0])
        return writer.cast(op("Mul", op("Mul", writer.cast(y, np.float32), scale), row_scales), self._type)

    def _in_fp4(self, x: str, matrix: Matrix, scaling: Scaling) -> str:
        """W4A4. Both global scales are applied afterwards, where they need not be rounded to 16 bits."""
        assert scaling.activations and scaling.activations.scale
        writer, op = self._writer, self._op
        writer.allow_fp4()
        rounded = writer.op_with_outputs(
            2,
            "TRT_FP4DynamicQuantize",
            x,
            writer.constant(scaling.activations.scale, np.float32),
            domain=TENSORRT_DOMAIN,
            axis=-1,
            block_size=FP4_GROUP_SIZE,
            scale_type=element_type(CODE_TYPES["fp8"]),
        )
        stored = [
            self._codes(matrix),
            writer.weight(f"{matrix.name}.scales", scaling.scales.astype(CODE_TYPES["fp8"])),
        ]
        operands = [
            op("DequantizeLinear", codes, self._unscaled(scales), axis=1, block_size=FP4_GROUP_SIZE)
            for codes, scales in (rounded, stored)
        ]
        y = writer.cast(op("Gemm", *operands, transB=1), np.float32)
        global_scales = writer.constant(scaling.activations.scale * scaling.global_scale, np.float32)
        return writer.cast(op("Mul", y, global_scales), self._type)

    def _unscaled(self, codes: str) -> str:
        return self._op("DequantizeLinear", codes, self._writer.constant(1, _UNSCALED_TYPE))

    def _codes(self, matrix: Matrix) -> str:
        raw: Array = matrix.values.view(np.uint8)
        if matrix.code in ("int4", "fp4"):
            raw = raw[:, ::2] & 15 | raw[:, 1::2] << 4
        return self._writer.weight_in_pieces(
            f"{matrix.name}.codes", element_type(matrix.values.dtype), matrix.values.shape, [raw]
        )

    def _by_plugin(self, x: str, matrix: Matrix) -> str:
        writer, outputs = self._writer, matrix.outputs
        if missing := -outputs % PRODUCT_MULTIPLE:
            matrix = matrix.rows(np.arange(outputs + missing) % outputs)
        scaling = matrix.scaling
        assert scaling and matrix.code
        codes, scales, group_size = matrix.values.view(np.uint8), scaling.scales, scaling.group_size
        factor: float | Array = scaling.global_scale
        if matrix.code == "fp4":
            codes, scales, factor = with_fp8_scales(matrix)
            group_size = FP4_GROUP_SIZE
        x, codes, group_size = self._in_aligned_groups(x, matrix, codes, group_size)
        product = ProductAttributes.of(matrix.code, self._dtype, matrix.outputs, codes.shape[1], group_size)
        packed = pack_weights(product, codes, scales, scaling.zeros, factor)
        stored = [writer.weight(f"{matrix.name}.{name}", values) for name, values in packed._asdict().items()]
        y = plugin_node(writer, PRODUCT_PLUGIN_NAME, [x, *stored], asdict(product))
        return writer.columns(y, 0, outputs) if missing else y

    def _in_aligned_groups(
        self, x: str, matrix: Matrix, codes: Array, group_size: int
    ) -> tuple[str, Array, int]:
        """Fills each group up to a length that the kernels take, with inputs that are always zero."""
        writer = self._writer
        if group_size % PRODUCT_MULTIPLE == 0 and matrix.inputs % PRODUCT_MULTIPLE == 0:
            return x, codes, group_size
        counted_from_one = np.arange(1, matrix.inputs + 1, dtype=np.int32)
        sources = in_groups(in_groups(counted_from_one, group_size), PRODUCT_MULTIPLE).ravel()
        after_a_zero = self._op("Pad", x, writer.constant([0, 1, 0, 0], np.int64))
        x = self._op("Gather", after_a_zero, writer.weight(f"{matrix.name}.sources", sources), axis=1)
        return x, codes[:, sources - 1], group_size + -group_size % PRODUCT_MULTIPLE


def plugin_node(writer: OnnxWriter, name: str, inputs: list[str | None], attributes: dict[str, Any]) -> str:
    return writer.op(
        name,
        *inputs,
        domain=DOMAIN,
        plugin_version=PLUGIN_VERSION,
        plugin_namespace=PLUGIN_NAMESPACE,
        **attributes,
    )
