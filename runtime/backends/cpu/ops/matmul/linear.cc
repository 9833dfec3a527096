// Linear(x, weight, scales?, zeros?, input_order?, bias?, norm_weight?, norm_bias?, residual?)
//     = residual + activation(norm(x)[:, input_order] W' + bias)
//
// A question mark stands for an optional input. To follow a call, read prologue.h, tiles.h, one of the two kernels and
// epilogue.h.
#include "common/scratch.h"
#include "matmul/epilogue.h"
#include "matmul/float_kernel.h"
#include "matmul/integer_kernel.h"
#include "matmul/prologue.h"

namespace {

thread_local Scratch all_rows, one_row;

// The form that the activations take for each weight format. It selects the kernel.
template <class Format>
using RowsFor = std::conditional_t<
    std::is_same_v<Format, QuadFormat>, matmul::RoundedRows<matmul::Int8Inputs>,
    std::conditional_t<kHasIntegerProducts<Format>, matmul::RoundedRows<matmul::Int16Inputs>, matmul::PackedRows>>;

class Linear {
 public:
  static constexpr const char* kName = "Linear";
  static constexpr ort::Input kInputs[] = {
      {ort::kFloat32},       {ort::kAnyType},       {ort::kAnyType, true}, {ort::kAnyType, true}, {ort::kInt32, true},
      {ort::kFloat32, true}, {ort::kFloat32, true}, {ort::kFloat32, true}, {ort::kFloat32, true},
  };

  explicit Linear(const ort::Node& node)
      : panels_(node), prologue_(node, panels_.inputs()), epilogue_(node), has_residual_(node.has_input(8)) {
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
    panels_.with_format([&](auto format) {
      using Format = decltype(format);
      matmul::multiply<Format>(*threads_, matrix_, prepared<RowsFor<Format>>(x), panels_, outputs);
    });
  }

 private:
  // Normalises the rows of x, and stores them tile by tile in the form that the kernel reads.
  template <class Rows>
  Rows prepared(const ort::Tensor& x) const {
    Rows rows(x.shape[0], panels_);
    rows.memory = all_rows.floats(rows.rows * rows.row_bytes() / sizeof(float));
    threads_->for_each(rows.tiles, [=](int64_t tile) {
      float* buffer = one_row.floats(simd::round_up(x.shape[1], kChunk));
      for (int r = 0; r < rows.height(tile); ++r) {
        rows.put(tile, r, prologue_.apply(x.as<float>() + (rows.first_row(tile) + r) * x.shape[1], buffer));
      }
    });
    return rows;
  }

  Panels panels_;
  matmul::Prologue prologue_;
  matmul::Epilogue epilogue_;
  bool has_residual_;
  std::shared_ptr<ThreadPool> threads_ = ThreadPool::for_new_kernel();
  int matrix_ = threads_->add_matrix(panels_.bytes());
};

}  // namespace

const ort::CustomOp* linear_op() { return ort::describe<Linear>(); }
