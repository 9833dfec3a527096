"""The adapters' matrices on a GPU. They are inputs of the engine, with a slot for each adapter of a batch.

Every adapter waits in pinned host memory, and is copied into a slot when a step first needs it. The copy is queued on
the stream, behind the step before, and changes no address, so CUDA graphs stay valid.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Sequence

import numpy as np

from ....trt_plugins.driver import Device, zero
from ...bundle.adapter_sites import AdapterSites, Site
from ...bundle.bundle import ADAPTER_SITES, Bundle
from ...bundle.manifest import LoraRoom
from ...errors import EngineboxError
from ...lora.fitting import fitted
from ...lora.peft_weights import Factors
from ...options import Adapter
from ..step import NO_ADAPTER, Step, adapter_matrix_names

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ELEMENT_BYTES = 2


class _SiteBuffers:
    """A is [slots * rank, inputs], and B is [outputs, slots * rank]."""

    def __init__(self, device: Device, site: Site, room: LoraRoom) -> None:
        self._device = device
        self._site = site
        self._slots = room.max_loras
        self._rank = site.slot_rank(room.max_rank)
        self.slot_size = self._rank * (site.inputs + site.outputs)
        self.addresses = self._zeros(site.inputs), self._zeros(site.outputs)

    def padded(self, factors: Factors) -> NDArray[np.float32]:
        """One slot of A and then one of B. The zeros overwrite what the adapter before has left."""
        spare = 0, self._rank - len(factors.a)
        a, b = np.pad(factors.a, (spare, (0, 0))), np.pad(factors.b, ((0, 0), spare))
        return np.concatenate([a.ravel(), b.ravel()])

    def upload(self, slot: int, source: NDArray[np.uint16]) -> None:
        a, b = self.addresses
        row_bytes, address = self._rank * _ELEMENT_BYTES, source.ctypes.data
        a_bytes = row_bytes * self._site.inputs
        self._device.upload(a + slot * a_bytes, address, a_bytes)
        pitch = self._slots * row_bytes
        self._device.upload_rows(
            b + slot * row_bytes, pitch, address + a_bytes, row_bytes, self._site.outputs
        )

    def _zeros(self, width: int) -> int:
        """An empty slot is multiplied too, so it must hold no NaN."""
        size = self._slots * self._rank * width * _ELEMENT_BYTES
        address = self._device.allocate(size)
        zero(address, size, self._device.stream)
        return address


class DeviceAdapters:
    def __init__(self, device: Device, bundle: Bundle, room: LoraRoom, adapters: Sequence[Adapter]) -> None:
        graph = AdapterSites.read(bundle.file(ADAPTER_SITES))
        self._sites = [_SiteBuffers(device, site, room) for site in graph.sites]
        self.addresses: dict[str, int] = {}
        for index, site in enumerate(self._sites):
            self.addresses.update(zip(adapter_matrix_names(index), site.addresses))
        self._stored = [self._store(device, adapter, graph, bundle.manifest.dtype) for adapter in adapters]
        self._empty = list(range(room.max_loras))
        self._slot_of: dict[int, int] = {}  # by the adapter's id, the least recently used first

    def with_slots(self, step: Step) -> Step:
        """Loads the step's adapters, and puts their slots in place of their ids."""
        if step.adapter_ids is None:
            return step
        needed = sorted(set(step.adapter_ids.tolist()) - {NO_ADAPTER})
        # Those that are loaded go first, so that none of them is taken for the least recently used.
        for adapter in sorted(needed, key=self._slot_of.__contains__, reverse=True):
            self._slot_of[adapter] = (
                self._slot_of.pop(adapter) if adapter in self._slot_of else self._load(adapter)
            )
        slots = np.full(len(self._stored) + 1, NO_ADAPTER, np.int32)  # NO_ADAPTER looks up the last
        slots[needed] = [self._slot_of[adapter] for adapter in needed]
        return dataclasses.replace(step, adapter_ids=slots[step.adapter_ids])

    def _load(self, adapter: int) -> int:
        if not self._empty:
            self._empty.append(self._slot_of.pop(next(iter(self._slot_of))))
        for site, source in zip(self._sites, self._stored[adapter]):
            site.upload(self._empty[-1], source)
        return self._empty.pop()  # only now, so that a copy that fails loses no slot

    def _store(
        self, device: Device, adapter: Adapter, graph: AdapterSites, dtype: str
    ) -> list[NDArray[np.uint16]]:
        ends = np.cumsum([site.slot_size for site in self._sites])
        pinned = np.frombuffer(device.allocate_pinned(int(ends[-1]) * _ELEMENT_BYTES), np.uint16)
        parts = np.split(pinned, ends[:-1])
        for site, factors, part in zip(self._sites, fitted(adapter, graph), parts):
            values = site.padded(factors)
            if dtype == "float16" and np.abs(values).max() > np.finfo(np.float16).max:
                raise EngineboxError(
                    f"The adapter {adapter.name} has values too large for float16. Export with --dtype bfloat16."
                )
            part[:] = (
                values.astype(np.float16).view(np.uint16) if dtype == "float16" else bfloat16_bits(values)
            )
        return parts


def bfloat16_bits(values: NDArray[np.float32]) -> NDArray[Any]:
    """Rounded to the nearest, and ties to even. NumPy has no such type."""
    bits = values.view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
