// Attention of a few query rows over one KV head of one sequence, read in place through its block table.
//
// Every sum runs in position order and masked positions add exact zeros, so a row's result does not
// depend on which rows share its tile.
#pragma once

#include <algorithm>
#include <limits>

#include "simd.h"

namespace attention {

using namespace simd;

constexpr int kBlockSize = 16;
constexpr int kTileRows = 6;
constexpr int kTileVectors = kAccumulators / kTileRows;
constexpr int kTileWidth = kTileVectors * kLanes;

// A block holds, per KV head, keys as [padded_dim][16] and then values as [16][padded_dim].
template <class Element>
struct HeadCache {
  Element* first_block;
  int64_t block_stride;
  int padded_dim;

  Element* keys(int32_t block) const { return first_block + block * block_stride; }
  Element* values(int32_t block) const { return keys(block) + kBlockSize * padded_dim; }
};

struct Row {
  float* data;  // the scaled query on entry, the result on return
  int first_visible, position;
  float alibi_slope;
};

struct Tile {
  Row rows[kTileRows];
  int height;
  const int32_t* blocks;
  int head_dim;
  float soft_cap;

  int begin() const { return rows[0].first_visible / kBlockSize * kBlockSize; }
  int end() const { return rows[height - 1].position + 1; }
  int64_t score_stride() const { return round_up(end() - begin(), kTileWidth); }
  int64_t scratch_floats() const { return height * (score_stride() + round_up(head_dim, kBlockSize)); }
};

template <int Rows, class Element>
void score(const Tile& tile, const HeadCache<Element>& cache, const float* queries, float* scores) {
  const int begin = tile.begin(), last_vector = (tile.end() - 1) / kLanes * kLanes;
  const int64_t stride = tile.score_stride();
  const auto keys_at = [&](int position) {
    position = std::min(position, last_vector);
    return cache.keys(tile.blocks[position / kBlockSize]) + position % kBlockSize;
  };
  for (int start = begin; start <= last_vector; start += kTileWidth) {
    const Element *keys[kTileVectors], *next_keys[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      keys[v] = keys_at(start + v * kLanes);
      next_keys[v] = keys_at(start + kTileWidth + v * kLanes);
    }
    Floats sums[Rows][kTileVectors] = {};
    for (int64_t d = 0; d < tile.head_dim; ++d) {
      Floats key[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        key[v] = load(keys[v] + d * kBlockSize);
        // Short tiles are decode steps, whose cache comes from memory in scattered blocks.
        if (Rows < kTileRows) __builtin_prefetch(next_keys[v] + d * kBlockSize);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats query = splat(queries[d * Rows + r]);
        UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = multiply_add(query, key[v], sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        store(scores + r * stride + start - begin + v * kLanes, sums[r][v]);
      }
    }
  }
}

// Turns one row's scores into unnormalised weights, and returns their sum.
inline float weigh(const Tile& tile, const Row& row, float* scores) {
  const Floats masked = splat(-std::numeric_limits<float>::infinity());
  const int begin = tile.begin(), length = tile.end() - begin;
  Floats largest = masked;
  for (int j = 0; j < length; j += kLanes) {
    const Ints positions = lane_numbers() + (begin + j);
    Floats value = load(scores + j);
    if (tile.soft_cap > 0) value = tile.soft_cap * simd::tanh(value / tile.soft_cap);
    if (row.alibi_slope != 0) {
      value += row.alibi_slope * to_floats(positions - row.position);
    }
    // Selected, not multiplied: slots past the end may hold anything.
    value = positions > row.position ? masked : value;
    value = positions < row.first_visible ? masked : value;
    largest = max(largest, value);
    store(scores + j, value);
  }
  const float peak = max_of_lanes(largest);
  Floats total = {};
  for (int j = 0; j < length; j += kLanes) {
    const Floats weight = simd::exp(load(scores + j) - peak);
    total += weight;
    store(scores + j, weight);
  }
  return sum_of_lanes(total);
}

template <int Rows, int Vectors, class Element>
void mix(const Tile& tile, const HeadCache<Element>& cache, const float* weights, const float* totals,
         int column) {
  const int begin = tile.begin(), end = tile.end();
  const int64_t stride = tile.score_stride();
  Floats sums[Rows][Vectors] = {};
  for (int start = begin; start < end; start += kBlockSize) {
    const Element* values = cache.values(tile.blocks[start / kBlockSize]) + column;
    const int later = std::min(start + 2 * kBlockSize, end - 1);
    const Element* later_values = cache.values(tile.blocks[later / kBlockSize]) + column;
    const float* block_weights = weights + (start - begin);
    const int64_t filled = std::min(kBlockSize, end - start);
    for (int64_t j = 0; j < filled; ++j) {
      Floats value[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        value[v] = load(values + j * cache.padded_dim + v * kLanes);
        if (Rows < kTileRows) __builtin_prefetch(later_values + j * cache.padded_dim + v * kLanes);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats weight = splat(block_weights[r * stride + j]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(weight, value[v], sums[r][v]);
      }
    }
  }
  const int columns = std::min(Vectors * kLanes, tile.head_dim - column);
  UNROLL for (int r = 0; r < Rows; ++r) {
    float result[Vectors * kLanes];
    UNROLL for (int v = 0; v < Vectors; ++v) store(result + v * kLanes, sums[r][v] / totals[r]);
    std::copy_n(result, columns, tile.rows[r].data + column);
  }
}

template <class Element>
void attend(const Tile& tile, const HeadCache<Element>& cache, float* scratch) {
  with_constant<kTileRows>(tile.height, [&](auto height) {
    constexpr int kRows = height();
    float* scores = scratch;
    float* queries = scratch + kRows * tile.score_stride();
    for (int r = 0; r < kRows; ++r) {
      for (int d = 0; d < tile.head_dim; ++d) queries[d * kRows + r] = tile.rows[r].data[d];
    }
    score<kRows>(tile, cache, queries, scores);

    float totals[kRows];
    for (int r = 0; r < kRows; ++r) totals[r] = weigh(tile, tile.rows[r], scores + r * tile.score_stride());

    int column = 0;
    for (; column + kTileWidth <= tile.head_dim; column += kTileWidth) {
      mix<kRows, kTileVectors>(tile, cache, scores, totals, column);
    }
    for (; column < tile.head_dim; column += kLanes) mix<kRows, 1>(tile, cache, scores, totals, column);
  });
}

}  // namespace attention
