// The delta rule on one head's state, a [key, value] matrix S. For each token:
//
//   S = decay * S;  S += key * strength * (value - key . S);  result = query . S
//
// The columns of S never meet. So S is stored in strips of columns, and one strip, which fits in L1, goes through all
// the tokens before the next one starts. Each lane sums its own column, from the first row to the last.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/simd.h"

namespace recurrent {

using namespace simd;

// A cache line at least, and two vectors at least, so that the sums' latencies overlap.
constexpr int kStripWidth = std::max(16, 2 * kLanes);
constexpr int kStripVectors = kStripWidth / kLanes;
// Every instruction set's strips fill this many columns, so that a state's size is the same for all.
constexpr int kColumnMultiple = 32;

struct Gates {
  float decay, strength;

  static Gates of(float strength_logit, float step, float rate) {
    // Below this nothing is left of the state, and products would be subnormal, which is slow.
    constexpr float kLeastLogDecay = -30.0f;
    const float log_decay = -rate * (std::max(step, 0.0f) + std::log1p(std::exp(-std::abs(step))));
    return {log_decay < kLeastLogDecay ? 0.0f : std::exp(log_decay), 1.0f / (1.0f + std::exp(-strength_logit))};
  }
};

// One sequence's tokens, as one head sees them.
struct Tokens {
  int count, key_dim;
  const float *queries, *keys;
  int64_t key_stride;
  const Gates* gates;
  int64_t value_stride;
};

// Takes a strip from `source` to `destination`, which may be the same, and replaces its `values` with the results.
//
// The pass that writes a token into the strip also reads it with that token's query and with the next token's key. Only
// the first token's key needs a pass of its own, which adds the same terms in the same order. The first
// token's pass also fetches the strip `ahead`, since memory would otherwise stand idle for half of a decode step.
NEVER_INLINE inline void advance_strip(const Tokens& tokens, float* values, const float* source, float* destination,
                                       const float* ahead) {
  const int key_dim = tokens.key_dim;
  Floats recalled[kStripVectors] = {};
  for (int row = 0; row < key_dim; ++row) {
    const Floats key = splat(tokens.keys[row]);
    if (source != destination) prefetch<Fetch::kToWrite>(destination + row * kStripWidth);
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      recalled[v] = multiply_add(key, load(source + row * kStripWidth + v * kLanes), recalled[v]);
    }
  }

  for (int token = 0; token < tokens.count; ++token, values += tokens.value_stride, source = ahead = destination) {
    const float* query = tokens.queries + token * tokens.key_stride;
    const float* key = tokens.keys + token * tokens.key_stride;
    const float* next_key = token + 1 < tokens.count ? key + tokens.key_stride : key;
    const Floats decay = splat(tokens.gates[token].decay);
    Floats written[kStripVectors], results[kStripVectors];
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      written[v] = (load(values + v * kLanes) - decay * recalled[v]) * tokens.gates[token].strength;
      recalled[v] = results[v] = Floats{};
    }
    UNROLL_BY_4 for (int row = 0; row < key_dim; ++row) {
      const Floats writing = splat(key[row]), reading = splat(query[row]), recalling = splat(next_key[row]);
      UNROLL for (int at = 0; at < kStripWidth; at += kChunk) prefetch<Fetch::kSoon>(ahead + row * kStripWidth + at);
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const int at = row * kStripWidth + v * kLanes;
        const Floats state = multiply_add(writing, written[v], decay * load(source + at));
        store(destination + at, state);
        results[v] = multiply_add(reading, state, results[v]);
        recalled[v] = multiply_add(recalling, state, recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < kStripVectors; ++v) store(values + v * kLanes, results[v]);
  }
}

}  // namespace recurrent
