"""Activations times a packed matrix. Sizes come in sixteens, which tells the compiler that rows are aligned."""

import triton
import triton.language as tl

from .unpacking import tile_product

# Programs that run together cover this many tiles of rows, so that they find both operands in the L2 cache.
_BAND_TILES = tl.constexpr(8)


@triton.jit
def packed_product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    output_sixteens: tl.tensor,
    input_sixteens: tl.tensor,
    group_size: tl.tensor,
    split_chunks: tl.tensor,
    CODE: tl.constexpr,
    PLANES: tl.constexpr,
    PLANE_INPUTS: tl.constexpr,
    PLANES_PER_SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each tile of the output and each split of the inputs. Several splits go to `partials`."""
    outputs, inputs = 16 * output_sixteens, 16 * input_sixteens
    band_programs = _BAND_TILES * tl.cdiv(outputs, COLUMNS)
    first_tile = tl.program_id(0) // band_programs * _BAND_TILES
    in_band = tl.program_id(0) % band_programs
    band_tiles = tl.minimum(tl.cdiv(rows, ROWS) - first_tile, _BAND_TILES)
    tokens = (first_tile + in_band % band_tiles) * ROWS + tl.arange(0, ROWS)
    columns = in_band // band_tiles * COLUMNS + tl.arange(0, COLUMNS)

    split = tl.program_id(1)
    first_chunk = split * split_chunks
    end_chunk = tl.minimum(first_chunk + split_chunks, tl.cdiv(inputs, PLANES * PLANE_INPUTS))
    sums = tile_product(
        x + tokens * inputs,
        tokens < rows,
        codes,
        scales,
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
    sums *= tl.load(row_scales + columns, columns < outputs)[:, None]

    is_wanted = (columns < outputs)[:, None] & (tokens < rows)[None, :]
    if tl.num_programs(1) == 1:
        places = output + tokens[None, :].to(tl.int64) * outputs + columns[:, None]
        tl.store(places, sums.to(output.dtype.element_ty), is_wanted)
    else:
        tl.store(partials + (split * rows + tokens[None, :]) * outputs + columns[:, None], sums, is_wanted)


@triton.jit
def sum_splits(
    partials: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    output_sixteens: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Adds in a fixed order. Atomic adds would save this launch, but no two runs would agree."""
    size = 16 * output_sixteens * rows
    places = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    total = tl.zeros((CHUNK,), tl.float32)
    for split in tl.static_range(SPLITS):  # unrolled, so that all the loads are in flight at once
        total += tl.load(partials + split * size + places, places < tl.where(split < splits, size, 0), 0.0)
    tl.store(output + places, total.to(output.dtype.element_ty), places < size)
