// A KV cache of float32 or float16. products.h says what a cache provides.
//
// A block holds keys as [padded_dim][16 positions], and values as [16 positions][padded_dim].
#pragma once

#include <cmath>

#include "attention/products.h"

namespace attention {

template <class Element>
struct FloatCache {
  using Vector = Floats;
  static constexpr int kLaneBytes = sizeof(Element);
  static constexpr bool kScalesValues = false;

  static int half_bytes(int padded_dim) { return kBlockSize * padded_dim * sizeof(Element); }

  // A value that is not finite is stored as zero, and makes its key NaN instead. A NaN score can be masked for the rows
  // that must not see it, whereas a NaN value would get through their weight of zero.
  static void write(const HeadCache& cache, int32_t slot, const float* key, const float* value) {
    const int block = slot / kBlockSize, offset = slot % kBlockSize;
    Element* keys = reinterpret_cast<Element*>(cache.keys(block)) + offset;
    Element* values = reinterpret_cast<Element*>(cache.values(block)) + offset * cache.padded_dim;
    for (int d = 0; d < cache.padded_dim; ++d) {
      narrow(key[d] + 0 * value[d], keys[d * kBlockSize]);
      narrow(std::isfinite(value[d]) ? value[d] : 0.0f, values[d]);
    }
  }

  // As [head_dim][rows].
  static void prepare_queries(const Group& group, const Tile& tile, float* queries) {
    for (int r = 0; r < tile.height; ++r) {
      for (int d = 0, height = tile.height; d < group.head_dim; ++d) queries[d * height + r] = tile.rows[r].data[d];
    }
  }

  template <int Rows>
  static ALWAYS_INLINE void score(const Work& work, const char* const* keys, float* scores) {
    const int64_t head_dim = work.group.head_dim;
    const float* queries = work.queries;
    Floats sums[Rows][kTileVectors] = {};
    UNROLL_BY_4 for (int64_t d = 0; d < head_dim; ++d) {
      const auto query = [&](int r) { return splat(queries[d * Rows + r]); };
      const auto key = [&](int v) { return load(elements(keys[v]) + d * kBlockSize); };
      add_outer_product(sums, query, key);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) store(scores + r * kScoreStride + v * kLanes, sums[r][v]);
    }
  }

  // The weights are read where softmax left them.
  template <int Rows>
  struct Weights {
    explicit Weights(const Work&) {}

    static ALWAYS_INLINE Floats scaled(Floats sum, int) { return sum; }

    template <int Vectors>
    static ALWAYS_INLINE void add_block(Floats (&sums)[Rows][Vectors], const Work& work, int start, const char* values,
                                        int64_t width) {
      const float* weights = work.scores_at(start);
      const auto add_position = [&](int64_t j) INLINE_LAMBDA {
        const auto weight = [&](int r) { return splat(weights[r * kScoreStride + j]); };
        const auto value = [&](int v) { return load(elements(values) + j * width + v * kLanes); };
        add_outer_product(sums, weight, value);
      };
      if (start + kBlockSize <= work.end) {
        UNROLL_BY_4 for (int j = 0; j < kBlockSize; ++j) add_position(j);
      } else {
        NO_UNROLL for (int j = 0; j < work.end - start; ++j) add_position(j);  // later slots may hold anything
      }
    }
  };

 private:
  static const Element* elements(const char* bytes) { return reinterpret_cast<const Element*>(bytes); }
};

}  // namespace attention
