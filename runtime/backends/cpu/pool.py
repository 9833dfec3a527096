"""The shape and size of the KV pool in host memory."""

from __future__ import annotations

import math

import numpy as np

from ...bundle.manifest import BLOCK_SIZE, Geometry, blocks_for
from ...errors import EngineboxError
from ...options import EngineOptions
from ...util.machine import usable_memory
from ..kv_layout import kv_layout

_DEFAULT_POOL_BYTES = 2 << 30


def pool_shape(geometry: Geometry, dtype: str, num_blocks: int) -> tuple[int, int, int, int]:
    """[layers, blocks, KV heads, a head's keys and values], the last as ops/attention/ lays them out."""
    layout = kv_layout(geometry)
    padded_dim = blocks_for(layout.head_dim) * BLOCK_SIZE
    scale = 2 if dtype == "int16" else 0  # each key and value has a float32 scale, the room of two elements
    return layout.num_layers, num_blocks, layout.num_kv_heads, 2 * BLOCK_SIZE * (padded_dim + scale)


def pool_dtype(model_dtype: str, asked: str) -> str:
    if asked == "auto":
        return "float32" if model_dtype == "float32" else "int16"
    if asked not in ("float32", "float16", "int16"):
        raise EngineboxError(
            f"--kv-cache-dtype {asked} is for GPUs. On the CPU use auto, int16, float16 or float32."
        )
    return asked


def block_bytes(geometry: Geometry, dtype: str) -> int:
    return math.prod(pool_shape(geometry, dtype, 1)) * np.dtype(dtype).itemsize


def pool_blocks(geometry: Geometry, dtype: str, options: EngineOptions, weight_bytes: int) -> int:
    """How many blocks the pool gets, unless --kv-cache-tokens says.

    The default is 2 GiB, or one full context if that is more. It is never more than a full batch could fill,
    nor more than half of the memory that the weights leave.
    """
    size = block_bytes(geometry, dtype)
    memory = usable_memory()
    if options.kv_cache_tokens is not None:
        blocks = blocks_for(options.kv_cache_tokens)
        if blocks * size > memory:
            raise EngineboxError(
                f"--kv-cache-tokens {options.kv_cache_tokens} needs {blocks * size / 2**30:.1f} GiB, "
                f"and there are {memory / 2**30:.1f} GiB of memory. Lower it."
            )
        return blocks

    one_context = blocks_for(options.context_length(geometry))
    wanted = min(max(one_context, _DEFAULT_POOL_BYTES // size), one_context * options.max_num_seqs)
    affordable = max(memory - weight_bytes, memory // 8) // 2 // size
    return max(1, min(wanted, affordable))
