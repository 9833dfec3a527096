// GatedDeltaNet(projected, convolution, decay, norm, query_starts, state_slots, state_pool)
//
// Takes each sequence's state from one slot of the pool to another, or to the same one. docs/architecture.md defines
// the operation. A slot holds each value head's strips (delta_rule.h), and then the convolution's tail.
#include <vector>

#include "common/ort.h"
#include "common/scratch.h"
#include "common/thread_pool.h"
#include "recurrent/convolution.h"
#include "recurrent/delta_rule.h"

using namespace recurrent;

namespace {

constexpr float kUnitEpsilon = 1e-6f;

class GatedDeltaNet {
 public:
  static constexpr const char* kName = "GatedDeltaNet";
  static constexpr ort::Input kInputs[] = {
      {ort::kFloat32}, {ort::kFloat32}, {ort::kFloat32}, {ort::kFloat32}, {ort::kInt32}, {ort::kInt32}, {ort::kFloat32},
  };

  explicit GatedDeltaNet(const ort::Node& node)
      : key_heads_(node.integer("key_heads")),
        value_heads_(node.integer("value_heads")),
        key_dim_(node.integer("key_dim")),
        value_dim_(node.integer("value_dim")),
        taps_(node.integer("taps")),
        epsilon_(node.real("epsilon")) {
    ort::require(std::min({key_heads_, value_heads_, key_dim_, value_dim_, taps_}) > 0, "sizes must be positive");
    ort::require(value_heads_ % key_heads_ == 0, "value_heads must be a multiple of key_heads");
  }

  void compute(const ort::Context& context) const {
    const Operands in{context.input(0), context.input(1), context.input(2), context.input(3),
                      context.input(4), context.input(5), context.input(6)};
    check_shapes(in);
    check_indices(in);
    const int64_t tokens = in.projected.shape[0], sequences = in.slots.shape[0];
    float* output = context.output(tokens, value_heads_ * value_dim_);

    // Several value heads share a query and a key, so those come first. They are [2 * key heads, tokens, padded].
    static thread_local Scratch scratch;
    float* units = scratch.floats(2 * key_heads_ * tokens * padded_key_dim());
    threads_->for_each(sequences * 2 * key_heads_, [&](int64_t task) {
      prepare_query_or_key(in, sequence_of(in, task % sequences), task / sequences, units);
    });
    // Head by head, so that each thread's share has a part of every long prompt.
    threads_->for_each(sequences * value_heads_, [&](int64_t task) {
      advance_head(in, sequence_of(in, task % sequences), task / sequences, units, output);
    });
  }

 private:
  struct Operands {
    ort::Tensor projected, convolution, decay, norm, query_starts, slots, pool;
  };

  struct Sequence {
    int64_t first;
    int count;
    const float* source;  // null if it starts from zeros
    float* destination;   // null if its state is not kept
  };

  int padded_key_dim() const { return round_up(key_dim_, kLanes); }
  int64_t channels() const { return 2 * key_heads_ * key_dim_ + value_heads_ * value_dim_; }
  int64_t width() const { return channels() + value_heads_ * (value_dim_ + 2); }
  int64_t head_floats() const { return key_dim_ * round_up(value_dim_, kColumnMultiple); }
  int64_t tail_start() const { return value_heads_ * head_floats(); }

  void check_shapes(const Operands& in) const {
    ort::require(in.projected.is_matrix(in.projected.shape[0], width()), "the projections are misshapen");
    ort::require(in.convolution.is_matrix(taps_, channels()), "the convolution is misshapen");
    ort::require(in.decay.is_matrix(2, value_heads_) && in.norm.is_vector(value_dim_), "a weight is misshapen");
    ort::require(in.slots.is_matrix(in.slots.shape[0], 2), "state_slots is misshapen");
    ort::require(in.query_starts.is_vector(in.slots.shape[0] + 1), "query_starts is misshapen");
    ort::require(in.pool.rank == 2 && in.pool.shape[1] >= tail_start() + (taps_ - 1) * channels(),
                 "the state pool is misshapen");
  }

  // A wrong slot would corrupt another request's state, and checking costs next to nothing.
  void check_indices(const Operands& in) const {
    const int64_t sequences = in.slots.shape[0];
    const int32_t *starts = in.query_starts.as<int32_t>(), *slots = in.slots.as<int32_t>();
    ort::require(
        starts[0] == 0 && starts[sequences] == in.projected.shape[0] && std::is_sorted(starts, starts + sequences + 1),
        "query_starts does not cover the tokens");
    for (int64_t i = 0; i < 2 * sequences; ++i) {
      ort::require(slots[i] >= -1 && slots[i] < in.pool.shape[0], "a slot lies outside the state pool");
    }
    std::vector<int> writers(in.pool.shape[0], -1);
    for (int s = 0; s < sequences; ++s) {
      if (slots[2 * s + 1] >= 0) writers[slots[2 * s + 1]] = s;
    }
    for (int64_t i = 0; i < 2 * sequences; ++i) {
      const int writer = slots[i] < 0 ? -1 : writers[slots[i]];
      ort::require(writer < 0 || writer == i / 2, "one sequence writes a state slot that another uses");
    }
  }

