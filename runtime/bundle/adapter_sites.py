"""A rank's `model.adapters`, which says where in its graph each module of a LoRA adapter belongs.

A *site* is one matrix product of the graph. Export joins, reorders and divides the checkpoint's modules, so a site may
hold parts of several, and a module may lie in several sites.
"""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, List, Tuple

import msgspec
import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

# A GPU's tensor cores take rows of whole 16 bytes.
_RANK_MULTIPLE = 8


def packed_indices(indices: NDArray[Any]) -> bytes:
    """They are mostly runs, so their differences compress to almost nothing."""
    return zlib.compress(np.diff(indices, prepend=0).astype("<i4").tobytes())


def unpacked_indices(packed: bytes) -> NDArray[np.int64]:
    return np.cumsum(np.frombuffer(zlib.decompress(packed), "<i4"), dtype=np.int64)


class SiteModule(msgspec.Struct, frozen=True):
    name: str
    rows: bytes
    columns: bytes
    """Packed indices: for each of the site's outputs and inputs, which of the module's it is, or -1."""


class Site(msgspec.Struct, frozen=True):
    outputs: int
    inputs: int
    modules: List[SiteModule]

    def slot_rank(self, max_rank: int) -> int:
        """The room for one adapter, whose modules' ranks lie side by side."""
        rank = len(self.modules) * max_rank
        return rank + -rank % _RANK_MULTIPLE


class AdapterSites(msgspec.Struct, frozen=True):
    sites: List[Site]
    shapes: Dict[str, Tuple[int, int]]
    """The outputs and inputs of every module that can be adapted, whole, and whichever ranks hold it."""
    ignored: str
    """A pattern for the checkpoint's tensors that the bundle has no use for, so that adapting them changes nothing."""

    @classmethod
    def read(cls, file: Path) -> AdapterSites:
        return msgspec.json.decode(file.read_bytes(), type=cls)

    def write(self, file: Path) -> None:
        file.write_bytes(msgspec.json.encode(self))
