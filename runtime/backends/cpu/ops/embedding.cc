// Embedding(ids, weight, scales?, zeros?): rows of a matrix packed in panels, so a tied LM head is stored once.
#include "panels.h"

namespace {

class Embedding {
 public:
  static constexpr const char* kName = "Embedding";
  static constexpr ort::Input kInputs[] = {
      {ort::kInt32}, {ort::kAnyType}, {ort::kAnyType, true}, {ort::kAnyType, true}};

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
        look_up(format, panels, ids.as<int32_t>()[row], output + row * panels.inputs());
      });
    });
  }

 private:
  template <class Format>
  static void look_up(Format, const Panels& panels, int32_t id, float* output) {
    constexpr int64_t kSpan = 256;
    using Plain = typename Format::Unpacked;
    const int64_t panel = id / kPanelWidth, slice = id % kHalfPanel / simd::kLanes;
    char unpacked[kSpan * Plain::kRowBytes];
    for (int64_t begin = 0; begin < panels.inputs(); begin += kSpan) {
      const int64_t end = std::min(panels.inputs(), begin + kSpan);
      const char* rows = panels.unpacked_rows<Format>(panel, begin, end, unpacked);
      panels.for_each_row<Plain>(rows, panel, begin, end, slice, [&](int64_t k, Slice weights) {
        const simd::Floats half = id % kPanelWidth < kHalfPanel ? weights.low : weights.high;
        output[k] = half[id % simd::kLanes];
      });
    }
  }

  template <int Bits>
  static void look_up(PairFormat<Bits> format, const Panels& panels, int32_t id, float* output) {
    const int64_t panel = id / kPanelWidth, slice = id % kHalfPanel / simd::kLanes, lane = id % simd::kLanes;
    const bool is_low = id % kPanelWidth < kHalfPanel;
    for (int64_t k = 0, group = 0; k < panels.inputs(); ++group) {
      const GroupScaling scaling = panels.scaling(panel, group, slice, format.kBias);
      const float scale = (is_low ? scaling.scale.low : scaling.scale.high)[lane];
      const float offset = (is_low ? scaling.offset.low : scaling.offset.high)[lane];
      for (const int64_t end = std::min(panels.inputs(), k + panels.group_size()); k < end; k += 2) {
        const char* chunk = panels.rows<PairFormat<Bits>>(panel) + k / kChunk * kChunk * format.kRowBytes;
        const PairSlice pairs = format.pair(chunk, panels.plane_bytes<PairFormat<Bits>>(), k % kChunk / 2, slice);
        const int32_t pair = (is_low ? pairs.low : pairs.high)[lane];
        output[k] = (pair & 0xFFFF) * scale + offset;
        output[k + 1] = (pair >> 16) * scale + offset;
      }
    }
  }

  Encoding encoding_;
};

}  // namespace

const ort::CustomOp* embedding_op() { return ort::describe<Embedding>(); }
