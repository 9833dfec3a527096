"""A mixture of experts. A *pair* is a token with one of its experts, and is numbered token * top_k + choice.

Sizes come in sixteens, which tells the compiler that rows are aligned. expert_weights.py describes the weights.
"""

import triton
import triton.language as tl

from .unpacking import tile_product

_GATE_RUN = tl.constexpr(8)
# Programs that run together cover this many tiles of rows, so that they find both operands in the L2 cache.
_BAND_TILES = tl.constexpr(8)
_LOADS_IN_FLIGHT = tl.constexpr(8)
# Every sigmoid is 0 or 1 by then, and further out the polynomial for GELU would turn back.
_LARGEST_SQUARE = tl.constexpr(50.0)


@triton.jit
def sort_pairs(
    expert_ids: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    tile_rows: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """One program for each expert lists its pairs in `order`, and cuts them into tiles.

    A tile is three numbers: its expert, where its pairs start in `order`, and where the expert's end.
    """
    expert = tl.program_id(0)
    earlier = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, pairs, CHUNK):
        numbers = first + tl.arange(0, CHUNK)
        is_earlier = (_experts_of(expert_ids, numbers, pairs, experts) < expert) & (numbers < pairs)
        earlier += is_earlier.to(tl.int32)
    start = tl.sum(earlier)

    end = start
    for first in range(0, pairs, CHUNK):
        numbers = first + tl.arange(0, CHUNK)
        is_own = (_experts_of(expert_ids, numbers, pairs, experts) == expert) & (numbers < pairs)
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32)) - 1, numbers, is_own)
        end += tl.sum(is_own.to(tl.int32))

    # Either bound leaves room for the earlier experts' tiles, so no program needs the others' counts.
    first_tile = tl.minimum(start, start // tile_rows + expert)
    end_tile = tl.minimum(end, end // tile_rows + expert + 1)
    for first in range(first_tile, end_tile, CHUNK):
        own = first + tl.arange(0, CHUNK)
        tl.store(tiles + 3 * own, expert, own < end_tile)
        tl.store(tiles + 3 * own + 1, start + (own - first_tile) * tile_rows, own < end_tile)
        tl.store(tiles + 3 * own + 2, end, own < end_tile)


@triton.jit
def gather_inputs(
    x: tl.tensor,
    expert_ids: tl.tensor,
    sources: tl.tensor,
    output: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    hidden_size: tl.tensor,
    input_sixteens: tl.tensor,
    record_sixteens: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Each pair's row of activations, in the order in which its expert stores its inputs."""
    pair, inputs = tl.program_id(0).to(tl.int64), 16 * input_sixteens
    record = _experts_of(expert_ids, pair, pairs, experts).to(tl.int64) * record_sixteens * 4
    places = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    columns = tl.load(sources + record + places, places < inputs, -1)
    values = tl.load(x + pair // top_k * hidden_size + columns, columns >= 0, 0.0)
    tl.store(output + pair * inputs + places, values, places < inputs)


@triton.jit
def expert_product(
    x: tl.tensor,
    expert_ids: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    tile_count: tl.tensor,
    is_sorted: tl.tensor,
    pairs_per_row: tl.tensor,
    record_sixteens: tl.tensor,
    output_sixteens: tl.tensor,
    input_sixteens: tl.tensor,
    group_size: tl.tensor,
    split_chunks: tl.tensor,
    is_gated: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    gamma: tl.tensor,
    limit: tl.tensor,
    up_shift: tl.tensor,
    IS_PACKED: tl.constexpr,
    CODE: tl.constexpr,
    PLANES: tl.constexpr,
    PLANE_INPUTS: tl.constexpr,
    PLANES_PER_SCALE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile of one expert's pairs times some columns of its matrix, which is gate and up, or down.

    The output has a row for each pair. Several splits of the inputs go to `partials`, still ungated.
    """
    outputs, inputs = 16 * output_sixteens, 16 * input_sixteens
    band_programs = _BAND_TILES * tl.cdiv(outputs, COLUMNS)
    first_tile = tl.program_id(0) // band_programs * _BAND_TILES
    in_band = tl.program_id(0) % band_programs
    band_tiles = tl.minimum(tile_count - first_tile, _BAND_TILES)
    tile, column_tile = first_tile + in_band % band_tiles, in_band // band_tiles

    if is_sorted != 0:
        expert = tl.load(tiles + 3 * tile)
        start = tl.load(tiles + 3 * tile + 1)
        end = tl.load(tiles + 3 * tile + 2)
    else:
        expert = _experts_of(expert_ids, tile, pairs, experts)
        start = tile
        end = tile + 1
    if start >= end:
        return
    places = start + tl.arange(0, ROWS)
    is_row = places < end
    x_rows = x + _pairs_at(order, places, is_row, is_sorted) // pairs_per_row * tl.cast(inputs, tl.int64)

    record = expert.to(tl.int64) * record_sixteens * 4  # in words
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < outputs
    split, splits = tl.program_id(1), tl.num_programs(1)
    first_chunk = split * split_chunks
    end_chunk = tl.minimum(first_chunk + split_chunks, tl.cdiv(inputs, PLANES * PLANE_INPUTS))
    if IS_PACKED:
        sums = tile_product(
            x_rows,
            is_row,
            codes + record,
            scales + record,
            columns,
            first_chunk,
            end_chunk,
            outputs,
            inputs,
            group_size,
            CODE,
            PLANES,
            PLANE_INPUTS,
            PLANES_PER_SCALE,
        )
    else:
        sums = _plain_product(
            x_rows, is_row, codes + 2 * record, columns, first_chunk, end_chunk, outputs, inputs, PLANE_INPUTS
        )
    sums *= tl.load(row_scales + record + columns, is_column)[:, None]
    sums += tl.load(biases + record + columns, is_column & (split == 0), 0.0)[:, None]

    # Each branch reads the pairs again. Kept through the loop, they would make the tallest tiles spill registers.
    is_wanted = is_column[:, None] & is_row[None, :]
    if MAX_SPLITS > 1 and splits > 1:
        split_rows = _pairs_at(order, places, is_row, is_sorted)[None, :] * splits + split
        tl.store(partials + split_rows * outputs + columns[:, None], sums, is_wanted)
    elif is_gated != 0:
        runs = tl.reshape(sums, (COLUMNS // 2 // _GATE_RUN, 2, _GATE_RUN, ROWS))
        gate, up = tl.split(tl.permute(runs, (0, 2, 3, 1)))
        gated = _gated(gate, up, alpha, beta, gamma, limit, up_shift).to(output.dtype.element_ty)
        width = 8 * output_sixteens
        units = column_tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[:, None]
        gated_rows = tl.reshape(gated, (COLUMNS // 2, ROWS))
        rows = _pairs_at(order, places, is_row, is_sorted)[None, :].to(tl.int64)
        tl.store(output + rows * width + units, gated_rows, (units < width) & is_row[None, :])
    else:
        rows = _pairs_at(order, places, is_row, is_sorted)[None, :].to(tl.int64)
        tl.store(output + rows * outputs + columns[:, None], sums.to(output.dtype.element_ty), is_wanted)


@triton.jit
def gate_splits(
    partials: tl.tensor,
    output: tl.tensor,
    output_sixteens: tl.tensor,
    splits: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    gamma: tl.tensor,
    limit: tl.tensor,
    up_shift: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Finishes a pair's product with gate and up, where that was split."""
    pair, outputs, width = tl.program_id(0), 16 * output_sixteens, 8 * output_sixteens
    units = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    gates = partials + pair * splits * outputs + units + units // _GATE_RUN * _GATE_RUN
    gate = _sum_of_rows(gates, units < width, splits, outputs, None, splits)
    up = _sum_of_rows(gates + _GATE_RUN, units < width, splits, outputs, None, splits)
    gated = _gated(gate, up, alpha, beta, gamma, limit, up_shift)
    tl.store(output + pair * width + units, gated.to(output.dtype.element_ty), units < width)


@triton.jit
def combine_experts(
    x: tl.tensor,
    partials: tl.tensor,
    gains: tl.tensor,
    output: tl.tensor,
    top_k: tl.tensor,
    hidden_size: tl.tensor,
    output_sixteens: tl.tensor,
    splits: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Adds up a token's pairs with their gains. Atomic adds would save this launch, but no two runs would agree."""
    token, outputs = tl.program_id(0).to(tl.int64), 16 * output_sixteens
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    terms = top_k * splits
    places, own_gains = token * terms * outputs + columns, gains + token * top_k
    if splits > 1:
        total = _sum_of_rows(partials + places, columns < outputs, terms, outputs, own_gains, splits)
    else:
        total = _sum_of_rows(x + places, columns < outputs, terms, outputs, own_gains, splits)
    tl.store(output + token * hidden_size + columns, total.to(output.dtype.element_ty), columns < hidden_size)


@triton.jit
def _experts_of(expert_ids: tl.tensor, numbers: tl.tensor, pairs: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """A padding row may hold NaN, and then the router may choose any number at all."""
    return tl.minimum(tl.maximum(tl.load(expert_ids + numbers, numbers < pairs, 0), 0), experts - 1)


@triton.jit
def _pairs_at(order: tl.tensor, places: tl.tensor, is_row: tl.tensor, is_sorted: tl.tensor) -> tl.tensor:
    return tl.load(order + places, is_row & (is_sorted != 0), places)


@triton.jit
def _plain_product(
    x_rows: tl.tensor,
    is_row: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    first_chunk: tl.tensor,
    end_chunk: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    CHUNK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """As `tile_product`, for 16-bit weights."""
    first_weights = weights + columns[:, None] * CHUNK_INPUTS + tl.arange(0, CHUNK_INPUTS)[None, :]
    sums = tl.zeros((columns.shape[0], x_rows.shape[0]), tl.float32)
    for chunk in range(first_chunk, end_chunk):
        block = tl.load(first_weights + chunk * outputs * CHUNK_INPUTS, (columns < outputs)[:, None])
        places = chunk * CHUNK_INPUTS + tl.arange(0, CHUNK_INPUTS)
        x = tl.load(x_rows[None, :] + places[:, None], is_row[None, :] & (places < inputs)[:, None], 0.0)
        sums = tl.dot(block, x, sums)
    return sums


@triton.jit
def _gated(
    gate: tl.tensor,
    up: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    gamma: tl.tensor,
    limit: tl.tensor,
    up_shift: tl.tensor,
) -> tl.tensor:
    """One formula for every activation, so that one kernel serves them all with no branch."""
    gate = tl.minimum(gate, limit)
    square = tl.minimum(gate * gate, _LARGEST_SQUARE)
    share = 1 / (1 + tl.exp(-gate * (alpha + square * (beta + square * gamma))))
    return gate * share * (tl.minimum(tl.maximum(up, -limit), limit) + up_shift)


@triton.jit
def _sum_of_rows(
    first_row: tl.tensor,
    is_column: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    gains: tl.tensor,
    splits: tl.tensor,
) -> tl.tensor:
    """In a fixed order. `gains` is None, or has one for each `splits` rows."""
    total = tl.zeros(first_row.shape, tl.float32)
    for first in range(0, count, _LOADS_IN_FLIGHT):
        for step in tl.static_range(_LOADS_IN_FLIGHT):
            row = first + step
            term = tl.load(first_row + row * width, is_column & (row < count), 0.0).to(tl.float32)
            if gains is not None:
                term *= tl.load(gains + row // splits, row < count, 0.0)
            total += term
    return total
