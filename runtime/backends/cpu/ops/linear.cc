// Linear(x, weight, scales?, zeros?, input_order?, bias?, norm_weight?, norm_bias?, residual?)
//     = residual + activation(norm(x)[:, input_order] W' + bias)
//
// When gated, a panel holds 16 gate outputs and then 16 up outputs.
#include <cmath>

#include "float_kernel.h"
#include "integer_kernel.h"
#include "scratch.h"

using namespace simd;
using matmul::Band;
using matmul::sweep_floats;
using matmul::sweep_integers;

namespace {

enum class Norm { kNone, kRms, kLayer };
enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu };

Norm parse_norm(const std::string& name) {
  if (name == "none") return Norm::kNone;
  if (name == "rms") return Norm::kRms;
  if (name == "layer") return Norm::kLayer;
  throw std::invalid_argument("unknown norm: " + name);
}

Activation parse_activation(const std::string& name) {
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

template <int Number>
float* scratch(int64_t floats) {
  static thread_local Scratch kept;
  float* memory = kept.floats(floats);
  if (!memory) throw std::bad_alloc();
  return memory;
}

class Linear {
 public:
  static constexpr const char* kName = "Linear";
  static constexpr ort::Input kInputs[] = {
      {ort::kFloat32},       {ort::kAnyType},       {ort::kAnyType, true}, {ort::kAnyType, true}, {ort::kInt32, true},
      {ort::kFloat32, true}, {ort::kFloat32, true}, {ort::kFloat32, true}, {ort::kFloat32, true},
  };

  explicit Linear(const ort::Attributes& attributes)
      : encoding_(attributes),
        outputs_(attributes.integer("width")),
        gated_(attributes.integer("gated")),
        activation_(parse_activation(attributes.text("activation"))),
        norm_(parse_norm(attributes.text("norm"))),
        epsilon_(attributes.real("epsilon")) {}

  void compute(const ort::Context& context) const {
    const Operands in{context.input(0), context.input(4), context.input(5),
                      context.input(6), context.input(7), context.input(8)};
    const Panels panels(context, 1, encoding_);
    check(in, panels);
    matmul::PackedRows packed(in.x.shape[0], panels.inputs());
    float* output = context.output(packed.rows, outputs_);
    if (packed.rows == 0) return;

    packed.data = scratch<0>(packed.rows * packed.padded_inputs);
    const auto announce = [&](int64_t row, int64_t panel) { prefetch_row(in, row, panel, output); };
    const auto finish = [&](float* sums, int64_t row, int64_t panel) { finish_row(in, sums, row, panel, output); };
    panels.with_format([&](auto format) {
      using Format = decltype(format);
      if constexpr (kIsPaired<Format>) {
        matmul::RoundedRows rounded(packed, panels);
        rounded.memory = scratch<1>(rounded.scratch_floats());
        context.parallel_for(packed.tiles, [&](int64_t tile) {
          pack_tile(in, packed, tile);
          rounded.round_tile(packed, tile);
        });
        const auto sweep = [&](Band& band, int64_t panel) { sweep_integers<Format>(band, rounded, panels, panel); };
        matmul::for_each_panel(context, packed, panels, announce, sweep, finish);
      } else {
        context.parallel_for(packed.tiles, [&](int64_t tile) { pack_tile(in, packed, tile); });
        const auto sweep = [&](Band& band, int64_t panel) { sweep_floats<Format>(band, packed, panels, panel); };
        matmul::for_each_panel(context, packed, panels, announce, sweep, finish);
      }
    });
  }

 private:
  struct Operands {
    ort::Tensor x, input_order, bias, norm_weight, norm_bias, residual;
  };

  int outputs_per_panel() const { return gated_ ? kHalfPanel : kPanelWidth; }

  void check(const Operands& in, const Panels& weight) const {
    const int64_t rows = in.x.shape[0], inputs = in.x.shape[1];
    const int64_t panels = ceil_div(outputs_, outputs_per_panel());
    ort::require(in.x.rank == 2, "x must be a matrix");
    ort::require(weight.count() == panels && weight.inputs() == inputs, "the weight is misshapen");
    ort::require(!in.bias.present() || in.bias.is_vector(panels * kPanelWidth), "the bias is misshapen");
    ort::require(norm_ == Norm::kNone || in.norm_weight.is_vector(inputs), "the norm's weight is misshapen");
    ort::require(!in.norm_bias.present() || in.norm_bias.is_vector(inputs), "the norm's bias is misshapen");
    ort::require(!in.residual.present() || in.residual.is_matrix(rows, outputs_), "the residual is misshapen");
    if (const int32_t* order = in.input_order.as<int32_t>()) {
      const auto is_input = [&](int32_t k) { return k >= 0 && k < inputs; };
      ort::require(in.input_order.is_vector(inputs) && std::all_of(order, order + inputs, is_input),
                   "input_order is wrong");
    }
  }

  void pack_tile(const Operands& in, const matmul::PackedRows& packed, int64_t tile) const {
    for (int r = 0; r < packed.height(tile); ++r) {
      pack_row(in, packed.first_row(tile) + r, packed.tile_data(tile) + r * kChunk, packed.height(tile));
    }
  }

  void pack_row(const Operands& in, int64_t row, float* packed, int tile_height) const {
    const int64_t inputs = in.x.shape[1];
    const float* x = in.x.as<float>() + row * inputs;
    const float* weight = in.norm_weight.as<float>();
    const float* bias = in.norm_bias.as<float>();

    float mean = 0, scale = 1;
    if (norm_ == Norm::kLayer) mean = mean_of(x, inputs, [](auto value) { return value; });
    if (norm_ != Norm::kNone) {
      const float variance = mean_of(x, inputs, [&](auto value) { return (value - mean) * (value - mean); });
      scale = 1 / std::sqrt(variance + epsilon_);
    }
    if (const int32_t* order = in.input_order.as<int32_t>()) {
      for (int64_t k = 0; k < inputs; ++k) {
        float value = x[order[k]];
        if (norm_ != Norm::kNone) value = (value - mean) * scale * weight[order[k]];
        packed[k / kChunk * kChunk * tile_height + k % kChunk] = bias ? value + bias[order[k]] : value;
      }
      return;
    }
    const auto pack_chunk = [&](int64_t start, auto length) {
      float* __restrict to = packed + start * tile_height;
      if (norm_ == Norm::kNone) {
        std::memcpy(to, x + start, length * sizeof(float));
        return;
      }
      for (int k = 0; k < length; ++k) to[k] = (x[start + k] - mean) * scale * weight[start + k];
      for (int k = 0; bias && k < length; ++k) to[k] += bias[start + k];
    };
    const int64_t whole = inputs / kChunk * kChunk;
    for (int64_t start = 0; start < whole; start += kChunk) {
      pack_chunk(start, std::integral_constant<int, kChunk>{});
    }
    if (whole < inputs) pack_chunk(whole, inputs - whole);
  }

  // Another core has usually used these cache lines last.
  void prefetch_row(const Operands& in, int64_t row, int64_t panel, float* output) const {
    for (int j = 0; j < outputs_per_panel(); j += 64 / sizeof(float)) {
      const int64_t at = row * outputs_ + panel * outputs_per_panel() + j;
      __builtin_prefetch(output + at, 1);
      if (in.residual.present()) __builtin_prefetch(in.residual.as<float>() + at);
    }
  }

  void finish_row(const Operands& in, float* sums, int64_t row, int64_t panel, float* output) const {
    if (const float* bias = in.bias.as<float>()) {
      for (int j = 0; j < kPanelWidth; j += kLanes) {
        store(sums + j, load(sums + j) + load(bias + panel * kPanelWidth + j));
      }
    }
    const int64_t first_column = panel * outputs_per_panel();
    const int64_t columns = std::min<int64_t>(outputs_per_panel(), outputs_ - first_column);
    const float* residual = in.residual.as<float>();
    for (int j = 0; j < columns; j += kLanes) {
      Floats value = activate(activation_, load(sums + j));
      if (gated_) value *= load(sums + kHalfPanel + j);
      const int64_t at = row * outputs_ + first_column + j;
      if (j + kLanes <= columns) {
        store(output + at, residual ? value + load(residual + at) : value);
        continue;
      }
      for (int lane = 0; j + lane < columns; ++lane) {
        output[at + lane] = residual ? value[lane] + residual[at + lane] : value[lane];
      }
    }
  }

  Encoding encoding_;
  int64_t outputs_;
  bool gated_;
  Activation activation_;
  Norm norm_;
  float epsilon_;
};

}  // namespace

const ort::CustomOp* linear_op() { return ort::describe<Linear>(); }
