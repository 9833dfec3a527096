"""The shapes and sizes of the KV pool and the state pool in host memory."""

from __future__ import annotations

import math
import mmap
from typing import TYPE_CHECKING, Any

import numpy as np

from ...bundle.manifest import BLOCK_SIZE, CacheSpec, Geometry, blocks_for
from ...errors import EngineboxError
from ...options import Capacity, EngineOptions
from ...util.machine import usable_memory
from ..kv_layout import KVLayout, kv_layout
from ..kv_room import blocks_for_a_step, peak_blocks
from ..state_pool import slot_bytes, state_slots
from ..step import KV_PLACES_NAME, KV_POOL_NAME, state_pool_name
from .weights import in_huge_pages

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DEFAULT_POOL_BYTES = 2 << 30
# Enough for 16 sequences to run, however large their states are.
_DEFAULT_STATE_SLOTS = 24
# Large enough for full speed.
_DEFAULT_BATCHED_TOKENS = 512
# A step's time grows with its tokens, and a stream waits for all of it. Prompts lose a few percent at this size.
_PROMPT_TOKENS_BESIDE_STREAMS = 128


class Pools:
    """`inputs` is how the graph takes them."""

    def __init__(
        self, geometry: Geometry, layout: KVLayout, dtype: str, num_blocks: int, num_state_slots: int
    ) -> None:
        places, plane_bytes = _places(layout, dtype)
        shape = layout.num_planes, num_blocks * len(layout.windows), plane_bytes
        as_bytes = _untouched_array(shape, "uint8", "the KV cache", "--kv-cache-tokens")
        self.kv = as_bytes.view(dtype)
        self.inputs: dict[str, NDArray[Any]] = {KV_POOL_NAME: as_bytes, KV_PLACES_NAME: places}
        if not geometry.cache_groups:
            self.inputs = {KV_POOL_NAME: as_bytes.reshape(*shape[:2], geometry.num_kv_heads, -1)}
        for layer, size in geometry.state_sizes.items():
            self.inputs[state_pool_name(layer)] = _untouched_array(
                (num_state_slots, size), "float32", "recurrent state", "--state-slots"
            )


def pool_dtype(model_dtype: str, asked: str) -> str:
    if asked == "auto":
        return "float32" if model_dtype == "float32" else "int16"
    if asked not in ("float32", "float16", "int16"):
        raise EngineboxError(
            f"--kv-cache-dtype {asked} is for GPUs. On the CPU use auto, int16, float16 or float32."
        )
    return asked


def block_bytes(layout: KVLayout, dtype: str) -> int:
    """Of one block for each group, which is 16 tokens in every layer."""
    return len(layout.windows) * layout.num_planes * _places(layout, dtype)[1]


def pool_capacity(
    geometry: Geometry, dtype: str, options: EngineOptions, weight_bytes: int, ranks: int = 1
) -> Capacity:
    """Unless --kv-cache-tokens says otherwise, the KV pool gets 2 GiB, or one full context if that is more.

    That is never more than a full batch could fill, nor more than half of the memory that the weights leave.
    Recurrent state gets 2 GiB too, within half of what remains: snapshots would in time fill any more.
    These sizes, and `weight_bytes`, are totals over the ranks.
    """
    context_length = options.context_length(geometry)
    step_tokens = options.step_tokens(geometry, _DEFAULT_BATCHED_TOKENS)
    layout = kv_layout(geometry, context_length)
    size = ranks * block_bytes(layout, dtype)
    memory = int(usable_memory() * options.host_memory_share)
    room = max(memory - weight_bytes, memory // 8)
    if options.kv_cache_tokens is None:
        context = blocks_for(context_length)
        one_context = -(-peak_blocks(layout.windows, context, 1, step_tokens) // len(layout.windows))
        wanted = min(max(one_context, _DEFAULT_POOL_BYTES // size), context * options.max_num_seqs)
        if geometry.whole_inputs:
            wanted = blocks_for_a_step(step_tokens, options.max_num_seqs)
        blocks = max(1, min(wanted, room // 2 // size))
    else:
        blocks = blocks_for(options.kv_cache_tokens)
        if blocks * size > memory:
            raise EngineboxError(
                f"--kv-cache-tokens {options.kv_cache_tokens} needs {blocks * size / 2**30:.1f} GiB, "
                f"and there are {memory / 2**30:.1f} GiB of memory. Lower it."
            )
    kv_bytes = blocks * size
    wanted_for_state = max(_DEFAULT_POOL_BYTES, _DEFAULT_STATE_SLOTS * ranks * slot_bytes(geometry))
    share = min(wanted_for_state, (room - kv_bytes) // 2)
    slots = state_slots(geometry, options, share // ranks, (memory - kv_bytes) // ranks)
    beside_streams = 0 if options.max_num_batched_tokens else _PROMPT_TOKENS_BESIDE_STREAMS
    return Capacity(
        context_length, options.max_num_seqs, step_tokens, blocks, layout.windows, slots, beside_streams
    )


def _head_bytes(spec: CacheSpec, dtype: str) -> int:
    """Of a head's keys and values in one block, as ops/attention/ lays them out."""
    padded_dim = blocks_for(spec.head_dim) * BLOCK_SIZE
    scale = 2 if dtype == "int16" else 0  # each key and value has a float32 scale, the room of two elements
    return 2 * BLOCK_SIZE * (padded_dim + scale) * np.dtype(dtype).itemsize


def _places(layout: KVLayout, dtype: str) -> tuple[NDArray[np.int32], int]:
    """For each layer its group, plane, offset and a head's bytes; and the bytes of a block in one plane."""
    specs = layout.specs
    places, plane_bytes = layout.places([spec.num_kv_heads * _head_bytes(spec, dtype) for spec in specs])
    table = np.full((len(specs), 4), -1, np.int32)
    for layer, place in places.items():
        table[layer] = (*place, _head_bytes(specs[layer], dtype))
    return table, plane_bytes


def _untouched_array(shape: tuple[int, ...], dtype: str, purpose: str, flag: str) -> NDArray[Any]:
    """Page-aligned zeros that take up memory only once they are written, a huge page at a time."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise EngineboxError(
            f"Cannot reserve {size / 2**30:.1f} GiB for {purpose} ({error.strerror}). Lower {flag}."
        ) from None
    return np.frombuffer(in_huge_pages(memory), dtype).reshape(shape)
