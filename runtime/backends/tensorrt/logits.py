"""Logits that stay on the device. Tokens are drawn there, and a row is copied back only on request."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ....trt_plugins.cubins import Cubins
from ....trt_plugins.driver import Device
from ...draws import DRAW
from ...manifest import Manifest
from .errors import translated
from .staging import Mirror

if TYPE_CHECKING:
    from numpy.typing import NDArray

_RESULT = np.dtype([("token_id", "<i4"), ("logprob", "<f4")])


class DeviceLogits:
    def __init__(self, device: Device, cubins: Cubins, manifest: Manifest, max_rows: int) -> None:
        vocab_size = manifest.geometry.vocab_size
        self._device = device
        self._kernel = cubins.load("draw_tokens")
        self._row: NDArray[np.float32] = np.frombuffer(device.allocate_pinned(4 * vocab_size), np.float32)
        self.address = device.allocate(max_rows * self._row.nbytes)
        self._draws = Mirror(device, max_rows, DRAW)
        self._results = Mirror(device, max_rows, _RESULT)
        self._arguments: dict[str, float] = {
            "logits": self.address,
            "draws": self._draws.address,
            "results": self._results.address,
            "vocab_size": vocab_size,
            "token_count": manifest.vocabulary.token_count,
        }

    def draw(self, draws: NDArray[np.void]) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        count = len(draws)
        self._draws.host[:count] = draws
        with translated(self._device):
            self._draws.upload(count)
            self._kernel.launch((count, 1, 1), self._device.stream, self._arguments)
            self._results.download(count)
            self._device.synchronize()
        results = self._results.host[:count].copy()
        return results["token_id"], results["logprob"]

    def row(self, index: int) -> NDArray[np.float32]:
        size = self._row.nbytes
        with translated(self._device):
            self._device.download(self._row.ctypes.data, self.address + index * size, size)
            self._device.synchronize()
        return self._row
