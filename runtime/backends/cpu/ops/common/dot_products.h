// Sums of products of small integers, which each instruction set has its own instructions for.
#pragma once

#include "common/simd.h"

namespace simd {

// Hides a partial sum from the optimiser, which would otherwise regroup a long sum of integers and run out of
// registers.
template <class Vector>
ALWAYS_INLINE Vector summed_in_order(Vector sum) {
#if defined(__x86_64__)
  asm("" : "+v"(sum));
#elif defined(__aarch64__)
  asm("" : "+w"(sum));
#endif
  return sum;
}

// Two 16-bit integers for each lane, ready to be multiplied by several rows.
class Pairs {
 public:
  Pairs() = default;
  ALWAYS_INLINE explicit Pairs(Ints in_lanes) : values_(in_lanes) {
#if defined(__aarch64__)
    // NEON multiplies half a register at a time, so the first of each pair goes to the lower half.
    values_ = Ints(vqtbl1q_u8(uint8x16_t(in_lanes), uint8x16_t{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15}));
#endif
  }

  // `word` has the same two integers in every lane. Each lane's two products are added to that lane of `sums`.
  ALWAYS_INLINE Ints multiply_add(Ints word, Ints sums) const {
#if defined(__AVX512VNNI__)
    sums = Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(word), __m512i(values_)));
#elif defined(__AVX512F__)
    sums += Ints(_mm512_madd_epi16(__m512i(word), __m512i(values_)));
#elif defined(__AVX2__)
    // A tile needs all 16 registers. Given intrinsics, GCC spills sums, and reads the pairs again for each row.
    Ints products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(word), "x"(values_));
#elif defined(__x86_64__)
    sums += Ints(_mm_madd_epi16(__m128i(word), __m128i(values_)));
#elif defined(__aarch64__)
    sums = vmlal_laneq_s16(sums, vget_low_s16(int16x8_t(values_)), int16x8_t(word), 0);
    sums = vmlal_high_laneq_s16(sums, int16x8_t(values_), int16x8_t(word), 1);
#else
    sums += (Ints(Words(word) << 16) >> 16) * (Ints(Words(values_) << 16) >> 16) + (word >> 16) * (values_ >> 16);
#endif
    return summed_in_order(sums);
  }

 private:
  Ints values_;
};

// A running sum, in each lane, of two 16-bit weights times two 16-bit inputs.
class PairSums {
 public:
  using Weights = Pairs;

  ALWAYS_INLINE void add(Pairs weights, Ints inputs) { sums_ = weights.multiply_add(inputs, sums_); }
  ALWAYS_INLINE Ints totals() const { return sums_; }

 private:
  Ints sums_ = {};
};

// A running sum, in each lane, of four unsigned 4-bit weights times four signed bytes. Without a dot-product
// instruction it is kept in 16 bits, which is enough for eight calls of `add`.
class QuadSums {
 public:
  using Weights = Ints;

  ALWAYS_INLINE void add(Ints nibbles, Ints bytes) {
#if defined(__AVX512VNNI__)
    sums_ = Halves(_mm512_dpbusd_epi32(__m512i(sums_), __m512i(nibbles), __m512i(bytes)));
#elif defined(__AVX512F__)
    sums_ += Halves(_mm512_maddubs_epi16(__m512i(nibbles), __m512i(bytes)));
#elif defined(__AVX2__)
    sums_ += Halves(_mm256_maddubs_epi16(__m256i(nibbles), __m256i(bytes)));
#elif defined(__ARM_FEATURE_DOTPROD)
    sums_ = Halves(vdotq_s32(Ints(sums_), int8x16_t(nibbles), int8x16_t(bytes)));
#elif defined(__aarch64__)
    const int8x16_t left = int8x16_t(nibbles), right = int8x16_t(bytes);
    sums_ += Halves(vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right)));
#else
    sums_ += (Halves(nibbles) & 0xFF) * Halves(SignedHalves(Halves(bytes) << 8) >> 8);
    sums_ += (Halves(nibbles) >> 8) * Halves(SignedHalves(bytes) >> 8);
#endif
    sums_ = summed_in_order(sums_);
  }

  ALWAYS_INLINE Ints totals() const {
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
    return Ints(sums_);
#elif defined(__aarch64__)
    return vpaddlq_s16(int16x8_t(sums_));
#else
    return Pairs(Ints(sums_)).multiply_add(Ints(Halves{} + 1), Ints{});
#endif
  }

 private:
  Halves sums_ = {};
};

}  // namespace simd
