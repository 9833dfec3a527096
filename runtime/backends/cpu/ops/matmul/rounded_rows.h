// The activations of integer_kernel.h: rows of floats, rounded to 16-bit or 8-bit integers ("codes").
//
// A row is cut into runs of consecutive inputs, and each run has a scale of its own. A run never crosses a group of
// weights, so all its products are added up as integers and then scaled once.
#pragma once

#include <numeric>

#include "common/rounding.h"
#include "matmul/tiles.h"

namespace matmul {

// What turns a run's integer products back into floats.
struct RunFactors {
  float scale;
  float sum;  // of the rounded inputs, to be multiplied by the weights' offset
};

// An Inputs type says how long a run is, and how it is rounded. `round` stores each chunk of codes `tile_height` chunks
// after the one before.

// Twice as many products to an instruction as floats. common/rounding.h explains why they cannot overflow, provided
// that the Euclidean norm of a run of weights is at most 2^16, which export sees to.
struct Int16Inputs {
  using Code = int16_t;
  static constexpr int kFixedRun = 0;  // it depends on the weights' groups

  static int64_t run_length(const Panels& panels) {
    return panels.group_size() >= panels.inputs() ? kLongestRun : std::gcd(panels.group_size(), kLongestRun);
  }

  static ALWAYS_INLINE void round(const float* from, int64_t length, Code* to, int64_t tile_height, bool needs_sum,
                                  RunFactors& factors) {
    round_runs<1>(from, 0, length, to, &factors.scale, tile_height);
    if (!needs_sum) return;
    Floats sum = {};  // of integers below 2^24, so exact
    for (int64_t chunk = 0; chunk < length; chunk += kChunk) {
      UNROLL for (int k = 0; k < kChunk; k += kLanes) sum += to_floats(load_shorts(to + chunk * tile_height + k));
    }
    factors.sum = factors.scale * sum_of_lanes(sum);
  }
};

// Four times as many products to an instruction as floats, with 4-bit weights only. A run is one group of weights, and
// an input is off by at most 1 / 254 of the largest in its run.
struct Int8Inputs {
  using Code = int8_t;
  static constexpr int kFixedRun = QuadFormat::kGroupSize;

  static constexpr int64_t run_length(const Panels&) { return kFixedRun; }

  static ALWAYS_INLINE void round(const float* from, int64_t, Code* to, int64_t tile_height, bool,
                                  RunFactors& factors) {
    const float scale = largest_magnitude(from, kFixedRun) * (1 / 127.0f);
    Floats sum = {};
    UNROLL for (int k = 0; k < kFixedRun; k += kLanes) {
      const Floats shifted = multiply_add(load(from + k), splat(1 / scale), splat(kRounder));
      store_low_bytes(to + k / kChunk * kChunk * tile_height + k % kChunk, shifted);
      sum += shifted - kRounder;  // NaN if any input is
    }
    factors = {scale, scale * sum_of_lanes(sum)};
  }
};

// A tile's codes are stored as [chunk][row][16], and its factors as [run][row]. All tiles' codes come first, and then
// all their factors. The last run of a row may be short.
template <class Inputs>
struct RoundedRows : Tiling {
  using Code = typename Inputs::Code;

  RoundedRows(int64_t rows, const Panels& panels)
      : Tiling(rows),
        inputs(panels.inputs()),
        run(Inputs::run_length(panels)),
        runs(ceil_div(inputs, run)),
        needs_sums(panels.has_offsets()) {}

  int64_t row_bytes() const { return inputs * sizeof(Code) + runs * sizeof(RunFactors); }
  Code* codes(int64_t first_row) const { return reinterpret_cast<Code*>(memory) + first_row * inputs; }
  RunFactors* factors(int64_t first_row) const { return reinterpret_cast<RunFactors*>(codes(rows)) + first_row * runs; }

  // Stores `row` as row r of a tile.
  void put(int64_t tile, int r, const float* row) const {
    const int64_t tile_height = height(tile);
    Code* to = codes(first_row(tile)) + r * kChunk;
    RunFactors* factor = factors(first_row(tile)) + r;
    for (int64_t start = 0; start < inputs; start += run, factor += tile_height) {
      const int64_t length = std::min(run, inputs - start);
      Inputs::round(row + start, length, to + start * tile_height, tile_height, needs_sums, *factor);
    }
  }

  const int64_t inputs, run, runs;
  const bool needs_sums;
  float* memory = nullptr;
};

}  // namespace matmul
