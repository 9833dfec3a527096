// What Linear does with a panel's sums: residual + activation(sums + bias + adapter's term).
//
// In a gated MLP, a panel holds 16 outputs of the gate projection and then the matching 16 of the up projection. The
// result is activation(gate) * up.
#pragma once

#include <algorithm>

#include "common/ort.h"
#include "matmul/adapters.h"
#include "matmul/float_formats.h"

namespace matmul {

using namespace simd;

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu };

inline Activation parse_activation(const std::string& name) {
  if (name == "none") return Activation::kNone;
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "relu") return Activation::kRelu;
  throw std::invalid_argument("unknown activation: " + name);
}

ALWAYS_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kSilu: return x * sigmoid(x);
    case Activation::kGelu: return 0.5f * x * (1.0f + simd::erf(x * 0.70710678f));
    case Activation::kGeluTanh: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Activation::kRelu: return max(Floats{}, x);
    default: return x;
  }
}

struct Gating {
  bool gated = false;
  Activation activation = Activation::kNone;
  // With a limit, gpt-oss's clamped SwiGLU takes the place of activation(gate) * up.
  float clamp_limit = 0, clamp_alpha = 0;

  ALWAYS_INLINE Floats clamped(Floats gate, Floats up) const {
    const Floats limit = splat(clamp_limit), capped = min(limit, gate);
    return capped * sigmoid(clamp_alpha * capped) * (max(-limit, min(limit, up)) + 1.0f);
  }
};

class Epilogue {
 public:
  Epilogue(int64_t width, const Gating& gating, const ort::Tensor& bias) : width_(width), gating_(gating) {
    ort::require(!bias.present() || bias.is_vector(panels() * kPanelWidth), "the bias is misshapen");
    bias_ = bias.as<float>();
  }

  int64_t width() const { return width_; }
  int64_t panels() const { return ceil_div(width_, outputs_per_panel()); }

  Epilogue writing_to(float* output, const float* residual, const AdapterTerms* adapters = nullptr) const {
    Epilogue bound = *this;
    bound.output_ = output;
    bound.residual_ = residual;
    bound.adapters_ = adapters;
    return bound;
  }

  // These cache lines were usually last used by another core, and take a while to come over.
  void prefetch_output(int64_t first_row, int rows, int64_t panel) const {
    for (int r = 0; r < rows; ++r) {
      for (int j = 0; j < outputs_per_panel(); j += 64 / sizeof(float)) {
        const int64_t at = (first_row + r) * width_ + panel * outputs_per_panel() + j;
        prefetch<Fetch::kToWrite>(output_ + at);
        if (residual_) prefetch<Fetch::kSoon>(residual_ + at);
      }
    }
  }

  // Writes a tile's outputs. Each stage goes over the whole tile, so that the rows' latencies overlap.
  NEVER_INLINE void finish(float* __restrict sums, int64_t first_row, int rows, int64_t panel) const {
    const int outputs = outputs_per_panel();
    const auto update = [&](int columns, auto changed) {
      for (int j = 0; j < columns; j += kLanes) {
        for (int at = j; at < rows * kPanelWidth; at += kPanelWidth) store(sums + at, changed(at, j));
      }
    };
    if (bias_) {
      update(kPanelWidth, [&](int at, int j) { return load(sums + at) + load(bias_ + panel * kPanelWidth + j); });
    }
    if (adapters_) adapters_->add_to(sums, first_row, rows, panel);
    const Gating gating = gating_;
    if (gating.clamp_limit > 0) {
      update(outputs, [&](int at, int) { return gating.clamped(load(sums + at), load(sums + at + kHalfPanel)); });
    } else if (gating.gated || gating.activation != Activation::kNone) {
      update(outputs, [&](int at, int) {
        const Floats activated = activate(gating.activation, load(sums + at));
        return gating.gated ? activated * load(sums + at + kHalfPanel) : activated;
      });
    }

    const int64_t width = width_, start = first_row * width + panel * outputs;
    const int columns = std::min<int64_t>(outputs, width - panel * outputs);
    const float* residual = residual_ ? residual_ + start : nullptr;
    float* output = output_ + start;
    for (int r = 0; r < rows; ++r, sums += kPanelWidth) {
      int j = 0;
      for (; j + kLanes <= columns; j += kLanes) {
        store(output + r * width + j, residual ? load(sums + j) + load(residual + r * width + j) : load(sums + j));
      }
      for (; j < columns; ++j) output[r * width + j] = residual ? sums[j] + residual[r * width + j] : sums[j];
    }
  }

 private:
  int outputs_per_panel() const { return gating_.gated ? kHalfPanel : kPanelWidth; }

  int64_t width_;
  Gating gating_;
  const float *bias_, *residual_ = nullptr;
  float* output_ = nullptr;
  const AdapterTerms* adapters_ = nullptr;
};

}  // namespace matmul
