"""Linear layers for ONNX Runtime: one `Linear` node each, with the weight packed in panels.

A panel holds the weights of 32 outputs, input by input, so that the kernel reads it straight through. Each output
is one lane of the panel. runtime/backends/cpu/ops/matmul/panels.h reads this layout.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...runtime.backends.step import KV_PLACES_NAME, KV_POOL_NAME, state_pool_name
from ..checkpoint.weights import Norm
from ..graph.onnx_writer import DOMAIN, OnnxWriter, element_type
from ..graph.target import Target
from ..model.matrix import Matrix, Scaling, converted
from ..model.spec import Activation
from ..tensors import NUMPY_TYPES, Array
from . import fixed_point

PANEL_WIDTH = 32
_HALF_PANEL = PANEL_WIDTH // 2
_PANELS_AT_ONCE = 16
_GROUP_MULTIPLE = 16
_PAIRED_ROW_BYTES = 8

# The order of lanes for bfloat16: lane j beside lane j + 16, so that the two share a 32-bit word.
_PAIRED = np.arange(PANEL_WIDTH).reshape(2, _HALF_PANEL).T.ravel()

Operands = tuple[list[str | None], dict[str, Any]]
"""The weight, scales, zeros and input order, and the attributes that say how to read them."""


def panel_rows(outputs: int, gated: bool) -> Array:
    """Which row of the matrix each lane of each panel holds. Spare lanes repeat the last row."""
    if not gated:
        lanes = np.arange(-(-outputs // PANEL_WIDTH) * PANEL_WIDTH)
        return np.minimum(lanes, outputs - 1).reshape(-1, PANEL_WIDTH)
    half = outputs // 2
    gate = np.minimum(np.arange(-(-half // _HALF_PANEL) * _HALF_PANEL), half - 1).reshape(-1, _HALF_PANEL)
    return np.concatenate([gate, gate + half], axis=1)


class CpuTarget(Target):
    def __init__(self, writer: OnnxWriter, dtype: str | None, is_float32: bool) -> None:
        """With no `dtype`, each weight keeps the type that it was stored in."""
        super().__init__(writer, np.float32)
        self._dtype = dtype
        self._is_float32 = is_float32
        self._stored: dict[str, Operands] = {}

    def embedding(self, ids: str, table: Matrix) -> str:
        if table.scaling and table.scaling.input_order is not None:
            table = self.widen(table, "float32", "it is an embedding in act-order")
        inputs, attributes = self._operands(table, panel_rows(table.outputs, gated=False))
        return self.writer.op("Embedding", ids, *inputs, domain=DOMAIN, **attributes)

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
        bias = None
        if matrix.bias is not None:
            bias = self.writer.weight(f"{matrix.name}.bias", matrix.bias[rows.ravel()])
        norm_weight, norm_bias = self.norm_parameters(norm) if norm else (None, None)
        inputs, attributes = self._operands(matrix, rows)
        return self.writer.op(
            "Linear",
            self.columns_for(x, matrix),
            *inputs,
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
            **attributes,
        )

    def attention(
        self, inputs: list[str | None], attributes: dict[str, Any], sinks: str | None = None
    ) -> str:
        # Declared as bytes, so that its type and its layout can be chosen when serving.
        pool = self.writer.input(KV_POOL_NAME, np.uint8, ["planes", "blocks", "plane_bytes"])
        places = self.writer.input(KV_PLACES_NAME, np.int32, ["layers", 4])
        return self.writer.op("PagedAttention", *inputs, pool, sinks, places, domain=DOMAIN, **attributes)

    def state_inputs(self, layer: int) -> list[str]:
        pool = self.writer.input(state_pool_name(layer), np.float32, ["state_slot_count", f"state_{layer}"])
        return [*super().state_inputs(layer), pool]

    def all_reduce(self, x: str) -> str:
        return self.writer.op("AllReduce", x, domain=DOMAIN)

    def full_attention(self, queries: str, keys: str, values: str, num_heads: int, head_dim: int) -> str:
        # ONNX Runtime's own operator works tile by tile. Standard nodes would hold 9 GB of scores for a large image.
        writer, width = self.writer, num_heads * head_dim
        batches = [writer.reshape(rows, 1, -1, width) for rows in (queries, keys, values)]
        attended = writer.op("MultiHeadAttention", *batches, domain="com.microsoft", num_heads=num_heads)
        return writer.reshape(attended, -1, width)

    def _operands(self, matrix: Matrix, rows: Array) -> Operands:
        scaling = matrix.scaling
        if scaling and scaling.group_size % _GROUP_MULTIPLE and scaling.group_size < matrix.inputs:
            matrix = self.widen(matrix, "float32", f"groups must be a multiple of {_GROUP_MULTIPLE} long")
        if matrix.scaling:
            return self._quantised(matrix, matrix.scaling, rows)
        if matrix.name not in self._stored:  # a tied head finds the embedding here
            self._stored[matrix.name] = self._floats(matrix, rows)
        return self._stored[matrix.name]

    def _floats(self, matrix: Matrix, rows: Array) -> Operands:
        name = matrix.name
        dtype = self._dtype or matrix.values.dtype.name
        if (stored := fixed_point.FORMATS.get(dtype)) and self._suits_integer_kernel(matrix):
            matrix = matrix.widened(dtype)
            if (scales := stored.group_scales(matrix.values)) is not None:
                return self._fixed_point(matrix, stored, scales, rows)
        if dtype == "bfloat16":
            rows = rows[:, _PAIRED]

        def pieces() -> Iterator[Array]:
            for panels in _some_panels_at_a_time(matrix.values, rows):
                floats = converted(name, panels, dtype)
                # As plain integers, which NumPy transposes much faster than bfloat16.
                yield floats.view(f"u{floats.itemsize}").swapaxes(1, 2)

        shape = (len(rows), matrix.inputs, PANEL_WIDTH)
        weight = self.writer.weight_in_pieces(
            f"{name}.weight", element_type(NUMPY_TYPES[dtype]), shape, pieces()
        )
        return [weight, None, None, None], {"code": "none", "group_size": 0, "global_scale": 1.0}

    def _suits_integer_kernel(self, matrix: Matrix) -> bool:
        """The integer kernel rounds its inputs to 16 bits, so a float32 model never uses it."""
        return not self._is_float32 and matrix.inputs % _GROUP_MULTIPLE == 0

    def _fixed_point(
        self, matrix: Matrix, stored: fixed_point.Format, scales: Array, rows: Array
    ) -> Operands:
        writer, name = self.writer, matrix.name
        pieces = (stored.pack(matrix.values[panel], scales[panel]) for panel in rows[:, None])
        shape = (stored.planes, len(rows), matrix.inputs, stored.row_bytes)
        weight = writer.weight_in_pieces(
            f"{name}.weight", element_type(np.uint8), shape, _plane_by_plane(pieces)
        )
        narrow, factor = _narrowest_exact(scales)
        inputs = [weight, writer.weight(f"{name}.scales", narrow[rows].swapaxes(1, 2)), None, None]
        return inputs, {"code": stored.code, "group_size": fixed_point.GROUP_SIZE, "global_scale": factor}

    def _quantised(self, matrix: Matrix, scaling: Scaling, rows: Array) -> Operands:
        writer, name = self.writer, matrix.name
        is_nibbles = matrix.code in ("int4", "fp4")
        is_paired = matrix.code in ("int4", "int8") and self._suits_integer_kernel(matrix)

        def pieces() -> Iterator[Array]:
            for panels in _some_panels_at_a_time(matrix.values.view(np.uint8), rows):
                if scaling.rounds_inputs:
                    yield _in_quads(panels)
                elif is_paired:
                    yield _in_pairs(panels, is_nibbles)
                elif is_nibbles:
                    yield (panels[:, :_HALF_PANEL] & 15 | panels[:, _HALF_PANEL:] << 4).swapaxes(1, 2)
                else:
                    yield panels.swapaxes(1, 2)

        shape = [len(rows), matrix.inputs, _HALF_PANEL if is_nibbles else PANEL_WIDTH]
        if is_paired:
            shape = [shape[2] // _PAIRED_ROW_BYTES, *shape[:2], _PAIRED_ROW_BYTES]
        stored = _plane_by_plane(pieces()) if is_paired else pieces()
        scales, factor = _narrowest_exact(scaling.scales)
        inputs = [
            writer.weight_in_pieces(f"{name}.weight", element_type(np.uint8), shape, stored),
            writer.weight(f"{name}.scales", scales[rows].swapaxes(1, 2)),
            None
            if scaling.zeros is None
            else writer.weight(f"{name}.zeros", scaling.zeros[rows].swapaxes(1, 2)),
            None
            if scaling.input_order is None
            else writer.weight(f"{name}.input_order", scaling.input_order),
        ]
        group_size = -(-scaling.group_size // _GROUP_MULTIPLE) * _GROUP_MULTIPLE
        layout = "-quads" if scaling.rounds_inputs else "-pairs" if is_paired else ""
        return inputs, {
            "code": f"{matrix.code}{layout}",
            "group_size": group_size,
            "global_scale": scaling.global_scale * factor,
        }


def _some_panels_at_a_time(values: Array, rows: Array) -> Iterator[Array]:
    for start in range(0, len(rows), _PANELS_AT_ONCE):
        yield values[rows[start : start + _PANELS_AT_ONCE]]


def _plane_by_plane(pieces: Iterable[Array]) -> Iterator[Array]:
    """Each piece holds some panels' part of every plane. The file needs all of one plane before the next."""
    kept = list(pieces)
    for plane in range(len(kept[0])):
        yield from (piece[plane] for piece in kept)


