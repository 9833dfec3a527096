"""Checks serve-time options against an engine, and sizes the pools from the memory that is left."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ....trt_plugins.interface import supports_fp8
from ...bundle.manifest import BLOCK_SIZE, EngineInfo, Geometry, Manifest, blocks_for
from ...errors import EngineboxError
from ...options import Capacity, EngineOptions
from ..kv_layout import KVLayout, kv_layout
from ..kv_room import blocks_for_a_step
from ..state_pool import slot_bytes, state_slots
from .graphs import GraphKeys

if TYPE_CHECKING:  # it needs CUDA's bindings, and this module is also loaded without them
    from ....trt_plugins.kv_pool import Places

_DEFAULT_BATCHED_TOKENS = 2048
# GPU memory left free for what TensorRT and the driver allocate after the pool has been sized.
HEADROOM_BYTES = 512 << 20
# A slot, which is block * 16 + offset, must fit in 32 bits.
_MAX_BLOCKS = 1 << 26
# The sampler has three rows of scratch for each multiprocessor, of which a large GPU has about 128.
_SAMPLER_ROWS = 3 * 128


def batch_limits(manifest: Manifest, engine: EngineInfo, options: EngineOptions) -> Capacity:
    """The capacity with no blocks yet: the pool is sized once the engine is loaded and free memory is known."""
    tokens = options.step_tokens(manifest.geometry, min(_DEFAULT_BATCHED_TOKENS, engine.max_tokens))
    for name, asked, limit in (
        (
            "--max-num-batched-tokens" if options.max_num_batched_tokens else "--max-model-len",
            tokens,
            engine.max_tokens,
        ),
        ("--max-num-seqs", options.max_num_seqs, engine.max_sequences),
    ):
        if asked > limit:
            raise EngineboxError(f"{name} is {asked}, but the engine takes at most {limit}. Lower it.")
    return replace(forecast_limits(manifest.geometry, options), max_num_batched_tokens=tokens)


def forecast_limits(geometry: Geometry, options: EngineOptions) -> Capacity:
    """The same where there may be no engine yet."""
    context_length = options.context_length(geometry)
    tokens = options.step_tokens(geometry, _DEFAULT_BATCHED_TOKENS)
    return Capacity(
        context_length, options.max_num_seqs, tokens, 0, kv_layout(geometry, context_length).windows
    )


def cache_dtype(model_dtype: str, gpu_arch: str | None, asked: str) -> str:
    if asked in ("auto", model_dtype):
        return model_dtype
    if asked != "fp8":
        raise EngineboxError(
            f"--kv-cache-dtype {asked} does not suit a {model_dtype} engine. Use auto or fp8."
        )
    if gpu_arch and not supports_fp8(gpu_arch):
        raise EngineboxError(
            f"--kv-cache-dtype fp8 needs sm89 or later, and this GPU is {gpu_arch}. Use auto."
        )
    return asked


def kv_places(layout: KVLayout) -> tuple[Places, int]:
    return layout.places([spec.num_kv_heads * spec.head_dim for spec in layout.specs])


def token_bytes(geometry: Geometry, dtype: str, context_length: int | None = None) -> int:
    """The room that one token's keys and values take while every layer keeps them."""
    layout = kv_layout(geometry, context_length)
    element_bytes = 1 if dtype == "fp8" else 2
    return len(layout.windows) * layout.num_planes * 2 * kv_places(layout)[1] * element_bytes


def forecast_step_bytes(geometry: Geometry, options: EngineOptions, cuda_version: int | None) -> int:
    """Of the logits, the sampler and, if the driver is known, the CUDA graphs."""
    size = 4 * geometry.vocab_size * (options.max_num_seqs + _SAMPLER_ROWS)
    if geometry.whole_inputs and geometry.hidden_size:  # it gives final states instead
        size = 4 * geometry.hidden_size * options.step_tokens(geometry, _DEFAULT_BATCHED_TOKENS)
    if cuda_version is None or options.enforce_eager:
        return size
    return size + GraphKeys(forecast_limits(geometry, options), cuda_version).forecast_bytes(
        geometry.num_layers
    )


def with_pools(
    limits: Capacity, geometry: Geometry, dtype: str, options: EngineOptions, used: int, free: int, total: int
) -> Capacity:
    """Fills the share of the GPU that --gpu-memory-utilization allows. Recurrent state may take half of the room.

    `used` is what this engine has taken so far. Other programs' memory does not count against that share.
    """
    block_bytes = BLOCK_SIZE * token_bytes(geometry, dtype, limits.max_model_len)
    most_blocks = _MAX_BLOCKS // len(limits.windows)
    share = int(total * options.gpu_memory_utilization)
    room = min(share - used, free) - HEADROOM_BYTES
    if options.kv_cache_tokens is not None:
        blocks = blocks_for(options.kv_cache_tokens)
        size = blocks * block_bytes
        if size > free - HEADROOM_BYTES or blocks > most_blocks:
            raise EngineboxError(
                f"--kv-cache-tokens {options.kv_cache_tokens} needs {_gib(size)}, and the GPU "
                f"has {_gib(free)} free after loading the model. Lower it."
            )
        slots = state_slots(geometry, options, room - size, free - HEADROOM_BYTES - size)
        return replace(limits, num_blocks=blocks, num_state_slots=slots)

    if room < block_bytes:
        raise EngineboxError(
            f"No GPU memory is left for the KV cache: the model takes {_gib(used)}, --gpu-memory-utilization "
            f"{options.gpu_memory_utilization} allows {_gib(share)}, and {_gib(free)} is free. Raise it, "
            "stop other programs on the GPU, save the CUDA graphs' memory with --enforce-eager, or export with "
            "--quantize or a larger --tensor-parallel-size."
        )
    slots = state_slots(geometry, options, room // 2, room - block_bytes)
    blocks = max(1, (room - slots * slot_bytes(geometry)) // block_bytes)
    if geometry.whole_inputs:
        most_blocks = blocks_for_a_step(limits.max_num_batched_tokens, limits.max_num_seqs)
    return replace(limits, num_blocks=min(blocks, most_blocks), num_state_slots=slots)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
