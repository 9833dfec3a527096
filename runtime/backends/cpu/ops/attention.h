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
constexpr int kGroupTiles = 4;
// Positions whose keys, or values, stay in the L1 cache while a group's tiles use them.
constexpr int kSpan = 128;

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

  int begin() const { return rows[0].first_visible / kBlockSize * kBlockSize; }
  int end() const { return rows[height - 1].position + 1; }
};

// Tiles of rising positions that go through the cache together, so that it is fetched once for all.
struct Group {
  Tile tiles[kGroupTiles];
  int count;
  const int32_t* blocks;
  int head_dim;
  float soft_cap;

  int begin() const { return tiles[0].begin(); }
  int end() const { return tiles[count - 1].end(); }
  int padded_dim() const { return round_up(head_dim, kBlockSize); }
  // The extra cache line keeps a tile's rows out of one cache set.
  int64_t score_stride() const { return round_up(end() - begin(), kTileWidth) + kTileWidth + 16; }
  int64_t tile_floats() const { return kTileRows * (score_stride() + padded_dim()); }
  int64_t scratch_floats() const { return count * tile_floats(); }
};

// Fetches the group's keys and then its values, a span ahead of their use. Blocks are scattered, so the
// processor cannot foresee them.
template <class Element>
class Prefetcher {
 public:
  Prefetcher(const Group& group, const HeadCache<Element>& cache)
      : cache_(cache),
        blocks_(group.blocks + group.begin() / kBlockSize),
        count_(ceil_div(group.end() - group.begin(), kBlockSize)),
        block_lines_(kBlockSize * cache.padded_dim * sizeof(Element) / 64) {
    advance(lines_for(kSpan, 1));
  }

  // What to fetch in each of `turns` over so many positions.
  int lines_for(int positions, int turns) const { return ceil_div(positions * block_lines_, kBlockSize * turns); }

  ALWAYS_INLINE void advance(int lines) {
    while (lines > 0 && index_ < 2 * count_) {
      const Element* half = index_ < count_ ? cache_.keys(blocks_[index_]) : cache_.values(blocks_[index_ - count_]);
      const int end = std::min(block_lines_, line_ + lines);
      lines -= end - line_;
      for (; line_ < end; ++line_) __builtin_prefetch(reinterpret_cast<const char*>(half) + line_ * 64, 0, 2);
      if (line_ == block_lines_) line_ = 0, ++index_;
    }
  }

 private:
  const HeadCache<Element> cache_;
  const int32_t* blocks_;
  const int count_, block_lines_;
  int index_ = 0, line_ = 0;
};

// One tile's share of a span. `scores` is indexed by position.
template <class Element>
struct Work {
  const Group& group;
  const HeadCache<Element>& cache;
  Prefetcher<Element>& prefetcher;
  int begin, end;
  float* scores;
  // The queries as [head_dim][Rows], and later the sums of weighted values as [Rows][padded_dim].
  float* vectors;
};

template <int Rows, class Element>
__attribute__((noinline)) void score(const Work<Element>& work) {
  const Group& group = work.group;
  const int last_vector = (work.end - 1) / kLanes * kLanes, lines = work.prefetcher.lines_for(kTileWidth, group.count);
  const int64_t stride = group.score_stride(), head_dim = group.head_dim;
  for (int start = work.begin; start <= last_vector; start += kTileWidth) {
    work.prefetcher.advance(lines);
    const Element* keys[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const int position = std::min(start + v * kLanes, last_vector);
      keys[v] = work.cache.keys(group.blocks[position / kBlockSize]) + position % kBlockSize;
    }
    Floats sums[Rows][kTileVectors] = {};
    const float* queries = work.vectors;
    _Pragma("GCC unroll 4") for (int64_t d = 0; d < head_dim; ++d) {
      Floats key[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) key[v] = load(keys[v] + d * kBlockSize);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats query = splat(queries[d * Rows + r]);
        UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = multiply_add(query, key[v], sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) store(work.scores + r * stride + start + v * kLanes, sums[r][v]);
    }
  }
}

