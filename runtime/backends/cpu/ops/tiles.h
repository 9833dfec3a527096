// How rows are cut into tiles and bands, and swept over panels of weights.
//
// A kernel sums each output in input order, whatever the tile or thread, so a row's result does not depend
// on its batch.
#pragma once

#include "panels.h"

namespace matmul {

using namespace simd;

constexpr int kTileRows = kAccumulators / 2;
// A band is the rows that sweep the weights together. It should stay in a core's L2 cache, but a short one
// would have the weights fetched too often.
constexpr int64_t kBandBytes = 384 << 10;
constexpr int64_t kMinBandTiles = 96 / kTileRows, kMaxBandTiles = 192 / kTileRows;
// How far ahead of its reading one tile fetches weights.
constexpr int kStreamAheadBytes = 2048;

// Rows, spread evenly over tiles: 16 run faster as 8 + 8 than as 12 + 4.
// A tile is stored as [chunk][row][16], which gives its rows constant offsets.
struct PackedRows {
  int64_t rows, tiles, padded_inputs;
  float* data = nullptr;

  PackedRows(int64_t rows, int64_t inputs)
      : rows(rows), tiles(ceil_div(rows, kTileRows)), padded_inputs(round_up(inputs, kChunk)) {}

  int64_t first_row(int64_t tile) const { return tile * rows / tiles; }
  int height(int64_t tile) const { return first_row(tile + 1) - first_row(tile); }
  float* tile_data(int64_t tile) const { return data + first_row(tile) * padded_inputs; }
};

// Fetches the weights that come next, a little with each chunk that is multiplied.
template <int Planes>
struct Prefetcher {
  const char* next;
  int64_t plane_bytes, bytes_per_chunk;

  ALWAYS_INLINE void advance(int passes) {
    const char* end = next + bytes_per_chunk / passes;
    const uintptr_t first_line = round_up(reinterpret_cast<uintptr_t>(next), 64);
    for (const char* line = reinterpret_cast<const char*>(first_line); line < end; line += 64) {
      UNROLL for (int plane = 0; plane < Planes; ++plane) __builtin_prefetch(line + plane * plane_bytes, 0, 2);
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

// Some tiles that follow one another, and their sums for one panel.
class Band {
 public:
  Band(const PackedRows& x, int64_t first_tile, int64_t end_tile)
      : first_row(x.first_row(first_tile)), tiles(end_tile - first_tile) {
    for (int tile = 0; tile <= tiles; ++tile) starts_[tile] = x.first_row(first_tile + tile) - first_row;
    std::fill_n(sums, rows() * kPanelWidth, 0.0f);
  }

  int rows() const { return starts_[tiles]; }

  // Calls body(height, first row, sums), with the height as a compile-time constant.
  template <class Body>
  void for_each_tile(Body body) {
    for (int tile = 0; tile < tiles; ++tile) {
      with_constant<kTileRows>(starts_[tile + 1] - starts_[tile], [&](auto height) {
        body(height, first_row + starts_[tile], sums + starts_[tile] * kPanelWidth);
      });
    }
  }

  const int64_t first_row;
  const int tiles;
  alignas(64) float sums[kMaxBandTiles * kTileRows * kPanelWidth];

 private:
  int starts_[kMaxBandTiles + 1] = {};
};

// For every row and panel: announce(row, panel), sweep(band, panel), and then finish(sums, row, panel).
template <class Announce, class Sweep, class Finish>
void for_each_panel(const ort::Context& context, const PackedRows& x, const Panels& panels, Announce announce,
                    Sweep sweep, Finish finish) {
  const int64_t tile_bytes = kTileRows * x.padded_inputs * sizeof(float);
  const int64_t bands = ceil_div(x.tiles, std::clamp(kBandBytes / tile_bytes, kMinBandTiles, kMaxBandTiles));

  context.parallel_for(bands * panels.count(), [&](int64_t task) {
    const int64_t index = task / panels.count(), panel = task % panels.count();
    Band band(x, index * x.tiles / bands, (index + 1) * x.tiles / bands);
    for (int r = 0; r < band.rows(); ++r) announce(band.first_row + r, panel);
    sweep(band, panel);
    for (int r = 0; r < band.rows(); ++r) finish(band.sums + r * kPanelWidth, band.first_row + r, panel);
  });
}

}  // namespace matmul
