// How attention's work is cut up, and how each piece finds its keys and values.
//
//   row     one query head of one token
//   tile    up to 6 rows that share a KV head, and whose sums fit in registers
//   group   up to 8 tiles, which are usually one task for the thread pool
//   span    128 positions of the sequence, or 8 KV blocks
//   piece   2 spans. Where a step has too few groups for its threads, each piece of a group is a task.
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
constexpr int kGroupTiles = 8, kGroupRows = kGroupTiles * kTileRows;
// A span's keys, or its values, stay in the L1 cache while a group's tiles use them.
constexpr int kSpan = 128;
constexpr int kPieceSpans = 2;
constexpr int kSoftmaxVectors = 4, kSoftmaxWidth = kSoftmaxVectors * kLanes;
static_assert(kSpan % kSoftmaxWidth == 0);
// Room for a number for each row of a tile, in whole vectors.
constexpr int kRowLanes = round_up(kTileRows, kLanes);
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
  int height() const { return (count - 1) * kTileRows + tiles[count - 1].height; }
  int first_span() const { return begin() / kSpan; }
  int end_span() const { return ceil_div(end(), kSpan); }
  // Of a tile, in an array with a head's worth of floats for each row.
  int64_t offset_of(int tile) const { return tile * kTileRows * padded_dim(); }
};

// Prefetches the group's blocks a span ahead of their use. They are scattered over the pool, so the hardware prefetcher
// cannot predict them.
//
// A block's keys are read in several turns, one for each tile, and its values in even more, a few columns at a time.
// Each turn prefetches its share of the same half of the block that lies a span later.
class Prefetcher {
 public:
  enum Half { kKeys, kValues };

  Prefetcher(const Group& group, const HeadCache& cache, Half half, int turn, int turns)
      : blocks_(group.blocks), end_(group.end()), block_stride_(cache.block_stride) {
    const int lines = cache.half_bytes / 64, share = ceil_div(lines, turns);
    first_ = cache.first_block + half * cache.half_bytes + turn * share * 64;
    lines_ = std::min(share, lines - turn * share);
  }

  ALWAYS_INLINE void fetch(int position) const {
    if (position >= end_) return;
    const char* bytes = first_ + blocks_[unsigned(position) / kBlockSize] * block_stride_;
    NO_UNROLL for (int line = 0; line < lines_; ++line) prefetch<Fetch::kSoon>(bytes + line * 64);
  }

 private:
  const int32_t* blocks_;
  int end_, lines_;
  int64_t block_stride_;
  const char* first_;
};

// One tile's share of a span.
struct Work {
  const Group& group;
  const HeadCache& cache;
  int tile, begin, end;
  float* scores;         // from `begin` on
  const float* queries;  // as Cache::prepare_queries left them

  float* scores_at(int position) const { return scores + (position - begin); }
};

// What each row's earlier result, and its result for a span, are multiplied by when they are merged.
struct Shares {
  float earlier[kRowLanes], span[kRowLanes];

  static Shares unscaled() {
    Shares shares;
    std::fill_n(shares.earlier, kRowLanes, 1.0f);
    std::fill_n(shares.span, kRowLanes, 1.0f);
    return shares;
  }
};

// Where a tile's weighted values for a span go.
struct Destination {
  float* sums;  // as [rows][padded_dim]
  Shares shares;

  ALWAYS_INLINE void add(int r, int64_t at, Floats values) const {
    store(sums + at, multiply_add(values, splat(shares.span[r]), load(sums + at) * shares.earlier[r]));
  }
};

}  // namespace attention
