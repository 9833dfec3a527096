// How attention's work is cut up, and how each piece finds its keys and values.
//
//   row     one query head of one token
//   tile    up to 6 rows that share a KV head, and whose sums fit in registers
//   group   up to 4 tiles, which are one task for the thread pool
//   span    128 positions of the sequence, or 8 KV blocks
#pragma once

#include <algorithm>

#include "common/simd.h"

namespace attention {

using namespace simd;

constexpr int kBlockSize = 16;
constexpr int kMaxHeadDim = 512;
constexpr int kTileRows = 6;
constexpr int kTileVectors = kAccumulators / kTileRows;
constexpr int kTileWidth = kTileVectors * kLanes;
constexpr int kGroupTiles = 4;
// A span's keys, or its values, stay in the L1 cache while a group's tiles use them.
constexpr int kSpan = 128;
// From one row's scores to the next row's. Scores are written in whole tile widths, so they may run past the span.
constexpr int kScoreStride = kSpan + kTileWidth;

// One KV head's part of one layer's blocks. In each block it has `half_bytes` of keys, and then as many of values.
struct HeadCache {
  char* first_block;
  int64_t block_stride;
  int half_bytes, padded_dim;

  char* keys(int32_t block) const { return first_block + block * block_stride; }
  char* values(int32_t block) const { return keys(block) + half_bytes; }
};

struct Row {
  float* data;  // the scaled query on entry, the result on return
  int first_visible, position;
  float alibi_slope;
  const float* sink;  // null if the head has none
};

struct Tile {
  Row rows[kTileRows];
  int height;

  int begin() const { return rows[0].first_visible / kBlockSize * kBlockSize; }
  int end() const { return rows[height - 1].position + 1; }
};

// Tiles, in order of position, that go through the KV cache together, so that it is read from memory once for all of
// them.
struct Group {
  Tile tiles[kGroupTiles];
  int count;
  const int32_t* blocks;
  int head_dim;
  float soft_cap;

  int begin() const { return tiles[0].begin(); }
  int end() const { return tiles[count - 1].end(); }
  int padded_dim() const { return round_up(head_dim, kBlockSize); }
  int64_t scratch_floats() const { return count * 2 * kTileRows * padded_dim(); }
};

// Prefetches the group's blocks a span ahead of their use. They are scattered over the pool, so the hardware prefetcher
// cannot predict them.
class Prefetcher {
 public:
  Prefetcher(const Group& group, const HeadCache& cache)
      : cache_(cache),
        block_(group.blocks + group.begin() / kBlockSize),
        end_(group.blocks + ceil_div(group.end(), kBlockSize)),
        block_lines_(2 * cache.half_bytes / 64) {
    advance(kSpan / kBlockSize * block_lines_);
  }

  // How many cache lines to prefetch, to keep pace, in each of `turns` passes over the keys or values of so many
  // positions.
  int lines_for(int positions, int turns) const { return ceil_div(positions * block_lines_, 2 * kBlockSize * turns); }

  ALWAYS_INLINE void advance(int lines) {
    while (lines > 0 && block_ < end_) {
      const char* bytes = cache_.keys(*block_);
      const int begin = line_, end = std::min(block_lines_, begin + lines);
      for (int line = begin; line < end; ++line) prefetch<Fetch::kSoon>(bytes + line * 64);
      lines -= end - begin;
      line_ = end;
      if (end == block_lines_) line_ = 0, ++block_;
    }
  }

 private:
  const HeadCache cache_;
  const int32_t *block_, *const end_;
  const int block_lines_;
  int line_ = 0;
};

// One tile's share of a span.
struct Work {
  const Group& group;
  const HeadCache& cache;
  Prefetcher& prefetcher;
  int begin, end;
  float* scores;         // from `begin` on
  const float* queries;  // as Cache::prepare_queries left them
  float* sums;           // of weighted values, as [rows][padded_dim]

  float* scores_at(int position) const { return scores + (position - begin); }
};

}  // namespace attention
