"""Checks serve-time options against an engine, and sizes the KV pool from the memory that is left."""

from __future__ import annotations

from ....trt_plugins.interface import supports_fp8
from ...bundle.manifest import EngineInfo, Geometry, Manifest, blocks_for
from ...errors import EngineboxError
from ...options import Capacity, EngineOptions
from ..kv_layout import kv_layout
from .graphs import GraphKeys

_DEFAULT_BATCHED_TOKENS = 2048
# GPU memory left free for what TensorRT and the driver allocate after the pool has been sized.
HEADROOM_BYTES = 512 << 20
# A slot, which is block * 16 + offset, must fit in 32 bits.
_MAX_BLOCKS = 1 << 26
# The sampler has three rows of scratch for each multiprocessor, of which a large GPU has about 128.
_SAMPLER_ROWS = 3 * 128


def batch_limits(manifest: Manifest, engine: EngineInfo, options: EngineOptions) -> Capacity:
    """The capacity with no blocks yet: the pool is sized once the engine is loaded and free memory is known."""
    tokens = options.max_num_batched_tokens or min(_DEFAULT_BATCHED_TOKENS, engine.max_tokens)
    for name, asked, limit in (
        ("--max-num-batched-tokens", tokens, engine.max_tokens),
        ("--max-num-seqs", options.max_num_seqs, engine.max_sequences),
    ):
        if asked > limit:
            raise EngineboxError(f"{name} is {asked}, but the engine takes at most {limit}. Lower it.")
    return Capacity(options.context_length(manifest.geometry), options.max_num_seqs, tokens, num_blocks=0)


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


def token_bytes(geometry: Geometry, dtype: str) -> int:
    """The room that one token's keys and values take, over all layers."""
    layout = kv_layout(geometry)
    element_bytes = 1 if dtype == "fp8" else 2
    return layout.num_layers * 2 * layout.num_kv_heads * layout.head_dim * element_bytes


def forecast_step_bytes(geometry: Geometry, options: EngineOptions, cuda_version: int | None) -> int:
    """Of the logits, the sampler and, if the driver is known, the CUDA graphs."""
    size = 4 * geometry.vocab_size * (options.max_num_seqs + _SAMPLER_ROWS)
    if cuda_version is None or options.enforce_eager:
        return size
    tokens = options.max_num_batched_tokens or _DEFAULT_BATCHED_TOKENS
    capacity = Capacity(geometry.max_positions, options.max_num_seqs, tokens, num_blocks=0)
    return size + GraphKeys(capacity, cuda_version).forecast_bytes(geometry.num_layers)


def pool_blocks(options: EngineOptions, block_bytes: int, used: int, free: int, total: int) -> int:
    """How many blocks fit in the share of the GPU that --gpu-memory-utilization allows.

    `used` is what this engine has taken so far. Other programs' memory does not count against that share.
    """
    if options.kv_cache_tokens is not None:
        blocks = blocks_for(options.kv_cache_tokens)
        if blocks * block_bytes > free - HEADROOM_BYTES or blocks > _MAX_BLOCKS:
            raise EngineboxError(
                f"--kv-cache-tokens {options.kv_cache_tokens} needs {_gib(blocks * block_bytes)}, and the GPU "
                f"has {_gib(free)} free after loading the model. Lower it."
            )
        return blocks

    share = int(total * options.gpu_memory_utilization)
    blocks = (min(share - used, free) - HEADROOM_BYTES) // block_bytes
    if blocks < 1:
        raise EngineboxError(
            f"No GPU memory is left for the KV cache: the model takes {_gib(used)}, --gpu-memory-utilization "
            f"{options.gpu_memory_utilization} allows {_gib(share)}, and {_gib(free)} is free. Raise it, "
            "stop other programs on the GPU, save the CUDA graphs' memory with --enforce-eager, or export with "
            "--quantize."
        )
    return min(blocks, _MAX_BLOCKS)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
