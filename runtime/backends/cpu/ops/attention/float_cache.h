// A KV cache of float32 or float16. A block holds keys as [padded_dim][16], and values as [16][padded_dim].
#pragma once

#include <cmath>

#include "attention/tiles.h"

namespace attention {

template <class Element>
struct FloatCache {
  static int half_bytes(int padded_dim) { return kBlockSize * padded_dim * sizeof(Element); }

  // A value that is not finite spoils its key instead. Scores can be masked, but a weight of zero hides no NaN.
  static void write(const HeadCache& cache, int32_t slot, const float* key, const float* value) {
    Element* keys = elements(cache.keys(slot / kBlockSize)) + slot % kBlockSize;
    Element* values = elements(cache.values(slot / kBlockSize)) + slot % kBlockSize * cache.padded_dim;
    for (int d = 0; d < cache.padded_dim; ++d) {
      narrow(key[d] + 0 * value[d], keys[d * kBlockSize]);
      narrow(std::isfinite(value[d]) ? value[d] : 0.0f, values[d]);
    }
  }

  // As [head_dim][rows].
  static void keep_queries(const Group& group, const Tile& tile, float* queries) {
    for (int r = 0; r < tile.height; ++r) {
      for (int d = 0, height = tile.height; d < group.head_dim; ++d) queries[d * height + r] = tile.rows[r].data[d];
    }
  }

  template <int Rows>
  __attribute__((noinline)) static void score(const Work& work) {
    const Group& group = work.group;
    const int last_vector = (work.end - 1) / kLanes * kLanes;
    const int lines = work.prefetcher.lines_for(kTileWidth, group.count);
    const int64_t head_dim = group.head_dim;
    for (int start = work.begin; start <= last_vector; start += kTileWidth) {
      work.prefetcher.advance(lines);
      const Element* keys[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int position = std::min(start + v * kLanes, last_vector);
        keys[v] = elements(work.cache.keys(group.blocks[position / kBlockSize])) + position % kBlockSize;
      }
      Floats sums[Rows][kTileVectors] = {};
      const float* queries = work.queries;
      _Pragma("GCC unroll 4") for (int64_t d = 0; d < head_dim; ++d) {
        Floats key[kTileVectors];
        UNROLL for (int v = 0; v < kTileVectors; ++v) key[v] = load(keys[v] + d * kBlockSize);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats query = splat(queries[d * Rows + r]);
          UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = multiply_add(query, key[v], sums[r][v]);
        }
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        float* scores = work.scores_at(start) + r * kScoreStride;
        UNROLL for (int v = 0; v < kTileVectors; ++v) store(scores + v * kLanes, sums[r][v]);
      }
    }
  }

  template <int Rows>
  static void mix(const Work& work) {
    int column = 0;
    for (; column + kTileWidth <= work.cache.padded_dim; column += kTileWidth) {
      mix_columns<Rows, kTileVectors>(work, column);
    }
    for (; column < work.group.head_dim; column += kLanes) mix_columns<Rows, 1>(work, column);
  }

 private:
  static Element* elements(char* bytes) { return reinterpret_cast<Element*>(bytes); }

  template <int Rows, int Vectors>
  __attribute__((noinline)) static void mix_columns(const Work& work, int column) {
    const Group& group = work.group;
    const int64_t width = work.cache.padded_dim;
    const int lines = work.prefetcher.lines_for(kBlockSize, group.count * ceil_div(width, Vectors * kLanes));
    Floats sums[Rows][Vectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(work.sums + r * width + column + v * kLanes);
    }
    for (int start = work.begin; start < work.end; start += kBlockSize) {
      work.prefetcher.advance(lines);
      const Element* values = elements(work.cache.values(group.blocks[start / kBlockSize])) + column;
      const float* weights = work.scores_at(start);
      const auto add_position = [&](int64_t j) __attribute__((always_inline)) {
        Floats value[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) value[v] = load(values + j * width + v * kLanes);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats weight = splat(weights[r * kScoreStride + j]);
          UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(weight, value[v], sums[r][v]);
        }
      };
      if (start + kBlockSize <= work.end) {
        _Pragma("GCC unroll 4") for (int j = 0; j < kBlockSize; ++j) add_position(j);
      } else {
        _Pragma("GCC unroll 1") for (int j = 0; j < work.end - start; ++j) add_position(j);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) store(work.sums + r * width + column + v * kLanes, sums[r][v]);
    }
  }
};

}  // namespace attention
