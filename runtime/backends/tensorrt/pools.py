"""The device memory in which sequences are remembered, and how a step's plugins reach it."""

from __future__ import annotations

from ....trt_plugins.cubins import Cubins
from ....trt_plugins.driver import Device
from ....trt_plugins.kv_pool import KVPool
from ....trt_plugins.paged_attention import PagedAttention, StepAttention
from ...bundle.manifest import Geometry
from ...options import Capacity
from ..kv_layout import kv_layout
from .sizing import kv_places
from .staging import InputStaging


class Pools:
    def __init__(
        self,
        device: Device,
        cubins: Cubins,
        geometry: Geometry,
        cache_dtype: str,
        staging: InputStaging,
        capacity: Capacity,
    ) -> None:
        places, width = kv_places(kv_layout(geometry, capacity.max_model_len))
        self.kv = KVPool(device, cubins, cache_dtype, places, width, capacity.blocks_of_all_groups)
        self._attention = PagedAttention(device, cubins, self.kv)
        self._groups = staging.groups
        self._states = {
            layer: device.allocate(4 * size * capacity.num_state_slots)
            for layer, size in geometry.state_sizes.items()
        }

    def for_step(self, sequences: int, has_prompts: bool) -> StepAttention:
        return StepAttention(self._attention, sequences, has_prompts, self._groups, self._states)
