// Multiplies 4-bit weights by rows that are rounded to bytes, four times as many to an instruction as floats.
// Each group's inputs have a scale of their own, so one is off by at most 1 / 254 of their largest.
#pragma once

#include "common/rounding.h"
#include "matmul/tiles.h"

namespace matmul {

// A tile is stored as [group][row].
struct ByteRows : Tiling {
  static constexpr int kGroupSize = QuadFormat::kGroupSize;

  struct Group {
    int8_t codes[kGroupSize];
    float scale, sum;  // of the rounded inputs
  };

  ByteRows(int64_t rows, const Panels& panels) : Tiling(rows), groups(panels.inputs() / kGroupSize) {}

  int64_t row_bytes() const { return groups * sizeof(Group); }
  Group* tile_data(int64_t first_row) const { return reinterpret_cast<Group*>(memory) + first_row * groups; }

  void put(int64_t tile, int r, const float* row) const {
    Group* to = tile_data(first_row(tile)) + r;
    const int64_t step = height(tile);
    for (int64_t group = 0; group < groups; ++group) round(row + group * kGroupSize, to[group * step]);
  }

  const int64_t groups;
  float* memory = nullptr;

 private:
  static ALWAYS_INLINE void round(const float* from, Group& to) {
    const float scale = largest_magnitude(from, kGroupSize) * (1 / 127.0f);
    Floats sum = {};
    UNROLL for (int k = 0; k < kGroupSize; k += kLanes) {
      const Floats shifted = multiply_add(load(from + k), splat(1 / scale), splat(kRounder));
      store_low_bytes(to.codes + k, shifted);
      sum += shifted - kRounder;  // NaN if any input is
    }
    to.scale = scale;
    to.sum = scale * sum_of_lanes(sum);
  }
};

template <int Rows>
__attribute__((noinline)) void accumulate(const ByteRows::Group* x, const Panels& panels, int64_t panel,
                                          Prefetcher<QuadFormat::kPlanes>& shared_prefetcher, float* sums) {
  constexpr int kAtOnce = kSlices > 1 && 4 * Rows + 4 <= kAccumulators ? 2 : 1;
  constexpr int kChunkBytes = kChunk * QuadFormat::kRowBytes;
  auto prefetcher = shared_prefetcher;
  const int64_t plane = panels.plane_bytes<QuadFormat>(), groups = panels.inputs() / ByteRows::kGroupSize;

  for (int first = 0; first < kSlices; first += kAtOnce) {
    const char* weights = panels.rows<QuadFormat>(panel);
    for (int64_t group = 0; group < groups; ++group) {
      const ByteRows::Group* rows = x + group * Rows;
      QuadSums low[Rows][kAtOnce], high[Rows][kAtOnce];
      UNROLL for (int k = 0; k < ByteRows::kGroupSize; k += kChunk, weights += kChunkBytes) {
        prefetcher.advance(kSlices / kAtOnce);
        UNROLL for (int quad = 0; quad < kChunk / 4; ++quad) {
          UNROLL for (int s = 0; s < kAtOnce; ++s) {
            const PairSlice slice = QuadFormat::quad(weights, plane, quad, first + s);
            UNROLL for (int r = 0; r < Rows; ++r) {
              const Ints inputs = Ints{} + read<int32_t>(rows[r].codes + k + 4 * quad);
              low[r][s].add(slice.low, inputs);
              high[r][s].add(slice.high, inputs);
            }
          }
        }
      }
      const float* before = group == 0 ? kNoSums : sums;
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        const GroupScaling scaling = panels.pair_scaling<QuadFormat>(panel, group, first + s);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const auto add = [&](int at, QuadSums products, Floats scale, Floats offset) {
            const Floats total = multiply_add(offset, splat(rows[r].sum), load(before + at));
            store(sums + at, multiply_add(to_floats(products.totals()) * rows[r].scale, scale, total));
          };
          const int at = r * kPanelWidth + (first + s) * kLanes;
          add(at, low[r][s], scaling.scale.low, scaling.offset.low);
          add(at + kHalfPanel, high[r][s], scaling.scale.high, scaling.offset.high);
        }
      }
    }
  }
  shared_prefetcher = prefetcher;
}

template <class Band>
void sweep(QuadFormat, Band& band, const ByteRows& x, const Panels& panels, int64_t panel) {
  auto prefetcher = prefetcher_for<QuadFormat>(panels, panel, band.tiles, panels.inputs());
  panels.prefetch_scaling(panel + 1);
  band.add_span({nullptr, panel, 0, panels.inputs()}, [&](auto height, int64_t row, float* sums) {
    accumulate<height()>(x.tile_data(row), panels, panel, prefetcher, sums);
  });
}

}  // namespace matmul
