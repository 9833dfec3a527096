// Multiplies integer weights by rows that are rounded to 16-bit integers, twice as many to an instruction as floats.
// Each run of inputs has a scale of its own, and export keeps a run of weights short enough for rounding.h.
#pragma once

#include <numeric>
#include <utility>

#include "common/rounding.h"
#include "matmul/tiles.h"

namespace matmul {

static_assert(kSpan % kLongestRun == 0);

struct RunFactors {
  float scale, sum;  // of the rounded inputs
};

// A tile's codes are stored as [chunk][row][16], and its factors as [run][row]. The last run may be short.
struct RoundedRows : Tiling {
  RoundedRows(int64_t rows, const Panels& panels)
      : Tiling(rows),
        inputs(panels.inputs()),
        run(panels.group_size() >= inputs ? kLongestRun : std::gcd(panels.group_size(), kLongestRun)),
        runs(ceil_div(inputs, run)),
        needs_sums(panels.has_offsets()) {}

  int64_t row_bytes() const { return inputs * sizeof(int16_t) + runs * sizeof(RunFactors); }
  int16_t* codes(int64_t first_row) const { return reinterpret_cast<int16_t*>(memory) + first_row * inputs; }
  RunFactors* factors(int64_t first_row) const { return reinterpret_cast<RunFactors*>(codes(rows)) + first_row * runs; }

  void put(int64_t tile, int r, const float* row) const {
    const int64_t step = height(tile);
    int16_t* to = codes(first_row(tile)) + r * kChunk;
    RunFactors* factor = factors(first_row(tile)) + r;
    for (int64_t start = 0; start < inputs; start += run, factor += step) {
      const int64_t length = std::min(run, inputs - start);
      round_runs<1>(row + start, 0, length, to + start * step, &factor->scale, step);
      if (needs_sums) factor->sum = factor->scale * sum_of_codes(to + start * step, length, step);
    }
  }

  const int64_t inputs, run, runs;
  const bool needs_sums;
  float* memory = nullptr;

 private:
  static ALWAYS_INLINE float sum_of_codes(const int16_t* codes, int64_t length, int64_t step) {
    Floats sum = {};  // of integers below 2^24, so exact
    for (int64_t chunk = 0; chunk < length; chunk += kChunk) {
      UNROLL for (int k = 0; k < kChunk; k += kLanes) sum += to_floats(load_shorts(codes + chunk * step + k));
    }
    return sum_of_lanes(sum);
  }
};

// Adds a span's products to a tile's sums. A band's first tile reads the Stored weights, and leaves them unpacked
// for the others: beside its products, those stores cost nothing.
template <class Stored, class Format, int Rows>
__attribute__((noinline)) void accumulate(const RoundedRows& x, int64_t first_row, const Panels& panels,
                                          const Span& span, Prefetcher<Stored::kPlanes>& shared_prefetcher,
                                          char* unpacked, float* sums) {
  constexpr bool kUnpacks = !std::is_same_v<Format, Int16Format> && may_have_neighbours(Rows);
  constexpr int kFitting = kAccumulators / (2 * Rows + 2);
  constexpr int kAtOnce = std::min(kSlices, kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1);
  // Few sums would each wait for their last product. Integers add up alike in any order.
  constexpr int kChains = Rows * kAtOnce <= 2 ? 2 : 1;
  auto prefetcher = shared_prefetcher;
  const int64_t run = x.run, group_size = panels.group_size(), plane = panels.plane_bytes<Stored>();

  for (int first = 0; first < kSlices; first += kAtOnce) {
    const char* weights = span.weights;
    char* kept = unpacked;
    const int16_t* codes = x.codes(first_row) + span.begin * Rows;
    const RunFactors* factors = x.factors(first_row) + (span.begin ? span.begin / run * Rows : 0);
    int64_t group = span.begin ? span.begin / group_size : 0;
    for (int64_t start = span.begin; start < span.end; start += run, factors += Rows) {
      Ints low[Rows][kAtOnce][kChains] = {}, high[Rows][kAtOnce][kChains] = {};
      for (int64_t left = std::min(run, span.end - start); left > 0; left -= kChunk) {
        prefetcher.advance(kSlices / kAtOnce);
        UNROLL for (int pair = 0; pair < kChunk / 2; ++pair) {
          UNROLL for (int s = 0; s < kAtOnce; ++s) {
            const PairSlice slice = Format::pair(weights, plane, pair, first + s);
            if (kUnpacks) Int16Format::keep(kept, pair, first + s, slice);
            UNROLL for (int r = 0; r < Rows; ++r) {
              const Ints inputs = Ints{} + read<int32_t>(codes + r * kChunk + 2 * pair);
              const int chain = pair % kChains;
              low[r][s][chain] = multiply_add_pairs(inputs, slice.low, low[r][s][chain]);
              high[r][s][chain] = multiply_add_pairs(inputs, slice.high, high[r][s][chain]);
            }
          }
        }
        codes += kChunk * Rows;
        weights += kChunk * Format::kRowBytes;
        if (kUnpacks) kept += kChunk * Int16Format::kRowBytes;
      }
      const float* before = start == 0 ? kNoSums : sums;
      group += start == (group + 1) * group_size;
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        const GroupScaling scaling = panels.pair_scaling<Stored>(span.panel, group, first + s);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const auto add = [&](int at, const Ints* chains, Floats scale, Floats offset) {
            const Ints products = kChains == 2 ? chains[0] + chains[kChains - 1] : chains[0];
            Floats total = load(before + at);
            if (Stored::kBias) total = multiply_add(offset, splat(factors[r].sum), total);
            store(sums + at, multiply_add(to_floats(products) * factors[r].scale, scale, total));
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

template <class Format, class Band>
void sweep(Format, Band& band, const RoundedRows& x, const Panels& panels, int64_t panel) {
  auto prefetcher = prefetcher_for<Format>(panels, panel, band.tiles, std::min(kSpan, x.inputs));
  panels.prefetch_scaling(panel + 1);
  alignas(64) char unpacked[kSpan * Int16Format::kRowBytes];
  for (int64_t begin = 0; begin < x.inputs; begin += kSpan) {
    const int64_t end = std::min(x.inputs, begin + kSpan);
    const Span stored{panels.rows<Format>(panel) + begin * Format::kRowBytes, panel, begin, end};
    bool is_first = true;
    band.add_span(stored, [&](auto height, int64_t row, float* sums) {
      if constexpr (!std::is_same_v<Format, Int16Format> && may_have_neighbours(height())) {
        if (!std::exchange(is_first, false)) {
          const Span span{unpacked, panel, begin, end};
          return accumulate<Format, Int16Format, height()>(x, row, panels, span, prefetcher, nullptr, sums);
        }
      }
      accumulate<Format, Format, height()>(x, row, panels, stored, prefetcher, unpacked, sums);
    });
  }
}

}  // namespace matmul
