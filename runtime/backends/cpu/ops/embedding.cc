// Embedding(ids, weight): rows of a matrix packed in panels, so a tied LM head is stored once.
#include "panels.h"

namespace {

struct Embedding {
  static constexpr const char* kName = "Embedding";
  static constexpr ort::Input kInputs[] = {{ort::kInt32}, {ort::kAnyType}};

  explicit Embedding(const ort::Attributes&) {}

  void compute(const ort::Context& context) const {
    const ort::Tensor ids = context.input(0), weight = context.input(1);
    ort::require(ids.rank == 1, "ids must be a vector");
    with_panel_format(weight, [&](auto format) {
      const int64_t count = ids.shape[0], width = weight.shape[1];
      for (int64_t row = 0; row < count; ++row) {
        const int32_t id = ids.as<int32_t>()[row];
        ort::require(id >= 0 && id < weight.shape[0] * kPanelWidth, "an id lies outside the embedding");
      }
      float* output = context.output(count, width);
      context.parallel_for(count, [&](int64_t row) {
        const int32_t id = ids.as<int32_t>()[row];
        const char* panel = weight.as<char>() + id / kPanelWidth * width * format.kRowBytes;
        for (int64_t k = 0; k < width; ++k) {
          const Slice slice = format.widen(panel + k * format.kRowBytes, id % kHalfPanel / simd::kLanes);
          const simd::Floats half = id % kPanelWidth < kHalfPanel ? slice.low : slice.high;
          output[row * width + k] = half[id % simd::kLanes];
        }
      });
    });
  }
};

}  // namespace

const ort::CustomOp* embedding_op() { return ort::describe<Embedding>(); }
