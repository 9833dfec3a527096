// The loops around a matmul kernel: register blocking and cache blocking.
//
// A row is one token's activations. From the smallest piece of work to the largest:
//
//   chunk   16 inputs, the step of a kernel's inner loop
//   span    up to 768 inputs of one panel of weights (panels.h), few enough to stay in the cache once unpacked
//   tile    a few rows, whose sums fit in registers
//   band    as many tiles as fit in the L2 cache. One band times one panel is one task for the thread pool.
//
// A kernel sums each output in input order, whatever the tile or thread, so a row's result does not depend on its
// batch.
#pragma once

#include "matmul/panels.h"

namespace matmul {

using namespace simd;

constexpr int kTileRows = kAccumulators / 2;
// Each band reads all the weights once. It should stay in a core's L2 cache, but with too few rows to a band the
// weights would be read from memory too often.
constexpr int64_t kBandBytes = 384 << 10;
constexpr int64_t kMinBandTiles = 96 / kTileRows, kMaxBandTiles = 192 / kTileRows;
// How far ahead a band of a single tile prefetches weights.
constexpr int kStreamAheadBytes = 2048;

constexpr int64_t kSpan = 768;

// Zeros for a tile's first span to add to, which saves clearing its sums.
alignas(64) inline constexpr float kNoSums[kTileRows * kPanelWidth] = {};

struct Span {
  const char* weights;
  int64_t panel, begin, end;
};

// Rows, spread evenly over tiles: 16 run faster as 8 + 8 than as 12 + 4.
struct Tiling {
  explicit Tiling(int64_t rows) : rows(rows), tiles(ceil_div(rows, kTileRows)) {}

  int64_t first_row(int64_t tile) const { return tile * rows / tiles; }
  int height(int64_t tile) const { return first_row(tile + 1) - first_row(tile); }

  const int64_t rows, tiles;
};

// How many slices of a panel a kernel takes in one pass, given how many fit in registers. It must divide kSlices.
constexpr int slices_at_once(int fitting) { return std::min(kSlices, fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1); }

// Rows are spread evenly, so a tile that is less than half full is the only tile.
constexpr bool may_have_neighbours(int height) { return height >= kTileRows / 2; }

// Prefetches the weights that come next, a little with each chunk that is multiplied.
template <int Planes>
struct Prefetcher {
  const char* next;
  int64_t plane_bytes, bytes_per_chunk;

  // A kernel that goes over each chunk in several passes, a few slices at a time, prefetches a part in each.
  ALWAYS_INLINE void advance(int passes) {
    const char* end = next + bytes_per_chunk / passes;
    const uintptr_t first_line = (reinterpret_cast<uintptr_t>(next) + 63) / 64 * 64;
    for (const char* line = reinterpret_cast<const char*>(first_line); line < end; line += 64) {
      UNROLL for (int plane = 0; plane < Planes; ++plane) prefetch<Fetch::kSoon>(line + plane * plane_bytes);
    }
    next = end;
  }
};

// A single tile prefetches a little ahead of what it reads. Several tiles share the job of prefetching the weights for
// the next `span` inputs.
template <class Format>
Prefetcher<Format::kPlanes> prefetcher_for(const Panels& panels, int64_t panel, int tiles, int64_t span) {
  const int64_t ahead = tiles == 1 ? kStreamAheadBytes : span * Format::kRowBytes;
  const int64_t bytes_per_chunk = round_up(ceil_div(kChunk * Format::kRowBytes, tiles), kSlices);
  return {panels.rows<Format>(panel) + ahead, panels.plane_bytes<Format>(), bytes_per_chunk};
}

// Consecutive tiles, and their sums for one panel. `Outputs` is the Epilogue, which prefetches a tile's output before
// the last span and writes it afterwards.
template <class Outputs>
class Band {
 public:
  Band(const Tiling& x, int64_t first_tile, int64_t end_tile, int64_t inputs, const Outputs& outputs)
      : tiles(end_tile - first_tile), inputs_(inputs), outputs_(outputs) {
    for (int tile = 0; tile <= tiles; ++tile) first_rows_[tile] = x.first_row(first_tile + tile);
  }

  // Calls add(height, first row, sums) for each tile, with the height as a compile-time constant.
  template <class Add>
  void add_span(const Span& span, Add add) {
    const bool is_last = span.end == inputs_;
    for (int tile = 0; tile < tiles; ++tile) {
      const int64_t row = first_rows_[tile], height = first_rows_[tile + 1] - row;
      float* sums = sums_ + (row - first_rows_[0]) * kPanelWidth;
      if (is_last) outputs_.prefetch_output(row, height, span.panel);
      with_constant<kTileRows>(height, [&](auto rows) { add(rows, row, sums); });
      if (is_last) outputs_.finish(sums, row, height, span.panel);
    }
  }

  const int tiles;

 private:
  const int64_t inputs_;
  const Outputs& outputs_;
  int64_t first_rows_[kMaxBandTiles + 1];
  alignas(64) float sums_[kMaxBandTiles * kTileRows * kPanelWidth];
};

}  // namespace matmul