// Turns one row's scores into unnormalised weights, and returns their sum.
inline float weigh(const Tile& tile, const Row& row, float soft_cap, float* __restrict scores) {
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  const int begin = tile.begin(), end = round_up(tile.end(), kBlockSize);
  for (int j = begin; soft_cap > 0 && j < end; j += kLanes) {
    store(scores + j, soft_cap * simd::tanh(load(scores + j) / soft_cap));
  }
  for (int j = begin; row.alibi_slope != 0 && j < end; j += kLanes) {
    store(scores + j, load(scores + j) + row.alibi_slope * to_floats(lane_numbers() + (j - row.position)));
  }
  // Overwritten, not multiplied: slots past the end may hold anything.
  std::fill(scores + begin, scores + row.first_visible, kMasked);
  std::fill(scores + row.position + 1, scores + end, kMasked);

  Floats largest = splat(kMasked);
  for (int j = begin; j < end; j += kLanes) largest = max(largest, load(scores + j));
  const float peak = max_of_lanes(largest);
  Floats total = {};
  _Pragma("GCC unroll 2") for (int j = begin; j < end; j += kLanes) {
    const Floats weight = simd::exp(load(scores + j) - peak);
    total += weight;
    store(scores + j, weight);
  }
  return sum_of_lanes(total);
}

template <int Rows, int Vectors, class Element>
__attribute__((noinline)) void mix(const Work<Element>& work, int column) {
  const Group& group = work.group;
  const int64_t stride = group.score_stride(), width = work.cache.padded_dim;
  const int lines = work.prefetcher.lines_for(kBlockSize, group.count * ceil_div(width, Vectors * kLanes));
  Floats sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(work.vectors + r * width + column + v * kLanes);
  }
  for (int start = work.begin; start < work.end; start += kBlockSize) {
    work.prefetcher.advance(lines);
    const Element* values = work.cache.values(group.blocks[start / kBlockSize]) + column;
    const float* weights = work.scores + start;
    const auto add_position = [&](int64_t j) __attribute__((always_inline)) {
      Floats value[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) value[v] = load(values + j * width + v * kLanes);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats weight = splat(weights[r * stride + j]);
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
    UNROLL for (int v = 0; v < Vectors; ++v) store(work.vectors + r * width + column + v * kLanes, sums[r][v]);
  }
}

template <class Element>
void attend(const Group& group, const HeadCache<Element>& cache, float* scratch) {
  const int width = cache.padded_dim;
  const auto vectors_of = [&](int tile) { return scratch + tile * group.tile_floats(); };
  const auto scores_of = [&](int tile) { return vectors_of(tile) + kTileRows * width - group.begin(); };
  Prefetcher<Element> prefetcher(group, cache);
  const auto for_each_span = [&](auto body) {
    for (int start = group.begin(); start < group.end(); start += kSpan) {
      for (int t = 0; t < group.count; ++t) {
        const Tile& tile = group.tiles[t];
        const int begin = std::max(start, tile.begin()), end = std::min(start + kSpan, tile.end());
        const Work<Element> work{group, cache, prefetcher, begin, end, scores_of(t), vectors_of(t)};
        if (begin < end) with_constant<kTileRows>(tile.height, [&](auto rows) { body(rows, work); });
      }
    }
  };

  for (int t = 0; t < group.count; ++t) {
    const Tile& tile = group.tiles[t];
    float* queries = vectors_of(t);
    for (int r = 0; r < tile.height; ++r) {
      for (int d = 0; d < group.head_dim; ++d) queries[d * tile.height + r] = tile.rows[r].data[d];
    }
  }
  for_each_span([](auto rows, const Work<Element>& work) { score<rows()>(work); });

  float totals[kGroupTiles][kTileRows];
  for (int t = 0; t < group.count; ++t) {
    const Tile& tile = group.tiles[t];
    for (int r = 0; r < tile.height; ++r) {
      totals[t][r] = weigh(tile, tile.rows[r], group.soft_cap, scores_of(t) + r * group.score_stride());
    }
    std::fill_n(vectors_of(t), tile.height * width, 0.0f);
  }
  for_each_span([&](auto rows, const Work<Element>& work) {
    int column = 0;
    for (; column + kTileWidth <= width; column += kTileWidth) mix<rows(), kTileVectors>(work, column);
    for (; column < group.head_dim; column += kLanes) mix<rows(), 1>(work, column);
  });

  for (int t = 0; t < group.count; ++t) {
    const float* sums = vectors_of(t);
    for (int r = 0; r < group.tiles[t].height; ++r) {
      float* __restrict result = group.tiles[t].rows[r].data;
      for (int d = 0; d < group.head_dim; ++d) result[d] = sums[r * width + d] / totals[t][r];
    }
  }
}

}  // namespace attention
