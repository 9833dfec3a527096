// Embedding(ids, weight, scales?, zeros?)
//
// It looks tokens up in a matrix that is packed as Linear's weights are, so an embedding that is tied to the LM head is
// stored only once.
#include "common/thread_pool.h"
#include "matmul/panels.h"

namespace {

class Embedding {
 public:
  static constexpr const char* kName = "Embedding";
  static constexpr ort::Input kInputs[] = {
      {ort::kInt32}, {ort::kAnyType}, {ort::kAnyType, true}, {ort::kAnyType, true}};

  explicit Embedding(const ort::Node& node) : panels_(node) {
    ort::require(parse_code(node.text("code")) != Code::kInt4Quads, "an embedding cannot be stored in quads");
  }

  void compute(const ort::Context& context) const {
    const ort::Tensor ids = context.input(0);
    ort::require(ids.rank == 1, "ids must be a vector");
    for (int64_t row = 0; row < ids.shape[0]; ++row) {
      const int32_t id = ids.as<int32_t>()[row];
      ort::require(id >= 0 && id < panels_.count() * kPanelWidth, "an id lies outside the embedding");
    }
    float* output = context.output(ids.shape[0], panels_.inputs());
    panels_.with_format([&](auto format) {
      threads_->for_each(ids.shape[0], [&](int64_t row) {
        using Format = decltype(format);
        if constexpr (std::is_same_v<Format, QuadFormat>) {
          return;  // refused when the node was read
        } else if constexpr (kHasIntegerProducts<Format>) {
          look_up_pairs<Format>(ids.as<int32_t>()[row], output + row * panels_.inputs());
        } else {
          look_up<Format>(ids.as<int32_t>()[row], output + row * panels_.inputs());
        }
      });
    });
  }

 private:
  template <class Format>
  void look_up(int32_t id, float* output) const {
    const int64_t panel = id / kPanelWidth, slice = id % kHalfPanel / simd::kLanes;
    panels_.for_each_row<Format>(panel, 0, panels_.inputs(), slice, [&](int64_t k, Slice weights) {
      const simd::Floats half = id % kPanelWidth < kHalfPanel ? weights.low : weights.high;
      output[k] = half[id % simd::kLanes];
    });
  }

  template <class Format>
  void look_up_pairs(int32_t id, float* output) const {
    const int64_t panel = id / kPanelWidth, slice = id % kHalfPanel / simd::kLanes, lane = id % simd::kLanes;
    const bool is_low = id % kPanelWidth < kHalfPanel;
    for (int64_t k = 0, group = 0; k < panels_.inputs(); ++group) {
      const GroupScaling scaling = panels_.integer_scaling<Format>(panel, group, slice);
      const float scale = (is_low ? scaling.scale.low : scaling.scale.high)[lane];
      const float offset = (is_low ? scaling.offset.low : scaling.offset.high)[lane];
      for (const int64_t end = std::min(panels_.inputs(), k + panels_.group_size()); k < end; k += 2) {
        const char* chunk = panels_.rows<Format>(panel) + k / kChunk * kChunk * Format::kRowBytes;
        const IntegerSlice pairs = Format::unpack(chunk, panels_.plane_bytes<Format>(), k % kChunk / 2, slice);
        const int32_t pair = (is_low ? pairs.low : pairs.high)[lane];
        output[k] = int16_t(pair) * scale + offset;
        output[k + 1] = (pair >> 16) * scale + offset;
      }
    }
  }

  Panels panels_;
  std::shared_ptr<ThreadPool> threads_ = ThreadPool::for_new_kernel();
};

}  // namespace

const ort::CustomOp* embedding_op() { return ort::describe<Embedding>(); }
