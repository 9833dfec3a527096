// The two matrix products of attention, for one tile and span: queries times keys, and softmax weights times values.
//
// The walk through the block table is the same for every type of KV cache, and is written here. A Cache (float_cache.h,
// integer_cache.h) brings the layout of a block and the arithmetic:
//
//   half_bytes, write    how large a block's keys are (its values are as large), and how a token is stored
//   prepare_queries      stores a tile's queries in the form that `score` reads
//   Vector               what products are added up in
//   kLaneBytes           from one position's key to the next, and from one column's values to the next
//   score                the scores of one tile width of positions
//   kScalesValues        whether each value has a scale, which `read_value_scales` then gives
//   Weights<Rows>        a span's softmax weights, in the form that multiplies the values
#pragma once

#include "attention/tiles.h"
#include "common/dot_products.h"

namespace attention {

// sums[r][v] += of_row(r) * cached(v): the innermost step of both products, all in registers.
template <class Vector, int Rows, int Vectors, class OfRow, class Cached>
ALWAYS_INLINE void add_outer_product(Vector (&sums)[Rows][Vectors], OfRow of_row, Cached cached) {
  decltype(cached(0)) loaded[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = cached(v);
  UNROLL for (int r = 0; r < Rows; ++r) {
    const Vector factor = of_row(r);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      if constexpr (std::is_same_v<Vector, Ints>) {
        sums[r][v] = loaded[v].multiply_add(factor, sums[r][v]);
      } else {
        sums[r][v] = multiply_add(factor, loaded[v], sums[r][v]);
      }
    }
  }
}

// Fills work.scores. Each lane of a vector is one position.
template <class Cache, int Rows>
NEVER_INLINE void score_keys(const Work& work) {
  const Group& group = work.group;
  const int last_vector = (work.end - 1) / kLanes * kLanes;
  const Prefetcher prefetcher(group, work.cache, Prefetcher::kKeys, work.tile, group.count);
  for (int start = work.begin; start <= last_vector; start += kTileWidth) {
    UNROLL for (int j = 0; j < kTileWidth; j += kBlockSize) prefetcher.fetch(start + j + kSpan);
    const char* keys[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      // Past the end there may be no block, so the last vector is read again. Its scores there are never used.
      const int position = std::min(start + v * kLanes, last_vector);
      keys[v] = work.cache.keys(group.blocks[position / kBlockSize]) + position % kBlockSize * Cache::kLaneBytes;
    }
    Cache::template score<Rows>(work, keys, work.scores_at(start));
  }
}

// Adds the weighted values to Vectors vectors of each row's sums, from `column` on. Each lane is one column of the
// head.
template <class Cache, int Rows, int Vectors, class Weights>
NEVER_INLINE void add_value_columns(const Work& work, const Weights& weights, const Destination& to, int column) {
  const Group& group = work.group;
  const int64_t width = work.cache.padded_dim;
  const int passes = ceil_div(width, Vectors * kLanes), turn = work.tile * passes + column / (Vectors * kLanes);
  const Prefetcher prefetcher(group, work.cache, Prefetcher::kValues, turn, group.count * passes);

  typename Cache::Vector sums[Rows][Vectors] = {};
  for (int start = work.begin; start < work.end; start += kBlockSize) {
    prefetcher.fetch(start + kSpan);
    const char* values = work.cache.values(group.blocks[start / kBlockSize]) + int64_t{column} * Cache::kLaneBytes;
    weights.add_block(sums, work, start, values, width);
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) to.add(r, r * width + column + v * kLanes, weights.scaled(sums[r][v], r));
  }
}

// Adds the span's values to the destination, weighted by work.scores, which softmax has turned into weights.
template <class Cache, int Rows>
NEVER_INLINE void add_values(const Work& work, const Destination& to) {
  const typename Cache::template Weights<Rows> weights(work);
  int column = 0;
  for (; column + kTileWidth <= work.cache.padded_dim; column += kTileWidth) {
    add_value_columns<Cache, Rows, kTileVectors>(work, weights, to, column);
  }
  for (; column < work.group.head_dim; column += kLanes) add_value_columns<Cache, Rows, 1>(work, weights, to, column);
}

}  // namespace attention
