// The weight formats that float_kernel.h multiplies. panels.h explains panels and their rows.
#pragma once

#include "common/simd.h"

constexpr int kPanelWidth = 32;
constexpr int kHalfPanel = kPanelWidth / 2;

// Kernels take a panel's 32 outputs in slices. A slice is two vectors: one from outputs 0 to 15 (`low`), and the one in
// the same place among outputs 16 to 31 (`high`). Packed formats store those two in the same bytes.
constexpr int kSlices = kHalfPanel / simd::kLanes;

struct Slice {
  simd::Floats low, high;
};

// Each format says how many bytes a row takes, and whether its codes need their group's scale (kScaled). `widen` turns
// a slice of a row into floats.

template <class Element>
struct PlainFormat {
  static constexpr int kPlanes = 1, kRowBytes = kPanelWidth * sizeof(Element);
  static constexpr bool kScaled = false;

  static ALWAYS_INLINE Slice widen(const char* row, int slice) {
    const Element* low = reinterpret_cast<const Element*>(row) + slice * simd::kLanes;
    return {simd::load(low), simd::load(low + kHalfPanel)};
  }
};

// Outputs j and j + 16 share a 32-bit word, so widening costs one shift or one mask.
struct Bfloat16Format {
  static constexpr int kPlanes = 1, kRowBytes = kPanelWidth * 2;
  static constexpr bool kScaled = false;

  static ALWAYS_INLINE Slice widen(const char* row, int slice) {
    const auto pairs = simd::read<simd::Words>(row + slice * sizeof(simd::Words));
    return {simd::Floats(pairs << 16), simd::Floats(pairs & 0xFFFF0000u)};
  }
};

// Decodes FP8 (E4M3) or FP4 (E2M1) codes, which come sign-extended to 32 bits. Neither type has infinities.
template <int ExponentBits, int MantissaBits>
ALWAYS_INLINE simd::Floats small_float(simd::Ints codes) {
  constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  constexpr float kSmallest = 2.0f / (1 << (kBias + MantissaBits));
  const simd::Ints magnitude = codes & ((1 << (ExponentBits + MantissaBits)) - 1);
  const auto normal = simd::Floats((magnitude << (23 - MantissaBits)) + ((127 - kBias) << 23));
  const simd::Floats value = magnitude < (1 << MantissaBits) ? simd::to_floats(magnitude) * kSmallest : normal;
  return simd::Floats(simd::Words(value) | (simd::Words(codes) & 0x80000000u));
}

// INT8 or FP8.
template <bool IsFloat>
struct ByteFormat {
  static constexpr int kPlanes = 1, kRowBytes = kPanelWidth;
  static constexpr bool kScaled = true;

  static ALWAYS_INLINE Slice widen(const char* row, int slice) {
    const char* low = row + slice * simd::kLanes;
    return {value(simd::load_signed_bytes(low)), value(simd::load_signed_bytes(low + kHalfPanel))};
  }
  static ALWAYS_INLINE simd::Floats value(simd::Ints codes) {
    return IsFloat ? small_float<4, 3>(codes) : simd::to_floats(codes);
  }
};

// INT4 or FP4. Output j is in the low half of byte j, and output j + 16 in its high half.
template <bool IsFloat>
struct NibbleFormat {
  static constexpr int kPlanes = 1, kRowBytes = kHalfPanel;
  static constexpr bool kScaled = true;

  static ALWAYS_INLINE Slice widen(const char* row, int slice) {
    const simd::Ints bytes = simd::load_signed_bytes(row + slice * simd::kLanes);
#if defined(__AVX512F__)
    // All 16 values fit in one register, and a shuffle reads only its indices' low four bits.
    const simd::Floats table = value(low_nibbles(simd::lane_numbers()));
    return {_mm512_maskz_permutexvar_ps(0xFFFF, __m512i(bytes), table),
            _mm512_maskz_permutexvar_ps(0xFFFF, __m512i(bytes >> 4), table)};
#else
    return {value(low_nibbles(bytes)), value(bytes >> 4)};
#endif
  }
  static ALWAYS_INLINE simd::Ints low_nibbles(simd::Ints bytes) { return simd::Ints(simd::Words(bytes) << 28) >> 28; }
  static ALWAYS_INLINE simd::Floats value(simd::Ints codes) {
    return IsFloat ? small_float<2, 1>(codes) : simd::to_floats(codes);
  }
};
