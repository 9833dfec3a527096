"""Kernels of the gated delta net. trt_plugins/delta_net.py says in which order they run.

A row of `projected` holds a token's queries, keys, values, output gates, write strengths and time steps. A row of
`mixed` holds the first three after the convolution. A state slot holds a [value, key] matrix for each value head,
and then the convolution's last inputs, oldest first.
"""

import triton
import triton.language as tl

from .attention import _owner_of_tile

_UNIT_EPSILON = tl.constexpr(1e-6)


@triton.jit
def _sequence(sequence: tl.tensor, query_starts: tl.tensor, state_slots: tl.tensor) -> tl.tuple:
    """Its first token, its number of tokens, and the slots that it reads and writes."""
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    slots = state_slots + 2 * sequence
    return first.to(tl.int64), count, tl.load(slots).to(tl.int64), tl.load(slots + 1).to(tl.int64)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def _gates(strengths: tl.tensor, mask: tl.tensor, decay: tl.tensor, VALUE_HEADS: tl.constexpr) -> tl.tuple:
    """How strongly tokens write, and the logarithm of their decay. Both are 0 where `mask` is not set."""
    strength = 1 / (1 + tl.exp(-tl.load(strengths, mask=mask, other=0.0).to(tl.float32)))
    step = tl.load(strengths + VALUE_HEADS, mask=mask, other=0.0).to(tl.float32) + tl.load(
        decay + VALUE_HEADS
    )
    small = tl.exp(-tl.abs(step))
    # Heads with a long memory have tiny steps, most of whose bits 1 + small would lose.
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    log_decay = -tl.load(decay) * (tl.maximum(step, 0.0) + log1p)
    return tl.where(mask, strength, 0.0), tl.where(mask, log_decay, 0.0)


