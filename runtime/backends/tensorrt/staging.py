"""Fixed buffers for a step's inputs: filled in pinned host memory, then copied to the device."""

from __future__ import annotations

import ctypes
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ....trt_plugins.driver import Device
from ...bundle.manifest import Manifest, blocks_for
from ...options import Capacity
from ..step import ADAPTER_IDS_NAME, NO_ADAPTER, NO_STATE, STATE_SLOTS_NAME, Step, input_shapes

if TYPE_CHECKING:
    from numpy.typing import NDArray

# TensorRT wants each tensor on a 256-byte boundary.
_ALIGNMENT_WORDS = 64


def _aligned(words: int) -> int:
    return -(-words // _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS


class Mirror:
    """The same bytes on the host, as an array, and on the device."""

    def __init__(self, device: Device, count: int, dtype: Any) -> None:
        pinned = device.allocate_pinned(count * np.dtype(dtype).itemsize)
        self.host: NDArray[Any] = np.frombuffer(pinned, dtype)
        self.address = device.allocate(self.host.nbytes)
        self._host_address = ctypes.addressof(pinned)
        self._device = device

    def send(self, values: NDArray[Any]) -> None:
        """The last copy from this buffer must have been waited for."""
        if values.size:
            # Records are copied faster as bytes.
            self.host[: values.size].view(np.uint8)[:] = values.view(np.uint8)
            self.upload(values.size)

    def upload(self, count: int) -> None:
        self._device.upload(self.address, self._host_address, count * self.host.itemsize)

    def upload_rows(self, rows: int, width: int, device_width: int) -> None:
        size = self.host.itemsize
        self._device.upload_rows(self.address, device_width * size, self._host_address, width * size, rows)

    def download(self, count: int) -> None:
        self._device.download(self._host_address, self.address, count * self.host.itemsize)


class InputStaging:
    """A captured graph keeps its addresses and its table's width, so neither ever changes."""

    def __init__(self, device: Device, capacity: Capacity, manifest: Manifest) -> None:
        geometry = manifest.geometry
        has_state = bool(geometry.state_sizes)
        self._most_rows = geometry.most_rows
        sequences = capacity.max_num_seqs
        tokens = max(capacity.max_num_batched_tokens, sequences)
        self.table_width = blocks_for(capacity.max_model_len)
        shapes = input_shapes(tokens, sequences, self.table_width, self._most_rows(tokens, sequences))
        del shapes["block_tables"], shapes["slots"]
        self._names = [*shapes, STATE_SLOTS_NAME] if has_state else list(shapes)
        if manifest.lora:
            self._names.append(ADAPTER_IDS_NAME)
        groups = len(capacity.windows)
        shapes["slots"] = groups, _aligned(tokens)
        shapes[STATE_SLOTS_NAME] = sequences if has_state else 0, 2
        shapes[ADAPTER_IDS_NAME] = (tokens if manifest.lora else 0,)

        # All but the tables share one buffer, and so one copy.
        starts = {}
        end = 0
        for name, shape in shapes.items():
            starts[name] = end
            end += _aligned(math.prod(shape))
        self._vectors = Mirror(device, end, np.int32)
        self._views = {
            name: self._vectors.host[starts[name] :][: math.prod(shape)].reshape(shape)
            for name, shape in shapes.items()
        }
        self._tables = [Mirror(device, sequences * self.table_width, np.int32) for _ in range(groups)]
        self.addresses = {name: self._vectors.address + 4 * starts[name] for name in (*self._names, "slots")}
        self.addresses["block_tables"] = self._tables[0].address
        self.groups = [
            (self.addresses["slots"] + 4 * group * _aligned(tokens), tables.address)
            for group, tables in enumerate(self._tables)
        ]
        """The addresses of each group's slots and block tables."""

    def upload(self, step: Step, tokens: int, sequences: int) -> None:
        """Padded to so many tokens, and so many sequences and rows of logits."""
        self._pad(tokens, sequences, len(step.token_ids))
        for name in self._names:
            values = getattr(step, name)
            if values is not None:
                self._views[name][: len(values)] = values
        self._views["slots"][:, : len(step.token_ids)] = step.slots
        self._vectors.upload(len(self._vectors.host))

        rows, width = step.block_tables.shape[-2:]
        for mirror, tables in zip(self._tables, step.block_tables.reshape(-1, rows, width)):
            mirror.host[: tables.size].reshape(rows, width)[:] = tables
            mirror.upload_rows(rows, width, self.table_width)

    def upload_empty(self) -> None:
        """A step of any size in which nothing is real."""
        self._pad(len(self._views["token_ids"]), len(self._views["context_lens"]), real_tokens=0)
        self._vectors.upload(len(self._vectors.host))

    def _pad(self, tokens: int, sequences: int, real_tokens: int) -> None:
        # A padding token has no slot and a padding sequence no tokens, so the kernels leave the pools alone.
        views = self._views
        views["token_ids"][:tokens] = views["positions"][:tokens] = 0
        views["slots"][:, :tokens] = -1
        views[STATE_SLOTS_NAME][:sequences] = NO_STATE
        views[ADAPTER_IDS_NAME][:tokens] = NO_ADAPTER
        views["context_lens"][:sequences] = views["logit_rows"][: self._most_rows(tokens, sequences)] = 0
        views["query_starts"][: sequences + 1] = real_tokens
