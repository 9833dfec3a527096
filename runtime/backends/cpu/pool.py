"""The shape and size of the KV pool in host memory."""

from __future__ import annotations

import math

import numpy as np

from ...bundle.manifest import BLOCK_SIZE, Geometry, blocks_for
from ...errors import EngineboxError
from ...options import EngineOptions
from ...util.machine import usable_memory

_DEFAULT_POOL_BYTES = 2 << 30


def pool_shape(geometry: Geometry, dtype: str, num_blocks: int) -> tuple[int, int, int, int]:
    """The last axis holds a head's keys and values, as the caches in ops/attention/ lay them out."""
    padded_dim = blocks_for(geometry.head_dim) * BLOCK_SIZE
    scale = 2 if dtype == "int16" else 0  # a float32 for each key and value
    return geometry.num_layers, num_blocks, geometry.num_kv_heads, 2 * BLOCK_SIZE * (padded_dim + scale)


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
