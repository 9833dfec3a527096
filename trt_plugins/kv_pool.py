"""The KV pool on the device."""

from __future__ import annotations

from typing import Mapping

from .cubins import Cubins
from .driver import Device

Places = Mapping[int, "tuple[int, int, int]"]
"""Each layer's group, plane and offset."""


class KVPool:
    """It is [planes, blocks, width]. A layer's part of a block is [kv_heads, keys and values, block_size, head_dim].

    Widths and offsets count kv_heads * head_dim.
    """

    def __init__(
        self, device: Device, cubins: Cubins, dtype: str, places: Places, width: int, num_blocks: int
    ) -> None:
        self.dtype, self.width = dtype, width
        self._places = places
        self._planes = 1 + max(plane for _, plane, _ in places.values())
        self._unit_bytes = 2 * cubins.index.shape.block_size * (1 if dtype == "fp8" else 2)
        self._plane_bytes = num_blocks * width * self._unit_bytes
        self.bytes = self._planes * self._plane_bytes
        self.address = device.allocate(self.bytes)
        self._copy_blocks = cubins.load("copy_blocks")

    def group_of(self, layer: int) -> int:
        return self._places[layer][0]

    def address_of(self, layer: int) -> int:
        """Of its part of the first block."""
        _, plane, offset = self._places[layer]
        return self.address + plane * self._plane_bytes + offset * self._unit_bytes

    def copy_blocks(self, pairs: int, count: int, stream: int) -> None:
        """`pairs` is the address of `count` int32 (from, to) pairs."""
        arguments: dict[str, float] = {
            "words": self.address,
            "pairs": pairs,
            "plane_words": self._plane_bytes // 4,
            "block_words": self.width * self._unit_bytes // 4,
        }
        self._copy_blocks.launch((count, self._planes, 1), stream, arguments)
