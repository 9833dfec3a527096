// How rows are cut into tiles and bands, and swept over panels of weights.
//
// A kernel sums each output in input order, whatever the tile or thread, so a row's result does not depend
// on its batch.
#pragma once

#include "matmul/panels.h"
#include "common/thread_pool.h"

namespace matmul {

using namespace simd;

constexpr int kTileRows = kAccumulators / 2;
// A band is the rows that sweep the weights together. It should stay in a core's L2 cache, but a short one
// would have the weights fetched too often.
constexpr int64_t kBandBytes = 384 << 10;
constexpr int64_t kMinBandTiles = 96 / kTileRows, kMaxBandTiles = 192 / kTileRows;
// How far ahead of its reading one tile fetches weights.
constexpr int kStreamAheadBytes = 2048;

// A panel is taken in spans of inputs, so that what is unpacked of it stays in the cache while tiles use it.
constexpr int64_t kSpan = 768;

// What a tile's first span adds to.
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

constexpr bool may_have_neighbours(int height) { return height >= kTileRows / 2; }

// Fetches the weights that come next, a little with each chunk that is multiplied.
template <int Planes>
struct Prefetcher {
  const char* next;
  int64_t plane_bytes, bytes_per_chunk;

  ALWAYS_INLINE void advance(int passes) {
    const char* end = next + bytes_per_chunk / passes;
    const uintptr_t first_line = (reinterpret_cast<uintptr_t>(next) + 63) / 64 * 64;
    for (const char* line = reinterpret_cast<const char*>(first_line); line < end; line += 64) {
      UNROLL for (int plane = 0; plane < Planes; ++plane) prefetch<Fetch::kSoon>(line + plane * plane_bytes);
    }
    next = end;
  }
};

// One tile fetches a little ahead of its reading. Several share the job of fetching the next `span` inputs.
template <class Format>
Prefetcher<Format::kPlanes> prefetcher_for(const Panels& panels, int64_t panel, int tiles, int64_t span) {
  const int64_t ahead = tiles == 1 ? kStreamAheadBytes : span * Format::kRowBytes;
  const int64_t bytes_per_chunk = round_up(ceil_div(kChunk * Format::kRowBytes, tiles), kSlices);
  return {panels.rows<Format>(panel) + ahead, panels.plane_bytes<Format>(), bytes_per_chunk};
}

// Some tiles that follow one another, and their sums for one panel. `Outputs` is told of each tile twice:
// shortly before its sums are complete, and then when they are.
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
      if (is_last) outputs_.announce(row, height, span.panel);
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

// Calls sweep(band, x, panels, panel), of the kernel that suits Rows, for every band and panel.
template <class Format, class Rows, class Outputs>
void multiply(Team& team, int matrix, const Rows& x, const Panels& panels, const Outputs& outputs) {
  const int64_t tile_bytes = kTileRows * x.row_bytes();
  const int64_t bands = ceil_div(x.tiles, std::clamp(kBandBytes / tile_bytes, kMinBandTiles, kMaxBandTiles));

  // By value: another core would miss its cache at each link of a chain of references.
  const auto sweep_band = [=](int64_t task) {
    const int64_t index = task / panels.count(), panel = task % panels.count();
    Band band(x, index * x.tiles / bands, (index + 1) * x.tiles / bands, panels.inputs(), outputs);
    sweep(Format{}, band, x, panels, panel);
  };
  team.for_each(bands * panels.count(), sweep_band, matrix);
}

}  // namespace matmul