def _biased_nibbles(panels: Array) -> Array:
    """Each code with 8 added, and outputs j and j + 16 in one byte."""
    biased = panels & 15 ^ 8
    return biased[:, :_HALF_PANEL] | biased[:, _HALF_PANEL:] << 4


def _in_pairs(panels: Array, is_nibbles: bool) -> Array:
    """From [panels, 32, inputs] to the units of BiasedFormat, as [planes, panels, chunks, two units]."""
    count, _, inputs = panels.shape
    if is_nibbles:
        units = _biased_nibbles(panels).reshape(count, _HALF_PANEL, -1, 2, 2).transpose(0, 2, 1, 4, 3)
    else:
        units = (panels ^ 128).reshape(count, 2, _HALF_PANEL, -1, 2).transpose(0, 3, 2, 4, 1)
    return units.reshape(count, inputs // _GROUP_MULTIPLE, -1, 128).transpose(2, 0, 1, 3)


def _in_quads(panels: Array) -> Array:
    """Like `_in_pairs`, but for QuadFormat, which keeps the codes of four neighbouring inputs together."""
    count, _, inputs = panels.shape
    words = _biased_nibbles(panels).view(np.uint32)
    return words.swapaxes(1, 2).reshape(count, inputs // _GROUP_MULTIPLE, 2, -1).transpose(2, 0, 1, 3)


def _narrowest_exact(scales: Array) -> tuple[Array, float]:
    """float16 scales and a power of two to multiply them by, if that loses nothing; else float32."""
    factor = 2.0 ** (math.frexp(float(np.abs(scales).max()))[1] - 15)
    narrow = (scales / np.float32(factor)).astype(np.float16)
    is_exact = np.array_equal(narrow.astype(np.float32) * np.float32(factor), scales)
    return (narrow, factor) if is_exact else (scales, 1.0)