  Sequence sequence_of(const Operands& in, int64_t index) const {
    const int32_t *starts = in.query_starts.as<int32_t>() + index, *slots = in.slots.as<int32_t>() + 2 * index;
    const auto state = [&](int32_t slot) { return slot < 0 ? nullptr : in.pool.as<float>() + slot * in.pool.shape[1]; };
    return {starts[0], starts[1] - starts[0], state(slots[0]), state(slots[1])};
  }

  // Convolves `dim` channels of every token into rows of `padded_dim`, and moves their tail on.
  void convolve(const Operands& in, const Sequence& sequence, int64_t channel, int dim, float* to,
                int padded_dim) const {
    const float* weights = in.convolution.as<float>() + channel;
    const float* tail = sequence.source ? sequence.source + tail_start() + channel : nullptr;
    const float* inputs = in.projected.as<float>() + sequence.first * width() + channel;
    const Convolution convolution{taps_, dim, channels(), weights, tail, inputs, width(), sequence.count};
    for (int token = 0; token < sequence.count; ++token) {
      convolution.apply(token, to + int64_t{token} * padded_dim, padded_dim);
    }
    if (sequence.destination) convolution.keep_tail(sequence.destination + tail_start() + channel);
  }

  int64_t unit_start(const Operands& in, const Sequence& sequence, int head) const {
    return (head * in.projected.shape[0] + sequence.first) * padded_key_dim();
  }

  // Heads are counted through the queries and then the keys.
  void prepare_query_or_key(const Operands& in, const Sequence& sequence, int head, float* units) const {
    const int padded = padded_key_dim();
    const float scale = head < key_heads_ ? 1.0f / std::sqrt(float(key_dim_)) : 1.0f;
    float* row = units + unit_start(in, sequence, head);
    convolve(in, sequence, head * key_dim_, key_dim_, row, padded);
    for (int token = 0; token < sequence.count; ++token, row += padded) {
      const float factor = scale / std::sqrt(sum_of_squares(row, padded) + kUnitEpsilon);
      for (int d = 0; d < padded; d += kLanes) store(row + d, load(row + d) * factor);
    }
  }

  void advance_head(const Operands& in, const Sequence& sequence, int head, const float* units, float* output) const {
    const int padded = round_up(value_dim_, kStripWidth), strip_floats = key_dim_ * kStripWidth;
    const int64_t count = sequence.count;
    static thread_local Scratch scratch;
    float* spare_strip = scratch.floats(strip_floats + (count + 1) * padded + 2 * count);
    float *spare_row = spare_strip + strip_floats, *values = spare_row + padded;
    Gates* gates = reinterpret_cast<Gates*>(values + count * padded);

    const float* projected = in.projected.as<float>() + sequence.first * width();
    const float rate = in.decay.as<float>()[head], step_bias = in.decay.as<float>()[value_heads_ + head];
    for (int64_t token = 0; token < count; ++token) {
      const float* strength = projected + (token + 1) * width() - 2 * value_heads_ + head;
      gates[token] = Gates::of(strength[0], strength[value_heads_] + step_bias, rate);
    }
    convolve(in, sequence, 2 * key_heads_ * key_dim_ + head * value_dim_, value_dim_, values, padded);

    const int key_head = head / (value_heads_ / key_heads_);
    const float* queries = units + unit_start(in, sequence, key_head);
    const float* keys = units + unit_start(in, sequence, key_heads_ + key_head);
    const Tokens tokens{sequence.count, key_dim_, queries, keys, padded_key_dim(), gates, padded};
    for (int column = 0; column < padded; column += kStripWidth) {
      const int64_t at = head * head_floats() + column * key_dim_;
      float* destination = sequence.destination ? sequence.destination + at : spare_strip;
      const float* source = sequence.source ? sequence.source + at : destination;
      if (!sequence.source) std::fill_n(destination, strip_floats, 0.0f);
      const bool has_next = sequence.source && column + kStripWidth < padded;
      advance_strip(tokens, values + column, source, destination, has_next ? source + strip_floats : source);
    }

    for (int64_t token = 0; token < count; ++token) {
      std::fill(std::copy_n(projected + token * width() + channels() + head * value_dim_, value_dim_, spare_row),
                spare_row + padded, 0.0f);
      float* to = output + ((sequence.first + token) * value_heads_ + head) * value_dim_;
      normalise_and_gate(values + token * padded, spare_row, padded, in.norm.as<float>(), to);
    }
  }

  // `gate` is overwritten.
  void normalise_and_gate(const float* result, float* gate, int padded, const float* weight, float* to) const {
    const float factor = 1.0f / std::sqrt(sum_of_squares(result, padded) / value_dim_ + epsilon_);
    for (int d = 0; d < padded; d += kLanes) store(gate + d, load(gate + d) * sigmoid(load(gate + d)));
    for (int d = 0; d < value_dim_; ++d) to[d] = result[d] * factor * weight[d] * gate[d];
  }

  int key_heads_, value_heads_, key_dim_, value_dim_, taps_;
  float epsilon_;
  std::shared_ptr<ThreadPool> threads_ = ThreadPool::for_new_kernel();
};

}  // namespace

const ort::CustomOp* gated_delta_net_op() { return ort::describe<GatedDeltaNet>(); }
