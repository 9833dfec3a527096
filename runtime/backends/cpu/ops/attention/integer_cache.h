// A KV cache of 16-bit integers ("codes"), with a scale for each key and each value. They multiply twice as fast as
// floats. products.h says what a cache provides.
//
// An instruction multiplies pairs of codes and adds the two products, so whatever is summed over is stored in pairs. A
// block holds keys as [padded_dim / 2][16 positions][2 columns] and values as [8][padded_dim][2 positions], each
// followed by their 16 scales.
#pragma once

#include "attention/products.h"
#include "common/rounding.h"

namespace attention {

struct IntegerCache {
  static_assert(kSpan <= kLongestRun && kBlockSize == kChunk);

  using Vector = Ints;
  static constexpr int kLaneBytes = 2 * sizeof(int16_t);
  static constexpr bool kScalesValues = true;

  static int half_bytes(int padded_dim) { return kBlockSize * (padded_dim * sizeof(int16_t) + sizeof(float)); }

  static void write(const HeadCache& cache, int32_t slot, const float* key, const float* value) {
    const int width = cache.padded_dim, offset = slot % kBlockSize;
    char *keys = cache.keys(slot / kBlockSize), *values = cache.values(slot / kBlockSize);
    int16_t codes[kMaxHeadDim];
    round_runs<1>(key, 0, width, codes, scales_of(cache, keys) + offset);
    for (int d = 0; d < width; d += 2) {
      std::memcpy(keys + (d / 2 * kBlockSize + offset) * kLaneBytes, codes + d, kLaneBytes);
    }

    scales_of(cache, values)[offset] = round_value(value, width, codes);
    // A NaN in the value makes the key NaN too. Otherwise it would vanish wherever its weight is negligible.
    scales_of(cache, keys)[offset] += 0 * scales_of(cache, values)[offset];
    int16_t* pairs = reinterpret_cast<int16_t*>(values) + offset / 2 * 2 * width + offset % 2;
    for (int d = 0; d < width; ++d) pairs[2 * d] = codes[d];
  }

  // As a scale for each row, and then, from float 16 on, their codes as [chunk][rows][16].
  static void prepare_queries(const Group& group, const Tile& tile, float* queries) {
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
  static ALWAYS_INLINE void score(const Work& work, const char** keys, float* scores) {
    constexpr int kPairBytes = kBlockSize * kLaneBytes;  // two columns of a block's keys
    const int64_t width = work.cache.padded_dim;
    const int16_t* queries = reinterpret_cast<const int16_t*>(work.queries + kChunk);
    Ints sums[Rows][kTileVectors] = {};
    for (int64_t d = 0; d < width; d += kChunk, queries += Rows * kChunk) {
      add_chunk(sums, queries, [&](int pair, int v) { return keys[v] + pair * kPairBytes; });
      UNROLL for (int v = 0; v < kTileVectors; ++v) keys[v] += kChunk / 2 * kPairBytes;
    }
    const float* query_scales = work.queries;
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Floats key_scales = read<Floats>(keys[v]);  // they follow the last column
      UNROLL for (int r = 0; r < Rows; ++r) {
        store(scores + r * kScoreStride + v * kLanes, to_floats(sums[r][v]) * key_scales * query_scales[r]);
      }
    }
  }

  // Of the span at `start`, as far as the group sees it. They are made finite, so that a weight of zero stays zero:
  // slots past the end may hold anything.
  static void read_value_scales(const Group& group, const HeadCache& cache, int start, float* scales) {
    const int end = std::min(start + kSpan, group.end());
    for (int position = std::max(start, group.begin()); position < end; position += kBlockSize) {
      const float* stored = scales_of(cache, cache.values(group.blocks[position / kBlockSize]));
      UNROLL for (int j = 0; j < kBlockSize; j += kLanes) {
        const Floats scale = load(stored + j);
        store(scales + position - start + j, max(scale, -scale) < 0x1p127f ? scale : Floats{});
      }
    }
  }

  // Softmax has multiplied each weight by the scale of its value, and a row's weights are now rounded as one run. The
  // span's products are added up as integers, and scaled once.
  template <int Rows>
  class Weights {
   public:
    ALWAYS_INLINE explicit Weights(const Work& work) {
      round_runs<Rows>(work.scores, kScoreStride, round_up(work.end - work.begin, kBlockSize), codes_, scales_);
    }

    ALWAYS_INLINE Floats scaled(Ints sum, int r) const { return to_floats(sum) * scales_[r]; }

    template <int Vectors>
    ALWAYS_INLINE void add_block(Ints (&sums)[Rows][Vectors], const Work& work, int start, const char* values,
                                 int64_t width) const {
      const int16_t* codes = codes_ + int64_t{start - work.begin} * Rows;
      add_chunk(sums, codes, [&](int pair, int v) { return values + (pair * width + v * kLanes) * kLaneBytes; });
    }

   private:
    alignas(64) int16_t codes_[kSpan * Rows];  // [block][row][16]
    float scales_[Rows];
  };

 private:
  // `half` is a block's keys or its values.
  static float* scales_of(const HeadCache& cache, char* half) {
    return reinterpret_cast<float*>(half + cache.half_bytes) - kBlockSize;
  }

  // Returns the scale. A sum runs over one column of up to kSpan values, which must have a Euclidean norm of at most
  // 2^16 (common/rounding.h). Those values are written one by one, so only a limit on every code can ensure that.
  static float round_value(const float* value, int width, int16_t* codes) {
    constexpr float kLargestCode = 5792;
    static_assert(kLargestCode * kLargestCode * kSpan <= 0x1p32f);
    Floats nan_unless_finite = {};
    for (int d = 0; d < width; d += kLanes) nan_unless_finite += load(value + d) * 0.0f;
    const float scale = largest_magnitude(value, width) / kLargestCode + sum_of_lanes(nan_unless_finite);
    for (int d = 0; d < width; d += kChunk) round_chunk(value + d, splat(1 / scale), codes + d);
    return scale;
  }

  // Adds the products of a chunk of each row with the cached vectors at address(pair, v).
  template <int Rows, int Vectors, class Address>
  static ALWAYS_INLINE void add_chunk(Ints (&sums)[Rows][Vectors], const int16_t* rows, Address address) {
    UNROLL for (int pair = 0; pair < kChunk / 2; ++pair) {
      const auto of_row = [&](int r) { return splat_word(rows + r * kChunk + 2 * pair); };
      const auto cached = [&](int v) { return Pairs(read<Ints>(address(pair, v))); };
      add_outer_product(sums, of_row, cached);
    }
  }
};

}  // namespace attention
