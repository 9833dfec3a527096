"""A weights file in memory. A mapping shows whatever is later written to its file, so a copy is preferred."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...errors import DeviceError, EngineboxError
from ...util.machine import available_memory

_PIECE_BYTES = 32 << 20


def copy_fits(size: int) -> bool:
    """The other half is for the KV cache. The kernel can evict a mapping, but not a copy."""
    return size <= available_memory() // 2


class WeightsFile:
    """Holds the file open, so it may be deleted or renamed over."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise EngineboxError(f"Cannot read {path}: {error.strerror}.") from None
        weakref.finalize(self, self._file.close)
        self._version = self._current_version()
        self.size, _ = self._version

    def has_room_for_copy(self) -> bool:
        return copy_fits(self.size)

    def copied(self, threads: int) -> mmap.mmap:
        memory = in_huge_pages(mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))

        def copy_piece(start: int) -> None:
            piece = memoryview(memory)[start : start + _PIECE_BYTES]
            while piece and (count := os.preadv(self._file.fileno(), [piece], start)):
                piece, start = piece[count:], start + count

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(copy_piece, range(0, self.size, _PIECE_BYTES)))
        return memory

    def mapped(self) -> mmap.mmap:
        return in_huge_pages(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise DeviceError(
                f"{self.path} was written to while it was in use. Start again. "
                "To update a bundle, put the new one in another folder."
            )

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def in_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    """Small pages are slower to read, and ONNX Runtime would map each tensor by itself, in those."""
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
