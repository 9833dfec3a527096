"""Draws tokens on the device, as runtime/draws.py defines it. Nothing is sorted: thresholds are searched for."""

import triton
import triton.language as tl

ONE_AS_BITS = tl.constexpr(0x3F800000)
PIVOTS = tl.constexpr(8)


@triton.jit
def _weights(source: tl.tuple, start: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    row, token_count, peak, temperature = source
    ids = start + tl.arange(0, CHUNK)
    logits = tl.load(row + ids, mask=ids < token_count, other=float("-inf"))
    return tl.exp((logits - peak) / temperature)


@triton.jit
def _mass_from(source: tl.tuple, threshold: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    mass = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, source[1], CHUNK):
        weights = _weights(source, start, CHUNK)
        mass += tl.where(weights >= threshold, weights, 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _highest_threshold(
    source: tl.tuple, floor: tl.tensor, wanted: tl.tensor, BY_COUNT: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """The highest threshold, from `floor` up, that keeps the wanted count or mass.

    Weights lie in [0, 1], where floats are ordered as their bits are, so the search ends on an exact weight.
    """
    low = floor.to(tl.int32, bitcast=True)
    high = low * 0 + (ONE_AS_BITS + 1)
    while high - low > 1:
        step = tl.cdiv(high - low, PIVOTS)
        pivots = low + step * tl.arange(0, PIVOTS)
        thresholds = pivots.to(tl.float32, bitcast=True)[:, None]
        kept = tl.zeros((PIVOTS, CHUNK), tl.float32)
        for start in range(0, source[1], CHUNK):
            weights = _weights(source, start, CHUNK)[None, :]
            kept += tl.where(weights >= thresholds, 1.0 if BY_COUNT else weights, 0.0)
        low = tl.max(tl.where((tl.sum(kept, 1) >= wanted) & (pivots < high), pivots, low), 0)
        high = tl.minimum(high, low + step)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _token_at(
    source: tl.tuple, threshold: tl.tensor, wanted_mass: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The last kept token with no more than `wanted_mass` before it. Rounding cannot make that none."""
    token = source[1] * 0
    before = wanted_mass * 0.0
    start = source[1] * 0
    while (start < source[1]) & (before <= wanted_mass):
        weights = _weights(source, start, CHUNK)
        weights = tl.where(weights >= threshold, weights, 0.0)
        ids = start + tl.arange(0, CHUNK)
        first_kept = tl.min(tl.where(weights > 0, ids, source[1]), 0)
        reached = (before + (tl.cumsum(weights, 0) - weights) <= wanted_mass) | (ids == first_kept)
        token = tl.maximum(token, tl.max(tl.where(reached & (weights > 0), ids, 0), 0))
        before += tl.sum(weights, 0)
        start += CHUNK
    return token


@triton.jit
def _best(row: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """The largest logit and its lowest id. NaN counts as infinity."""
    largest = tl.full((CHUNK,), float("-inf"), tl.float32)
    where = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, count, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        logits = tl.load(row + ids, mask=ids < count, other=float("-inf"))
        logits = tl.where(logits == logits, logits, float("inf"))
        where = tl.where(logits > largest, ids, where)
        largest = tl.maximum(largest, logits)
    peak = tl.max(largest, 0)
    return peak, tl.min(tl.where(largest == peak, where, count), 0)


@triton.jit
def draw_tokens(
    logits: tl.tensor,
    draws: tl.tensor,
    results: tl.tensor,
    vocab_size: tl.tensor,
    token_count: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Grid: (draws). A draw is seven 32-bit fields; a result is a token id and its logprob."""
    draw = draws + 7 * tl.program_id(0)
    row = logits + tl.load(draw).to(tl.int64) * vocab_size
    top_k = tl.load(draw + 1)
    temperature = tl.load(draw + 2).to(tl.float32, bitcast=True)
    top_p = tl.load(draw + 3).to(tl.float32, bitcast=True)
    min_p = tl.load(draw + 4).to(tl.float32, bitcast=True)
    uniform = tl.load(draw + 5).to(tl.float32, bitcast=True)
    wants_logprob = tl.load(draw + 6) != 0

    peak, token = _best(row, token_count, CHUNK)
    is_finite = tl.abs(peak) < float("inf")
    zero = min_p * 0.0
    if is_finite & (temperature > 0):
        source = (row, token_count, peak, temperature)
        threshold = zero
        if top_k > 0:
            threshold = _highest_threshold(source, threshold, top_k.to(tl.float32), True, CHUNK)
        if top_p < 1:
            threshold = _highest_threshold(
                source, threshold, top_p * _mass_from(source, threshold, CHUNK), False, CHUNK
            )
        threshold = tl.maximum(threshold, min_p)
        token = _token_at(source, threshold, uniform * _mass_from(source, threshold, CHUNK), CHUNK)

    logprob = zero
    if is_finite & wants_logprob:
        # Over the whole row, padding ids included, as the model defines it.
        whole_peak, _ = _best(row, vocab_size, CHUNK)
        total = _mass_from((row, vocab_size, whole_peak, zero + 1.0), zero, CHUNK)
        logprob = tl.load(row + token) - whole_peak - tl.log(total)
    tl.store(results + 2 * tl.program_id(0), tl.where(is_finite, token, -1))
    tl.store(results + 2 * tl.program_id(0) + 1, logprob.to(tl.int32, bitcast=True))
