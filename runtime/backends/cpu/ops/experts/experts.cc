// Experts(x, expert_ids, gains, weights, directory, norm_weight?, norm_bias?, residual?)
//     = residual + the sum over j of gains[:, j] * expert(expert_ids[:, j], norm(x))
//
// An expert is two of Linear's products: gate with up, and then down. Each is one parallel loop over the panels of all
// the chosen experts, so the threads share the work whether there is one row or a thousand. A row's outputs are added
// in the order of its choices, which keeps the result independent of its batch.
#include "common/scratch.h"
#include "common/thread_pool.h"
#include "experts/assignment.h"
#include "experts/stored_matrix.h"
#include "matmul/product.h"

namespace {

using experts::Assignment;
using experts::StoredMatrix;

// A longer step is taken in parts, which bounds the memory for every choice's output.
constexpr int64_t kMostRows = 1024;

thread_local Scratch prepared_rows, hidden_rows, output_rows;

// One matrix of one expert.
struct Projection {
  Panels panels;
  matmul::Prologue prologue;
  matmul::Epilogue epilogue;
};

class Experts {
 public:
  static constexpr const char* kName = "Experts";
  static constexpr ort::Input kInputs[] = {
      {ort::kFloat32}, {ort::kInt32},         {ort::kFloat32},       {ort::kUint8},
      {ort::kUint8},   {ort::kFloat32, true}, {ort::kFloat32, true}, {ort::kFloat32, true},
  };

  explicit Experts(const ort::Node& node)
      : width_(node.integer("width")), size_(node.integer("size")), has_residual_(node.has_input(7)) {
    const ort::Tensor bytes = node.constant(3), directory = node.constant(4);
    ort::require(bytes.rank == 1 && directory.is_matrix(directory.shape[0], 2 * sizeof(StoredMatrix)),
                 "the experts' weights are misshapen");
    const matmul::Normalisation norm{matmul::parse_norm(node.text("norm")), node.real("epsilon"), node.constant(5),
                                     node.constant(6)};
    const matmul::Gating gating{true, matmul::parse_activation(node.text("activation")), node.real("clamp_limit"),
                                node.real("clamp_alpha")};
    const char* entry = directory.as<char>();
    for (int64_t expert = 0; expert < directory.shape[0]; ++expert, entry += 2 * sizeof(StoredMatrix)) {
      gate_up_.push_back(projection(entry, bytes, width_, size_, norm, gating));
      down_.push_back(projection(entry + sizeof(StoredMatrix), bytes, size_, width_, {}, {}));
    }
  }

  void compute(const ort::Context& context) const {
    const ort::Tensor x = context.input(0), ids = context.input(1), gains = context.input(2);
    const ort::Tensor residual = has_residual_ ? context.input(7) : ort::Tensor{};
    const int64_t rows = x.shape[0], top_k = ids.shape[1];
    ort::require(x.is_matrix(rows, width_), "x is misshapen");
    ort::require(top_k > 0 && ids.is_matrix(rows, top_k) && gains.is_matrix(rows, top_k), "the routing is misshapen");
    ort::require(!has_residual_ || residual.is_matrix(rows, width_), "the residual is misshapen");
    float* output = context.output(rows, width_);

    Assignment assignment;
    for (int64_t part = 0, parts = simd::ceil_div(rows, kMostRows); part < parts; ++part) {
      const int64_t first = rows * part / parts, count = rows * (part + 1) / parts - first;
      assignment.sort(ids.as<int32_t>() + first * top_k, count, top_k, down_.size());
      float* hidden = hidden_rows.floats(assignment.places() * size_);
      float* outputs = output_rows.floats(assignment.places() * width_);
      project(gate_up_, assignment, x.as<float>() + first * width_, assignment.row_at_place.data(), hidden);
      project(down_, assignment, hidden, nullptr, outputs, last_matrix_);
      threads_->for_each(count, [&](int64_t index) {
        const int64_t row = first + index;
        combine(outputs, &assignment.place_of_choice[index * top_k], gains.as<float>() + row * top_k, top_k,
                has_residual_ ? residual.as<float>() + row * width_ : nullptr, output + row * width_);
      });
    }
  }

