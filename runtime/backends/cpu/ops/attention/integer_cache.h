// A KV cache of 16-bit integers, with a scale for each key and each value. They multiply twice as fast as floats.
//
// A block holds keys as [padded_dim / 2][16 positions][2] and values as [8][padded_dim][2 positions], each followed
// by their 16 scales. What is summed over is side by side.
#pragma once

#include "attention/tiles.h"
#include "common/rounding.h"

namespace attention {

struct IntegerCache {
  static_assert(kSpan <= kLongestRun && kBlockSize == kChunk);

  static int half_bytes(int padded_dim) { return kBlockSize * (padded_dim * sizeof(int16_t) + sizeof(float)); }

  static void write(const HeadCache& cache, int32_t slot, const float* key, const float* value) {
    const int width = cache.padded_dim, offset = slot % kBlockSize;
    char *keys = cache.keys(slot / kBlockSize), *values = cache.values(slot / kBlockSize);
    int16_t codes[kMaxHeadDim];
    round_runs<1>(key, 0, width, codes, scales(cache, keys) + offset);
    for (int d = 0; d < width; d += 2) std::memcpy(keys + (d / 2 * kBlockSize + offset) * 4, codes + d, 4);

    scales(cache, values)[offset] = round_value(value, width, codes);
    scales(cache, keys)[offset] += 0 * scales(cache, values)[offset];  // so that a light weight hides no NaN
    int16_t* pairs = reinterpret_cast<int16_t*>(values) + offset / 2 * 2 * width + offset % 2;
    for (int d = 0; d < width; ++d) pairs[2 * d] = codes[d];
  }

  // As a scale for each row, and then their codes as [chunk][rows][16].
  static void keep_queries(const Group& group, const Tile& tile, float* queries) {
    int16_t* codes = reinterpret_cast<int16_t*>(queries + kChunk);
    float padded[kMaxHeadDim];
    std::fill(padded + group.head_dim, padded + group.padded_dim(), 0.0f);
    for (int r = 0; r < tile.height; ++r) {
      const float* query = tile.rows[r].data;
      if (group.head_dim % kChunk) query = std::copy_n(query, group.head_dim, padded) - group.head_dim;
      round_runs<1>(query, 0, group.padded_dim(), codes + r * kChunk, queries + r, tile.height);
    }
  }

  template <int Rows>
  __attribute__((noinline)) static void score(const Work& work) {
    const Group& group = work.group;
    const int last_vector = (work.end - 1) / kLanes * kLanes;
    const int lines = work.prefetcher.lines_for(kTileWidth, group.count);
    const int64_t width = work.cache.padded_dim;
    for (int start = work.begin; start <= last_vector; start += kTileWidth) {
      work.prefetcher.advance(lines);
      const char* keys[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int position = std::min(start + v * kLanes, last_vector);
        keys[v] = work.cache.keys(group.blocks[position / kBlockSize]) + position % kBlockSize * 4;
      }
      Ints sums[Rows][kTileVectors] = {};
      const int16_t* queries = reinterpret_cast<const int16_t*>(work.queries + kChunk);
      for (int64_t d = 0; d < width; d += kChunk, queries += Rows * kChunk) {
        add_chunk(sums, queries, [&](int pair, int v) { return keys[v] + pair * 4 * kBlockSize; });
        UNROLL for (int v = 0; v < kTileVectors; ++v) keys[v] += kChunk / 2 * 4 * kBlockSize;
      }
      float* scores = work.scores_at(start);
      const float* query_scales = work.queries;
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats key_scales = read<Floats>(keys[v]);
        UNROLL for (int r = 0; r < Rows; ++r) {
          store(scores + r * kScoreStride + v * kLanes, to_floats(sums[r][v]) * key_scales * query_scales[r]);
        }
      }
    }
  }

