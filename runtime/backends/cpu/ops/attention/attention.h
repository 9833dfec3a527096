// Attention of a few query rows over one KV head of one sequence, read in place through its block table.
//
// Positions are taken a span at a time, so the scores of a whole sequence are never stored. Spans start at fixed
// positions, every sum runs in position order and masked positions add exact zeros. So a row's result does not depend
// on which rows share its tile, or on whether one thread went through all its spans or several shared them.
#pragma once

#include "attention/products.h"
#include "attention/softmax.h"
#include "common/scratch.h"

namespace attention {

// A tile's result over the spans so far.
class RunningResult {
 public:
  void start(const Tile& tile, float* sums, int width) {
    sums_ = sums;
    std::fill_n(sums, tile.height * width, 0.0f);
    for (int r = 0; r < tile.height; ++r) {
      // A sink is a first score, which has no value: it only adds to the total.
      if (const float* sink = tile.rows[r].sink) totals_.peaks[r] = std::max(*sink, kNoPeak), totals_.weights[r] = 1;
    }
  }

  Destination next_span(const Totals& span) { return {sums_, totals_.merge(span)}; }

  // Replaces each row's query with its result.
  void finish(const Group& group, const Tile& tile) const {
    for (int r = 0; r < tile.height; ++r) {
      float* __restrict result = tile.rows[r].data;
      const float *sums = sums_ + r * group.padded_dim(), share = 1 / totals_.weights[r];
      for (int d = 0, length = group.head_dim; d < length; ++d) result[d] = sums[d] * share;
    }
  }

 private:
  Totals totals_;
  float* sums_;
};

// Computes the spans from `first_span` up to `end_span`. destination_of(tile's number, span's number, totals) says
// where a span's weighted values go.
template <class Cache, class DestinationOf>
void compute_spans(const Group& group, const HeadCache& cache, int first_span, int end_span, float* queries,
                   DestinationOf destination_of) {
  for (const Prefetcher::Half half : {Prefetcher::kKeys, Prefetcher::kValues}) {
    const Prefetcher prefetcher(group, cache, half, 0, 1);
    const int begin = std::max(first_span * kSpan, group.begin());
    for (int position = begin; position < begin + kSpan; position += kBlockSize) prefetcher.fetch(position);
  }
  for (int t = 0; t < group.count; ++t) Cache::prepare_queries(group, group.tiles[t], queries + group.offset_of(t));

  alignas(64) float scores[kGroupTiles][kTileRows * kScoreStride], value_scales[kSpan + kSoftmaxWidth] = {};
  for (int span = first_span; span < end_span; ++span) {
    const int start = span * kSpan;
    const auto for_each_tile = [&](auto body) {
      for (int t = 0; t < group.count; ++t) {
        const Tile& tile = group.tiles[t];
        const int begin = std::max(start, tile.begin()), end = std::min(start + kSpan, tile.end());
        if (begin < end) body(tile, Work{group, cache, t, begin, end, scores[t], queries + group.offset_of(t)});
      }
    };
    for_each_tile([&](const Tile& tile, const Work& work) {
      with_constant<kTileRows>(tile.height, [&](auto rows) { score_keys<Cache, rows()>(work); });
    });
    if constexpr (Cache::kScalesValues) Cache::read_value_scales(group, cache, start, value_scales);
    for_each_tile([&](const Tile& tile, const Work& work) {
      const Totals totals = weigh<Cache::kScalesValues>(work, tile, value_scales + (work.begin - start));
      const Destination to = destination_of(work.tile, span, totals);
      with_constant<kTileRows>(tile.height, [&](auto rows) { add_values<Cache, rows()>(work, to); });
    });
  }
}

// All of a group's work. Cache is FloatCache or IntegerCache.
template <class Cache>
void attend(const Group& group, const HeadCache& cache, Scratch& scratch) {
  const int64_t floats = group.offset_of(group.count);
  float *queries = scratch.floats(2 * floats), *sums = queries + floats;
  RunningResult results[kGroupTiles];
  for (int t = 0; t < group.count; ++t) results[t].start(group.tiles[t], sums + group.offset_of(t), cache.padded_dim);
  const auto merged_at_once = [&](int t, int, const Totals& totals) { return results[t].next_span(totals); };
  compute_spans<Cache>(group, cache, group.first_span(), group.end_span(), queries, merged_at_once);
  for (int t = 0; t < group.count; ++t) results[t].finish(group, group.tiles[t]);
}

// The same in two stages, so that threads can share a group. `memory` holds each span's result for each tile, as its
// Totals and then its weighted values.
class SplitGroup {
 public:
  SplitGroup(const Group& group, float* memory) : group_(group), memory_(memory) {}

  static int64_t span_floats(int height, int padded_dim) {
    return ceil_div(height, kTileRows) * kTotalsFloats + height * padded_dim;
  }

  template <class Cache>
  void attend_piece(const HeadCache& cache, int piece, Scratch& scratch) const {
    const auto kept_apart = [&](int t, int span, const Totals& totals) {
      float* result = result_of(t, span);
      std::memcpy(result, &totals, sizeof totals);
      std::fill_n(result + kTotalsFloats, group_.tiles[t].height * cache.padded_dim, 0.0f);
      return Destination{result + kTotalsFloats, Shares::unscaled()};
    };
    const int first = std::max(piece * kPieceSpans, group_.first_span());
    const int end = std::min((piece + 1) * kPieceSpans, group_.end_span());
    compute_spans<Cache>(group_, cache, first, end, scratch.floats(group_.offset_of(group_.count)), kept_apart);
  }

  // Once all pieces are done.
  void merge(Scratch& scratch) const {
    const int width = group_.padded_dim();
    for (int t = 0; t < group_.count; ++t) {
      const Tile& tile = group_.tiles[t];
      RunningResult running;
      running.start(tile, scratch.floats(kTileRows * width), width);
      for (int span = tile.begin() / kSpan; span * kSpan < tile.end(); ++span) {
        Totals totals;
        std::memcpy(static_cast<void*>(&totals), result_of(t, span), sizeof totals);
        const Destination to = running.next_span(totals);
        const float* values = result_of(t, span) + kTotalsFloats;
        for (int r = 0; r < tile.height; ++r) {
          for (int at = r * width; at < (r + 1) * width; at += kLanes) to.add(r, at, load(values + at));
        }
      }
      running.finish(group_, tile);
    }
  }

 private:
  static constexpr int kTotalsFloats = sizeof(Totals) / sizeof(float);

  float* result_of(int t, int span) const {
    const int64_t earlier_spans = (span - group_.first_span()) * span_floats(group_.height(), group_.padded_dim());
    return memory_ + earlier_spans + t * kTotalsFloats + group_.offset_of(t);
  }

  const Group& group_;
  float* memory_;
};

}  // namespace attention
