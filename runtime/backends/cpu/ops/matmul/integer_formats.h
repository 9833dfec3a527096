// The weight formats that integer_kernel.h multiplies. panels.h explains panels and planes.
//
// `unpack` gives a 32-bit word for each output of a slice. In the "pairs" formats the word holds that output's 16-bit
// weights for two consecutive inputs, the even one in its low half. In QuadFormat it holds a byte for each of four
// inputs.
//
// The weights for a chunk of 16 inputs are stored in units of 16 words, one cache line each, and the chunk's units are
// divided evenly among the planes. In every format but Int16Format, word j of a unit serves outputs j and j + 16.
#pragma once

#include "matmul/float_formats.h"

constexpr int kUnitBytes = 64;

struct IntegerSlice {
  simd::Ints low, high;
};

template <int Planes, int UnitsInPlane, int Bias, int InputsInWord = 2>
struct IntegerFormat {
  static constexpr int kPlanes = Planes, kRowBytes = UnitsInPlane * kUnitBytes / kChunk, kBias = Bias;
  static constexpr int kInputsInWord = InputsInWord;
  // `unpack` gives the weights of outputs 16 to 31 multiplied by this. Their scale makes up for it.
  static constexpr int kHighFactor = 1;

  static ALWAYS_INLINE simd::Halves unit(const char* chunk, int64_t plane_bytes, int index, int slice) {
    const char* from = chunk + index / UnitsInPlane * plane_bytes + index % UnitsInPlane * kUnitBytes;
    return simd::read<simd::Halves>(from + slice * sizeof(simd::Halves));
  }
};

// INT8 or INT4, with kBias added so that they are unsigned. From its lowest bits up, each half of a word holds output
// j, output j + 16 and, for INT4, the same two again for the next pair of inputs.
template <int Bits>
struct BiasedFormat : IntegerFormat<Bits / 2, 2, 1 << (Bits - 1)> {
  static constexpr int kHighFactor = Bits == 4 ? 16 : 1;  // which saves a shift

  static ALWAYS_INLINE IntegerSlice unpack(const char* chunk, int64_t plane_bytes, int pair, int slice) {
    const simd::Halves halves = BiasedFormat::unit(chunk, plane_bytes, pair * Bits / 8, slice);
    if (Bits == 8) return {simd::Ints(halves & 0xFF), simd::Ints(halves >> 8)};
    const simd::Halves nibbles = halves >> pair % 2 * 8;
    return {simd::Ints(nibbles & 0x0F), simd::Ints(nibbles & 0xF0)};
  }
};

// FP4 codes, in the places where BiasedFormat<4> has its own. Twice an FP4 number is a whole one, which `unpack` puts
// in the upper byte, where its sign needs no extending. So it gives 512 times the number, and global_scale makes up.
struct Fp4Format : IntegerFormat<2, 2, 0> {
  static ALWAYS_INLINE IntegerSlice unpack(const char* chunk, int64_t plane_bytes, int pair, int slice) {
    const simd::Halves halves = unit(chunk, plane_bytes, pair / 2, slice);
    const auto weights = [&](simd::Halves codes) {
      const simd::Halves both_pairs = doubled(codes & 0x0F0F);
      return simd::Ints(pair % 2 ? both_pairs & 0xFF00 : both_pairs << 8);
    };
    return {weights(halves), weights(halves >> 4)};
  }

  // From a code in each byte to twice its number.
  static ALWAYS_INLINE simd::Halves doubled(simd::Halves codes) {
#if defined(HAS_BYTE_LOOKUP)
    static constexpr int8_t kDoubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return simd::look_up(kDoubled, codes);
#else
    using Bytes = int8_t __attribute__((vector_size(sizeof codes)));
    const Bytes steps = Bytes(codes) & 7;
    const Bytes magnitude = steps + ((steps > 4) & (steps - 4)) + ((steps == 7) & 2);
    return simd::Halves(Bytes(codes) > 7 ? -magnitude : magnitude);
#endif
  }
};

