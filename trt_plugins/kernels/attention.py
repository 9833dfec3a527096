"""Attention over the paged pool, with an online softmax in base 2.

A program's rows are the query heads that share one KV head, so each key is read once for all of them.
Queries are read from `output`, where `write_cache` left them, and replaced there by the results.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row with nothing to see yet subtracts no infinity from another.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def _blocks_of_tile(
    table: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """The block of each position. A tile starts on a block's edge."""
    tl.static_assert(KEYS % BLOCK_SIZE == 0)
    entries = first // BLOCK_SIZE + tl.arange(0, KEYS) // BLOCK_SIZE
    return tl.load(table + entries, mask=entries * BLOCK_SIZE < end, other=0)


@triton.jit
def _fold_keys(
    state: tl.tuple,
    rows: tl.tuple,
    cache: tl.tuple,
    scoring: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    ALIBI: tl.constexpr,
    WINDOWED: tl.constexpr,
    SOFT_CAPPED: tl.constexpr,
    ALL_EARLIER: tl.constexpr,
) -> tl.tuple:
    """Fold positions [start, end) into the softmax. ALL_EARLIER: whole tiles, none after any row."""
    weighted, total, peak = state
    queries, positions, slopes = rows
    head_pool, pool_width, table = cache
    scale, soft_cap, window = scoring
    dims = tl.arange(0, queries.shape[1])[None, :]

    # The table is read a tile ahead. If a tile's addresses came from a load in the same turn of the loop,
    # Triton would wait for every copy in flight to get them, and no copy would overlap the arithmetic.
    blocks = _blocks_of_tile(table, start, end, BLOCK_SIZE, KEYS)
    for first in range(start, end, KEYS):
        at = first + tl.arange(0, KEYS)
        present = tl.full((KEYS,), True, tl.int1) if ALL_EARLIER else at < end
        # Multiplied by the constant last, so that Triton knows that rows are aligned.
        block_starts = blocks.to(tl.int64) * pool_width * (2 * BLOCK_SIZE)
        row_starts = block_starts + tl.arange(0, KEYS) % BLOCK_SIZE * HEAD_DIM
        key_rows = head_pool + row_starts[:, None] + dims
        blocks = _blocks_of_tile(table, first + KEYS, end, BLOCK_SIZE, KEYS)
        # Masked when loading, not only when scoring: unused slots may hold NaN.
        readable = present[:, None] & (dims < HEAD_DIM)
        keys = tl.load(key_rows, mask=readable, other=0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys))

        # Scores stay unscaled until the exponent, where scaling and subtracting are one instruction.
        if SOFT_CAPPED:
            tanh = 2.0 * tl.sigmoid(scores * (2.0 * scale / soft_cap)) - 1.0
            scores = tanh * (soft_cap / scale)
        distances = positions[:, None] - at[None, :]
        if ALIBI:
            scores -= (slopes / scale)[:, None] * distances.to(tl.float32)
        if not ALL_EARLIER:
            scores = tl.where((distances >= 0) & present[None, :], scores, float("-inf"))
        if WINDOWED:
            scores = tl.where(distances < window, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
        weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
        fading = tl.exp2(peak - new_peak)
        values = tl.load(key_rows + BLOCK_SIZE * HEAD_DIM, mask=readable, other=0.0).to(queries.dtype)
        weighted = tl.dot(weights.to(queries.dtype), values, weighted * fading[:, None])
        total = total * fading + tl.sum(weights, 1)
        peak = new_peak
    return weighted, total, peak


@triton.jit
def _first_state(
    sinks: tl.tensor, heads: tl.tensor, has_sink: tl.tensor, PADDED_DIM: tl.constexpr, SINKS: tl.constexpr
) -> tl.tuple:
    """A sink is a first score, which has no value: it only adds to the total."""
    weighted = tl.zeros((heads.shape[0], PADDED_DIM), tl.float32)
    total = tl.zeros(heads.shape, tl.float32)
    peak = tl.full(heads.shape, LOWEST, tl.float32)
    if SINKS:
        total = tl.where(has_sink, 1.0, total)
        peak = tl.maximum(tl.load(sinks + heads, mask=has_sink, other=LOWEST) * LOG2_E, peak)
    return weighted, total, peak


@triton.jit
def _slopes(position_terms: tl.tensor, heads: tl.tensor, in_use: tl.tensor, ALIBI: tl.constexpr) -> tl.tensor:
    return (
        tl.load(position_terms + heads, mask=in_use, other=0.0)
        if ALIBI
        else tl.zeros(heads.shape, tl.float32)
    )


@triton.jit
def _owner_of_tile(
    tile: tl.tensor, query_starts: tl.tensor, sequences: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """Sequence s owns the tiles from query_starts[s] // TOKENS + s on, which leaves room for its ragged end."""
    low = sequences * 0
    high = sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_at_or_before = tl.load(query_starts + middle) // TOKENS + middle <= tile
        low = tl.where(is_at_or_before, middle, low)
        high = tl.where(is_at_or_before, high, middle)
    return low


@triton.jit
def _rows_of_tile(
    output: tl.tensor,
    query_start: tl.tensor,
    skipped: tl.tensor,
    heads: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tuple:
    """The addresses of a tile's queries, and which are real.

    The loads are volatile so that each call works them out afresh. Kept across the loops, they would spill.
    """
    first_query = tl.load(query_start, volatile=True) + skipped
    token_count = tl.minimum(heads.shape[0] // GROUP, tl.load(query_start + 1, volatile=True) - first_query)
    tokens = tl.arange(0, heads.shape[0]) // GROUP
    dims = tl.arange(0, PADDED_DIM)[None, :]
    row_starts = ((first_query + tokens).to(tl.int64) * GROUP * KV_HEADS + heads) * HEAD_DIM
    return output + row_starts[:, None] + dims, (tokens < token_count)[:, None] & (dims < HEAD_DIM)


@triton.jit
def prefill(
    output: tl.tensor,
    pool: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    block_tables: tl.tensor,
    position_terms: tl.tensor,
    sinks: tl.tensor,
    sequences: tl.tensor,
    table_width: tl.tensor,
    pool_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ALIBI: tl.constexpr,
    WINDOWED: tl.constexpr,
    SOFT_CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
) -> None:
    """Grid: (tiles * KV heads). Serves the sequences that have several queries."""
    TOKENS: tl.constexpr = ROWS // GROUP
    HEAD_STRIDE: tl.constexpr = 2 * BLOCK_SIZE * HEAD_DIM
    # Last tile first: it has the most keys, and the short ones then fill the gaps.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = program // KV_HEADS
    kv_head = program % KV_HEADS
    sequence = _owner_of_tile(tile, query_starts, sequences, TOKENS)
    first_query = tl.load(query_starts + sequence)
    query_count = tl.load(query_starts + sequence + 1) - first_query
    skipped = (tile - first_query // TOKENS - sequence) * TOKENS
    if (query_count == 1) | (skipped >= query_count):
        return

    row_numbers = tl.arange(0, ROWS)
    tokens = row_numbers // GROUP
    token_count = tl.minimum(TOKENS, query_count - skipped)
    in_use = tokens < token_count
    heads = kv_head * GROUP + row_numbers % GROUP
    query_start = query_starts + sequence
    here, mask = _rows_of_tile(output, query_start, skipped, heads, KV_HEADS, GROUP, HEAD_DIM, PADDED_DIM)

    first_position = tl.load(context_lens + sequence) - query_count + skipped
    if BIDIRECTIONAL:  # every row stands where the last token does, which sees all the others
        first_position = tl.load(context_lens + sequence) - 1
        token_count = tl.minimum(token_count, 1)
    positions = first_position + tl.minimum(tokens, token_count - 1)
    rows = (tl.load(here, mask=mask, other=0.0), positions, _slopes(position_terms, heads, in_use, ALIBI))
    cache = (pool + kv_head * HEAD_STRIDE, pool_width, block_tables + sequence.to(tl.int64) * table_width)
    scoring = (scale, soft_cap, window)
    # Blocks before the window may have been given back.
    start = tl.maximum(first_position - window + 1, 0) // BLOCK_SIZE * BLOCK_SIZE
    diagonal = start + (first_position - start) // KEYS * KEYS

    state = _first_state(sinks, heads, in_use, PADDED_DIM, SINKS)
    # Tiles before the diagonal need no causal mask, so they get a loop of their own.
    for part in tl.static_range(2):
        state = _fold_keys(
            state,
            rows,
            cache,
            scoring,
            start if part == 0 else diagonal,
            diagonal if part == 0 else first_position + token_count,
            HEAD_DIM,
            BLOCK_SIZE,
            KEYS,
            ALIBI,
            WINDOWED,
            SOFT_CAPPED,
            part == 0,
        )
    weighted, total, _ = state
    here, mask = _rows_of_tile(output, query_start, skipped, heads, KV_HEADS, GROUP, HEAD_DIM, PADDED_DIM)
    tl.store(here, (weighted / total[:, None]).to(output.dtype.element_ty), mask=mask)


@triton.jit
def decode(
    output: tl.tensor,
    pool: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    block_tables: tl.tensor,
    position_terms: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.tensor,
    table_width: tl.tensor,
    pool_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ALIBI: tl.constexpr,
    WINDOWED: tl.constexpr,
    SOFT_CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
) -> None:
    """Grid: (KV heads, splits, sequences). Serves the sequences that have one query.

    Each split takes a stretch of the context, so that a small batch still fills the GPU.
    """
    HEAD_STRIDE: tl.constexpr = 2 * BLOCK_SIZE * HEAD_DIM
    kv_head = tl.program_id(0)
    split = tl.program_id(1)
    sequence = tl.program_id(2).to(tl.int64)
    token = tl.load(query_starts + sequence)
    length = tl.load(context_lens + sequence)
    first_key, stretch = _stretches(length, window, splits, BLOCK_SIZE, KEYS)
    start = first_key + split * stretch
    if (tl.load(query_starts + sequence + 1) - token != 1) | (start >= length):
        return

    members = tl.arange(0, ROWS)
    in_use = members < GROUP
    heads = kv_head * GROUP + members
    dims = tl.arange(0, PADDED_DIM)[None, :]
    here = output + ((token.to(tl.int64) * GROUP * KV_HEADS + heads) * HEAD_DIM)[:, None] + dims
    mask = in_use[:, None] & (dims < HEAD_DIM)
    positions = tl.zeros((ROWS,), tl.int32) + (length - 1)
    has_sink = members < tl.where(split == 0, GROUP, 0)  # only one split counts it

    weighted, total, peak = _fold_keys(
        _first_state(sinks, heads, has_sink, PADDED_DIM, SINKS),
        (tl.load(here, mask=mask, other=0.0), positions, _slopes(position_terms, heads, in_use, ALIBI)),
        (pool + kv_head * HEAD_STRIDE, pool_width, block_tables + sequence * table_width),
        (scale, soft_cap, window),
        start,
        tl.minimum(start + stretch, length),
        HEAD_DIM,
        BLOCK_SIZE,
        KEYS,
        ALIBI,
        WINDOWED,
        SOFT_CAPPED,
        False,
    )
    result = weighted / total[:, None]
    if splits == 1:
        tl.store(here, result.to(output.dtype.element_ty), mask=mask)
    else:
        partial_rows = (sequence * GROUP * KV_HEADS + heads) * splits + split
        tl.store(partials + partial_rows[:, None] * HEAD_DIM + dims, result, mask=mask)
        tl.store(log_totals + partial_rows, peak + tl.log2(total), mask=in_use)


@triton.jit
def _stretches(
    length: tl.tensor, window: tl.tensor, splits: tl.tensor, BLOCK_SIZE: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """Where the first split starts, and how many positions each takes."""
    first_key = tl.maximum(length - window, 0) // BLOCK_SIZE * BLOCK_SIZE
    return first_key, tl.maximum(tl.cdiv(length - first_key, splits * KEYS), 1) * KEYS


@triton.jit
def merge_splits(
    output: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Grid: (sequences, heads). KEYS is that of `decode`, which tells which splits had any work."""
    sequence = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    token = tl.load(query_starts + sequence)
    length = tl.load(context_lens + sequence)
    if (tl.load(query_starts + sequence + 1) - token != 1) | (length == 0):
        return

    first_key, stretch = _stretches(length, window, splits, BLOCK_SIZE, KEYS)
    numbers = tl.arange(0, MAX_SPLITS)
    in_use = numbers < tl.cdiv(length - first_key, stretch)
    partial_rows = (sequence * tl.num_programs(1) + head) * splits + numbers
    logs = tl.load(log_totals + partial_rows, mask=in_use, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    dims = tl.arange(0, PADDED_DIM)
    readable = in_use[:, None] & (dims < HEAD_DIM)[None, :]
    results = tl.load(partials + partial_rows[:, None] * HEAD_DIM + dims[None, :], mask=readable, other=0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    to = output + (token.to(tl.int64) * tl.num_programs(1) + head) * HEAD_DIM + dims
    tl.store(to, merged.to(output.dtype.element_ty), mask=dims < HEAD_DIM)