@triton.jit
def _window(
    inputs: tl.tuple,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """The convolution's inputs just before token `end` of this step. Those of earlier steps are in the state."""
    first_row, tail, mask, has_state = inputs
    window: tl.tuple = ()
    for place in tl.static_range(TAPS - 1):
        token = (end + place - (TAPS - 1)).to(tl.int64)
        new = tl.load(first_row + token * WIDTH, mask=mask & (token >= 0), other=0.0)
        old = tl.load(tail + (end + place) * CHANNELS, mask=mask & has_state & (token < 0), other=0.0)
        window = window + (new.to(tl.float32) + old,)  # noqa: RUF005 (Triton cannot unpack)
    return window


@triton.jit
def convolve(
    projected: tl.tensor,
    mixed: tl.tensor,
    convolution: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    state_slots: tl.tensor,
    sequences: tl.tensor,
    has_prompts: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TAIL_START: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Grid: (tiles of tokens, tiles of channels). The channels are taken in rows as long as a key."""
    sequence = tl.program_id(0)
    skipped = sequence * 0
    if has_prompts != 0:
        sequence = _owner_of_tile(tl.program_id(0), query_starts, sequences, TOKENS)
        skipped = (tl.program_id(0) - tl.load(query_starts + sequence) // TOKENS - sequence) * TOKENS
    first, count, source, destination = _sequence(sequence, query_starts, state_slots)
    keeps_tail = (skipped == 0) & (destination >= 0)
    if (skipped >= count) & ~keeps_tail:
        return

    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, PADDED_KEY_DIM)[None, :]
    channels = rows * KEY_DIM + dims
    mask = (dims < KEY_DIM) & (channels < CHANNELS)
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weight = tl.load(convolution + tap * CHANNELS + channels, mask=mask, other=0.0)
        weights = weights + (weight,)  # noqa: RUF005
    tails = states + TAIL_START + channels
    inputs = (projected + first * WIDTH + channels, tails + source * STATE_SIZE, mask, source >= 0)

    window = _window(inputs, skipped, WIDTH, CHANNELS, TAPS)
    for token in range(skipped, tl.minimum(skipped + TOKENS, count)):
        newest = tl.load(projected + (first + token) * WIDTH + channels, mask=mask, other=0.0).to(tl.float32)
        total = newest * weights[TAPS - 1]
        for tap in tl.static_range(TAPS - 1):
            total += window[tap] * weights[tap]
        window = (window + (newest,))[1:]  # noqa: RUF005
        total = _silu(total)
        to_unit = tl.rsqrt(tl.sum(total * total, axis=1, keep_dims=True) + _UNIT_EPSILON)
        total *= tl.where(rows < 2 * KEY_HEADS, to_unit, 1.0)
        tl.store(mixed + (first + token) * CHANNELS + channels, total.to(mixed.dtype.element_ty), mask=mask)

    # Only a sequence's first tile reads the old tail, so only that one may write over it.
    if keeps_tail:
        tail = _window(inputs, count, WIDTH, CHANNELS, TAPS)
        tl.debug_barrier()
        for place in tl.static_range(TAPS - 1):
            tl.store(tails + destination * STATE_SIZE + place * CHANNELS, tail[place], mask=mask)


@triton.jit
def recur(
    projected: tl.tensor,
    mixed: tl.tensor,
    output: tl.tensor,
    decay: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    state_slots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    FEW_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Grid: (tiles of a state's rows, value heads, sequences). Serves the sequences with few tokens, one by one."""
    first, count, source, destination = _sequence(tl.program_id(2), query_starts, state_slots)
    if (count > FEW_TOKENS) | ((count == 0) & (destination < 0)):
        return

    head = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED_KEY_DIM)
    in_value, in_key = rows < VALUE_DIM, dims < KEY_DIM
    values = head * VALUE_DIM + rows
    tile, in_tile = states + values[:, None] * KEY_DIM + dims[None, :], in_value[:, None] & in_key[None, :]
    state = tl.load(tile + source * STATE_SIZE, mask=in_tile & (source >= 0), other=0.0)

    queries = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + dims
    for place in range(count):
        token = first + place
        row = mixed + token * CHANNELS
        query = tl.load(row + queries, mask=in_key, other=0.0).to(tl.float32)[None, :]
        key = tl.load(row + KEY_HEADS * KEY_DIM + queries, mask=in_key, other=0.0).to(tl.float32)[None, :]
        value = tl.load(row + 2 * KEY_HEADS * KEY_DIM + values, mask=in_value, other=0.0).to(tl.float32)
        strengths = projected + token * WIDTH + WIDTH - 2 * VALUE_HEADS + head
        strength, log_decay = _gates(strengths, count > 0, decay + head, VALUE_HEADS)
        state *= tl.exp(log_decay)
        state += ((value - tl.sum(state * key, axis=1)) * strength)[:, None] * key
        result = tl.sum(state * query, axis=1).to(output.dtype.element_ty)
        tl.store(output + token * VALUE_HEADS * VALUE_DIM + values, result, mask=in_value)
    tl.store(tile + destination * STATE_SIZE, state, mask=in_tile & (destination >= 0))


@triton.jit
def _inverse_of_unit_lower(lower: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Of the identity plus `lower`, by joining the inverses of ever larger blocks along the diagonal.

    No entry of these inverses exceeds 1, so float16 holds them, whatever the model's type.
    """
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = rows ^ columns  # its highest bit is the size of the two blocks that an entry joins
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(tl.float16)
    narrow = lower.to(tl.float16)
    size = 2
    while size < CHUNK:
        joining = tl.where((apart >= size) & (apart < 2 * size), narrow, tl.zeros_like(narrow))
        inverse -= tl.dot(tl.dot(inverse, joining).to(tl.float16), inverse).to(tl.float16)
        size *= 2
    return inverse.to(tl.float32)


@triton.jit
def solve_chunks(
    projected: tl.tensor,
    mixed: tl.tensor,
    decay: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    log_decays: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    FEW_TOKENS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Grid: (chunks, value heads). Works out what does not depend on the state, for all chunks at once.

    A token writes the error of its value, and that error depends on what the chunk's earlier tokens wrote.
    `solutions` turns the errors against the state before the chunk into what is written. `scores` says how much of
    each write each query reads. `log_decays` counts from the start of the chunk.
    """
    sequence = _owner_of_tile(tl.program_id(0), query_starts, sequences, CHUNK)
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    skipped = (tl.program_id(0) - first // CHUNK - sequence) * CHUNK
    if (count <= FEW_TOKENS) | (skipped >= count):
        return

    head = tl.program_id(1)
    places = tl.arange(0, CHUNK)
    tokens = (first + skipped).to(tl.int64) + places
    is_real = skipped + places < count
    strengths = projected + tokens * WIDTH + WIDTH - 2 * VALUE_HEADS + head
    strength, log_decay = _gates(strengths, is_real, decay + head, VALUE_HEADS)
    log_decay = tl.cumsum(log_decay, axis=0)
    tl.store(log_decays + tokens * VALUE_HEADS + head, log_decay, mask=is_real)

    dims = tl.arange(0, PADDED_KEY_DIM)[None, :]
    at = mixed + tokens[:, None] * CHANNELS + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + dims
    mask = is_real[:, None] & (dims < KEY_DIM)
    queries = tl.load(at, mask=mask, other=0.0)
    keys = tl.load(at + KEY_HEADS * KEY_DIM, mask=mask, other=0.0)
    later = places[:, None] - places[None, :]
    decays = tl.where(later >= 0, tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0)), 0.0)

    square = (tokens[:, None] * VALUE_HEADS + head) * CHUNK + places[None, :]
    read = tl.dot(queries, tl.trans(keys)) * decays
    tl.store(scores + square, read.to(scores.dtype.element_ty), mask=is_real[:, None])
    overlaps = tl.where(later > 0, tl.dot(keys, tl.trans(keys)) * decays * strength[:, None], 0.0)
    solution = _inverse_of_unit_lower(overlaps, CHUNK) * strength[None, :]
    tl.store(solutions + square, solution.to(solutions.dtype.element_ty), mask=is_real[:, None])


@triton.jit
def recur_by_chunks(
    mixed: tl.tensor,
    output: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    log_decays: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    state_slots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    FEW_TOKENS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Grid: as `recur`'s. Serves the other sequences, a chunk at a time, on the tensor cores.

    Tokens are columns here, so that each product's result is the next one's left operand, and stays in registers.
    """
    first, count, source, destination = _sequence(tl.program_id(2), query_starts, state_slots)
    if count <= FEW_TOKENS:
        return

    head = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, PADDED_KEY_DIM)[None, :]
    in_value, in_key = rows < VALUE_DIM, dims < KEY_DIM
    values = head * VALUE_DIM + rows
    tile = values * KEY_DIM + dims
    state = tl.load(states + source * STATE_SIZE + tile, mask=in_value & in_key & (source >= 0), other=0.0)

    narrow = mixed.dtype.element_ty
    places = tl.arange(0, CHUNK)
    in_chunk = places[:, None] * CHANNELS + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + dims
    square = places[:, None] * VALUE_HEADS * CHUNK + places[None, :]
    for skipped in range(0, count, CHUNK):
        token = first + skipped
        is_real = places < count - skipped
        chunk, by_head = mixed + token * CHANNELS, token * VALUE_HEADS + head
        log_decay = tl.load(log_decays + by_head + places * VALUE_HEADS, mask=is_real, other=0.0)[None, :]
        last_log_decay = tl.load(
            log_decays + by_head + (tl.minimum(count - skipped, CHUNK) - 1) * VALUE_HEADS
        )
        before = state.to(narrow)

        keys = tl.load(chunk + KEY_HEADS * KEY_DIM + in_chunk, mask=is_real[:, None] & in_key, other=0.0)
        in_use = in_value & is_real[None, :]
        wanted = tl.load(
            chunk + 2 * KEY_HEADS * KEY_DIM + places[None, :] * CHANNELS + values, mask=in_use, other=0.0
        )
        errors = wanted.to(tl.float32) - tl.dot(before, tl.trans(keys)) * tl.exp(log_decay)
        solution = tl.load(solutions + by_head * CHUNK + square, mask=is_real[:, None], other=0.0)
        writes = tl.dot(errors.to(narrow), tl.trans(solution))

        queries = tl.load(chunk + in_chunk, mask=is_real[:, None] & in_key, other=0.0)
        read = tl.load(scores + by_head * CHUNK + square, mask=is_real[:, None], other=0.0)
        results = tl.dot(before, tl.trans(queries)) * tl.exp(log_decay)
        results = tl.dot(writes.to(narrow), tl.trans(read), results)
        to = output + token * VALUE_HEADS * VALUE_DIM + places[None, :] * VALUE_HEADS * VALUE_DIM + values
        tl.store(to, results.to(narrow), mask=in_use)

        lasting = writes * tl.exp(last_log_decay - log_decay)
        state = tl.dot(lasting.to(narrow), keys, state * tl.exp(last_log_decay))
    tl.store(states + destination * STATE_SIZE + tile, state, mask=in_value & in_key & (destination >= 0))


@triton.jit
def gate_heads(
    projected: tl.tensor,
    output: tl.tensor,
    norm: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    query_scale: tl.tensor,
    epsilon: tl.tensor,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Grid: (tokens, tiles of value heads). Normalises and gates `output` in place. Padding tokens get zeros.

    The queries' scale is applied only here, so that small results do not underflow float16 on their way.
    """
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    mask = (heads < VALUE_HEADS) & (dims < VALUE_DIM)
    is_real = mask & (token < tl.load(query_starts + sequences))
    at = output + (token * VALUE_HEADS + heads) * VALUE_DIM + dims
    results = tl.load(at, mask=is_real, other=0.0).to(tl.float32) * query_scale
    gates = tl.load(projected + token * WIDTH + CHANNELS + heads * VALUE_DIM + dims, mask=is_real, other=0.0)
    results *= tl.rsqrt(tl.sum(results * results, axis=1, keep_dims=True) / VALUE_DIM + epsilon)
    results *= tl.load(norm + dims, mask=dims < VALUE_DIM, other=0.0) * _silu(gates.to(tl.float32))
    tl.store(at, results.to(output.dtype.element_ty), mask=mask)
