// Lets an idle worker prefetch the start of its share of the next weight matrix into its core's cache.
//
// It goes in small steps, so that the worker notices new work at once.
#pragma once

#include <algorithm>
#include <vector>

#include "common/simd.h"

// Weights as [planes][panels][panel_bytes], and their scales, if any, as [panels][panel_scale_bytes].
struct MatrixBytes {
  const char *weights, *scales;
  int64_t planes, panels, panel_bytes, panel_scale_bytes;
};

class WeightPrefetcher {
 public:
  WeightPrefetcher(const std::vector<MatrixBytes>& matrices, int worker, int workers)
      : matrices_(matrices), worker_(worker), workers_(workers) {}

  // Called when the worker has finished with `matrix`.
  void move_past(int matrix) {
    budget_ = kBudgetBytes;
    begin(matrix + 1);
  }

  // Takes one step. False when there is nothing more worth fetching.
  bool advance() {
    if (budget_ <= 0) return false;
    if (panel_ == end_panel_) {
      budget_ -= kStepBytes;
      begin(number_ + 1);
      return true;
    }
    if (offset_ == 0) fetch(matrix_.scales + panel_ * matrix_.panel_scale_bytes, matrix_.panel_scale_bytes);
    const int64_t bytes = std::min(kStepBytes, matrix_.panel_bytes - offset_);
    for (int64_t plane = 0; plane < matrix_.planes; ++plane) {
      fetch(matrix_.weights + (plane * matrix_.panels + panel_) * matrix_.panel_bytes + offset_, bytes);
    }
    offset_ += bytes;
    if (offset_ == matrix_.panel_bytes) offset_ = 0, ++panel_;
    return true;
  }

 private:
  // How much to prefetch between two loops. Any more would push the first bytes out of a core's L2 cache.
  static constexpr int64_t kBudgetBytes = 384 << 10;
  static constexpr int64_t kStepBytes = 512;

  void begin(int matrix) {
    number_ = matrix % matrices_.size();  // after the last comes the next step's first
    matrix_ = matrices_[number_];
    panel_ = matrix_.panels * worker_ / workers_;
    end_panel_ = matrix_.panels * (worker_ + 1) / workers_;
    offset_ = 0;
  }

  void fetch(const char* from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) simd::prefetch<simd::Fetch::kSoon>(from + at);
    budget_ -= bytes;
  }

  const std::vector<MatrixBytes>& matrices_;
  const int worker_, workers_;
  MatrixBytes matrix_{};
  int number_ = 0;
  int64_t panel_ = 0, end_panel_ = 0, offset_ = 0, budget_ = 0;
};
