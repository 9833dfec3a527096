"""Compiles the Triton kernels to cubins for one model and one architecture. No GPU is needed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import triton

from .assembler import TRITON_TYPES, Compiled, Tiling, compile_fitting
from .errors import GpuError
from .interface import (
    MAX_HEAD_DIM,
    MAX_SPLITS,
    SHARED_MEMORY_BYTES,
    KernelIndex,
    KernelShape,
    attention_kernel_name,
    supports_fp8,
)
from .kernels import attention, cache, sampling

_PARAMETER_TYPES = {
    "*i32": "slots query_starts context_lens block_tables words pairs draws edits masks results ranked token_ids",
    "*fp32": "position_terms sinks partials log_totals logits scratch",
    "i32": "sequences table_width window splits block_words vocab_size token_count first_draw end_draw most_ranked "
    "tokens first_placeholder pool_width writes",
    "i64": "plane_words",
    "fp32": "scale soft_cap rotary_gain",
}
_MIN_DOT_SIZE = 16
# Unfused, so that penalties round as they do on the host.
_SAMPLER_TILINGS = [Tiling({"CHUNK": size}, warps=16, fuses=False) for size in (4096, 2048)]


def write_kernels(
    shape: KernelShape,
    gpu_arch: str,
    folder: Path,
    cache_dtypes: list[str] | None = None,
    others: dict[str, Compiled] | None = None,
    other_shapes: tuple[KernelShape, ...] = (),
) -> None:
    """By default for every type of KV cache that the architecture allows. `others` are stored beside them."""
    if cache_dtypes is None:
        cache_dtypes = [shape.dtype, "fp8"] if supports_fp8(gpu_arch) else [shape.dtype]
    kernels = {**compile_kernels(shape, gpu_arch, cache_dtypes), **(others or {})}
    for number, other in enumerate(other_shapes, 1):
        for name, kernel in compile_attention(other, gpu_arch, cache_dtypes).items():
            kernels[attention_kernel_name(name, number)] = kernel
    folder.mkdir(exist_ok=True)
    for name, kernel in kernels.items():
        (folder / f"{name}.cubin").write_bytes(kernel.cubin)
    records = {name: kernel.record for name, kernel in kernels.items()}
    KernelIndex(gpu_arch, shape, records, other_shapes).write(folder)


def compile_kernels(shape: KernelShape, gpu_arch: str, cache_dtypes: list[str]) -> dict[str, Compiled]:
    def build(function: Any, tilings: list[Tiling]) -> Compiled:
        return compile_fitting(function, _types(shape.dtype, shape.dtype), {}, tilings, gpu_arch)

    return {
        **compile_attention(shape, gpu_arch, cache_dtypes),
        "copy_blocks": build(cache.copy_blocks, [Tiling({"CHUNK": 1024}, warps=4)]),
        "draw_tokens": build(sampling.draw_tokens, _SAMPLER_TILINGS),
        "feed_tokens": build(sampling.feed_tokens, [Tiling({"CHUNK": 256}, warps=4)]),
    }


def compile_attention(shape: KernelShape, gpu_arch: str, cache_dtypes: list[str]) -> dict[str, Compiled]:
    if shape.head_dim > MAX_HEAD_DIM or shape.head_dim % 2:
        raise GpuError(
            f"The GPU kernels take even head sizes up to {MAX_HEAD_DIM}, not {shape.head_dim}. Use --target cpu."
        )
    constants = _constants(shape)

    def build(function: Any, tilings: list[Tiling], cache_dtype: str = shape.dtype) -> Compiled:
        return compile_fitting(function, _types(shape.dtype, cache_dtype), constants, tilings, gpu_arch)

    is_widest = constants["PADDED_DIM"] > 256
    prefill_tilings = (_widest_prefill_tilings if is_widest else _prefill_tilings)(constants, gpu_arch)
    decode_tilings = _decode_tilings(constants)
    merge_constants = {"KEYS": decode_tilings[0].constants["KEYS"], "MAX_SPLITS": MAX_SPLITS}
    merge_tiling = Tiling(merge_constants, warps=8 if is_widest else 4)
    kernels = {"merge_splits": build(attention.merge_splits, [merge_tiling])}
    for dtype in cache_dtypes:
        write_tiling = Tiling({}, warps=8 if is_widest else 2)
        kernels[f"write_cache.{dtype}"] = build(cache.write_cache, [write_tiling], dtype)
        kernels[f"prefill.{dtype}"] = build(attention.prefill, prefill_tilings, dtype)
        kernels[f"decode.{dtype}"] = build(attention.decode, decode_tilings, dtype)
    return kernels


def _types(dtype: str, cache_dtype: str) -> dict[str, str]:
    types = {name: kind for kind, names in _PARAMETER_TYPES.items() for name in names.split()}
    types["qkv"] = types["output"] = "*" + TRITON_TYPES[dtype]
    types["pool"] = "*" + TRITON_TYPES[cache_dtype]
    return types


def _constants(shape: KernelShape) -> dict[str, int]:
    group = shape.num_heads // shape.num_kv_heads
    return {
        "KV_HEADS": shape.num_kv_heads,
        "GROUP": group,
        "PADDED_GROUP": triton.next_power_of_2(group),
        "HEAD_DIM": shape.head_dim,
        "PADDED_DIM": max(_MIN_DOT_SIZE, triton.next_power_of_2(shape.head_dim)),
        "ROTARY_DIM": shape.rotary_dim,
        "BLOCK_SIZE": shape.block_size,
        "ALIBI": shape.alibi,
        "WINDOWED": shape.windowed,
        "SOFT_CAPPED": shape.soft_capped,
        "SINKS": shape.sinks,
        "BIDIRECTIONAL": shape.bidirectional,
    }


def _prefill_tilings(constants: dict[str, int], gpu_arch: str) -> list[Tiling]:
    """Best first. The rows' running sums must fit in registers, and the stages in shared memory."""
    is_wide = constants["PADDED_DIM"] > 128
    rows = max(64 if is_wide else 128, constants["PADDED_GROUP"])
    keys = 32 if is_wide else 64
    warps = 4 if constants["PADDED_DIM"] <= 64 and gpu_arch != "sm90" else 8
    choices = [(keys, 4), (keys, 3), (keys, 2), (keys // 2, 3), (keys // 2, 2), (keys // 2, 1)]
    is_plain = not (constants["ALIBI"] or constants["WINDOWED"] or constants["SOFT_CAPPED"])
    if gpu_arch == "sm90" and constants["PADDED_DIM"] == 128 and is_plain:
        choices.insert(0, (128, 3))  # just fits, and halves the rescaling of the sums
    return [Tiling({"ROWS": rows, "KEYS": size}, warps, stages) for size, stages in choices]


def _widest_prefill_tilings(constants: dict[str, int], gpu_arch: str) -> list[Tiling]:
    """For heads of over 256, where a row of queries, keys or values takes a KiB of shared memory."""
    rows = max(32, constants["PADDED_GROUP"])
    choices = [(32, 2), (16, 2), (16, 1)]
    if SHARED_MEMORY_BYTES[gpu_arch] > 160 << 10:
        choices.insert(0, (32, 3))
    return [Tiling({"ROWS": rows, "KEYS": size}, 8, stages) for size, stages in choices]


def _decode_tilings(constants: dict[str, int]) -> list[Tiling]:
    """They differ only in stages and warps, since `merge_splits` must know the tile's size."""
    rows = max(_MIN_DOT_SIZE, constants["PADDED_GROUP"])
    keys = 32 if constants["PADDED_DIM"] > 128 else 64
    warp_counts = (
        (4, 8) if constants["PADDED_DIM"] > 256 else (4,)
    )  # widened from FP8, such a tile outgrows four
    return [
        Tiling({"ROWS": rows, "KEYS": keys}, warps, stages) for stages in (3, 2, 1) for warps in warp_counts
    ]
