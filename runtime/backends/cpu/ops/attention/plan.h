// Turns a step's groups into tasks for the thread pool. A group that would leave other threads idle is split by
// context, which changes no bit of its result.
#pragma once

#include <vector>

#include "attention/attention.h"

namespace attention {

// Which rows make up a group. A sequence's rows for one KV head are numbered token by token, its query heads side by
// side.
struct Rows {
  int sequence, kv_head, first_row, height;
  // Of all that the sequence has in this step.
  int sequence_rows, first_span, end_span;

  int64_t cost() const { return int64_t{height} * (end_span - first_span); }
};

constexpr int kWholeGroup = -1;

struct Task {
  int group, piece;
  int64_t first_result;  // where the results of a split group's spans start
};

struct Plan {
  Plan(const std::vector<Rows>& groups, int padded_dim, int workers) {
    int64_t total_cost = 0;
    for (const Rows& rows : groups) total_cost += rows.cost();
    tasks.reserve(groups.size());
    for (int index = 0; index < int(groups.size()); ++index) {
      const Rows& rows = groups[index];
      const int first_piece = rows.first_span / kPieceSpans, end_piece = ceil_div(rows.end_span, kPieceSpans);
      const bool is_too_large = workers > 1 && rows.cost() * workers * kTasksPerWorker > total_cost;
      if (!is_too_large || end_piece - first_piece == 1 || rows.sequence_rows > kMostRowsToSplit) {
        tasks.push_back({index, kWholeGroup, 0});
        continue;
      }
      for (int piece = first_piece; piece < end_piece; ++piece) tasks.push_back({index, piece, result_floats});
      merges.push_back({index, kWholeGroup, result_floats});
      result_floats += (rows.end_span - rows.first_span) * SplitGroup::span_floats(rows.height, padded_dim);
    }
  }

  std::vector<Task> tasks, merges;
  int64_t result_floats = 0;

 private:
  // With fewer, the last task to finish would keep the other threads waiting for long.
  static constexpr int kTasksPerWorker = 4;
  // With more, the spans' results would take about as much memory as their keys and values.
  static constexpr int kMostRowsToSplit = 2 * kGroupRows;
};

}  // namespace attention
