// Linear(x, weight, scales?, zeros?, input_order?, bias?, norm_weight?, norm_bias?, residual?)
//     = residual + activation(norm(x)[:, input_order] W' + bias)
//
// A question mark stands for an optional input. To follow a call, read product.h, prologue.h, tiles.h, one of the two
// kernels and epilogue.h.
#include "common/scratch.h"
#include "common/thread_pool.h"
#include "matmul/product.h"

namespace {

thread_local Scratch prepared_rows;

class Linear {
 public:
  static constexpr const char* kName = "Linear";
  static constexpr ort::Input kInputs[] = {
      {ort::kFloat32},       {ort::kAnyType},       {ort::kAnyType, true}, {ort::kAnyType, true}, {ort::kInt32, true},
      {ort::kFloat32, true}, {ort::kFloat32, true}, {ort::kFloat32, true}, {ort::kFloat32, true},
  };

  explicit Linear(const ort::Node& node)
      : panels_(node),
        prologue_({matmul::parse_norm(node.text("norm")), node.real("epsilon"), node.constant(6), node.constant(7)},
                  panels_.inputs(), node.constant(4)),
        epilogue_(node.integer("width"),
                  {node.integer("gated") != 0, matmul::parse_activation(node.text("activation"))}, node.constant(5)),
        has_residual_(node.has_input(8)) {
    ort::require(panels_.count() == epilogue_.panels(), "the weight is misshapen");
  }

  void compute(const ort::Context& context) const {
    prologue_.prefetch_weight();
    const ort::Tensor x = context.input(0), residual = has_residual_ ? context.input(8) : ort::Tensor{};
    const int64_t rows = x.shape[0];
    ort::require(x.is_matrix(rows, panels_.inputs()), "x is misshapen");
    ort::require(!has_residual_ || residual.is_matrix(rows, epilogue_.width()), "the residual is misshapen");
    const auto outputs = epilogue_.writing_to(context.output(rows, epilogue_.width()), residual.as<float>());
    if (rows == 0) return;
    matmul::Product product(panels_, rows, outputs);
    product.use_scratch(prepared_rows.floats(product.scratch_floats()));
    threads_->for_each(product.tiling().tiles, [&](int64_t tile) { product.prepare(tile, prologue_, x.as<float>()); });
    const int64_t panels = panels_.count();
    const auto multiply = [=](int64_t task) { product.multiply(task / panels, task % panels); };
    threads_->for_each(product.bands() * panels, multiply, matrix_);
  }

 private:
  Panels panels_;
  matmul::Prologue prologue_;
  matmul::Epilogue epilogue_;
  bool has_residual_;
  std::shared_ptr<ThreadPool> threads_ = ThreadPool::for_new_kernel();
  int matrix_ = threads_->add_matrix(panels_.bytes());
};

}  // namespace

const ort::CustomOp* linear_op() { return ort::describe<Linear>(); }
