// Multiplies float32 rows by weights that are widened to float32.
#pragma once

#include "tiles.h"

namespace matmul {

// A panel is taken in spans of inputs, so that what is unpacked of it stays in the cache while tiles use it.
constexpr int64_t kSpan = 768;
// With one tile, short turns between unpacking and multiplying keep memory busier.
constexpr int64_t kStreamedSpan = 64;

struct Span {
  const char* weights;
  int64_t panel, begin, end;
};

// Adds a span's products to a tile's sums. A span that is still scaled must begin with a group.
template <class Format, int Rows, int Planes>
__attribute__((noinline)) void accumulate(const float* tile, const Panels& panels, const Span& span,
                                          Prefetcher<Planes>& shared_prefetcher, float* sums) {
  constexpr int kFitting = kAccumulators / (2 * Rows + (Format::kScaled ? 4 : 0));
  constexpr int kAtOnce = std::min(kSlices, kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1);
  auto prefetcher = shared_prefetcher;

  for (int first = 0; first < kSlices; first += kAtOnce) {
    Floats low[Rows][kAtOnce], high[Rows][kAtOnce];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        low[r][s] = load(sums + r * kPanelWidth + (first + s) * kLanes);
        high[r][s] = load(sums + r * kPanelWidth + (first + s) * kLanes + kHalfPanel);
      }
    }
    GroupScaling scaling[kAtOnce] = {};
    const char* weights = span.weights;
    const float* x = tile + span.begin * Rows;
    const auto add_input = [&](int k) __attribute__((always_inline)) {
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        Slice slice = Format::widen(weights + k * Format::kRowBytes, first + s);
        if (Format::kScaled) slice = scaling[s].apply(slice);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats input = splat(x[r * kChunk + k]);
          low[r][s] = multiply_add(input, slice.low, low[r][s]);
          high[r][s] = multiply_add(input, slice.high, high[r][s]);
        }
      }
    };
    for (int64_t start = span.begin, group = 0; start < span.end; start += kChunk) {
      if (Format::kScaled && start == group * panels.group_size()) {
        UNROLL for (int s = 0; s < kAtOnce; ++s) scaling[s] = panels.scaling(span.panel, group, first + s);
        ++group;
      }
      prefetcher.advance(kSlices / kAtOnce);
      if (start + kChunk <= span.end) {
        _Pragma("GCC unroll 4") for (int k = 0; k < kChunk; ++k) add_input(k);
      } else {
        _Pragma("GCC unroll 1") for (int k = 0; k < span.end - start; ++k) add_input(k);
      }
      weights += kChunk * Format::kRowBytes;
      x += kChunk * Rows;
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        store(sums + r * kPanelWidth + (first + s) * kLanes, low[r][s]);
        store(sums + r * kPanelWidth + (first + s) * kLanes + kHalfPanel, high[r][s]);
      }
    }
  }
  shared_prefetcher = prefetcher;
}

template <class Format, int Planes>
void add_span(Band& band, const PackedRows& x, const Panels& panels, const Span& span, Prefetcher<Planes>& prefetcher) {
  band.for_each_tile([&](auto height, int64_t row, float* sums) {
    accumulate<Format, height()>(x.data + row * x.padded_inputs, panels, span, prefetcher, sums);
  });
}

// One tile reads each weight once, straight from memory.
template <class Format>
void stream_panel(Band& band, const PackedRows& x, const Panels& panels, int64_t panel) {
  using Unpacked = typename Format::Unpacked;
  const int64_t length = std::is_same_v<Format, Unpacked> ? panels.inputs() : kStreamedSpan;
  auto prefetcher = prefetcher_for<Format>(panels, panel, 1, length);
  alignas(64) char buffer[kStreamedSpan * Unpacked::kRowBytes];
  for (int64_t begin = 0; begin < panels.inputs(); begin += length) {
    const int64_t end = std::min(panels.inputs(), begin + length);
    const char* weights = panels.unpacked_rows<Format>(panel, begin, end, buffer);
    add_span<Unpacked>(band, x, panels, {weights, panel, begin, end}, prefetcher);
  }
}

// For several tiles, a span is unpacked or scaled once.
template <class Format>
void share_panel(Band& band, const PackedRows& x, const Panels& panels, int64_t panel) {
  using Shared = std::conditional_t<Format::kScaled, PlainFormat<float>, typename Format::Unpacked>;
  auto prefetcher = prefetcher_for<Format>(panels, panel, band.tiles, std::min(kSpan, panels.inputs()));
  alignas(64) float buffer[kSpan * Shared::kRowBytes / sizeof(float)];
  for (int64_t begin = 0; begin < panels.inputs(); begin += kSpan) {
    const int64_t end = std::min(panels.inputs(), begin + kSpan);
    const char* weights = panels.unpacked_rows<Format>(panel, begin, end, reinterpret_cast<char*>(buffer));
    if constexpr (Format::kScaled) {
      for (int slice = 0; slice < kSlices; ++slice) {
        panels.for_each_row<Format>(weights, panel, begin, end, slice, [&](int64_t k, Slice row) {
          store(buffer + (k - begin) * kPanelWidth + slice * kLanes, row.low);
          store(buffer + (k - begin) * kPanelWidth + slice * kLanes + kHalfPanel, row.high);
        });
      }
      weights = reinterpret_cast<const char*>(buffer);
    }
    add_span<Shared>(band, x, panels, {weights, panel, begin, end}, prefetcher);
  }
}

template <class Format>
void sweep_floats(Band& band, const PackedRows& x, const Panels& panels, int64_t panel) {
  (band.tiles == 1 ? stream_panel<Format> : share_panel<Format>)(band, x, panels, panel);
}

}  // namespace matmul
