"""Kernels that write the KV pool."""

import triton
import triton.language as tl


@triton.jit
def _rotated(
    head: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    ROTARY_DIM: tl.constexpr,
) -> tl.tensor:
    values = tl.load(head + dims, mask=mask, other=0.0).to(tl.float32)
    if ROTARY_DIM > 0:
        in_first_half = dims < ROTARY_DIM // 2
        partners = tl.where(in_first_half, dims + ROTARY_DIM // 2, dims - ROTARY_DIM // 2)
        others = tl.load(head + partners, mask=mask & (dims < ROTARY_DIM), other=0.0).to(tl.float32)
        turned = values * cosines + tl.where(in_first_half, -others, others) * sines
        values = tl.where(dims < ROTARY_DIM, turned, values)
    return values


@triton.jit
def _cache(to: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if to.dtype.element_ty.primitive_bitwidth == 8:
        values = tl.minimum(tl.maximum(values, -448.0), 448.0)  # the range of FP8 e4m3
    tl.store(to, values.to(to.dtype.element_ty), mask=mask)


@triton.jit
def write_cache(
    qkv: tl.tensor,
    output: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    position_terms: tl.tensor,
    rotary_gain: tl.tensor,
    pool_width: tl.tensor,
    writes: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Grid: (tokens, KV heads). Leaves rotated queries in `output`, and caches a key and a value if `writes` is 1."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    in_head = dims < HEAD_DIM
    cosines = tl.zeros((1, PADDED_DIM), tl.float32)
    sines = tl.zeros((1, PADDED_DIM), tl.float32)
    if ROTARY_DIM > 0:
        angles = tl.load(position_terms + token * (ROTARY_DIM // 2) + dims % (ROTARY_DIM // 2))
        cosines = tl.cos(angles) * rotary_gain
        sines = tl.sin(angles) * rotary_gain

    row = qkv + token * (GROUP + 2 * writes) * KV_HEADS * HEAD_DIM
    members = tl.arange(0, PADDED_GROUP)[:, None]
    heads = (kv_head * GROUP + members) * HEAD_DIM
    in_group = in_head & (members < GROUP)
    queries = _rotated(row + heads, dims, in_group, cosines, sines, ROTARY_DIM)
    to = output + token * GROUP * KV_HEADS * HEAD_DIM + heads + dims
    tl.store(to, queries.to(output.dtype.element_ty), mask=in_group)

    slot = tl.load(slots + token).to(tl.int64)
    if (slot >= 0) & (writes == 1):  # a padding row has none
        key_head = row + (GROUP * KV_HEADS + kv_head) * HEAD_DIM
        key = _rotated(key_head, dims, in_head, cosines, sines, ROTARY_DIM)
        value = tl.load(key_head + KV_HEADS * HEAD_DIM + dims, mask=in_head, other=0.0).to(tl.float32)
        head_start = (slot // BLOCK_SIZE * pool_width + kv_head * HEAD_DIM) * (2 * BLOCK_SIZE)
        cached_key = pool + head_start + slot % BLOCK_SIZE * HEAD_DIM + dims
        _cache(cached_key, key, in_head)
        _cache(cached_key + BLOCK_SIZE * HEAD_DIM, value, in_head)


@triton.jit
def copy_blocks(
    words: tl.tensor, pairs: tl.tensor, plane_words: tl.tensor, block_words: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Grid: (copies, planes)."""
    plane = words + tl.program_id(1).to(tl.int64) * plane_words
    source = plane + tl.load(pairs + 2 * tl.program_id(0)).to(tl.int64) * block_words
    destination = plane + tl.load(pairs + 2 * tl.program_id(0) + 1).to(tl.int64) * block_words
    for start in range(0, block_words, CHUNK):
        at = start + tl.arange(0, CHUNK)
        tl.store(destination + at, tl.load(source + at, mask=at < block_words), mask=at < block_words)
