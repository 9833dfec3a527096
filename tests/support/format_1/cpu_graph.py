"""The CPU's nodes, in a float32 bundle. tests/runtime/bundle/test_format_1.py has the 16-bit layouts."""

import math

import numpy as np

from .graph import Graph


class CpuGraph(Graph):
    def embedding(self, ids, table):
        operands, encoding = self._packed(table, _panels(len(table.values), gated=False))
        return self.op("Embedding", ids, *operands, domain="enginebox", **encoding)

    def linear(self, x, weight, norm=None, activation="none", gated=False, residual=None):
        outputs = len(weight.values)
        panels = _panels(outputs, gated)
        operands, encoding = self._packed(weight, panels)
        return self.op(
            "Linear",
            x,
            *operands,
            self.weight(weight.input_order),
            None if weight.bias is None else self.weight(weight.bias[panels.ravel()]),
            norm and self.weight(norm.weight),
            norm and self.weight(norm.bias),
            residual,
            domain="enginebox",
            width=outputs // 2 if gated else outputs,
            gated=int(gated),
            activation=activation,
            norm=norm.kind if norm else "none",
            epsilon=norm.epsilon if norm else 0.0,
            **encoding,
        )

    def paged_attention(self, *inputs, **attributes):
        pool = self.input("kv_pool", np.uint8, "layers", "blocks", "kv_heads", "head_bytes")
        return self.op("PagedAttention", *inputs, pool, domain="enginebox", **attributes)

    def full_attention(self, queries, keys, values, heads, head_dim):
        batches = [self.reshape(each, 1, -1, heads * head_dim) for each in (queries, keys, values)]
        attended = self.op("MultiHeadAttention", *batches, domain="com.microsoft", num_heads=heads)
        return self.reshape(attended, -1, heads * head_dim)

    def _packed(self, weight, panels):
        """The weight, scales and zero points, and the attributes that say how to read them."""

        def in_panels(matrix):  # from [outputs, columns] to [panels, columns, 32]
            return matrix[panels].swapaxes(1, 2)

        if weight.code == "none":
            encoding = {"code": "none", "group_size": 0, "global_scale": 1.0}
            return [self.weight(in_panels(weight.values)), None, None], encoding

        codes = in_panels(weight.values.view(np.uint8))
        if weight.code in ("int4", "fp4"):
            codes = codes[..., :16] & 15 | codes[..., 16:] << 4
        scales, factor = _in_float16_if_exact(weight.scales)
        zeros = None if weight.zeros is None else in_panels(weight.zeros)
        encoding = {
            "code": weight.code,
            "group_size": weight.group_size,
            "global_scale": weight.global_scale * factor,
        }
        return [self.weight(codes), self.weight(in_panels(scales)), self.weight(zeros)], encoding


def _panels(outputs, gated):
    """[panels, 32]: the output that each lane holds. Spare lanes repeat the last one."""
    if gated:
        gates = _padded(outputs // 2, 16)
        return np.hstack([gates, gates + outputs // 2])
    return _padded(outputs, 32)


def _padded(count, width):
    return np.pad(np.arange(count), (0, -count % width), "edge").reshape(-1, width)


def _in_float16_if_exact(scales):
    """And the power of two that they are to be multiplied by."""
    factor = 2.0 ** (math.frexp(scales.max())[1] - 15)
    narrow = (scales / factor).astype(np.float16)
    return (narrow, factor) if np.array_equal(narrow.astype(np.float32) * factor, scales) else (scales, 1.0)