  // A span's weights take in the values' scales, and are then rounded as one run.
  template <int Rows>
  __attribute__((noinline)) static void mix(const Work& work) {
    constexpr float kNegligible = 1e-20f;  // lighter weights would make subnormal products, which are slow
    const int length = round_up(work.end - work.begin, kBlockSize);
    alignas(64) float weights[Rows][kSpan];
    for (int block = 0; block < length; block += kBlockSize) {
      char* values = work.cache.values(work.group.blocks[(work.begin + block) / kBlockSize]);
      UNROLL for (int j = 0; j < kBlockSize; j += kLanes) {
        const Floats value_scales = load(scales(work.cache, values) + j);  // anything, in slots past the end
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats weight = load(work.scores_at(work.begin + block + j) + r * kScoreStride);
          store(weights[r] + block + j, weight * (weight > kNegligible ? value_scales : Floats{}));
        }
      }
    }
    RoundedWeights<Rows> rounded;
    round_runs<Rows>(weights[0], kSpan, length, rounded.codes, rounded.scales);

    int column = 0;
    for (; column + kTileWidth <= work.cache.padded_dim; column += kTileWidth) {
      mix_columns<Rows, kTileVectors>(work, rounded, column);
    }
    for (; column < work.group.head_dim; column += kLanes) mix_columns<Rows, 1>(work, rounded, column);
  }

 private:
  template <int Rows>
  struct RoundedWeights {
    alignas(64) int16_t codes[kSpan * Rows];  // [block][row][16]
    float scales[Rows];
  };

  static float* scales(const HeadCache& cache, char* half) {
    return reinterpret_cast<float*>(half + cache.half_bytes) - kBlockSize;
  }

  // Values are summed over positions, so it is the largest code that bounds a span's Euclidean length.
  static float round_value(const float* value, int width, int16_t* codes) {
    constexpr float kLargestCode = 5792;
    static_assert(kLargestCode * kLargestCode * kSpan <= 0x1p32f);
    Floats nan_unless_finite = {};
    for (int d = 0; d < width; d += kLanes) nan_unless_finite += load(value + d) * 0.0f;
    const float scale = largest_magnitude(value, width) / kLargestCode + sum_of_lanes(nan_unless_finite);
    for (int d = 0; d < width; d += kLanes) {
      store_low_halves(codes + d, multiply_add(load(value + d), splat(1 / scale), splat(kRounder)));
    }
    return scale;
  }

  // Adds the products of a chunk of each row with the cached vectors at address(pair, v).
  template <int Rows, int Vectors, class Address>
  static ALWAYS_INLINE void add_chunk(Ints (&sums)[Rows][Vectors], const int16_t* rows, Address address) {
    UNROLL for (int pair = 0; pair < kChunk / 2; ++pair) {
      Ints cached[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) cached[v] = read<Ints>(address(pair, v));
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Ints both = Ints{} + read<int32_t>(rows + r * kChunk + 2 * pair);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add_pairs(both, cached[v], sums[r][v]);
      }
    }
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) static void mix_columns(const Work& work, const RoundedWeights<Rows>& weights, int column) {
    const Group& group = work.group;
    const int64_t width = work.cache.padded_dim;
    const int lines = work.prefetcher.lines_for(kBlockSize, group.count * ceil_div(width, Vectors * kLanes));
    Ints sums[Rows][Vectors] = {};
    const int16_t* codes = weights.codes;
    for (int start = work.begin; start < work.end; start += kBlockSize, codes += Rows * kChunk) {
      work.prefetcher.advance(lines);
      const char* values = work.cache.values(group.blocks[start / kBlockSize]) + column * 4;
      add_chunk(sums, codes, [&](int pair, int v) { return values + (pair * width + v * kLanes) * 4; });
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        float* to = work.sums + r * width + column + v * kLanes;
        store(to, multiply_add(to_floats(sums[r][v]), splat(weights.scales[r]), load(to)));
      }
    }
  }
};

}  // namespace attention
