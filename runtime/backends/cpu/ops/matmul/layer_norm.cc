// LayerNorm(x, weight, bias?): the norm of Linear's prologue, for where its result is also the residual.
//
// ONNX Runtime's own operator would wake its threads, which then compete with ours for the cores.
#include "common/thread_pool.h"
#include "matmul/prologue.h"

namespace {

constexpr int64_t kRowsPerTask = 16;

class LayerNorm {
 public:
  static constexpr const char* kName = "LayerNorm";
  static constexpr ort::Input kInputs[] = {{ort::kFloat32}, {ort::kFloat32}, {ort::kFloat32, true}};

  explicit LayerNorm(const ort::Node& node)
      : width_(node.constant(1).shape[0]),
        prologue_({matmul::Norm::kLayer, node.real("epsilon"), node.constant(1), node.constant(2)}, width_, {}) {}

  void compute(const ort::Context& context) const {
    const ort::Tensor x = context.input(0);
    const int64_t rows = x.shape[0];
    ort::require(x.is_matrix(rows, width_), "x is misshapen");
    float* output = context.output(rows, width_);
    threads_->for_each(simd::ceil_div(rows, kRowsPerTask), [&](int64_t task) {
      const int64_t end = std::min(rows, (task + 1) * kRowsPerTask);
      for (int64_t row = task * kRowsPerTask; row < end; ++row) {
        prologue_.apply(x.as<float>() + row * width_, output + row * width_);
      }
    });
  }

 private:
  int64_t width_;
  matmul::Prologue prologue_;
  std::shared_ptr<ThreadPool> threads_ = ThreadPool::for_new_kernel();
};

}  // namespace

const ort::CustomOp* layer_norm_op() { return ort::describe<LayerNorm>(); }