// bfloat16 weights, as 15-bit integers. Like bfloat16 these have only eight significant bits, so each fits in twelve
// bits: a byte of magnitude, and a nibble that holds the sign and a left shift of 0 to 6.
//
// A chunk starts with eight units of bytes, one for each pair of inputs, with output j's byte before output j + 16's.
// Four units of nibbles follow, one for two pairs. A weight's nibble is at the same place in its unit as the weight's
// byte: in the low half for an even pair, and in the high half for the next.
struct Bf12Format : IntegerFormat<3, 4, 0> {
  static ALWAYS_INLINE IntegerSlice unpack(const char* chunk, int64_t plane_bytes, int pair, int slice) {
    const simd::Halves bytes = unit(chunk, plane_bytes, pair, slice);
    const simd::Halves nibbles = unit(chunk, plane_bytes, 8 + pair / 2, slice) >> pair % 2 * 4 & 0x0F0F;
#if defined(__AVX512F__)
    const __m512i table = _mm512_maskz_broadcast_i32x4(0xFFFF, simd::read<__m128i>(kFactors));
    const auto product = [&](__mmask64 which) {
      const __m512i factor = _mm512_maskz_shuffle_epi8(which, table, __m512i(nibbles));
      return simd::Ints(_mm512_maddubs_epi16(__m512i(bytes), factor));
    };
    return {product(0x5555555555555555), product(0xAAAAAAAAAAAAAAAA)};
#elif defined(__AVX2__)
    const simd::Halves both = simd::look_up(kFactors, nibbles);
    const auto product = [&](uint16_t which) {
      return simd::Ints(_mm256_maddubs_epi16(__m256i(bytes), __m256i(both & which)));
    };
    return {product(0x00FF), product(0xFF00)};
#elif defined(__aarch64__)
    const simd::Halves both = simd::look_up(kFactors, nibbles);
    const auto high_factor = [](simd::Halves factors) { return simd::Halves(simd::SignedHalves(factors) >> 8); };
    return {simd::Ints((bytes & 0xFF) * high_factor(both << 8)), simd::Ints((bytes >> 8) * high_factor(both))};
#else
    const auto product = [](simd::Halves byte, simd::Halves nibble) {
      const simd::Halves magnitude = byte << (nibble & 7);
      return simd::Ints((nibble & 8) != 0 ? -magnitude : magnitude);
    };
    return {product(bytes & 0xFF, nibbles), product(bytes >> 8, nibbles >> 8)};
#endif
  }

  static constexpr int8_t kFactors[] = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0};
};

// Plain 16-bit integers. Each pair of inputs has a unit for outputs 0 to 15, and one for the rest. float16 weights are
// stored so, and the other pairs formats are unpacked to this when several tiles use them.
struct Int16Format : IntegerFormat<1, kChunk, 0> {
  static ALWAYS_INLINE IntegerSlice unpack(const char* chunk, int64_t, int pair, int slice) {
    return {simd::Ints(unit(chunk, 0, 2 * pair, slice)), simd::Ints(unit(chunk, 0, 2 * pair + 1, slice))};
  }
  static ALWAYS_INLINE void keep(char* chunk, int pair, int slice, IntegerSlice weights) {
    char* to = chunk + 2 * pair * kUnitBytes + slice * sizeof weights.low;
    std::memcpy(to, &weights.low, sizeof weights.low);
    std::memcpy(to + kUnitBytes, &weights.high, sizeof weights.high);
  }
};

// For 8-bit inputs: 4-bit integers with kBias added, four inputs to a word. Each byte has output j in its low
// half and output j + 16 in its high half.
struct QuadFormat : IntegerFormat<2, 2, 8, 4> {
  static constexpr int kGroupSize = 32;

  static ALWAYS_INLINE IntegerSlice unpack(const char* chunk, int64_t plane_bytes, int quad, int slice) {
    const simd::Halves halves = unit(chunk, plane_bytes, quad, slice);
    return {simd::Ints(halves & 0x0F0F), simd::Ints(halves >> 4 & 0x0F0F)};
  }
};

// Whether Format is one of this file's.
template <class Format, class = void>
constexpr bool kHasIntegerProducts = false;
template <class Format>
constexpr bool kHasIntegerProducts<Format, decltype(void(Format::kBias))> = true;
