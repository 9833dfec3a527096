"""Linear layers for TensorRT: standard operations, which its compiler fuses by itself."""

from __future__ import annotations

from typing import Any

from ..trt_plugins.interface import PLUGIN_NAME, PLUGIN_NAMESPACE, PLUGIN_VERSION
from .matrix import Matrix, converted
from .onnx_writer import DOMAIN, OnnxWriter
from .spec import Activation
from .target import Target
from .tensors import NUMPY_TYPES, Array
from .weights import Norm


class TensorRtTarget(Target):
    def __init__(self, writer: OnnxWriter, dtype: str) -> None:
        super().__init__(writer, NUMPY_TYPES[dtype])
        self._dtype = dtype

    def embedding(self, ids: str, table: Matrix) -> str:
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
