// Multiplies integer weights by rows that are rounded to 16-bit integers, which takes half the instructions.
//
// Each run of inputs has a scale of its own, so an input is off by at most 1 / 65534 of its run's
// largest. That is finer than the float16 in which the models that come here keep their KV cache.
#pragma once

#include <numeric>

#include "tiles.h"

namespace matmul {

// So many products of 8 and 16 bits cannot overflow 32.
constexpr int64_t kLongestRun = 64;

struct RunFactors {
  float scale, sum;  // of the rounded inputs
};

// A tile's codes are stored as [chunk][row][16], and its factors as [run][row].
struct RoundedRows {
  RoundedRows(const PackedRows& x, const Panels& panels)
      : inputs(panels.inputs()),
        run(std::gcd(std::gcd(inputs, panels.group_size()), kLongestRun)),
        runs(inputs / run),
        rows(x.rows) {}

  int64_t scratch_floats() const { return rows * (inputs / 2 + runs * 2); }
  int16_t* codes(int64_t first_row) const { return reinterpret_cast<int16_t*>(memory) + first_row * inputs; }
  RunFactors* factors(int64_t first_row) const { return reinterpret_cast<RunFactors*>(codes(rows)) + first_row * runs; }

  void round_tile(const PackedRows& x, int64_t tile) const {
    const int64_t height = x.height(tile), first_row = x.first_row(tile);
    for (int64_t index = 0; index < runs; ++index) {
      for (int r = 0; r < height; ++r) {
        const int64_t at = index * run * height + r * kChunk;
        factors(first_row)[index * height + r] = round_run(x.tile_data(tile) + at, codes(first_row) + at, height);
      }
    }
  }

  const int64_t inputs, run, runs, rows;
  float* memory = nullptr;

 private:
  ALWAYS_INLINE RunFactors round_run(const float* from, int16_t* to, int64_t height) const {
    using Shorts = int16_t __attribute__((vector_size(kLanes * 2)));
    constexpr float kLargestCode = 32767, kRounder = 0x1.8p23f;
    // As integers, under which NaN is the largest and so reaches the output.
    Ints largest = Ints(splat(1e-30f));
    for (int64_t chunk = 0; chunk < run * height; chunk += kChunk * height) {
      for (int k = 0; k < kChunk; k += kLanes) {
        const Ints magnitude = Ints(load(from + chunk + k)) & 0x7FFFFFFF;
        largest = magnitude > largest ? magnitude : largest;
      }
    }
    int32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, largest[lane]);
    const float scale = read<float>(&bits) / kLargestCode, inverse = 1 / scale;

    Floats sum = {};  // of integers below 2^24, so exact
    for (int64_t chunk = 0; chunk < run * height; chunk += kChunk * height) {
      for (int k = 0; k < kChunk; k += kLanes) {
        const Floats shifted = load(from + chunk + k) * inverse + kRounder;
        const Shorts rounded = __builtin_convertvector(Ints(shifted), Shorts);
        std::memcpy(to + chunk + k, &rounded, sizeof rounded);
        sum += shifted - kRounder;
      }
    }
    return {scale, scale * sum_of_lanes(sum)};
  }
};

template <class Format, int Rows>
__attribute__((noinline)) void accumulate_integers(const RoundedRows& x, int64_t first_row, const Panels& panels,
                                                   int64_t panel, Prefetcher<Format::kPlanes>& shared_prefetcher,
                                                   float* sums) {
  constexpr int kFitting = kAccumulators / (2 * Rows + 2);
  constexpr int kAtOnce = std::min(kSlices, kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1);
  auto prefetcher = shared_prefetcher;
  const int64_t run = x.run, group_size = panels.group_size(), plane = panels.plane_bytes<Format>();

  for (int first = 0; first < kSlices; first += kAtOnce) {
    const char* weights = panels.rows<Format>(panel);
    const int16_t* codes = x.codes(first_row);
    const RunFactors* factors = x.factors(first_row);
    for (int64_t start = 0, group = 0; start < x.inputs; start += run, factors += Rows) {
      Ints low[Rows][kAtOnce] = {}, high[Rows][kAtOnce] = {};
      for (int64_t done = 0; done < run; done += kChunk) {
        prefetcher.advance(kSlices / kAtOnce);
        UNROLL for (int pair = 0; pair < kChunk / 2; ++pair) {
          UNROLL for (int s = 0; s < kAtOnce; ++s) {
            const PairSlice slice = Format::pair(weights, plane, pair, first + s);
            UNROLL for (int r = 0; r < Rows; ++r) {
              const Ints inputs = Ints{} + read<int32_t>(codes + r * kChunk + 2 * pair);
              low[r][s] = multiply_add_pairs(inputs, slice.low, low[r][s]);
              high[r][s] = multiply_add_pairs(inputs, slice.high, high[r][s]);
            }
          }
        }
        codes += kChunk * Rows;
        weights += kChunk * Format::kRowBytes;
      }
      group += start == (group + 1) * group_size;
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        const GroupScaling scaling = panels.scaling(panel, group, first + s, Format::kBias);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const auto add = [&](float* to, Ints products, Floats scale, Floats offset) {
            const Floats total = multiply_add(offset, splat(factors[r].sum), load(to));
            store(to, multiply_add(to_floats(products) * factors[r].scale, scale, total));
          };
          float* to = sums + r * kPanelWidth + (first + s) * kLanes;
          add(to, low[r][s], scaling.scale.low, scaling.offset.low);
          add(to + kHalfPanel, high[r][s], scaling.scale.high, scaling.offset.high);
        }
      }
    }
  }
  shared_prefetcher = prefetcher;
}

template <class Format>
void sweep_integers(Band& band, const RoundedRows& x, const Panels& panels, int64_t panel) {
  auto prefetcher = prefetcher_for<Format>(panels, panel, band.tiles, x.inputs);
  panels.prefetch_scaling(panel + 1);
  band.for_each_tile([&](auto height, int64_t row, float* sums) {
    accumulate_integers<Format, height()>(x, row, panels, panel, prefetcher, sums);
  });
}

}  // namespace matmul
