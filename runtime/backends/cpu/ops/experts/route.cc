// Route(logits, correction_bias?, gain_factors?) = expert_ids, gains
//
// It chooses each row's experts, as `Routing` in export/model/spec.py describes. ONNX's own operators would take up to
// twenty nodes, and do not promise that a row's sums are the same in every batch.
#include <algorithm>
#include <cmath>

#include "common/ort.h"
#include "common/scratch.h"
#include "common/thread_pool.h"

namespace {

using namespace simd;

constexpr int64_t kRowsInTask = 16;
// Keeps the gains finite when every chosen sigmoid has underflowed.
constexpr float kSmallestSum = 1e-20f;
// Stands in for the rank of what is taken or barred. It is never the highest, since no comparison holds for it.
constexpr float kBarred = NAN;

thread_local Scratch row_memory;

// Finds the highest rank, the first of equals, and bars it. At least one must not be barred yet.
int32_t take_highest(float* ranks, int64_t count) {
  int32_t best = std::find_if(ranks, ranks + count, [](float rank) { return !std::isnan(rank); }) - ranks;
  float highest = ranks[best];
  for (int32_t index = best + 1; index < count; ++index) {
    if (ranks[index] > highest) best = index, highest = ranks[index];
  }
  ranks[best] = kBarred;
  return best;
}

// A row of NaN must still choose experts that exist. Its gains carry the NaN on.
float as_rank(float value) { return std::isnan(value) ? -INFINITY : value; }

class Route {
 public:
  static constexpr const char* kName = "Route";
  static constexpr ort::Input kInputs[] = {{ort::kFloat32}, {ort::kFloat32, true}, {ort::kFloat32, true}};
  static constexpr ort::ElementType kOutputs[] = {ort::kInt32, ort::kFloat32};

  explicit Route(const ort::Node& node)
      : experts_(node.integer("experts")),
        top_k_(node.integer("top_k")),
        groups_(node.integer("groups")),
        top_groups_(node.integer("top_groups")),
        is_sigmoid_(node.text("scoring") == "sigmoid"),
        renormalises_(node.integer("renormalise")) {
    ort::require(is_sigmoid_ || node.text("scoring") == "softmax", "unknown scoring");
    ort::require(groups_ > 0 && experts_ % groups_ == 0 && top_groups_ > 0 && top_groups_ <= groups_,
                 "the groups are wrong");
    ort::require(top_k_ > 0 && top_k_ <= experts_ / groups_ * top_groups_, "top_k is wrong");
    const ort::Tensor bias = node.constant(1), factors = node.constant(2);
    ort::require((!bias.present() || bias.is_vector(experts_)) && (!factors.present() || factors.is_vector(experts_)),
                 "the router's vectors are misshapen");
    correction_bias_ = bias.as<float>();
    gain_factors_ = factors.as<float>();
  }

  void compute(const ort::Context& context) const {
    const ort::Tensor logits = context.input(0);
    const int64_t rows = logits.shape[0];
    ort::require(logits.is_matrix(rows, experts_), "the logits are misshapen");
    int32_t* ids = context.output<int32_t>(rows, top_k_, 0);
    float* gains = context.output<float>(rows, top_k_, 1);
    threads_->for_each(ceil_div(rows, kRowsInTask), [&](int64_t task) {
      for (int64_t row = task * kRowsInTask; row < std::min(rows, (task + 1) * kRowsInTask); ++row) {
        route(logits.as<float>() + row * experts_, ids + row * top_k_, gains + row * top_k_);
      }
    });
  }

 private:
  void route(const float* logits, int32_t* ids, float* gains) const {
    const int64_t padded = round_up(experts_, kLanes);
    float* scores = row_memory.floats(2 * padded + groups_);
    float* ranks = scores + padded;
    std::fill(std::copy_n(logits, experts_, scores), ranks, -INFINITY);
    score(scores, padded);
    for (int64_t expert = 0; expert < experts_; ++expert) {
      ranks[expert] = as_rank(correction_bias_ ? scores[expert] + correction_bias_[expert] : scores[expert]);
    }
    if (top_groups_ < groups_) bar_lesser_groups(ranks, ranks + padded);

    float total = 0;
    for (int64_t choice = 0; choice < top_k_; ++choice) {
      ids[choice] = take_highest(ranks, experts_);
      total += gains[choice] = scores[ids[choice]];
    }
    for (int64_t choice = 0; choice < top_k_; ++choice) {
      if (renormalises_) gains[choice] /= total + kSmallestSum;
      if (gain_factors_) gains[choice] *= gain_factors_[ids[choice]];
    }
  }

  // Turns logits into scores, in place.
  void score(float* values, int64_t padded) const {
    if (is_sigmoid_) {
      for (int64_t at = 0; at < padded; at += kLanes) store(values + at, sigmoid(load(values + at)));
      return;
    }
    const float highest = *std::max_element(values, values + experts_);
    Floats sums = {};
    for (int64_t at = 0; at < padded; at += kLanes) {
      const Floats powers = simd::exp(load(values + at) - highest);
      store(values + at, powers);
      sums += powers;
    }
    const float total = sum_of_lanes(sums);
    for (int64_t at = 0; at < padded; at += kLanes) store(values + at, load(values + at) / total);
  }

  void bar_lesser_groups(float* ranks, float* group_ranks) const {
    const int64_t size = experts_ / groups_;
    for (int64_t group = 0; group < groups_; ++group) {
      float first = -INFINITY, second = -INFINITY;
      for (int64_t expert = group * size; expert < (group + 1) * size; ++expert) {
        second = std::max(second, std::min(first, ranks[expert]));
        first = std::max(first, ranks[expert]);
      }
      group_ranks[group] = as_rank(first + second);
    }
    for (int64_t taken = 0; taken < top_groups_; ++taken) take_highest(group_ranks, groups_);
    for (int64_t group = 0; group < groups_; ++group) {
      const bool was_taken = std::isnan(group_ranks[group]);
      if (!was_taken) std::fill_n(ranks + group * size, size, kBarred);
    }
  }

  int64_t experts_, top_k_, groups_, top_groups_;
  bool is_sigmoid_, renormalises_;
  const float *correction_bias_, *gain_factors_;
  std::shared_ptr<ThreadPool> threads_ = ThreadPool::for_new_kernel();
};

}  // namespace

const ort::CustomOp* route_op() { return ort::describe<Route>(); }
