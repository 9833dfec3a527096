"""The launches that multiply activations by a packed matrix."""

from __future__ import annotations

from typing import NamedTuple

from .cubins import Cubins
from .driver import Device
from .interface import PRODUCT_MULTIPLE, ProductAttributes

MAX_PRODUCT_SPLITS = 16
SUM_SPLITS = "sum_splits"

# A product with fewer tiles than this has its inputs split. Small tiles only keep the memory busy in numbers.
_PROGRAMS_PER_MULTIPROCESSOR = {16: 4, 32: 4, 64: 2, 128: 2}
# A shorter split would end before its pipeline of loads had filled.
_LEAST_SPLIT_CHUNKS = 4


def tile_rows_for(gpu_arch: str) -> tuple[int, ...]:
    """Each format has a kernel for each. The tallest fits only where the tensor cores read shared memory."""
    return (16, 32, 64, 128) if gpu_arch in ("sm90", "sm100", "sm103") else (16, 32, 64)


def kernel_name(product: ProductAttributes, tile_rows: int) -> str:
    return f"{product.kernel_family}.{tile_rows}"


class Operands(NamedTuple):
    """Device addresses of the operation's tensors, and the number of rows in `x`."""

    x: int
    codes: int
    scales: int
    row_scales: int
    output: int
    rows: int


class PackedProducts:
    """One engine's kernels and scratch memory. Its products run in order, on one stream."""

    def __init__(self, device: Device, cubins: Cubins) -> None:
        self._multiprocessors = device.multiprocessors
        self._tile_rows = tile_rows_for(cubins.index.gpu_arch)
        # All now, since nothing can be loaded or allocated while a graph is being captured.
        names = [name for name in cubins.index.kernels if name.startswith("packed_product.")]
        self._kernels = {name: cubins.load(name) for name in names}
        self._sum_splits = cubins.load(SUM_SPLITS)
        tiles = [(each.constants["ROWS"], each.constants["COLUMNS"]) for each in self._kernels.values()]
        most_sums = max(self._wanted_programs(rows) * rows * columns for rows, columns in tiles)
        self._partials = device.allocate(4 * most_sums)

    def enqueue(self, product: ProductAttributes, operands: Operands, stream: int) -> None:
        """Launches depend on sizes alone, so they can be captured in a graph."""
        tile_rows = next((rows for rows in self._tile_rows if operands.rows <= rows), self._tile_rows[-1])
        kernel = self._kernels[kernel_name(product, tile_rows)]
        tiles = -(-operands.rows // tile_rows) * -(-product.output_size // kernel.constants["COLUMNS"])
        # Rounded down: a few programs more than fit at once would run as a second, nearly empty wave.
        most_splits = min(
            self._wanted_programs(tile_rows) // tiles,
            product.chunks // _LEAST_SPLIT_CHUNKS,
            MAX_PRODUCT_SPLITS,
        )
        split_chunks = -(-product.chunks // max(most_splits, 1))
        splits = -(-product.chunks // split_chunks)
        arguments: dict[str, float] = {
            **operands._asdict(),
            "partials": self._partials,
            "output_sixteens": product.output_size // PRODUCT_MULTIPLE,
            "input_sixteens": product.input_size // PRODUCT_MULTIPLE,
            "group_size": product.group_size,
            "split_chunks": split_chunks,
            "splits": splits,
        }
        kernel.launch((tiles, splits, 1), stream, arguments)
        if splits > 1:
            programs = -(-operands.rows * product.output_size // self._sum_splits.constants["CHUNK"])
            self._sum_splits.launch((programs, 1, 1), stream, arguments)

    def _wanted_programs(self, tile_rows: int) -> int:
        return self._multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR[tile_rows]