 private:
  static Projection projection(const char* entry, const ort::Tensor& bytes, int64_t inputs, int64_t width,
                               const matmul::Normalisation& norm, const matmul::Gating& gating) {
    const auto stored = simd::read<StoredMatrix>(entry);
    const Projection result{{parse_code(stored.code_name()), stored.global_scale, stored.group_size,
                             stored.weight.within(bytes), stored.scales.within(bytes), stored.zeros.within(bytes)},
                            {norm, inputs, stored.input_order.within(bytes)},
                            {width, gating, stored.bias.within(bytes)}};
    ort::require(result.panels.inputs() == inputs && result.panels.count() == result.epilogue.panels(),
                 "an expert is misshapen");
    return result;
  }

  // Multiplies each place's row by its expert's matrix. `sources` says which row of x that is, unless x is by place.
  void project(const std::vector<Projection>& projections, const Assignment& assignment, const float* x,
               const int32_t* sources, float* output, int matrix = ThreadPool::kNoMatrix) const {
    struct Chosen {
      matmul::Product product;
      const matmul::Prologue* prologue;
      int64_t first_place;
    };
    // A tile or a band of one of the chosen experts.
    struct Piece {
      const Chosen* of;
      int64_t index;
    };

    std::vector<Chosen> chosen;
    chosen.reserve(std::min<size_t>(projections.size(), assignment.places()));
    int64_t scratch_floats = 0;
    for (size_t expert = 0; expert < projections.size(); ++expert) {
      const int64_t first = assignment.starts[expert], rows = assignment.starts[expert + 1] - first;
      if (rows == 0) continue;
      const auto& [panels, prologue, epilogue] = projections[expert];
      const matmul::Epilogue outputs = epilogue.writing_to(output + first * epilogue.width(), nullptr);
      chosen.push_back({{panels, rows, outputs}, &prologue, first});
      scratch_floats += chosen.back().product.scratch_floats();
    }

    std::vector<Piece> tiles, bands;
    float* scratch = prepared_rows.floats(scratch_floats);
    for (Chosen& each : chosen) {
      each.product.use_scratch(scratch);
      scratch += each.product.scratch_floats();
      for (int64_t tile = 0; tile < each.product.tiling().tiles; ++tile) tiles.push_back({&each, tile});
      for (int64_t band = 0; band < each.product.bands(); ++band) bands.push_back({&each, band});
    }

    const int64_t inputs = projections[0].panels.inputs(), panels = projections[0].panels.count();
    threads_->for_each(tiles.size(), [=, pieces = tiles.data()](int64_t task) {
      const auto& [product, prologue, first] = *pieces[task].of;
      if (sources) return product.prepare(pieces[task].index, *prologue, x, sources + first);
      product.prepare(pieces[task].index, *prologue, x + first * inputs);
    });
    const auto multiply = [=, pieces = bands.data()](int64_t task) {
      const Piece& band = pieces[task / panels];
      band.of->product.multiply(band.index, task % panels);
    };
    threads_->for_each(bands.size() * panels, multiply, matrix);
  }

  // One row's result, from the outputs at the places of its choices.
  void combine(const float* outputs, const int32_t* places, const float* gains, int64_t top_k, const float* residual,
               float* __restrict result) const {
    const int64_t width = width_;
    std::fill_n(result, width, 0.0f);
    for (int64_t choice = 0; choice < top_k; ++choice) {
      const float* output = outputs + places[choice] * width;
      for (int64_t j = 0; j < width; ++j) result[j] += gains[choice] * output[j];
    }
    for (int64_t j = 0; residual && j < width; ++j) result[j] += residual[j];
  }

  int64_t width_, size_;
  bool has_residual_;
  std::vector<Projection> gate_up_, down_;
  std::shared_ptr<ThreadPool> threads_ = ThreadPool::for_new_kernel();
  // Nobody knows the experts ahead of time. This empty entry lets idle workers prefetch the matrix that follows them.
  int last_matrix_ = threads_->add_matrix({});
};

}  // namespace

const ort::CustomOp* experts_op() { return ort::describe<Experts>(); }
