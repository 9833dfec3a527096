"""TensorRT's nodes: standard operations, and our attention plugin."""

import ml_dtypes
import numpy as np

from .graph import Graph


class TensorRtGraph(Graph):
    def embedding(self, ids, table):
        return self.op("Gather", self._rounded(table.values), ids, axis=0)

    def linear(self, x, weight, norm=None, activation="none", gated=False, residual=None):
        y = self._product(self.normalise(x, norm) if norm else x, weight)
        if gated:
            half = len(weight.values) // 2
            gate = self._activate(self.columns(y, 0, half), activation)
            y = self.op("Mul", gate, self.columns(y, half, 2 * half))
        elif activation != "none":
            y = self._activate(y, activation)
        return self.op("Add", residual, y) if residual else y

    def paged_attention(self, *inputs, **attributes):
        plugin = {"plugin_version": "1", "plugin_namespace": "enginebox"}
        return self.op("PagedAttention", *inputs, domain="enginebox", **plugin, **attributes)

    def full_attention(self, queries, keys, values, heads, head_dim):
        def by_head(x, *order):
            return self.op("Transpose", self.reshape(x, 1, -1, heads, head_dim), perm=order)

        scaled = self.op("Mul", by_head(queries, 0, 2, 1, 3), self.constant(head_dim**-0.5, self.dtype))
        weights = self.op("Softmax", self.op("MatMul", scaled, by_head(keys, 0, 2, 3, 1)), axis=-1)
        attended = self.op("MatMul", weights, by_head(values, 0, 2, 1, 3))
        return self.reshape(self.op("Transpose", attended, perm=[0, 2, 1, 3]), -1, heads * head_dim)

    def _product(self, x, weight):
        if weight.input_order is not None:
            x = self.op("Gather", x, self.weight(weight.input_order), axis=1)
        bias = None if weight.bias is None else self._rounded(weight.bias)
        y = self.op("Gemm", x, self._matrix(weight), bias, transB=1)
        if weight.zeros is None:
            return y
        # Zero points are a second product, with the sum of each group's inputs.
        groups = self.reshape(self.to_float32(x), -1, weight.zeros.shape[1], weight.group_size)
        sums = self.from_float32(self.op("ReduceSum", groups, self.constant([2]), keepdims=0))
        return self.op("Sub", y, self.op("Gemm", sums, self._rounded(weight.zeros * weight.scales), transB=1))

    def _matrix(self, weight):
        if weight.code == "none":
            return self._rounded(weight.values)
        codes = self.weight(weight.values)
        in_blocks = {"axis": 1, "block_size": weight.group_size}
        if weight.code == "fp4":
            self.opset, self.ir_version = 23, 11
            stored = self.weight(weight.scales.astype(ml_dtypes.float8_e4m3fn))
            scales = self.op("DequantizeLinear", stored, self.constant(weight.global_scale, np.float32))
            return self.from_float32(self.op("DequantizeLinear", codes, scales, **in_blocks))
        if weight.scales.shape[1] == 1:
            return self.op("DequantizeLinear", codes, self._rounded(weight.scales[:, 0]), axis=0)
        return self.op("DequantizeLinear", codes, self._rounded(weight.scales), **in_blocks)

    def _activate(self, x, activation):
        if activation == "silu":
            return self.op("Mul", x, self.op("Sigmoid", x))
        if activation == "relu":
            return self.op("Relu", x)
        approximate = {"gelu": "none", "gelu_tanh": "tanh"}[activation]
        return self.from_float32(self.op("Gelu", self.to_float32(x), approximate=approximate))

    def _rounded(self, values):
        return self.weight(values.astype(self.dtype))
