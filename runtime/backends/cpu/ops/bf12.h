// bfloat16 weights in 12 bits, with nothing lost. One stream of tokens is limited by the bytes that it reads.
//
// A bfloat16's high byte is its sign and the top of its exponent, and nearly all of a matrix's weights use one
// of eight such tops. So a row of 32 weights is 16 bytes in each of three planes: two of low bytes, and one of
// nibbles that hold a sign and an index into a table of eight. A row with any other weight is a stray, and is also
// stored whole.
#pragma once

#include "simd.h"

namespace bf12 {

constexpr int kPlanes = 3, kRowBytes = 16;

struct Table {
  alignas(16) uint8_t high_bytes[16];

  explicit Table(uint64_t tops) {
    for (int index = 0; index < 16; ++index) high_bytes[index] = (tops >> index % 8 * 8 & 0x7F) | index / 8 << 7;
  }
};

// Stored weight i has its nibble in byte i % 16, low half first. The row that comes out has the stored weights
// 0-7, 16-23, 8-15 and 24-31, which is the order in which AVX2 interleaves bytes.
ALWAYS_INLINE void unpack(const Table& table, const char* __restrict from, int64_t plane, int64_t rows,
                          char* __restrict to) {
#if defined(__AVX2__)
  const __m256i high_bytes = _mm256_broadcastsi128_si256(simd::read<__m128i>(table.high_bytes));
  const __m256i shifts = _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4);
#endif
  _Pragma("GCC unroll 4") for (; rows > 0; --rows, from += kRowBytes, to += 64) {
#if defined(__AVX2__)
    const __m256i pairs = _mm256_broadcastsi128_si256(simd::read<__m128i>(from + 2 * plane));
    const __m256i nibbles = _mm256_srlv_epi32(pairs, shifts);
    const __m256i high = _mm256_shuffle_epi8(high_bytes, _mm256_and_si256(nibbles, _mm256_set1_epi8(15)));
    const __m256i low = _mm256_set_m128i(simd::read<__m128i>(from + plane), simd::read<__m128i>(from));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_unpacklo_epi8(low, high));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 32), _mm256_unpackhi_epi8(low, high));
#elif defined(__aarch64__)
    const auto nibbles = simd::read<uint8x16_t>(from + 2 * plane);
    for (int half = 0; half < 2; ++half) {
      const uint8x16_t high = vqtbl1q_u8(vld1q_u8(table.high_bytes), half ? nibbles >> 4 : nibbles & 15);
      const auto low = simd::read<uint8x16_t>(from + plane * half);
      vst1q_u8(reinterpret_cast<uint8_t*>(to) + 16 * half, vzip1q_u8(low, high));
      vst1q_u8(reinterpret_cast<uint8_t*>(to) + 16 * half + 32, vzip2q_u8(low, high));
    }
#else
    for (int i = 0; i < 32; ++i) {
      char* weight = to + i % 8 * 2 + i / 16 * 16 + i / 8 % 2 * 32;
      weight[0] = from[i / 16 * plane + i % 16];
      weight[1] = table.high_bytes[from[2 * plane + i % 16] >> i / 16 * 4 & 15];
    }
#endif
  }
}

}  // namespace bf12
