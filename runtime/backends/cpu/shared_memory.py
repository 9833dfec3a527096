"""The memory through which the ranks' AllReduce nodes add up their results (ops/ranks/all_reduce.cc)."""

from __future__ import annotations

import ctypes
import mmap
import os

from ..parallel.ranks import Ranks
from .library import library_path


def join_ranks(ranks: Ranks, instruction_set: str) -> mmap.mmap | None:
    """For the next session that this thread opens, which the memory must outlive."""
    if ranks.memory_file is None:
        return None
    library = ctypes.CDLL(str(library_path(instruction_set)))
    library.enginebox_shared_bytes.restype = ctypes.c_int64
    size = library.enginebox_shared_bytes(ranks.size)
    os.ftruncate(ranks.memory_file, size)
    memory = mmap.mmap(ranks.memory_file, size)
    library.enginebox_use_ranks(ctypes.byref(ctypes.c_char.from_buffer(memory)), ranks.rank, ranks.size)

    def abandon() -> None:
        memory[0] = 1

    ranks.on_end(abandon)
    return memory
