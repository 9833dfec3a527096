"""Compiles the kernels of a graph's packed products. No GPU is needed."""

from __future__ import annotations

from typing import Iterable, Sequence

from .assembler import TRITON_TYPES, Compiled, Tiling, compile_fitting
from .interface import ProductAttributes
from .kernels import products
from .packed_products import MAX_PRODUCT_SPLITS, SUM_SPLITS, kernel_name, tile_rows_for

_PARAMETER_TYPES = {
    "*i32": "codes scales",
    "*fp32": "row_scales partials",
    "i32": "rows output_sixteens input_sixteens group_size split_chunks splits",
}


def compile_products(
    used: Iterable[ProductAttributes], gpu_arch: str, tile_rows: Sequence[int] = ()
) -> dict[str, Compiled]:
    """By the names under which `PackedProducts` looks for them, and by default for every height of tile."""
    families = {product.kernel_family: product for product in used}
    if not families:
        return {}
    (dtype,) = {product.dtype for product in families.values()}
    summing = Tiling({"SPLITS": MAX_PRODUCT_SPLITS, "CHUNK": 512}, warps=4)
    kernels = {SUM_SPLITS: compile_fitting(products.sum_splits, _types(dtype), {}, [summing], gpu_arch)}
    for product in families.values():
        for rows in tile_rows or tile_rows_for(gpu_arch):
            kernels[kernel_name(product, rows)] = compile_product(product, rows, gpu_arch)
    return kernels


def compile_product(product: ProductAttributes, rows: int, gpu_arch: str) -> Compiled:
    constants = {**packed_constants(product), "ROWS": rows}
    return compile_fitting(
        products.packed_product, _types(product.dtype), constants, packed_tilings(rows), gpu_arch
    )


def packed_constants(product: ProductAttributes) -> dict[str, int]:
    return {
        "CODE": product.code,
        "PLANES": product.planes,
        "PLANE_INPUTS": product.plane_inputs,
        "PLANES_PER_SCALE": product.planes_per_scale,
    }


def _types(dtype: str) -> dict[str, str]:
    types = {name: kind for kind, names in _PARAMETER_TYPES.items() for name in names.split()}
    types["x"] = types["output"] = "*" + TRITON_TYPES[dtype]
    return types


def packed_tilings(rows: int) -> list[Tiling]:
    """Best first. Each warp takes 32 outputs, so that it uses each activation that it reads twice."""
    if rows <= 32:
        # With two warps Triton keeps to the small tensor instructions, which have no latency to hide.
        return [Tiling({"COLUMNS": 64}, 2, stages) for stages in (4, 3, 2)]
    return [Tiling({"COLUMNS": 128}, warps, stages) for warps in (4, 8) for stages in (3, 2)]
