// The short causal convolution before the delta rule, on one head's channels of one sequence.
#pragma once

#include <algorithm>

#include "common/simd.h"

namespace recurrent {

using namespace simd;

// Every pointer is to the head's first channel.
struct Convolution {
  int taps, dim;
  int64_t channels;      // the stride of the weights and of a tail
  const float* weights;  // [taps, channels], oldest first
  const float* tail;     // the taps - 1 inputs before this step, or null for zeros
  const float* inputs;
  int64_t input_stride;
  int count;

  // Null stands for zeros. A negative token belongs to an earlier step.
  const float* input(int token) const {
    if (token >= 0) return inputs + token * input_stride;
    return tail ? tail + (token + taps - 1) * channels : nullptr;
  }

  // Writes SiLU of a token's convolution, and zeros up to `padded_dim`, which is a whole number of vectors.
  void apply(int token, float* __restrict to, int padded_dim) const {
    // Tokens lie pages apart, which the processor's own prefetcher does not follow.
    constexpr int kTokensAhead = 4;
    if (token + kTokensAhead < count) {
      for (int d = 0; d < dim; d += kChunk) prefetch<Fetch::kNow>(input(token + kTokensAhead) + d);
    }
    std::fill_n(to, padded_dim, 0.0f);
    for (int tap = 0; tap < taps; ++tap) {
      const float *from = input(token + tap + 1 - taps), *weight = weights + tap * channels;
      for (int d = 0; from && d < dim; ++d) to[d] += from[d] * weight[d];
    }
    for (int d = 0; d < padded_dim; d += kLanes) store(to + d, load(to + d) * sigmoid(load(to + d)));
  }

  // Oldest first, so that `to` may be the old tail.
  void keep_tail(float* to) const {
    for (int token = count + 1 - taps; token < count; ++token, to += channels) {
      const float* from = input(token);
      if (!from) std::fill_n(to, dim, 0.0f);
      if (from && from != to) std::copy_n(from, dim, to);
    }
  }
};

inline float sum_of_squares(const float* values, int padded_dim) {
  Floats sums = {};
  for (int d = 0; d < padded_dim; d += kLanes) sums = multiply_add(load(values + d), load(values + d), sums);
  return sum_of_lanes(sums);
}

}  // namespace recurrent
