// Linear(x, weight, bias?, norm_weight?, norm_bias?, residual?) = residual + activation(norm(x) W' + bias)
//
// Each output is one chain of multiply-adds in input order, whatever the tile or thread, so a row's
// result does not depend on its batch. When gated, a panel holds 16 gate outputs and then 16 up outputs.
#include <algorithm>
#include <cmath>

#include "panels.h"
#include "scratch.h"

using namespace simd;

namespace {

constexpr int kTileRows = kAccumulators / 2;
// Inputs are packed as [chunk][row][16], which gives a tile's rows constant offsets.
constexpr int kChunk = 16;
// The packed rows that sweep the weights together should stay in a core's L2 cache.
constexpr int64_t kBandBytes = 384 << 10;
constexpr int64_t kMinBandTiles = 4;
constexpr int kStreamAheadBytes = 2048;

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

// Rows are spread evenly over tiles: 16 rows run faster as 8 + 8 than as 12 + 4.
struct Tiling {
  int64_t rows, tiles;
  explicit Tiling(int64_t rows) : rows(rows), tiles(ceil_div(rows, kTileRows)) {}
  int64_t first_row(int64_t tile) const { return tile * rows / tiles; }
  int height(int64_t tile) const { return first_row(tile + 1) - first_row(tile); }
};

// Weights to fetch from memory while a tile computes: `stride` bytes further for each input.
struct Prefetch {
  const char* from;
  int64_t stride;
};

template <class Format, int Rows>
void multiply_tile(const float* packed, const char* panel, int64_t inputs, Prefetch ahead, float* sums) {
  constexpr int kFitting = kAccumulators / (2 * Rows);
  constexpr int kAtOnce = std::min(kSlices, kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1);

  for (int first = 0; first < kSlices; first += kAtOnce) {
    Floats low[Rows][kAtOnce] = {}, high[Rows][kAtOnce] = {};
    const char* weights = panel;
    const char* upcoming = ahead.from;
    for (int64_t start = 0; start < inputs; start += kChunk) {
      const float* x = packed + start * Rows;
      const float* end = x + std::min<int64_t>(kChunk, inputs - start);
      for (; x < end; ++x, weights += Format::kRowBytes, upcoming += ahead.stride) {
        UNROLL for (int line = 0; line < Format::kRowBytes; line += 64) {
          __builtin_prefetch(upcoming + line, 0, 2);
        }
        UNROLL for (int s = 0; s < kAtOnce; ++s) {
          const Slice slice = Format::widen(weights, first + s);
          UNROLL for (int r = 0; r < Rows; ++r) {
            const Floats input = splat(x[r * kChunk]);
            low[r][s] = multiply_add(input, slice.low, low[r][s]);
            high[r][s] = multiply_add(input, slice.high, high[r][s]);
          }
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        float* to = sums + r * kPanelWidth + (first + s) * kLanes;
        store(to, low[r][s]);
        store(to + kHalfPanel, high[r][s]);
      }
    }
  }
}

class Linear {
 public:
  static constexpr const char* kName = "Linear";
  static constexpr ort::Input kInputs[] = {
      {ort::kFloat32},       {ort::kAnyType},       {ort::kFloat32, true},
      {ort::kFloat32, true}, {ort::kFloat32, true}, {ort::kFloat32, true},
  };

  explicit Linear(const ort::Attributes& attributes)
      : outputs_(attributes.integer("width")),
        gated_(attributes.integer("gated")),
        activation_(parse_activation(attributes.text("activation"))),
        norm_(parse_norm(attributes.text("norm"))),
        epsilon_(attributes.real("epsilon")) {}

  void compute(const ort::Context& context) const {
    const Operands in{context.input(0), context.input(1), context.input(2),
                      context.input(3), context.input(4), context.input(5)};
    check(in);
    const Tiling tiling(in.x.shape[0]);
    float* output = context.output(tiling.rows, outputs_);
    if (tiling.rows == 0) return;

    static thread_local Scratch scratch;
    const int64_t padded_inputs = round_up(in.x.shape[1], kChunk);
    float* packed = scratch.floats(tiling.rows * padded_inputs);
    if (!packed) throw std::bad_alloc();
    context.parallel_for(tiling.tiles, [&](int64_t tile) {
      const int64_t first = tiling.first_row(tile);
      for (int r = 0; r < tiling.height(tile); ++r) {
        pack_row(in, first + r, packed + first * padded_inputs + r * kChunk, tiling.height(tile));
      }
    });
    with_panel_format(in.weight, [&](auto format) {
      multiply<decltype(format)>(context, in, tiling, packed, output);
    });
  }

 private:
  struct Operands {
    ort::Tensor x, weight, bias, norm_weight, norm_bias, residual;
  };

  int outputs_per_panel() const { return gated_ ? kHalfPanel : kPanelWidth; }

  void check(const Operands& in) const {
    const int64_t rows = in.x.shape[0], inputs = in.x.shape[1];
    const int64_t panels = ceil_div(outputs_, outputs_per_panel());
    ort::require(in.x.rank == 2, "x must be a matrix");
    ort::require(in.weight.shape[0] == panels && in.weight.shape[1] == inputs, "the weight is misshapen");
    ort::require(!in.bias.present() || in.bias.is_vector(panels * kPanelWidth), "the bias is misshapen");
    ort::require(norm_ == Norm::kNone || in.norm_weight.is_vector(inputs), "the norm's weight is misshapen");
    ort::require(!in.norm_bias.present() || in.norm_bias.is_vector(inputs), "the norm's bias is misshapen");
    ort::require(!in.residual.present() || in.residual.is_matrix(rows, outputs_), "the residual is misshapen");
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

  template <class Format>
  void multiply(const ort::Context& context, const Operands& in, const Tiling& tiling, const float* packed,
                float* output) const {
    const int64_t panels = in.weight.shape[0], inputs = in.weight.shape[1];
    const int64_t padded_inputs = round_up(inputs, kChunk), panel_bytes = inputs * Format::kRowBytes;
    const int64_t tile_bytes = kTileRows * padded_inputs * sizeof(float);
    const int64_t bands = ceil_div(tiling.tiles, std::max(kMinBandTiles, kBandBytes / tile_bytes));

    context.parallel_for(bands * panels, [&](int64_t task) {
      const int64_t band = task / panels, panel = task % panels;
      const int64_t first_tile = band * tiling.tiles / bands;
      const int64_t tiles = (band + 1) * tiling.tiles / bands - first_tile;
      const char* weights = in.weight.as<char>() + panel * panel_bytes;
      for (int64_t t = 0; t < tiles; ++t) {
        // One tile streams its own panel. Several share the job of fetching the next one.
        Prefetch ahead{weights + kStreamAheadBytes, Format::kRowBytes};
        if (tiles > 1) {
          ahead = {weights + panel_bytes + t * panel_bytes / tiles, ceil_div(Format::kRowBytes, tiles)};
        }
        const int64_t first_row = tiling.first_row(first_tile + t);
        const int height = tiling.height(first_tile + t);
        alignas(64) float sums[kTileRows * kPanelWidth];
        with_constant<kTileRows>(height, [&](auto rows) {
          multiply_tile<Format, rows()>(packed + first_row * padded_inputs, weights, inputs, ahead, sums);
        });
        for (int r = 0; r < height; ++r) finish_row(in, sums + r * kPanelWidth, first_row + r, panel, output);
      }
    });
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

  int64_t outputs_;
  bool gated_;
  Activation activation_;
  Norm norm_;
  float epsilon_;
};

}  // namespace

const ort::CustomOp* linear_op() { return ort::describe<Linear>(); }
