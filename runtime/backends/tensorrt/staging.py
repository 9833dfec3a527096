"""Fixed buffers for a step's inputs: filled in pinned host memory, then copied to the device."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from ....trt_plugins.driver import Device
from ...manifest import blocks_for
from ...options import Capacity
from ...step import Step, input_shapes

if TYPE_CHECKING:
    from numpy.typing import NDArray

# TensorRT wants each tensor on a 256-byte boundary.
_ALIGNMENT_WORDS = 64


class Mirror:
    """The same bytes on the host, as an array, and on the device."""

    def __init__(self, device: Device, count: int, dtype: Any) -> None:
        pinned = device.allocate_pinned(count * np.dtype(dtype).itemsize)
        self.host: NDArray[Any] = np.frombuffer(pinned, dtype)
        self.address = device.allocate(self.host.nbytes)
        self._host_address = ctypes.addressof(pinned)
        self._device = device

    def upload(self, count: int) -> None:
        self._device.upload(self.address, self._host_address, count * self.host.itemsize)

    def upload_rows(self, rows: int, width: int, device_width: int) -> None:
        size = self.host.itemsize
        self._device.upload_rows(self.address, device_width * size, self._host_address, width * size, rows)

    def download(self, count: int) -> None:
        self._device.download(self._host_address, self.address, count * self.host.itemsize)


class InputStaging:
    """A captured graph keeps its addresses and its table's width, so neither ever changes."""

    def __init__(self, device: Device, capacity: Capacity) -> None:
        sequences = capacity.max_num_seqs
        tokens = max(capacity.max_num_batched_tokens, sequences)
        self.table_width = blocks_for(capacity.max_model_len)
        shapes = input_shapes(tokens, sequences, self.table_width, rows=sequences)
        del shapes["block_tables"]

        # All vectors share one buffer, and so one copy.
        starts = {}
        end = 0
        for name, (length,) in shapes.items():
            starts[name] = end
            end += -(-length // _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS
        self._vectors = Mirror(device, end, np.int32)
        self._views = {name: self._vectors.host[start:][: shapes[name][0]] for name, start in starts.items()}
        self._tables = Mirror(device, sequences * self.table_width, np.int32)
        self.addresses = {name: self._vectors.address + 4 * start for name, start in starts.items()}
        self.addresses["block_tables"] = self._tables.address

    def upload(self, step: Step, padded_to: int = 0) -> None:
        """Steps of one token per sequence may be padded with empty rows, to a graph's size."""
        self._pad(padded_to)
        self._views["logit_rows"][0] = 0  # an engine computes at least one row, wanted or not
        for name, view in self._views.items():
            values = getattr(step, name)
            view[: len(values)] = values
        self._vectors.upload(len(self._vectors.host))

        self._tables.host[: step.block_tables.size] = step.block_tables.ravel()
        rows, width = step.block_tables.shape
        self._tables.upload_rows(rows, width, self.table_width)

    def upload_padding(self, size: int) -> None:
        self._pad(size)
        self._vectors.upload(len(self._vectors.host))

    def _pad(self, size: int) -> None:
        # An empty row has no slot and no context, so the kernels leave the pool alone.
        for name in ("token_ids", "positions", "context_lens", "logit_rows"):
            self._views[name][:size] = 0
        self._views["slots"][:size] = -1
        self._views["query_starts"][: size + 1] = np.arange(size + 1)
