// Attention of a few query rows over one KV head of one sequence, read in place through its block table.
//
// As in FlashAttention, positions are taken a span at a time with an online softmax, so the scores of a whole sequence
// are never stored. Spans start at fixed positions, every sum runs in position order and masked positions add exact
// zeros, so a row's result does not depend on which rows share its tile.
#pragma once

#include <limits>

#include "attention/products.h"

namespace attention {

// One row's online softmax. Its weights are exp(score - the largest score so far), and are not yet divided by their
// total.
class Softmax {
 public:
  // A sink is a first score, which has no value: it only adds to the total.
  void start_with(float sink) {
    peak_ = std::max(sink, peak_);
    total_[0] = 1;
  }

  // Turns a span's scores into weights, in place. If one is the largest so far, the total and the row's weighted sums
  // of earlier values are scaled down to match.
  ALWAYS_INLINE void weigh(const Work& work, const Row& row, float* __restrict scores, float* __restrict sums) {
    const int length = round_up(work.end - work.begin, kBlockSize);
    adjust(row, work.group.soft_cap, work.begin, length, scores);
    Floats largest = load(scores);
    for (int j = kLanes; j < length; j += kLanes) largest = max(largest, load(scores + j));
    if (const float peak = max_of_lanes(largest); peak > peak_) {
      const Floats shrinking = simd::exp(splat(peak_ - peak));
      for (int d = 0; d < work.cache.padded_dim; d += kLanes) store(sums + d, load(sums + d) * shrinking);
      total_ *= shrinking;
      peak_ = peak;
    }
    const Floats peak = splat(peak_);
    Floats total = total_;
    UNROLL_BY_4 for (int j = 0; j < length; j += kLanes) {
      const Floats weight = simd::exp(load(scores + j) - peak);
      total += weight;
      store(scores + j, weight);
    }
    total_ = total;
  }

  float total() const { return sum_of_lanes(total_); }

 private:
  // Applies the soft cap, ALiBi, and the causal and sliding-window masks.
  static ALWAYS_INLINE void adjust(const Row& row, float soft_cap, int begin, int length, float* scores) {
    constexpr float kMasked = -std::numeric_limits<float>::infinity();
    for (int j = 0; soft_cap > 0 && j < length; j += kLanes) {
      store(scores + j, soft_cap * simd::tanh(load(scores + j) / soft_cap));
    }
    for (int j = 0; row.alibi_slope != 0 && j < length; j += kLanes) {
      store(scores + j, load(scores + j) + row.alibi_slope * to_floats(lane_numbers() + (begin + j - row.position)));
    }
    if (row.first_visible <= begin && row.position >= begin + length - 1) return;
    // Overwritten, not multiplied: slots past the end may hold anything.
    for (int j = 0; j < length; j += kLanes) {
      const Ints positions = lane_numbers() + (begin + j);
      const Floats causal = positions <= row.position ? load(scores + j) : splat(kMasked);
      store(scores + j, positions >= row.first_visible ? causal : splat(kMasked));
    }
  }

  Floats total_ = {};
  float peak_ = std::numeric_limits<float>::lowest();
};

// Replaces each row's query with its result. Cache is FloatCache or IntegerCache.
template <class Cache>
void attend(const Group& group, const HeadCache& cache, float* scratch) {
  const int width = cache.padded_dim;
  const auto queries_of = [&](int tile) { return scratch + 2 * tile * kTileRows * width; };
  const auto sums_of = [&](int tile) { return queries_of(tile) + kTileRows * width; };
  Prefetcher prefetcher(group, cache);
  for (int t = 0; t < group.count; ++t) {
    Cache::prepare_queries(group, group.tiles[t], queries_of(t));
    std::fill_n(sums_of(t), group.tiles[t].height * width, 0.0f);
  }

  Softmax softmaxes[kGroupTiles][kTileRows];
  for (int t = 0; t < group.count; ++t) {
    for (int r = 0; r < group.tiles[t].height; ++r) {
      if (const float* sink = group.tiles[t].rows[r].sink) softmaxes[t][r].start_with(*sink);
    }
  }
  alignas(64) float scores[kGroupTiles][kTileRows * kScoreStride];
  for (int start = group.begin() / kSpan * kSpan; start < group.end(); start += kSpan) {
    const auto for_each_tile = [&](auto body) {
      for (int t = 0; t < group.count; ++t) {
        const Tile& tile = group.tiles[t];
        const int begin = std::max(start, tile.begin()), end = std::min(start + kSpan, tile.end());
        if (begin < end) body(t, Work{group, cache, prefetcher, begin, end, scores[t], queries_of(t), sums_of(t)});
      }
    };
    for_each_tile([&](int t, const Work& work) {
      const Tile& tile = group.tiles[t];
      with_constant<kTileRows>(tile.height, [&](auto rows) { score_keys<Cache, rows()>(work); });
      for (int r = 0; r < tile.height; ++r) {
        softmaxes[t][r].weigh(work, tile.rows[r], work.scores + r * kScoreStride, work.sums + r * width);
      }
    });
    for_each_tile([&](int t, const Work& work) {
      with_constant<kTileRows>(group.tiles[t].height, [&](auto rows) { add_values<Cache, rows()>(work); });
    });
  }

  for (int t = 0; t < group.count; ++t) {
    for (int r = 0; r < group.tiles[t].height; ++r) {
      float* __restrict result = group.tiles[t].rows[r].data;
      const float *sums = sums_of(t) + r * width, share = 1 / softmaxes[t][r].total();
      for (int d = 0, length = group.head_dim; d < length; ++d) result[d] = sums[d] * share;
    }
  }
}

}  // namespace attention
