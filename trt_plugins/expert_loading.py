"""Streams a model's experts from their file to the device, without holding them in host memory."""

from __future__ import annotations

import ctypes
import itertools
from pathlib import Path
from typing import Callable, Sequence

from .driver import Device
from .errors import GpuError
from .expert_weights import ExpertLayer

_PIECE_BYTES = 32 << 20


def upload_experts(
    device: Device, path: Path, layers: Sequence[ExpertLayer], on_progress: Callable[[int], object]
) -> list[int]:
    """Returns each layer's address. One piece is read from the disk while the last is copied."""
    _check_room(device, sum(layer.size for layer in layers))
    addresses = [device.allocate(layer.size) for layer in layers]
    piece_bytes = min(_PIECE_BYTES, max(layer.size for layer in layers))
    with device.temporarily(), path.open("rb") as file:
        buffers = itertools.cycle(
            [(device.allocate_pinned(piece_bytes), device.create_event()) for _ in range(2)]
        )
        for layer, address in zip(layers, addresses):
            file.seek(layer.offset)
            for start in range(0, layer.size, piece_bytes):
                size = min(piece_bytes, layer.size - start)
                buffer, copied = next(buffers)
                device.wait(copied)
                if file.readinto(memoryview(buffer)[:size]) != size:
                    raise GpuError(f"{path} changed while it was being loaded. Start again.")
                device.upload(address + start, ctypes.addressof(buffer), size)
                device.record(copied)
                on_progress(size)
        device.synchronize()
    return addresses


def _check_room(device: Device, needed: int) -> None:
    free, _ = device.free_and_total_bytes()
    if needed > free:
        raise GpuError(
            f"The model's experts take {needed / 2**30:.1f} GiB, and the GPU has {free / 2**30:.1f} GiB free. Stop "
            "other programs that use it, or export with --quantize or a larger --tensor-parallel-size."
        )
