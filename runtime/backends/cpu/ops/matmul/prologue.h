// What Linear does to a row before it is multiplied: norm(x)[input_order].
//
// `input_order` is the permutation of an act-order GPTQ checkpoint, which puts each group's inputs side by side.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/ort.h"
#include "matmul/float_formats.h"

namespace matmul {

using namespace simd;

enum class Norm { kNone, kRms, kLayer };

inline Norm parse_norm(const std::string& name) {
  if (name == "none") return Norm::kNone;
  if (name == "rms") return Norm::kRms;
  if (name == "layer") return Norm::kLayer;
  throw std::invalid_argument("unknown norm: " + name);
}

// The mean of term(x) over a row. The term is called with vectors and, for the tail, floats.
template <class Term>
float mean_of(const float* row, int64_t length, Term term) {
  Floats partial = {};
  int64_t k = 0;
  for (; k + kLanes <= length; k += kLanes) partial += term(load(row + k));
  float total = sum_of_lanes(partial);
  for (; k < length; ++k) total += term(row[k]);
  return total / length;
}

struct Normalisation {
  Norm kind = Norm::kNone;
  float epsilon = 0;
  ort::Tensor weight, bias;
};

class Prologue {
 public:
  Prologue(const Normalisation& norm, int64_t inputs, const ort::Tensor& order)
      : norm_(norm.kind), epsilon_(norm.epsilon), inputs_(inputs) {
    const ort::Tensor &weight = norm.weight, &bias = norm.bias;
    ort::require(norm_ == Norm::kNone || weight.is_vector(inputs), "the norm's weight is misshapen");
    ort::require(!bias.present() || (norm_ != Norm::kNone && bias.is_vector(inputs)), "the norm's bias is wrong");
    order_ = order.as<int32_t>();
    weight_ = weight.as<float>();
    bias_ = bias.as<float>();
    const auto is_input = [&](int32_t k) { return k >= 0 && k < inputs; };
    ort::require(!order_ || (order.is_vector(inputs) && std::all_of(order_, order_ + inputs, is_input)),
                 "input_order is wrong");
  }

  void prefetch_weight() const {
    for (int64_t k = 0; weight_ && k < inputs_; k += 64 / sizeof(float)) prefetch<Fetch::kNow>(weight_ + k);
  }

  // The result is x itself or `buffer`, and may be read in whole chunks.
  const float* apply(const float* x, float* __restrict buffer) const {
    if (norm_ == Norm::kNone && !order_ && inputs_ % kChunk == 0) return x;
    float mean = 0, scale = 1;
    if (norm_ == Norm::kLayer) mean = mean_of(x, inputs_, [](auto value) { return value; });
    if (norm_ != Norm::kNone) {
      const float variance = mean_of(x, inputs_, [&](auto value) { return (value - mean) * (value - mean); });
      scale = 1 / std::sqrt(variance + epsilon_);
    }
    int64_t k = 0;
    for (; !order_ && norm_ != Norm::kNone && k + kLanes <= inputs_; k += kLanes) {
      const Floats scaled = (load(x + k) - mean) * scale * load(weight_ + k);
      store(buffer + k, bias_ ? scaled + load(bias_ + k) : scaled);
    }
    for (; k < inputs_; ++k) {
      const int64_t source = order_ ? order_[k] : k;
      const float scaled = norm_ == Norm::kNone ? x[source] : (x[source] - mean) * scale * weight_[source];
      buffer[k] = bias_ ? scaled + bias_[source] : scaled;
    }
    return buffer;
  }

 private:
  Norm norm_;
  float epsilon_;
  int64_t inputs_;
  const int32_t* order_;
  const float *weight_, *bias_;
};

}  // namespace matmul
