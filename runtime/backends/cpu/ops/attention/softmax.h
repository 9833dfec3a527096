// Softmax, a span at a time.
//
// A span's weights are exp(score - the span's largest score), so they depend on no other span, and any thread can
// compute them. The spans' results are then merged in position order, as in FlashAttention's online softmax.
#pragma once

#include <limits>

#include "attention/tiles.h"

namespace attention {

constexpr float kNoPeak = std::numeric_limits<float>::lowest();

// e^x for x <= 0, within about 3 ulp, and exactly 1 for 0. Below 2^-62.5 it is exactly 0, so masked scores weigh
// nothing, and no weight makes a subnormal product, which would be slow. NaN stays NaN.
//
// It goes stage by stage over several vectors, because each stage must wait for the one before.
template <int Count>
ALWAYS_INLINE void exponentiate(Floats (&x)[Count]) {
  // The power of two is built 2^64 times too small, which makes 2^-63 a zero. The series makes up for that.
  constexpr float kLog2E = 1.44269504f, kBiasedRounder = kRounder + 63, kGain = 0x1p64f;
  constexpr float kMinimax[] = {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f};  // for 2^rest
  Floats shifted[Count], series[Count];
  UNROLL for (int i = 0; i < Count; ++i) {
    x[i] = max(splat(-63 / kLog2E), x[i]);
    shifted[i] = multiply_add(x[i], splat(kLog2E), splat(kBiasedRounder));
    x[i] = multiply_add(x[i], splat(kLog2E), kBiasedRounder - shifted[i]);
    series[i] = splat(0.00132647272f * kGain);
  }
  UNROLL for (float coefficient : kMinimax) {
    UNROLL for (int i = 0; i < Count; ++i) series[i] = multiply_add(series[i], x[i], splat(coefficient * kGain));
  }
  UNROLL for (int i = 0; i < Count; ++i) x[i] = series[i] * Floats(Words(shifted[i]) << 23);
}

// For each row of a tile: its largest score over some positions, and the sum of its weights there.
struct Totals {
  Totals() { std::fill_n(peaks, kRowLanes, kNoPeak); }

  // Takes in the span that follows those positions.
  ALWAYS_INLINE Shares merge(const Totals& span) {
    Shares shares;
    UNROLL for (int r = 0; r < kRowLanes; r += kLanes) {
      const Floats peak = max(load(peaks + r), load(span.peaks + r));
      Floats both[] = {load(peaks + r) - peak, load(span.peaks + r) - peak};
      exponentiate(both);
      store(shares.earlier + r, both[0]);
      store(shares.span + r, both[1]);
      store(peaks + r, peak);
      store(weights + r, multiply_add(load(span.weights + r), both[1], load(weights + r) * both[0]));
    }
    return shares;
  }

  float peaks[kRowLanes], weights[kRowLanes] = {};
};

// Applies the soft cap, ALiBi, and the causal and sliding-window masks.
ALWAYS_INLINE void adjust(const Work& work, const Row& row, int length, float* scores) {
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  const float soft_cap = work.group.soft_cap;
  const int begin = work.begin, last_visible = std::min(row.position, work.end - 1);
  for (int j = 0; soft_cap > 0 && j < length; j += kLanes) {
    store(scores + j, soft_cap * simd::tanh(load(scores + j) / soft_cap));
  }
  for (int j = 0; row.alibi_slope != 0 && j < length; j += kLanes) {
    store(scores + j, load(scores + j) + row.alibi_slope * to_floats(lane_numbers() + (begin + j - row.position)));
  }
  if (row.first_visible <= begin && last_visible >= begin + length - 1) return;
  // Overwritten, not multiplied: slots past the end may hold anything.
  for (int j = 0; j < length; j += kLanes) {
    const Ints positions = lane_numbers() + (begin + j);
    const Floats causal = positions <= last_visible ? load(scores + j) : splat(kMasked);
    store(scores + j, positions >= row.first_visible ? causal : splat(kMasked));
  }
}

// Turns a tile's scores for a span into weights, in place. With ScalesValues, each is left multiplied by the scale of
// its value, from `value_scales`, which starts where the scores do.
template <bool ScalesValues>
NEVER_INLINE Totals weigh(const Work& work, const Tile& tile, const float* value_scales) {
  const int length = round_up(work.end - work.begin, kSoftmaxWidth);
  Totals totals;
  for (int r = 0; r < tile.height; ++r) {
    float* scores = work.scores + r * kScoreStride;
    adjust(work, tile.rows[r], length, scores);
    Floats largest = splat(kNoPeak);
    for (const float* at = scores; at < scores + length; at += kSoftmaxWidth) {
      const Floats front = max(load(at), load(at + kLanes)), back = max(load(at + 2 * kLanes), load(at + 3 * kLanes));
      largest = max(largest, max(front, back));
    }
    totals.peaks[r] = max_of_lanes(largest);
  }
  for (int r = 0; r < tile.height; ++r) {
    float* scores = work.scores + r * kScoreStride;
    const Floats peak = splat(totals.peaks[r]);
    Floats total = {};
    for (int j = 0; j < length; j += kSoftmaxWidth) {
      Floats weights[kSoftmaxVectors];
      UNROLL for (int v = 0; v < kSoftmaxVectors; ++v) weights[v] = load(scores + j + v * kLanes) - peak;
      exponentiate(weights);
      UNROLL for (int v = 0; v < kSoftmaxVectors; ++v) {
        total += weights[v];
        store(scores + j + v * kLanes, ScalesValues ? weights[v] * load(value_scales + j + v * kLanes) : weights[v]);
      }
    }
    totals.weights[r] = sum_of_lanes(total);
  }
  return totals;
}

}  // namespace attention
