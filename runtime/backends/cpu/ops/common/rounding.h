// Rounds floats to 16-bit integers whose dot products cannot overflow.
//
// A run is a stretch of consecutive floats that share one scale. The scale makes the run's Euclidean norm just under
// 2^15. By the Cauchy-Schwarz inequality, its dot product with any vector whose norm is at most 2^16 then fits in 32
// bits.
//
// A value is off by at most 1 / 65400 of its run's norm, which for a run of kLongestRun values is usually finer than
// float16. A key or query is one run, however long. Norms above 1e19 give NaN, and values below 1e-22 are lost.
#pragma once

#include <cmath>

#include "common/simd.h"

namespace simd {

constexpr int64_t kLongestRun = 128;

using Shorts = int16_t __attribute__((vector_size(kLanes * 2)));

ALWAYS_INLINE Ints load_shorts(const int16_t* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepi16_epi32(0xFFFF, read<__m256i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi16_epi32(read<__m128i>(from)));
#else
  return __builtin_convertvector(read<Shorts>(from), Ints);
#endif
}

// `shifted` has had kRounder added, so the low bits of each lane are the integer to store.
ALWAYS_INLINE void store_low_halves(int16_t* to, Floats shifted) {
#if defined(__AVX512F__)
  const __m256i halves = _mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(shifted));
#else
  const Shorts halves = __builtin_convertvector(Ints(shifted), Shorts);
#endif
  std::memcpy(to, &halves, sizeof halves);
}

// Stores a chunk of floats, each multiplied by `factor` and rounded.
ALWAYS_INLINE void round_chunk(const float* from, Floats factor, int16_t* to) {
  const auto shifted = [&](int k) { return multiply_add(load(from + k), factor, splat(kRounder)); };
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Both vectors at once, which halves the slow moves between the halves of a register.
  const __m256i packed = _mm256_packus_epi32(__m256i(Ints(shifted(0)) & 0xFFFF), __m256i(Ints(shifted(8)) & 0xFFFF));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(packed, 0b11'01'10'00));
#else
  UNROLL for (int k = 0; k < kChunk; k += kLanes) store_low_halves(to + k, shifted(k));
#endif
}

ALWAYS_INLINE void store_low_bytes(int8_t* to, Floats shifted) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(shifted));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(Ints(shifted), Bytes);
#endif
  std::memcpy(to, &bytes, sizeof bytes);
}

// Never zero, so that it can be divided by. It may overlook NaN.
ALWAYS_INLINE float largest_magnitude(const float* values, int length) {
  Floats largest = splat(1e-15f);
  for (int k = 0; k < length; k += kLanes) largest = max(largest, max(load(values + k), -load(values + k)));
  return max_of_lanes(largest);
}

// Rounds one run from each of Rows rows that are `stride` floats apart. `length` is a whole number of chunks. The
// integers are stored as [chunk][tile_height][16]. Taking several rows at once hides the latency of computing each
// one's scale.
template <int Rows>
ALWAYS_INLINE void round_runs(const float* from, int64_t stride, int64_t length, int16_t* to, float* scales,
                              int64_t tile_height = Rows) {
  constexpr float kScaledLength = 32700;
  Floats squares[Rows], inverses[Rows];
  UNROLL for (Floats& each : squares) each = splat(1e-36f);  // so that zeros get a scale too
  for (int64_t k = 0; k < length; k += kLanes) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats values = load(from + r * stride + k);
      squares[r] = multiply_add(values, values, squares[r]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    scales[r] = std::sqrt(sum_of_lanes(squares[r])) * (1 / kScaledLength);
    inverses[r] = splat(1 / scales[r]);
  }
  for (int64_t chunk = 0; chunk < length; chunk += kChunk, to += tile_height * kChunk) {
    UNROLL for (int r = 0; r < Rows; ++r) round_chunk(from + r * stride + chunk, inverses[r], to + r * kChunk);
  }
}

}  // namespace simd
