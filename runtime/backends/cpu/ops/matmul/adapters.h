// The LoRA adapters' part in Linear: B (A norm(x)) is added to the sums of each row that has an adapter.
//
// runtime/backends/cpu/adapters.py lays the weights out. They are float32, in strips of 16 outputs, as
// [strips, inputs, 16]. A comes first, and B follows it with its outputs in the order of the panels' lanes.
#pragma once

#include <algorithm>
#include <vector>

#include "common/ort.h"
#include "common/scratch.h"
#include "common/thread_pool.h"
#include "matmul/prologue.h"

namespace matmul {

constexpr int kStripWidth = 16;

// Adds x times a strip to 16 sums. It sees one row, so the batch cannot change its result.
inline void add_strip_product(const float* x, const float* strip, int64_t inputs, float* sums) {
  constexpr int kVectors = kStripWidth / kLanes, kChains = 8 / kVectors;  // enough to hide an addition's latency
  Floats chains[kChains][kVectors] = {};
  const auto add = [&](int chain, int64_t k) INLINE_LAMBDA {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      chains[chain][v] = multiply_add(splat(x[k]), load(strip + k * kStripWidth + v * kLanes), chains[chain][v]);
    }
  };
  int64_t k = 0;
  for (; k + kChains <= inputs; k += kChains) {
    UNROLL for (int chain = 0; chain < kChains; ++chain) add(chain, k + chain);
  }
  for (; k < inputs; ++k) add(0, k);
  UNROLL for (int v = 0; v < kVectors; ++v) {
    UNROLL for (int chain = 1; chain < kChains; ++chain) chains[0][v] += chains[chain][v];
    store(sums + v * kLanes, load(sums + v * kLanes) + chains[0][v]);
  }
}

// What the adapters add to one product in one step.
class AdapterTerms {
 public:
  // `ids` has each row's adapter, or -1. `table` is [adapters, sites, 2]: the rank, and where A starts in `weights`.
  AdapterTerms(const ort::Tensor& ids, const ort::Tensor& table, const ort::Tensor& weights, int64_t site,
               int64_t inputs, int64_t panels)
      : inputs_(inputs) {
    ort::require(table.rank == 3 && site >= 0 && site < table.shape[1] && table.shape[2] == 2 &&
                     weights.is_matrix(weights.shape[0], kStripWidth),
                 "the adapters are misshapen");
    rows_.resize(ids.shape[0]);
    for (int64_t row = 0; row < ids.shape[0]; ++row) {
      const int64_t adapter = ids.as<int32_t>()[row];
      if (adapter < 0) continue;
      ort::require(adapter < table.shape[0], "a row's adapter is not loaded");
      const int32_t* entry = table.as<int32_t>() + 2 * (adapter * table.shape[1] + site);
      const int64_t rank = entry[0], a = entry[1], b = a + ceil_div(rank, kStripWidth) * inputs;
      ort::require(rank >= 0 && a >= 0 && b + panels * kStripsInPanel * rank <= weights.shape[0],
                   "an adapter lies outside its weights");
      rows_[row] = {rank, weights.as<float>() + a * kStripWidth, weights.as<float>() + b * kStripWidth};
      strips_ = std::max(strips_, ceil_div(rank, kStripWidth));
    }
  }

  // Multiplies the rows by A. It must come before `add_to`.
  void project(const float* x, const Prologue& prologue, ThreadPool& threads) {
    static thread_local Scratch one_row;
    projected_.resize(rows_.size() * strips_ * kStripWidth);
    if (projected_.empty()) return;
    threads.for_each(rows_.size() * strips_, [&](int64_t task) {
      const int64_t row = task / strips_, first = task % strips_ * kStripWidth;
      if (first >= rows_[row].rank) return;
      const float* normalised = prologue.apply(x + row * inputs_, one_row.floats(round_up(inputs_, kChunk)));
      add_strip_product(normalised, rows_[row].a + first * inputs_, inputs_, &projected_[task * kStripWidth]);
    });
  }

  // Multiplies by B, for one panel of a tile's sums.
  void add_to(float* sums, int64_t first_row, int rows, int64_t panel) const {
    for (int64_t row = first_row; row < first_row + rows; ++row, sums += kPanelWidth) {
      const Row& term = rows_[row];
      for (int strip = 0; term.rank && strip < kStripsInPanel; ++strip) {
        const float* b = term.b + (panel * kStripsInPanel + strip) * term.rank * kStripWidth;
        add_strip_product(&projected_[row * strips_ * kStripWidth], b, term.rank, sums + strip * kStripWidth);
      }
    }
  }

 private:
  static constexpr int kStripsInPanel = kPanelWidth / kStripWidth;

  struct Row {
    int64_t rank = 0;
    const float *a = nullptr, *b = nullptr;
  };

  int64_t inputs_, strips_ = 0;
  std::vector<Row> rows_;
  std::vector<float> projected_;
};

}  // namespace matmul
