"""Loads compiled kernels and launches them by their recorded parameter lists."""

from __future__ import annotations

import ctypes
import struct
from pathlib import Path

from . import driver
from .errors import GpuError
from .interface import KernelIndex, KernelRecord

_WARP_THREADS = 32
_CELL_BYTES = 8
_SCALAR_FORMATS = {"i32": "i4x", "i64": "q", "fp32": "f4x"}
# Kernels are compiled to assume it of every pointer, which lets them load 16 bytes at once.
_POINTER_ALIGNMENT = 16
# Triton appends two scratch pointers to each kernel. Compiling checks that ours use neither.
HIDDEN_PARAMETERS = 2


class Kernel:
    def __init__(self, device: driver.Device, record: KernelRecord, cubin: bytes) -> None:
        self.constants = record.constants
        self._record = record
        self._function = device.load_function(cubin, record.symbol, record.shared_bytes)
        self._names = list(record.parameters)
        self._pointer_names = [name for name, kind in record.parameters.items() if kind.startswith("*")]
        formats = [
            "Q" if kind.startswith("*") else _SCALAR_FORMATS[kind] for kind in record.parameters.values()
        ]
        self._layout = struct.Struct("<" + "".join(formats))
        # The driver copies the arguments during the launch, so one set of cells serves every launch.
        count = len(formats) + HIDDEN_PARAMETERS
        self._cells = (ctypes.c_uint64 * count)()
        first = ctypes.addressof(self._cells)
        self._cell_addresses = (ctypes.c_void_p * count)(
            *range(first, first + count * _CELL_BYTES, _CELL_BYTES)
        )

    def launch(self, grid: tuple[int, int, int], stream: int, arguments: dict[str, float]) -> None:
        """Takes from `arguments` those that the kernel declares."""
        for name in self._pointer_names:
            if arguments[name] % _POINTER_ALIGNMENT:
                raise GpuError(f"The buffer '{name}' of {self._record.symbol} is not aligned to 16 bytes.")
        self._layout.pack_into(self._cells, 0, *[arguments[name] for name in self._names])
        threads = self._record.warps * _WARP_THREADS
        parameters = ctypes.addressof(self._cell_addresses)
        driver.launch(self._function, grid, threads, self._record.shared_bytes, stream, parameters)


class Cubins:
    def __init__(self, device: driver.Device, folder: Path) -> None:
        self.index = KernelIndex.read(folder)
        self._device = device
        self._folder = folder

    def load(self, name: str) -> Kernel:
        return Kernel(self._device, self.index.kernels[name], (self._folder / f"{name}.cubin").read_bytes())
