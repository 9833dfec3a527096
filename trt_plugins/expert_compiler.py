"""Compiles the kernels of a model's experts. No GPU is needed."""

from __future__ import annotations

from typing import Any, Sequence

from .assembler import TRITON_TYPES, Compiled, Tiling, compile_fitting
from .expert_weights import PLAIN_CHUNK_INPUTS, ExpertLayer, ExpertMatrix
from .experts import layer_tile_rows
from .interface import SHARED_MEMORY_BYTES
from .kernels import experts
from .product_compiler import packed_constants, packed_tilings

_PARAMETER_TYPES = {
    "*i32": "expert_ids order tiles sources codes scales",
    "*fp32": "gains row_scales biases partials",
    "i32": "pairs experts top_k hidden_size tile_rows tile_count is_sorted pairs_per_row record_sixteens "
    "output_sixteens input_sixteens group_size split_chunks splits is_gated",
    "fp32": "alpha beta gamma limit up_shift",
}
_MAX_SPLITS = 8
_PLAIN_CONSTANTS = {"CODE": 0, "PLANES": 1, "PLANE_INPUTS": PLAIN_CHUNK_INPUTS, "PLANES_PER_SCALE": 1}


def compile_experts(
    layers: Sequence[ExpertLayer], gpu_arch: str, tile_rows: Sequence[int] = ()
) -> dict[str, Compiled]:
    """By the names under which `Experts` looks for them, and by default for every height of tile."""
    if not layers:
        return {}
    types = _types(layers[0].down.dtype)

    def by_chunk(function: Any, chunk: int, warps: int) -> Compiled:
        return compile_fitting(function, types, {}, [Tiling({"CHUNK": chunk}, warps)], gpu_arch)

    kernels = {
        "sort_pairs": by_chunk(experts.sort_pairs, 1024, warps=8),
        "gate_splits": by_chunk(experts.gate_splits, 128, warps=4),
        "combine_experts": by_chunk(experts.combine_experts, 512, warps=4),
    }
    if any(layer.gathers for layer in layers):
        kernels["gather_inputs"] = by_chunk(experts.gather_inputs, 1024, warps=4)
    products = {
        f"{matrix.kernel_family}.{rows}": (matrix, rows)
        for layer in layers
        for matrix in (layer.gate_up, layer.down)
        for rows in tile_rows or layer_tile_rows(layer, gpu_arch)
    }
    for name, (matrix, rows) in products.items():
        kernels[name] = compile_expert_product(matrix, rows, gpu_arch)
    return kernels


def compile_expert_product(matrix: ExpertMatrix, rows: int, gpu_arch: str) -> Compiled:
    types, product = _types(matrix.dtype), matrix.product
    if product:
        constants, tilings = packed_constants(product), packed_tilings(rows)
    else:
        constants, tilings = _PLAIN_CONSTANTS, _plain_tilings(rows, gpu_arch)
        types["codes"] = types["x"]
    constants = {**constants, "IS_PACKED": product is not None, "ROWS": rows}
    # Steps that take tall tiles have enough of them, and the code for splits would cost registers.
    constants["MAX_SPLITS"] = _MAX_SPLITS if rows <= 32 else 1
    return compile_fitting(experts.expert_product, types, constants, tilings, gpu_arch)


def _types(dtype: str) -> dict[str, str]:
    types = {name: kind for kind, names in _PARAMETER_TYPES.items() for name in names.split()}
    types["x"] = types["output"] = "*" + TRITON_TYPES[dtype]
    return types


def _plain_tilings(rows: int, gpu_arch: str) -> list[Tiling]:
    """Best first. Short tiles wait for memory, so they are narrow and many. Tall ones feed the tensor cores."""
    if rows <= 32:
        return [Tiling({"COLUMNS": 64}, 2, stages) for stages in (5, 4, 3)]
    if rows <= 64:
        return [Tiling({"COLUMNS": 128}, warps, 3) for warps in (4, 8)]
    is_roomy = SHARED_MEMORY_BYTES[gpu_arch] > 200 << 10
    widest = [Tiling({"COLUMNS": 256}, 8, 4)] if is_roomy else []
    return widest + [Tiling({"COLUMNS": 128}, 8, stages) for stages in (3, 2)]
