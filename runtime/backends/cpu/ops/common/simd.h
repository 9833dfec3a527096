// SIMD vectors and their operations, as wide as the instruction set that this library is built for.
//
// setup.py compiles all operators once for each instruction set, so the choice is made by the preprocessor.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
// A hot loop in a function of its own has all the registers to itself.
#define NEVER_INLINE __attribute__((noinline))
// An array stays in registers only if every loop over it is unrolled in full.
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#define NO_UNROLL _Pragma("GCC unroll 1")

// Inner loops take this many elements of a row at a time. A quantisation group is a whole number of chunks.
constexpr int kChunk = 16;

namespace simd {

// kLanes is the number of floats in a vector. kAccumulators is how many vector registers a kernel may fill with sums,
// which leaves some for its operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 4)));
using SignedHalves = int16_t __attribute__((vector_size(kLanes * 4)));

// Adding 1.5 * 2^23 to a small float rounds it to the nearest integer, which is then in the low bits of the result.
constexpr float kRounder = 0x1.8p23f;

// A float16.
struct Half {
  uint16_t bits;
};

template <class To>
ALWAYS_INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Why a cache line is prefetched: to be read now (into L1), to be read soon (into L2), or to be written.
enum class Fetch { kNow, kSoon, kToWrite };

template <Fetch Why>
ALWAYS_INLINE void prefetch(const void* line) {
  __builtin_prefetch(line, Why == Fetch::kToWrite, Why == Fetch::kSoon ? 2 : 3);
  asm volatile("");  // or GCC drops every call to a function that only prefetches
}

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }
// Every lane gets the same 32 bits: two 16-bit integers, or four bytes.
ALWAYS_INLINE Ints splat_word(const void* from) { return Ints{} + read<int32_t>(from); }
ALWAYS_INLINE Floats load(const float* from) { return read<Floats>(from); }
ALWAYS_INLINE void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }
ALWAYS_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
ALWAYS_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

ALWAYS_INLINE Floats load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  // Multiplying by 2^112 moves the exponent to float's bias, subnormals included.
  const Words bits = {from[0].bits, from[1].bits, from[2].bits, from[3].bits};
  const Floats magnitude = Floats((bits & 0x7FFF) << 13) * 0x1p112f;
  const Words not_finite = Words((bits & 0x7C00) == 0x7C00) & 0x7F800000;
  return Floats(Words(magnitude) | not_finite | (bits & 0x8000) << 16);
#endif
}

ALWAYS_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

ALWAYS_INLINE Ints load_signed_bytes(const char* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepi8_epi32(0xFFFF, read<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#elif defined(__aarch64__)
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))));
#else
  return Ints{int8_t(from[0]), int8_t(from[1]), int8_t(from[2]), int8_t(from[3])};
#endif
}

ALWAYS_INLINE void narrow(float value, float& to) { to = value; }

// Rounds to nearest even, and saturates rather than overflow.
ALWAYS_INLINE void narrow(float value, Half& to) {
  constexpr float kLargest = 65504.0f;
  value = value > kLargest ? kLargest : value < -kLargest ? -kLargest : value;
#if defined(__AVX2__)
  to.bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const __fp16 half = value;
  to = read<Half>(&half);
#else
  const uint32_t bits = read<uint32_t>(&value);
  const uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7FFFFFFF;
  if (value != value) {
    to.bits = 0x7E00;
  } else if (magnitude < 0x38800000) {
    // Subnormal: adding 0.5 leaves the rounded result in the low bits.
    const float shifted = read<float>(&magnitude) + 0.5f;
    to.bits = sign | (read<uint32_t>(&shifted) - 0x3F000000);
  } else {
    to.bits = sign | (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  }
#endif
}

#if defined(__AVX2__) || defined(__aarch64__)
#define HAS_BYTE_LOOKUP
// Replaces each byte, which must be below 16, by that entry of the table.
ALWAYS_INLINE Halves look_up(const int8_t (&table)[16], Halves bytes) {
#if defined(__AVX512F__)
  return Halves(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, read<__m128i>(table)), __m512i(bytes)));
#elif defined(__AVX2__)
  return Halves(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(bytes)));
#else
  return Halves(vqtbl1q_s8(read<int8x16_t>(table), uint8x16_t(bytes)));
#endif
}
#endif

ALWAYS_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

// Reduces all lanes to one number, by combining one half of the vector with the other until one lane is left.
template <class Combine>
ALWAYS_INLINE float fold(Floats value, Combine combine) {
  UNROLL for (int width = kLanes / 2; width > 0; width /= 2) {
    Floats swapped = {};
    UNROLL for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = value[lane ^ width];
    value = combine(value, swapped);
  }
  return value[0];
}

ALWAYS_INLINE float sum_of_lanes(Floats value) {
  return fold(value, [](Floats a, Floats b) { return a + b; });
}
ALWAYS_INLINE float max_of_lanes(Floats value) {
  return fold(value, [](Floats a, Floats b) { return max(a, b); });
}

// e^x within about 2 ulp. Exactly 0 below -87, so that masked scores weigh nothing. NaN stays NaN.
ALWAYS_INLINE Floats exp(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  x = min(splat(88.0f), x);
  const Floats shifted = multiply_add(x, splat(kLog2E), splat(kRounder));
  const Floats power = shifted - kRounder;
  Floats rest = multiply_add(power, splat(-kLn2High), x);
  rest = multiply_add(power, splat(-kLn2Low), rest);

  constexpr float kTaylor[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f};
  Floats series = splat(1 / 720.0f);
  UNROLL for (float coefficient : kTaylor) series = multiply_add(series, rest, splat(coefficient));
  const Floats two_to_power = Floats((Words(shifted) + 127) << 23);
  return x < -87.0f ? Floats{} : series * two_to_power;
}

ALWAYS_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
ALWAYS_INLINE Floats tanh(Floats x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }

// Abramowitz and Stegun, formula 7.1.26: absolute error below 1.5e-7.
ALWAYS_INLINE Floats erf(Floats x) {
  constexpr float kSeries[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const Floats t = 1.0f / (1.0f + 0.3275911f * max(x, -x));
  Floats series = {};
  UNROLL for (float coefficient : kSeries) series = (series + coefficient) * t;
  const Floats magnitude = 1.0f - series * exp(-x * x);
  return x < 0.0f ? -magnitude : magnitude;
}

// Calls body with `count` (1 to Limit) as a compile-time constant. A tile's sums can stay in registers only if its
// height is known to the compiler.
template <int Limit, class Body>
ALWAYS_INLINE void with_constant(int count, Body body) {
  if (count == Limit) return body(std::integral_constant<int, Limit>{});
  if constexpr (Limit > 1) with_constant<Limit - 1>(count, body);
}

constexpr int64_t ceil_div(int64_t value, int64_t by) { return (value + by - 1) / by; }
constexpr int64_t round_up(int64_t value, int64_t to) { return ceil_div(value, to) * to; }

}  // namespace simd
