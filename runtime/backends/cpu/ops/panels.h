// How a weight matrix is stored: [panels, inputs, 32], a panel holding 32 outputs side by side.
// export/cpu_target.py writes this layout.
#pragma once

#include "ort.h"
#include "simd.h"

constexpr int kPanelWidth = 32;
constexpr int kHalfPanel = kPanelWidth / 2;

// A slice is one vector from each half of a panel's row.
constexpr int kSlices = kHalfPanel / simd::kLanes;

struct Slice {
  simd::Floats low, high;
};

template <class Element>
struct PlainPanel {
  static constexpr int kRowBytes = kPanelWidth * sizeof(Element);

  static ALWAYS_INLINE Slice widen(const char* row, int slice) {
    const Element* low = reinterpret_cast<const Element*>(row) + slice * simd::kLanes;
    return {simd::load(low), simd::load(low + kHalfPanel)};
  }
};

// Outputs j and j + 16 share a 32-bit word, so widening costs one shift or one mask.
struct Bfloat16Panel {
  static constexpr int kRowBytes = kPanelWidth * 2;

  static ALWAYS_INLINE Slice widen(const char* row, int slice) {
    const auto pairs = simd::read<simd::Words>(row + slice * sizeof(simd::Words));
    return {simd::Floats(pairs << 16), simd::Floats(pairs & 0xFFFF0000u)};
  }
};

template <class Body>
void with_panel_format(const ort::Tensor& weight, Body body) {
  ort::require(weight.rank == 3 && weight.shape[2] == kPanelWidth, "the weight is not packed in panels");
  switch (weight.type) {
    case ort::kFloat32: return body(PlainPanel<float>{});
    case ort::kFloat16: return body(PlainPanel<simd::Half>{});
    case ort::kBfloat16: return body(Bfloat16Panel{});
    default: throw std::invalid_argument("the weight must be float32, float16 or bfloat16");
  }
}
