// Multiplies packed rows by panels of weights.
//
// Each output is one chain of multiply-adds in input order, whatever the tile or thread, so a row's
// result does not depend on its batch.
#pragma once

#include "panels.h"
#include "scratch.h"

namespace matmul {

using namespace simd;

constexpr int kTileRows = kAccumulators / 2;
// The packed rows that sweep the weights together should stay in a core's L2 cache.
constexpr int64_t kBandBytes = 384 << 10;
constexpr int64_t kMinBandTiles = 4;
constexpr int kStreamAheadBytes = 2048;
// From this many tiles on, it is cheaper to decode a quantised panel once than in each of them.
constexpr int64_t kDecodeOnceTiles = 2;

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

// Weights to fetch from memory while a tile computes: `stride` bytes further for each input.
struct Prefetch {
  const char* from;
  int64_t stride;
};

template <class Format, int Rows>
void multiply_tile(const float* packed, const Panels& panels, int64_t panel, const char* rows, Prefetch ahead,
                   float* sums) {
  constexpr int kFitting = kAccumulators / (2 * Rows + (Format::kScaled ? 4 : 0));
  constexpr int kAtOnce = std::min(kSlices, kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1);
  const int64_t inputs = panels.inputs(), group_size = panels.group_size<Format>();

  for (int first = 0; first < kSlices; first += kAtOnce) {
    Floats low[Rows][kAtOnce] = {}, high[Rows][kAtOnce] = {};
    GroupScaling scaling[kAtOnce] = {};
    const char* weights = rows;
    const char* upcoming = ahead.from;
    for (int64_t start = 0, group = 0; start < inputs; start += kChunk) {
      if (Format::kScaled && start == group * group_size) {
        UNROLL for (int s = 0; s < kAtOnce; ++s) scaling[s] = panels.scaling(panel, group, first + s);
        ++group;
      }
      const float* x = packed + start * Rows;
      const float* end = x + std::min<int64_t>(kChunk, inputs - start);
      for (; x < end; ++x, weights += Format::kRowBytes, upcoming += ahead.stride) {
        UNROLL for (int line = 0; line < Format::kRowBytes; line += 64) __builtin_prefetch(upcoming + line, 0, 2);
        UNROLL for (int s = 0; s < kAtOnce; ++s) {
          Slice slice = Format::widen(weights, first + s);
          if (Format::kScaled) slice = scaling[s].apply(slice);
          UNROLL for (int r = 0; r < Rows; ++r) {
            const Floats input = splat(x[r * kChunk]);
            low[r][s] = multiply_add(input, slice.low, low[r][s]);
            high[r][s] = multiply_add(input, slice.high, high[r][s]);
          }
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        float* to = sums + r * kPanelWidth + (first + s) * kLanes;
        store(to, low[r][s]);
        store(to + kHalfPanel, high[r][s]);
      }
    }
  }
}

// The panel as float32 in this thread's scratch memory, or null if there is none.
template <class Format>
const char* decoded(const Panels& panels, int64_t panel) {
  static thread_local Scratch scratch;
  float* rows = scratch.floats(panels.inputs() * kPanelWidth);
  for (int slice = 0; rows && slice < kSlices; ++slice) {
    panels.for_each_row<Format>(panel, slice, [&](int64_t k, Slice weights) {
      store(rows + k * kPanelWidth + slice * kLanes, weights.low);
      store(rows + k * kPanelWidth + slice * kLanes + kHalfPanel, weights.high);
    });
  }
  return reinterpret_cast<const char*>(rows);
}

// Calls finish(sums, row, panel) with the 32 sums of every row and panel.
template <class Format, class Finish>
void multiply(const ort::Context& context, const PackedRows& x, const Panels& panels, Finish finish) {
  const int64_t panel_bytes = panels.inputs() * Format::kRowBytes;
  const int64_t tile_bytes = kTileRows * x.padded_inputs * sizeof(float);
  const int64_t bands = ceil_div(x.tiles, std::max(kMinBandTiles, kBandBytes / tile_bytes));

  context.parallel_for(bands * panels.count(), [&](int64_t task) {
    const int64_t band = task / panels.count(), panel = task % panels.count();
    const int64_t first_tile = band * x.tiles / bands, tiles = (band + 1) * x.tiles / bands - first_tile;
    const char* stored = panels.rows<Format>(panel);
    const char* floats = Format::kScaled && tiles >= kDecodeOnceTiles ? decoded<Format>(panels, panel) : nullptr;

    for (int64_t tile = first_tile; tile < first_tile + tiles; ++tile) {
      // One tile streams its own panel. Several share the job of fetching the next one.
      Prefetch ahead{stored + kStreamAheadBytes, Format::kRowBytes};
      if (tiles > 1) {
        const int64_t share = (tile - first_tile) * panel_bytes / tiles;
        ahead = {stored + panel_bytes + share, ceil_div(Format::kRowBytes, tiles)};
      }
      alignas(64) float sums[kTileRows * kPanelWidth];
      with_constant<kTileRows>(x.height(tile), [&](auto rows) {
        if (floats) return multiply_tile<PlainFormat<float>, rows()>(x.tile_data(tile), panels, panel, floats, ahead, sums);
        multiply_tile<Format, rows()>(x.tile_data(tile), panels, panel, stored, ahead, sums);
      });
      for (int r = 0; r < x.height(tile); ++r) finish(sums + r * kPanelWidth, x.first_row(tile) + r, panel);
    }
  });
}

}  // namespace matmul
