// Linear(x, weight, scales?, zeros?, input_order?, bias?, norm_weight?, norm_bias?, residual?,
//        adapter_ids?, adapter_table?, adapter_weights?)
//     = residual + activation(norm(x)[:, input_order] W' + bias + norm(x) A' B')
//
// A question mark stands for an optional input. To follow a call, read product.h, prologue.h, tiles.h, one of the two
// kernels and epilogue.h. adapters.h explains the last three inputs, and A and B.
#include <optional>

#include "common/scratch.h"
#include "common/thread_pool.h"
#include "matmul/product.h"

namespace {

thread_local Scratch prepared_rows;

class Linear {
 public:
  static constexpr const char* kName = "Linear";
  static constexpr ort::Input kInputs[] = {
      {ort::kFloat32},       {ort::kAnyType},       {ort::kAnyType, true}, {ort::kAnyType, true},
      {ort::kInt32, true},   {ort::kFloat32, true}, {ort::kFloat32, true}, {ort::kFloat32, true},
      {ort::kFloat32, true}, {ort::kInt32, true},   {ort::kInt32, true},   {ort::kFloat32, true},
  };

  explicit Linear(const ort::Node& node)
      : panels_(node),
        prologue_(norm_of(node), panels_.inputs(), node.constant(4)),
        norm_alone_(norm_of(node), panels_.inputs(), {}),
        epilogue_(node.integer("width"),
                  {node.integer("gated") != 0, matmul::parse_activation(node.text("activation"))}, node.constant(5)),
        has_residual_(node.has_input(8)),
        adapter_site_(node.has_input(9) ? node.integer("adapter_site") : kNoSite) {
    ort::require(panels_.count() == epilogue_.panels(), "the weight is misshapen");
  }

  void compute(const ort::Context& context) const {
    prologue_.prefetch_weight();
    const ort::Tensor x = context.input(0), residual = has_residual_ ? context.input(8) : ort::Tensor{};
    const int64_t rows = x.shape[0];
    ort::require(x.is_matrix(rows, panels_.inputs()), "x is misshapen");
    ort::require(!has_residual_ || residual.is_matrix(rows, epilogue_.width()), "the residual is misshapen");
    const std::optional<matmul::AdapterTerms> adapters = adapter_terms(context, x);
    const auto outputs = epilogue_.writing_to(context.output(rows, epilogue_.width()), residual.as<float>(),
                                              adapters ? &*adapters : nullptr);
    if (rows == 0) return;
    matmul::Product product(panels_, rows, outputs);
    product.use_scratch(prepared_rows.floats(product.scratch_floats()));
    threads_->for_each(product.tiling().tiles, [&](int64_t tile) { product.prepare(tile, prologue_, x.as<float>()); });
    const int64_t panels = panels_.count();
    const auto multiply = [=](int64_t task) { product.multiply(task / panels, task % panels); };
    threads_->for_each(product.bands() * panels, multiply, matrix_);
  }

 private:
  static constexpr int64_t kNoSite = -1;

  static matmul::Normalisation norm_of(const ort::Node& node) {
    return {matmul::parse_norm(node.text("norm")), node.real("epsilon"), node.constant(6), node.constant(7)};
  }

  // Nothing if no row has an adapter, so that such a step pays only for this look at the ids.
  std::optional<matmul::AdapterTerms> adapter_terms(const ort::Context& context, const ort::Tensor& x) const {
    if (adapter_site_ == kNoSite) return {};
    const ort::Tensor ids = context.input(9);
    ort::require(ids.is_vector(x.shape[0]), "adapter_ids is misshapen");
    if (std::all_of(ids.as<int32_t>(), ids.as<int32_t>() + ids.shape[0], [](int32_t id) { return id < 0; })) return {};
    matmul::AdapterTerms terms(ids, context.input(10), context.input(11), adapter_site_, panels_.inputs(),
                               panels_.count());
    terms.project(x.as<float>(), norm_alone_, *threads_);
    return terms;
  }

  Panels panels_;
  matmul::Prologue prologue_, norm_alone_;
  matmul::Epilogue epilogue_;
  bool has_residual_;
  int64_t adapter_site_;
  std::shared_ptr<ThreadPool> threads_ = ThreadPool::for_new_kernel();
  int matrix_ = threads_->add_matrix(panels_.bytes());
};

}  // namespace

const ort::CustomOp* linear_op() { return ort::describe<Linear>(); }
