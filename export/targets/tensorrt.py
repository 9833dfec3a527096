"""Linear layers for TensorRT: standard operations, which its compiler fuses by itself."""

from __future__ import annotations

from typing import Any

from ...runtime.bundle.bundle import experts_beside
from ...trt_plugins.interface import (
    ALL_REDUCE_PLUGIN_NAME,
    DELTA_NET_PLUGIN_NAME,
    EXPERTS_PLUGIN_NAME,
    PLUGIN_NAME,
)
from ..checkpoint.expert_weights import ExpertWeights
from ..checkpoint.weights import Norm
from ..graph.onnx_writer import OnnxWriter
from ..graph.target import Target
from ..model.matrix import Matrix
from ..model.spec import Activation
from ..tensors import NUMPY_TYPES
from .tensorrt_adapters import adapter_term
from .tensorrt_experts import ExpertFile
from .tensorrt_products import Products, plugin_node


class TensorRtTarget(Target):
    def __init__(self, writer: OnnxWriter, dtype: str, is_rtx: bool, gpu_arch: str) -> None:
        super().__init__(writer, NUMPY_TYPES[dtype])
        self._dtype = dtype
        self._products = Products(writer, dtype, is_rtx, gpu_arch)
        self._expert_file = ExpertFile(experts_beside(writer.weights_path), dtype, self.widen)

    def embedding(self, ids: str, table: Matrix) -> str:
        if table.scaling:
            table = self.widen(table, self._dtype, "TensorRT cannot look rows up in a quantised embedding")
        rows = self._products.stored(f"{table.name}.weight", table.values)
        return self.writer.op("Gather", rows, ids, axis=0)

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
        if matrix.code == "fp4" and not (matrix.is_nvfp4 or matrix.is_mxfp4):
            matrix = self.widen(matrix, self._dtype, "FP4 on a GPU must be NVFP4 or MXFP4")
        x = self.columns_for(x, matrix)
        y = self._products.multiply(x, matrix)
        if self.adapters and matrix.origins:
            y = writer.op("Add", y, adapter_term(self, self._products, self.adapters, x, matrix))
        if activation and gated:
            half = matrix.outputs // 2
            gate = self._activate(writer.columns(y, 0, half), activation)
            y = writer.op("Mul", gate, writer.columns(y, half, 2 * half))
        elif activation:
            y = self._activate(y, activation)
        return writer.op("Add", residual, y) if residual else y

    def exact_linear(self, x: str, matrix: Matrix, norm: Norm | None) -> str:
        x = self.normalise(x, norm) if norm else x
        y = super().exact_linear(x, matrix, None)
        if not (self.adapters and matrix.origins):
            return y
        term = adapter_term(self, self._products, self.adapters, x, matrix)
        return self.writer.op("Add", y, self.to_float32(term))

    def attention(
        self, inputs: list[str | None], attributes: dict[str, Any], sinks: str | None = None
    ) -> str:
        # The KV pool is not an input of the graph, because TensorRT may copy a tensor that a node updates in
        # place. The backend gives its address straight to the plugin.
        if sinks:  # a plugin's inputs can have no gap
            inputs = [*filter(None, inputs), sinks]
        return plugin_node(self.writer, PLUGIN_NAME, inputs, attributes)

    def delta_net(self, inputs: list[str], attributes: dict[str, Any]) -> str:
        return plugin_node(self.writer, DELTA_NET_PLUGIN_NAME, [*inputs], attributes)

    def all_reduce(self, x: str) -> str:
        return plugin_node(self.writer, ALL_REDUCE_PLUGIN_NAME, [x], {})

    def experts(
        self,
        x: str,
        expert_ids: str,
        gains: str,
        weights: ExpertWeights,
        norm: Norm | None = None,
        residual: str | None = None,
    ) -> str:
        # The weights are not in the graph, so the builder never holds them. The backend gives the plugin their address.
        inputs: list[str | None] = [self.normalise(x, norm) if norm else x, expert_ids, gains]
        y = plugin_node(self.writer, EXPERTS_PLUGIN_NAME, inputs, {"layer": self._expert_file.add(weights)})
        return self.writer.op("Add", residual, y) if residual else y

    def _activate(self, x: str, activation: Activation) -> str:
        op = self.writer.op
        if activation == "silu":
            return op("Mul", x, op("Sigmoid", x))
        if activation == "relu":
            return op("Relu", x)
        # In float32, because the tanh form cubes its input.
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        return self.from_float32(op("Gelu", self.to_float32(x), approximate=approximate))
