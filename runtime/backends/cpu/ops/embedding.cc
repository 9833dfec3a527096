// Embedding(ids, weight, scales?, zeros?): rows of a matrix packed in panels, so a tied LM head is stored once.
#include "panels.h"

namespace {

class Embedding {
 public:
  static constexpr const char* kName = "Embedding";
  static constexpr ort::Input kInputs[] = {{ort::kInt32}, {ort::kAnyType}, {ort::kAnyType, true}, {ort::kInt8, true}};

  explicit Embedding(const ort::Attributes& attributes) : encoding_(attributes) {}

  void compute(const ort::Context& context) const {
    const ort::Tensor ids = context.input(0);
    const Panels panels(context, 1, encoding_);
    ort::require(ids.rank == 1, "ids must be a vector");
    for (int64_t row = 0; row < ids.shape[0]; ++row) {
      const int32_t id = ids.as<int32_t>()[row];
      ort::require(id >= 0 && id < panels.count() * kPanelWidth, "an id lies outside the embedding");
    }
    float* output = context.output(ids.shape[0], panels.inputs());
    panels.with_format([&](auto format) {
      context.parallel_for(ids.shape[0], [&](int64_t row) {
        const int32_t id = ids.as<int32_t>()[row];
        const int slice = id % kHalfPanel / simd::kLanes;
        panels.for_each_row<decltype(format)>(id / kPanelWidth, slice, [&](int64_t k, Slice weights) {
          const simd::Floats half = id % kPanelWidth < kHalfPanel ? weights.low : weights.high;
          output[row * panels.inputs() + k] = half[id % simd::kLanes];
        });
      });
    });
  }

 private:
  Encoding encoding_;
};

}  // namespace

const ort::CustomOp* embedding_op() { return ort::describe<Embedding>(); }
