"""Answers draws on the device, as runtime/sampling/host_draws.py defines them.

Nothing is sorted. One pass finds the best score in each of CHUNK lanes (a lane is every CHUNK-th token), which
gives the best tokens and a floor under those that sampling can pick. A second pass lists the tokens above that
floor, and the thresholds are searched for in that list.
"""

import triton
import triton.language as tl

# As in runtime/sampling/draws.py.
SAMPLE = tl.constexpr(0)
CANDIDATES = tl.constexpr(2)
UNSEEN = tl.constexpr(-1)
DRAW_WORDS = tl.constexpr(16)
LOWEST_LOGPROB = tl.constexpr(-9999.0)

ONE_AS_BITS = tl.constexpr(0x3F800000)
PIVOTS = tl.constexpr(8)
LANE_PIECE = tl.constexpr(128)


@triton.jit
def _float_at(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def _log_total(row: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    peaks = tl.full((CHUNK,), -3e38, tl.float32)  # finite, so that no infinity is subtracted from another
    totals = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, count, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        logits = tl.load(row + ids, mask=ids < count, other=float("-inf"))
        new_peaks = tl.maximum(peaks, logits)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(logits - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks, 0)
    return peak + tl.log(tl.sum(totals * tl.exp(peaks - peak), 0))


@triton.jit
def _write_scores(
    scores: tl.tensor,
    source: tl.tuple,
    draw: tl.tensor,
    edits: tl.tensor,
    masks: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    row, token_count, shift, lowest = source
    mask_row = tl.load(draw + 12)
    words = masks + mask_row.to(tl.int64) * tl.cdiv(token_count, 32)
    masked_count = tl.where(mask_row >= 0, token_count, 0)
    for start in range(0, token_count, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        present = ids < token_count
        values = tl.load(row + ids, mask=present) - shift
        bits = tl.load(words + ids // 32, mask=ids < masked_count, other=-1) >> (ids % 32)
        values = tl.where(values < lowest, lowest, values)
        tl.store(scores + ids, tl.where((bits & 1) != 0, values, float("-inf")), mask=present)
    tl.debug_barrier()

    repetition, presence, frequency = _float_at(draw + 7), _float_at(draw + 8), _float_at(draw + 9)
    first_edit, edit_count = tl.load(draw + 10), tl.load(draw + 11)
    for start in range(0, edit_count, CHUNK // 4):
        numbers = start + tl.arange(0, CHUNK // 4)
        in_use = numbers < edit_count
        edit = edits + 3 * (first_edit + numbers)
        score = scores + tl.load(edit, mask=in_use, other=0)
        counts = tl.load(edit + 2, mask=in_use, other=0)
        edited = tl.load(score, mask=in_use) + tl.load(edit + 1, mask=in_use).to(tl.float32, bitcast=True)
        penalty = tl.where(counts == UNSEEN, 1.0, repetition)
        edited = tl.where(edited > 0, tl.div_rn(edited, penalty), edited * penalty)
        edited = tl.where(counts > 0, edited - (presence + frequency * counts.to(tl.float32)), edited)
        # Threads may share an edit, and none may read a score that another has already changed.
        tl.debug_barrier()
        tl.store(score, edited, mask=in_use)
    tl.debug_barrier()


@triton.jit
def _best_by_lane(scores: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """Each lane's largest score, and the lowest id that has it. NaN counts as infinity."""
    largest = tl.full((CHUNK,), float("-inf"), tl.float32)
    best_ids = tl.arange(0, CHUNK)
    for start in range(0, count, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        values = tl.load(scores + ids, mask=ids < count, other=float("-inf"))
        values = tl.where(values == values, values, float("inf"))
        best_ids = tl.where(values > largest, ids, best_ids)
        largest = tl.maximum(largest, values)
    return largest, best_ids


@triton.jit
def _best(values: tl.tensor, ids: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The largest value and its lowest id, which is `count` if there is none."""
    peak = tl.max(values, 0)
    return peak, tl.minimum(tl.min(tl.where(values == peak, ids, count), 0), count)


@triton.jit
def _next_in_lane(
    scores: tl.tensor, count: tl.tensor, score: tl.tensor, token: tl.tensor, CHUNK: tl.constexpr
) -> tl.tuple:
    """The best in `token`'s lane of those that rank after it."""
    largest = tl.full((LANE_PIECE,), float("-inf"), tl.float32)
    best_ids = tl.zeros((LANE_PIECE,), tl.int32) + count
    for start in range(token % CHUNK, count, LANE_PIECE * CHUNK):
        ids = start + tl.arange(0, LANE_PIECE) * CHUNK
        values = tl.load(scores + ids, mask=ids < count, other=float("-inf"))
        is_after = (ids < count) & ((values < score) | ((values == score) & (ids > token)))
        is_better = is_after & ((values > largest) | (best_ids == count))
        largest = tl.where(is_better, values, largest)
        best_ids = tl.where(is_better, ids, best_ids)
    return _best(largest, best_ids, count)


@triton.jit
def _rank(
    ranked: tl.tensor, wanted: tl.tensor, scores: tl.tensor, logprob_source: tl.tuple, CHUNK: tl.constexpr
) -> tl.tensor:
    """Writes the best tokens in order, and returns the first."""
    row, count, total = logprob_source
    largest, best_ids = _best_by_lane(scores, count, CHUNK)
    _, first = _best(largest, best_ids, count)
    for place in range(wanted):
        score, token = _best(largest, best_ids, count)
        logprob = tl.maximum(tl.load(row + token, mask=token < count, other=0.0) - total, LOWEST_LOGPROB)
        tl.store(ranked + 3 * place, token)
        tl.store(ranked + 3 * place + 1, logprob.to(tl.int32, bitcast=True))
        tl.store(ranked + 3 * place + 2, score.to(tl.int32, bitcast=True))
        next_score, next_token = _next_in_lane(scores, count, score, token, CHUNK)
        is_its_lane = tl.arange(0, CHUNK) == token % CHUNK
        largest = tl.where(is_its_lane, next_score, largest)
        best_ids = tl.where(is_its_lane, next_token, best_ids)
    return first


@triton.jit
def _floor(
    lane_weights: tl.tensor, count: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, min_p: tl.tensor
) -> tl.tensor:
    """A weight below which no token can be picked, or change the thresholds."""
    if top_k > 0:
        # If k lanes reach a weight, then k tokens do. The first bits of it are close enough.
        low = top_k * 0
        for bit in range(29, 19, -1):
            higher = low | (1 << bit)
            reaching = tl.sum((lane_weights >= higher.to(tl.float32, bitcast=True)).to(tl.int32), 0)
            low = tl.where(reaching >= top_k, higher, low)
        floor = low.to(tl.float32, bitcast=True) * 0.99
    else:
        # All the tokens below this weigh less than what top-p leaves out.
        floor = tl.maximum(0.99 * (1 - top_p) * tl.sum(lane_weights, 0) / count, min_p)
    return floor


@triton.jit
def _list_from(
    floor: tl.tensor, source: tl.tuple, listed_ids: tl.tensor, listed: tl.tensor, CHUNK: tl.constexpr
) -> tl.tuple:
    """Lists the tokens whose weights reach `floor`, in id order. Returns their number, and the mass of all."""
    scores, count, peak, temperature = source
    length = count * 0
    mass = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, count, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        weights = tl.exp((tl.load(scores + ids, mask=ids < count, other=float("-inf")) - peak) / temperature)
        weights = tl.where(weights > 0, weights, 0.0)
        mass += weights
        is_kept = (weights >= floor) & (weights > 0)
        places = length + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(listed_ids + places, ids.to(tl.float32, bitcast=True), mask=is_kept)
        tl.store(listed + places, weights, mask=is_kept)
        length += tl.sum(is_kept.to(tl.int32), 0)
    tl.debug_barrier()
    return length, tl.sum(mass, 0)


@triton.jit
def _mass_from(listed: tl.tensor, length: tl.tensor, threshold: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    mass = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, length, CHUNK):
        places = start + tl.arange(0, CHUNK)
        weights = tl.load(listed + places, mask=places < length, other=0.0)
        mass += tl.where(weights >= threshold, weights, 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _highest_threshold(
    lists: tl.tuple, floor: tl.tensor, wanted: tl.tensor, BY_COUNT: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """The highest threshold, from `floor` up, that keeps the wanted count or mass.

    Weights lie in [0, 1], where floats are ordered as their bits are. Each round narrows a range of bits to an
    eighth, and leaves only the weights in that range for the next round to read.
    """
    source, length, remaining = lists
    low = floor.to(tl.int32, bitcast=True)
    high = low * 0 + (ONE_AS_BITS + 1)
    above = floor * 0.0
    while (high - low > 1) & (length > 1):
        step = tl.cdiv(high - low, PIVOTS)
        pivots = low + step * tl.arange(0, PIVOTS)
        reaching = tl.zeros((PIVOTS,), tl.float32)
        in_range = length * 0
        for start in range(0, length, CHUNK):
            places = start + tl.arange(0, CHUNK)
            weights = tl.load(source + places, mask=places < length, other=-1.0)
            bits = weights.to(tl.int32, bitcast=True)
            is_kept = (bits >= low) & (bits < high)
            amounts = tl.where(is_kept, 1.0 if BY_COUNT else weights, 0.0)
            reaching += tl.sum(tl.where(bits[None, :] >= pivots[:, None], amounts[None, :], 0.0), 1)
            to = in_range + tl.cumsum(is_kept.to(tl.int32), 0) - 1
            in_range += tl.sum(is_kept.to(tl.int32), 0)
            tl.debug_barrier()  # after the first round, the list shrinks in place
            tl.store(remaining + to, weights, mask=is_kept)
        tl.debug_barrier()
        source, length = remaining, in_range
        low = tl.max(tl.where((above + reaching >= wanted) & (pivots < high), pivots, low), 0)
        high = tl.minimum(high, low + step)
        above += tl.sum(tl.where(pivots == low + step, reaching, 0.0), 0)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _place_at(
    listed: tl.tensor, length: tl.tensor, threshold: tl.tensor, wanted_mass: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """Of the last kept token with no more than `wanted_mass` before it. Rounding cannot make that none."""
    place = length * 0
    before = wanted_mass * 0.0
    start = length * 0
    while (start < length) & (before <= wanted_mass):
        places = start + tl.arange(0, CHUNK)
        weights = tl.load(listed + places, mask=places < length, other=0.0)
        weights = tl.where(weights >= threshold, weights, 0.0)
        first_kept = tl.min(tl.where(weights > 0, places, length), 0)
        reached = (before + (tl.cumsum(weights, 0) - weights) <= wanted_mass) | (places == first_kept)
        place = tl.maximum(place, tl.max(tl.where(reached & (weights > 0), places, 0), 0))
        before += tl.sum(weights, 0)
        start += CHUNK
    return place


@triton.jit
def _sample(
    scores: tl.tensor, count: tl.tensor, draw: tl.tensor, scratch: tl.tuple, CHUNK: tl.constexpr
) -> tl.tensor:
    top_k, temperature = tl.load(draw + 2), _float_at(draw + 3)
    top_p, min_p, uniform = _float_at(draw + 4), _float_at(draw + 5), _float_at(draw + 6)
    largest, best_ids = _best_by_lane(scores, count, CHUNK)
    peak, token = _best(largest, best_ids, count)
    is_finite = tl.abs(peak) < float("inf")
    if is_finite & (temperature > 0):
        remaining, listed_ids, listed = scratch  # `remaining` may hold the scores, which are read first
        floor = _floor(tl.exp((largest - peak) / temperature), count, top_k, top_p, min_p)
        length, mass = _list_from(floor, (scores, count, peak, temperature), listed_ids, listed, CHUNK)
        threshold = floor
        lists = (listed, length, remaining)
        if top_k > 0:
            threshold = _highest_threshold(lists, threshold, top_k.to(tl.float32), True, CHUNK // 2)
            mass = _mass_from(listed, length, threshold, CHUNK)
        if top_p < 1:
            threshold = _highest_threshold(lists, threshold, top_p * mass, False, CHUNK // 2)
        threshold = tl.maximum(threshold, min_p)
        if threshold > 0:
            mass = _mass_from(listed, length, threshold, CHUNK)
        place = _place_at(listed, length, threshold, uniform * mass, CHUNK)
        token = tl.load(listed_ids + place).to(tl.int32, bitcast=True)
    return tl.where(is_finite, token, -1)


@triton.jit
def draw_tokens(
    logits: tl.tensor,
    draws: tl.tensor,
    edits: tl.tensor,
    masks: tl.tensor,
    scratch: tl.tensor,
    results: tl.tensor,
    ranked: tl.tensor,
    first_draw: tl.tensor,
    end_draw: tl.tensor,
    most_ranked: tl.tensor,
    vocab_size: tl.tensor,
    token_count: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Grid: (programs), which take the draws in turn, each with three rows of `scratch`.

    A result is a token id and its logprob.
    """
    own_scores = scratch + tl.program_id(0).to(tl.int64) * 3 * token_count
    for index in range(first_draw + tl.program_id(0), end_draw, tl.num_programs(0)):
        draw = draws + DRAW_WORDS * index
        row = logits + tl.load(draw).to(tl.int64) * vocab_size
        kind, top_count, token = tl.load(draw + 1), tl.load(draw + 14), tl.load(draw + 15)
        total = tl.full((), 0.0, tl.float32)
        if tl.load(draw + 13) != 0:
            # Over the whole row, padding ids included, as the model defines it.
            total = _log_total(row, vocab_size, CHUNK)
        is_finite = tl.abs(total) < float("inf")

        scores = row
        is_beam = kind == CANDIDATES
        if is_beam | (tl.load(draw + 11) > 0) | (tl.load(draw + 12) >= 0):
            shift, lowest = tl.where(is_beam, total, 0.0), tl.where(is_beam, LOWEST_LOGPROB, float("-inf"))
            _write_scores(own_scores, (row, token_count, shift, lowest), draw, edits, masks, CHUNK)
            scores = own_scores
        if is_finite & (top_count > 0):
            ranking = scores if is_beam else row
            to = ranked + 3 * most_ranked * index
            best = _rank(to, top_count, ranking, (row, token_count, total), CHUNK)
            token = tl.where(is_beam, best, token)
        if kind == SAMPLE:
            rows = (own_scores, own_scores + token_count, own_scores + 2 * token_count)
            token = _sample(scores, token_count, draw, rows, CHUNK)

        token = tl.where(is_finite, token, -1)
        logprob = tl.maximum(tl.load(row + token, mask=token >= 0, other=0.0) - total, LOWEST_LOGPROB)
        tl.store(results + 2 * index, token)
        tl.store(
            results + 2 * index + 1,
            tl.where(tl.load(draw + 13) != 0, logprob, 0.0).to(tl.int32, bitcast=True),
        )
        tl.debug_barrier()  # the next draw writes the same scratch


@triton.jit
def feed_tokens(
    token_ids: tl.tensor,
    results: tl.tensor,
    tokens: tl.tensor,
    first_placeholder: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Grid: (pieces of CHUNK tokens). Replaces each placeholder by the token of the draw that it names."""
    places = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    given = tl.load(token_ids + places, mask=places < tokens, other=0)
    is_placeholder = given <= first_placeholder
    drawn = tl.load(results + 2 * (first_placeholder - given), mask=is_placeholder, other=0)
    # A failed draw has no token. Its request is about to end, so any id will do.
    tl.store(token_ids + places, tl.maximum(drawn, 0), mask=is_placeholder)
