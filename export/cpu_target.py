"""Linear layers for ONNX Runtime: one `Linear` node each, with the weight packed in panels.

runtime/backends/cpu/ops/panels.h reads this layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..runtime.step import KV_POOL_NAME
from .matrix import Matrix, converted
from .onnx_writer import DOMAIN, OnnxWriter, element_type
from .spec import Activation
from .target import Target
from .tensors import NUMPY_TYPES, Array
from .weights import Norm

PANEL_WIDTH = 32
_HALF_PANEL = PANEL_WIDTH // 2
_PANELS_AT_ONCE = 16

# Lane j beside lane j + 16.
_PAIRED = np.arange(PANEL_WIDTH).reshape(2, _HALF_PANEL).T.ravel()


def panel_rows(outputs: int, gated: bool) -> Array:
    """Which row of the matrix each lane of each panel holds. Spare lanes repeat the last row."""
    if not gated:
        lanes = np.arange(-(-outputs // PANEL_WIDTH) * PANEL_WIDTH)
        return np.minimum(lanes, outputs - 1).reshape(-1, PANEL_WIDTH)
    half = outputs // 2
    gate = np.minimum(np.arange(-(-half // _HALF_PANEL) * _HALF_PANEL), half - 1).reshape(-1, _HALF_PANEL)
    return np.concatenate([gate, gate + half], axis=1)


class CpuTarget(Target):
    def __init__(self, writer: OnnxWriter, dtype: str | None) -> None:
        """With no `dtype`, each weight keeps the type that it was stored in."""
        super().__init__(writer, np.float32)
        self._dtype = dtype
        # Declared as bytes, so that its type can be chosen when serving.
        self._pool = writer.input(KV_POOL_NAME, np.uint8, ["layers", "blocks", "kv_heads", "head_bytes"])

    def embedding(self, ids: str, table: Matrix) -> str:
        weight = self._panels(table, panel_rows(table.outputs, gated=False))
        return self.writer.op("Embedding", ids, weight, domain=DOMAIN)

    def linear(
        self,
        x: str,
        matrix: Matrix,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        residual: str | None = None,
    ) -> str:
        rows = panel_rows(matrix.outputs, gated)
        bias = (
            None
            if matrix.bias is None
            else self.writer.weight(f"{matrix.name}.bias", matrix.bias[rows.ravel()])
        )
        norm_weight, norm_bias = self.norm_parameters(norm) if norm else (None, None)
        return self.writer.op(
            "Linear",
            x,
            self._panels(matrix, rows),
            bias,
            norm_weight,
            norm_bias,
            residual,
            domain=DOMAIN,
            width=matrix.outputs // 2 if gated else matrix.outputs,
            gated=int(gated),
            activation=activation or "none",
            norm=norm.kind if norm else "none",
            epsilon=float(norm.epsilon) if norm else 0.0,
        )

    def attention(self, inputs: list[str | None], attributes: dict[str, Any]) -> str:
        return self.writer.op("PagedAttention", *inputs, self._pool, domain=DOMAIN, **attributes)

    def _panels(self, matrix: Matrix, rows: Array) -> str:
        dtype = self._dtype or matrix.values.dtype.name
        if dtype == "bfloat16":
            rows = rows[:, _PAIRED]

        def pieces() -> Iterator[Array]:
            for start in range(0, len(rows), _PANELS_AT_ONCE):
                panels = converted(matrix.name, matrix.values[rows[start : start + _PANELS_AT_ONCE]], dtype)
                # As plain integers, which NumPy transposes much faster than bfloat16.
                yield panels.view(f"u{panels.itemsize}").swapaxes(1, 2)

        shape = (len(rows), matrix.inputs, PANEL_WIDTH)
        data_type = element_type(NUMPY_TYPES[dtype])
        return self.writer.weight_in_pieces(f"{matrix.name}.weight", data_type, shape, pieces())
