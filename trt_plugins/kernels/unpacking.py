"""Multiplies by a tile of packed weights, which are widened in registers and nowhere else.

packed_weights.py describes the layout. A code becomes a 16-bit float by moving its bits, two codes at a time: the
GPU's own conversions are several times slower, and those for FP8 and FP4 exist only on newer GPUs.
"""

import triton
import triton.language as tl

# Places in PRODUCT_CODES.
_INT4 = tl.constexpr(0)
_INT8 = tl.constexpr(1)
_FP4 = tl.constexpr(2)
_FP8 = tl.constexpr(3)

_BOTH_HALVES = tl.constexpr(0x00010001)
_SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000 as an int32


@triton.jit
def tile_product(
    x_rows: tl.tensor,
    is_row: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    columns: tl.tensor,
    first_chunk: tl.tensor,
    end_chunk: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    group_size: tl.tensor,
    CODE: tl.constexpr,
    PLANES: tl.constexpr,
    PLANE_INPUTS: tl.constexpr,
    PLANES_PER_SCALE: tl.constexpr,
) -> tl.tensor:
    """The float32 sums [columns, rows] over some chunks of the inputs, still without the row scales.

    `x_rows` points at each row of activations, wherever it lies, and `columns` numbers the outputs. The weights are
    the left operand, because only that one can go from registers into the tensor cores of sm90.
    """
    dtype: tl.constexpr = x_rows.dtype.element_ty
    WORDS: tl.constexpr = PLANE_INPUTS // 2
    is_column = columns < outputs
    first_words = codes + columns[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    sums = tl.zeros((columns.shape[0], x_rows.shape[0]), tl.float32)
    for chunk in range(first_chunk, end_chunk):
        words = tl.load(first_words + chunk * outputs * WORDS, is_column[:, None])
        for plane in tl.static_range(PLANES):
            start = (chunk * PLANES + plane) * PLANE_INPUTS
            if plane // PLANES_PER_SCALE * PLANES_PER_SCALE == plane:  # the interpreter has no % for these
                scale_row = chunk if CODE == _FP4 else tl.minimum(start, inputs - 1) // group_size
                scale_words = tl.load(scales + scale_row * outputs + columns, is_column)[:, None]
            weights = _as_floats(_weight_pairs(words, scale_words, plane, CODE, dtype), dtype)
            places = start + tl.arange(0, PLANE_INPUTS)
            x = tl.load(x_rows[None, :] + places[:, None], is_row[None, :] & (places < inputs)[:, None], 0.0)
            sums = tl.dot(weights, x, sums)
    return sums


@triton.jit
def _weight_pairs(
    words: tl.tensor, scale_words: tl.tensor, plane: tl.constexpr, CODE: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """One plane's weights, two to a word."""
    if CODE == _FP4:
        scale = _twice(_widened(scale_words, plane % 2, 8, 3, dtype), plane // 2)
        # Makes up for both exponents but for 2**8, for which float16 has no room. The row scales hold that.
        scale = _times(scale, _power_of_two(8 if dtype == tl.float16 else 120, dtype), dtype)
        scale = _times(scale, _power_of_two(6 if dtype == tl.float16 else 118, dtype), dtype)
        values = _widened(words, plane, 4, 1, dtype)
    elif CODE == _FP8:
        scale = _twice(scale_words, 0)
        values = _widened(words, plane, 8, 3, dtype)
    else:
        scale = _twice(scale_words, 0)
        if CODE == _INT4:
            values = _counted(words >> 4 * plane, 0xF, dtype)
        else:
            # bfloat16 has room for only seven bits. The eighth is worth -128.
            pairs = words >> 8 * plane
            values = _minus(_counted(pairs, 0x7F, dtype), _counted(pairs, 0x80, dtype), dtype)
        values = _minus(values, _twice(scale_words, 1), dtype)
    return _times(values, scale, dtype)


@triton.jit
def _counted(words: tl.tensor, MASK: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Some low bits of each half, added to the float whose last bit is worth 1."""
    base = _power_of_two(10 if dtype == tl.float16 else 7, dtype)
    mask = tl.full((1, 1), MASK * _BOTH_HALVES, tl.int32)
    return _instruction("lop3.b32 $0, $1, $2, $3, 0xEA;", words, mask, base)  # words & mask | base


@triton.jit
def _widened(
    words: tl.tensor,
    field: tl.constexpr,
    BITS: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """A small float from each half, as a 16-bit one whose exponent falls short by a constant."""
    MAGNITUDE: tl.constexpr = 2 ** (BITS - 1) - 1
    PLACE: tl.constexpr = (10 if dtype == tl.float16 else 7) - FRACTION_BITS
    SHIFT: tl.constexpr = PLACE - BITS * field
    magnitudes = words << SHIFT if SHIFT >= 0 else words >> -SHIFT
    signs = words << (16 - BITS * (field + 1))
    return (magnitudes & (MAGNITUDE << PLACE) * _BOTH_HALVES) | (signs & _SIGNS)


@triton.jit
def _power_of_two(EXPONENT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = (EXPONENT + 15) << 10 if dtype == tl.float16 else (EXPONENT + 127) << 7
    return tl.full((1, 1), BITS * _BOTH_HALVES, tl.int32)


@triton.jit
def _twice(words: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return ((words >> 16 * half) & 0xFFFF) * _BOTH_HALVES


@triton.jit
def _times(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return _multiply_add(left, right, tl.full((1, 1), _SIGNS, tl.int32), dtype)


@triton.jit
def _minus(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return _multiply_add(right, _power_of_two(0, dtype) | _SIGNS, left, dtype)


@triton.jit
def _multiply_add(left: tl.tensor, right: tl.tensor, addend: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """On both halves at once. Triton's own operators would part and rejoin them, for twice the instructions."""
    if dtype == tl.float16:
        result = _instruction("fma.rn.f16x2 $0, $1, $2, $3;", left, right, addend)
    else:
        result = _instruction("fma.rn.bf16x2 $0, $1, $2, $3;", left, right, addend)
    return result


@triton.jit
def _instruction(PTX: tl.constexpr, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [first, second, third], tl.int32, True, 1)


@triton.jit
def _as_floats(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each word as two floats side by side. That is how the tensor cores take them, so it costs nothing."""
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return tl.reshape(halves, (pairs.shape[0], 2 * pairs.shape[1])).to(dtype, bitcast=True)
