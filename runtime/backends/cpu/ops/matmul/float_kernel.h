// Multiplies float32 rows by weights that are widened to float32.
#pragma once

#include "matmul/tiles.h"

namespace matmul {

// The activations. A tile is stored as [chunk][row][16], so that a kernel finds each row at a constant offset.
struct PackedRows : Tiling {
  PackedRows(int64_t rows, const Panels& panels) : Tiling(rows), padded_inputs(round_up(panels.inputs(), kChunk)) {}

  int64_t row_bytes() const { return padded_inputs * sizeof(float); }
  float* tile_data(int64_t first_row) const { return memory + first_row * padded_inputs; }

  void put(int64_t tile, int r, const float* row) const {
    float* to = tile_data(first_row(tile)) + r * kChunk;
    for (int64_t k = 0, step = kChunk * height(tile); k < padded_inputs; k += kChunk, to += step) {
      std::memcpy(to, row + k, kChunk * sizeof(float));
    }
  }

  const int64_t padded_inputs;
  float* memory = nullptr;
};

// Adds a span's products to a tile's sums. If the weights are quantised, the span must begin at input 0.
template <class Format, int Rows, int Planes>
NEVER_INLINE void accumulate(const float* tile, const Panels& panels, const Span& span,
                             Prefetcher<Planes>& shared_prefetcher, float* sums) {
  constexpr int kAtOnce = slices_at_once(kAccumulators / (2 * Rows + (Format::kScaled ? 4 : 0)));
  auto prefetcher = shared_prefetcher;
  const float* before = span.begin == 0 ? kNoSums : sums;

  for (int first = 0; first < kSlices; first += kAtOnce) {
    Floats low[Rows][kAtOnce], high[Rows][kAtOnce];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        low[r][s] = load(before + r * kPanelWidth + (first + s) * kLanes);
        high[r][s] = load(before + r * kPanelWidth + (first + s) * kLanes + kHalfPanel);
      }
    }
    GroupScaling scaling[kAtOnce] = {};
    const char* weights = span.weights;
    const float* x = tile + span.begin * Rows;
    const auto add_input = [&](int k) INLINE_LAMBDA {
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
        UNROLL_BY_4 for (int k = 0; k < kChunk; ++k) add_input(k);
      } else {
        NO_UNROLL for (int k = 0; k < span.end - start; ++k) add_input(k);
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

template <class Format, class Band, int Planes>
void add_span(Band& band, const PackedRows& x, const Panels& panels, const Span& span, Prefetcher<Planes>& prefetcher) {
  band.add_span(span, [&](auto height, int64_t row, float* sums) {
    accumulate<Format, height()>(x.tile_data(row), panels, span, prefetcher, sums);
  });
}

// With several tiles, each span is dequantised once into a buffer that they all read.
template <class Format, class Band>
void share_panel(Band& band, const PackedRows& x, const Panels& panels, int64_t panel) {
  using Shared = std::conditional_t<Format::kScaled, PlainFormat<float>, Format>;
  auto prefetcher = prefetcher_for<Format>(panels, panel, band.tiles, std::min(kSpan, panels.inputs()));
  alignas(64) float buffer[Format::kScaled ? kSpan * kPanelWidth : 1];
  for (int64_t begin = 0; begin < panels.inputs(); begin += kSpan) {
    const int64_t end = std::min(panels.inputs(), begin + kSpan);
    const char* weights = panels.rows<Format>(panel) + begin * Format::kRowBytes;
    if constexpr (Format::kScaled) {
      for (int slice = 0; slice < kSlices; ++slice) {
        panels.for_each_row<Format>(panel, begin, end, slice, [&](int64_t k, Slice row) {
          store(buffer + (k - begin) * kPanelWidth + slice * kLanes, row.low);
          store(buffer + (k - begin) * kPanelWidth + slice * kLanes + kHalfPanel, row.high);
        });
      }
      weights = reinterpret_cast<const char*>(buffer);
    }
    add_span<Shared>(band, x, panels, {weights, panel, begin, end}, prefetcher);
  }
}

// Multiplies a band by one panel.
template <class Format, class Band>
void sweep(Format, Band& band, const PackedRows& x, const Panels& panels, int64_t panel) {
  if (band.tiles > 1) return share_panel<Format>(band, x, panels, panel);
  auto prefetcher = prefetcher_for<Format>(panels, panel, 1, panels.inputs());
  add_span<Format>(band, x, panels, {panels.rows<Format>(panel), panel, 0, panels.inputs()}, prefetcher);
}

}  // namespace matmul
