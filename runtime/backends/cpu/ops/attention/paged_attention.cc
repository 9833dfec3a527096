// PagedAttention(qkv, slots, query_starts, context_lens, block_tables, position_terms?, kv_pool, sinks?, kv_places?)
//
// Rotates queries and keys, writes keys and values into the pool in place, then attends.
// Given queries alone, it writes nothing, and reads what `layer` has written. docs/architecture.md defines the
// operation.
#include <cmath>
#include <vector>

#include "attention/attention.h"
#include "attention/float_cache.h"
#include "attention/integer_cache.h"
#include "attention/plan.h"
#include "common/ort.h"
#include "common/scratch.h"
#include "common/thread_pool.h"

using attention::HeadCache;
using attention::kBlockSize;
using attention::kGroupRows;
using attention::kMaxHeadDim;
using attention::kSpan;
using attention::kTileRows;
using attention::Rows;

namespace {

constexpr int kTokensPerWriteTask = 8;
constexpr int kPlacesInput = 8;
constexpr int kSinksInput = 7;

// A row of kv_places. A layer has `offset` bytes before it in each block of its plane.
struct Place {
  int32_t group, plane, offset, head_bytes;
};

class PagedAttention {
 public:
  static constexpr const char* kName = "PagedAttention";
  static constexpr ort::Input kInputs[] = {
      {ort::kFloat32},       {ort::kInt32}, {ort::kInt32},         {ort::kInt32},       {ort::kInt32},
      {ort::kFloat32, true}, {ort::kUint8}, {ort::kFloat32, true}, {ort::kInt32, true},
  };

  explicit PagedAttention(const ort::Node& node)
      : layer_(node.integer("layer")),
        heads_(node.integer("num_heads")),
        kv_heads_(node.integer("num_kv_heads")),
        head_dim_(node.integer("head_dim")),
        rotary_dim_(node.integer("rotary_dim")),
        window_(node.integer("window")),
        alibi_(node.integer("alibi")),
        bidirectional_(node.flag("bidirectional")),
        scale_(node.real("scale")),
        rotary_gain_(node.real("rotary_gain")),
        soft_cap_(node.real("soft_cap")),
        sinks_(node.constant(kSinksInput)) {
    ort::require(kv_heads_ > 0 && heads_ % kv_heads_ == 0, "num_heads must be a multiple of num_kv_heads");
    ort::require(head_dim_ <= kMaxHeadDim && rotary_dim_ <= head_dim_, "head_dim or rotary_dim is too large");
    ort::require(!sinks_.present() || sinks_.is_vector(heads_), "sinks is misshapen");
  }

  void compute(const ort::Context& context) const {
    Operands in{context.input(0), context.input(1), context.input(2), context.input(3),
                context.input(4), context.input(5), context.input(6)};
    find_place(in, context.input(kPlacesInput));
    check_shapes(in);
    check_indices(in);
    float* output = context.output(in.qkv.shape[0], heads_ * head_dim_);
    // The pool comes as bytes, and its size tells its type.
    if (holds<attention::IntegerCache>(in)) return run<attention::IntegerCache>(in, output);
    if (holds<attention::FloatCache<float>>(in)) return run<attention::FloatCache<float>>(in, output);
    ort::require(holds<attention::FloatCache<simd::Half>>(in), "the KV pool must be int16, float32 or float16");
    run<attention::FloatCache<simd::Half>>(in, output);
  }

 private:
  struct Operands {
    ort::Tensor qkv, slots, query_starts, context_lens, block_tables, position_terms, pool;
    Place place = {};
  };

  int heads_per_kv() const { return heads_ / kv_heads_; }
  int padded_dim() const { return simd::round_up(head_dim_, kBlockSize); }

  template <class Cache>
  bool holds(const Operands& in) const {
    return in.place.head_bytes == 2 * Cache::half_bytes(padded_dim());
  }

  bool writes(const Operands& in) const { return in.qkv.shape[1] != heads_ * head_dim_; }
  int first_visible(int position) const { return window_ > 0 ? std::max(0, position - window_ + 1) : 0; }

  // Leaves the pool as [planes, blocks, bytes], and the slots and block tables as those of this layer's group.
  void find_place(Operands& in, const ort::Tensor& places) const {
    int64_t* pool = in.pool.shape;
    if (!places.present()) {  // then the pool is [layers, blocks, KV heads, bytes], in one group
      ort::require(in.pool.rank == 4, "the KV pool is misshapen");
      in.place = {0, layer_, 0, int32_t(pool[3])};
      pool[2] *= pool[3];
      return;
    }
    ort::require(in.pool.rank == 3, "the KV pool is misshapen");
    ort::require(places.is_matrix(places.shape[0], 4) && layer_ < places.shape[0], "kv_places is misshapen");
    in.place = places.as<Place>()[layer_];
    const auto narrow = [group = in.place.group](ort::Tensor& tensor, int64_t rows, int64_t width) {
      ort::require(group >= 0 && (group + 1) * rows <= tensor.shape[0], "a group's slots or block tables are missing");
      tensor.data = tensor.as<int32_t>() + group * rows * width;
      tensor.shape[0] = rows;
    };
    narrow(in.slots, in.qkv.shape[0], 1);
    narrow(in.block_tables, in.context_lens.shape[0], in.block_tables.shape[1]);
  }

  void check_shapes(const Operands& in) const {
    const int64_t tokens = in.qkv.shape[0], sequences = in.context_lens.shape[0];
    const Place& place = in.place;
    ort::require(in.qkv.is_matrix(tokens, (heads_ + 2 * kv_heads_ * writes(in)) * head_dim_), "qkv is misshapen");
    ort::require(in.slots.is_vector(tokens), "slots is misshapen");
    ort::require(in.query_starts.is_vector(sequences + 1), "query_starts is misshapen");
    ort::require(in.block_tables.rank == 2 && in.block_tables.shape[0] == sequences, "block_tables is misshapen");
    ort::require(!rotary_dim_ || in.position_terms.is_matrix(tokens, rotary_dim_ / 2), "angles are misshapen");
    ort::require(!alibi_ || in.position_terms.is_vector(heads_), "ALiBi slopes are misshapen");
    ort::require(place.plane < in.pool.shape[0] && place.offset + kv_heads_ * place.head_bytes <= in.pool.shape[2],
                 "the layer lies outside the KV pool");
  }

  // A wrong index would corrupt other requests' memory, and checking costs next to nothing.
  void check_indices(const Operands& in) const {
    const int64_t tokens = in.qkv.shape[0], sequences = in.context_lens.shape[0];
    const int64_t blocks = in.pool.shape[1], width = in.block_tables.shape[1];
    const int32_t* starts = in.query_starts.as<int32_t>();
    for (int64_t token = 0; token < tokens; ++token) {
      const int32_t slot = in.slots.as<int32_t>()[token];
      ort::require(slot >= 0 && slot < blocks * kBlockSize, "a slot lies outside the KV pool");
    }
    ort::require(starts[0] == 0 && starts[sequences] == tokens, "query_starts does not cover the tokens");
    for (int64_t s = 0; s < sequences; ++s) {
      const int32_t queries = starts[s + 1] - starts[s], length = in.context_lens.as<int32_t>()[s];
      ort::require(queries >= 0 && queries <= length && length <= width * kBlockSize, "a length is wrong");
      const int32_t* table = in.block_tables.as<int32_t>() + s * width;
      for (int64_t b = first_visible(length - queries) / kBlockSize; b * kBlockSize < length; ++b) {
        ort::require(table[b] >= 0 && table[b] < blocks, "a block lies outside the KV pool");
      }
    }
  }

  HeadCache cache_of(const Operands& in, int kv_head) const {
    const int64_t head_bytes = in.place.head_bytes, block_stride = in.pool.shape[2];
    char* layer = in.pool.as<char>() + in.place.plane * in.pool.shape[1] * block_stride + in.place.offset;
    return {layer + kv_head * head_bytes, block_stride, int(head_bytes / 2), padded_dim()};
  }

  template <class Cache>
  void run(const Operands& in, float* output) const {
    const int64_t tokens = in.qkv.shape[0];
    threads_->for_each(simd::ceil_div(tokens, kTokensPerWriteTask), [&](int64_t task) {
      const int64_t first = task * kTokensPerWriteTask, end = std::min(tokens, first + kTokensPerWriteTask);
      const int32_t* slots = in.slots.as<int32_t>();
      for (int64_t token = first; token < end; ++token) {
        const int32_t block = slots[token] / kBlockSize;
        if (writes(in) && (token == first || block != slots[token - 1] / kBlockSize)) prefetch_keys(in, block);
        write_token<Cache>(in, token, output);
      }
    });

    attend<Cache>(in, output);
  }

  template <class Cache>
  void attend(const Operands& in, float* output) const {
    static thread_local Scratch scratch, span_results;
    const std::vector<Rows> groups = rows_in_groups(in);
    const auto group_at = [&](int64_t index) { return group_of(in, groups[index], output); };
    const attention::Plan plan(groups, padded_dim(), threads_->workers());
    float* const results = span_results.floats(plan.result_floats);

    threads_->for_each(plan.tasks.size(), [&](int64_t index) {
      const attention::Task& task = plan.tasks[index];
      const attention::Group group = group_at(task.group);
      const HeadCache cache = cache_of(in, groups[task.group].kv_head);
      if (task.piece == attention::kWholeGroup) return attention::attend<Cache>(group, cache, scratch);
      attention::SplitGroup(group, results + task.first_result).attend_piece<Cache>(cache, task.piece, scratch);
    });
    if (plan.merges.empty()) return;
    threads_->for_each(plan.merges.size(), [&](int64_t index) {
      const attention::Task& task = plan.merges[index];
      attention::SplitGroup(group_at(task.group), results + task.first_result).merge(scratch);
    });
  }

  // Caches one token's keys and values, and leaves its scaled queries in the output for `attend`.
  template <class Cache>
  void write_token(const Operands& in, int64_t token, float* output) const {
    const int half = rotary_dim_ / 2;
    float cosines[kMaxHeadDim / 2], sines[kMaxHeadDim / 2];
    for (int d = 0; d < half; ++d) {
      const float angle = in.position_terms.as<float>()[token * half + d];
      cosines[d] = std::cos(angle) * rotary_gain_;
      sines[d] = std::sin(angle) * rotary_gain_;
    }
    const auto rotate = [&](const float* from, float* __restrict to) {
      for (int d = 0; d < half; ++d) {
        to[d] = from[d] * cosines[d] - from[d + half] * sines[d];
        to[d + half] = from[d + half] * cosines[d] + from[d] * sines[d];
      }
      std::copy(from + rotary_dim_, from + head_dim_, to + rotary_dim_);
    };

    const float* qkv = in.qkv.as<float>() + token * in.qkv.shape[1];
    for (int head = 0; head < heads_; ++head) {
      float* query = output + (token * heads_ + head) * head_dim_;
      rotate(qkv + head * head_dim_, query);
      for (int d = 0; d < head_dim_; ++d) query[d] *= scale_;
    }
    if (!writes(in)) return;
    float key[kMaxHeadDim], value[kMaxHeadDim];
    for (float* vector : {key, value}) std::fill(vector + head_dim_, vector + padded_dim(), 0.0f);
    for (int head = 0; head < kv_heads_; ++head) {
      rotate(qkv + (heads_ + head) * head_dim_, key);
      std::copy_n(qkv + (heads_ + kv_heads_ + head) * head_dim_, head_dim_, value);
      Cache::write(cache_of(in, head), in.slots.as<int32_t>()[token], key, value);
    }
  }

  // Keys are stored transposed, so writing one touches every cache line of its block's keys. Without a prefetch the
  // stores would wait for those lines one after the other.
  void prefetch_keys(const Operands& in, int32_t block) const {
    for (int head = 0; head < kv_heads_; ++head) {
      const HeadCache cache = cache_of(in, head);
      for (int at = 0; at < cache.half_bytes; at += 64) simd::prefetch<simd::Fetch::kToWrite>(cache.keys(block) + at);
    }
  }

  std::vector<Rows> rows_in_groups(const Operands& in) const {
    const int32_t* starts = in.query_starts.as<int32_t>();
    std::vector<Rows> groups;
    for (int sequence = 0; sequence < in.context_lens.shape[0]; ++sequence) {
      const int tokens = starts[sequence + 1] - starts[sequence], length = in.context_lens.as<int32_t>()[sequence];
      const int rows = tokens * heads_per_kv();
      const int first_span = first_visible(length - tokens) / kSpan, end_span = simd::ceil_div(length, kSpan);
      for (int kv_head = 0; kv_head < kv_heads_; ++kv_head) {
        for (int row = 0; row < rows; row += kGroupRows) {
          groups.push_back({sequence, kv_head, row, std::min(kGroupRows, rows - row), rows, first_span, end_span});
        }
      }
    }
    return groups;
  }

  attention::Group group_of(const Operands& in, const Rows& rows, float* output) const {
    const int32_t* starts = in.query_starts.as<int32_t>() + rows.sequence;
    const int length = in.context_lens.as<int32_t>()[rows.sequence], first_position = length - (starts[1] - starts[0]);
    const int32_t* blocks = in.block_tables.as<int32_t>() + rows.sequence * in.block_tables.shape[1];
    attention::Group group{{}, int(simd::ceil_div(rows.height, kTileRows)), blocks, head_dim_, soft_cap_};
    for (int r = 0; r < rows.height; ++r) {
      const int token = (rows.first_row + r) / heads_per_kv();
      const int head = rows.kv_head * heads_per_kv() + (rows.first_row + r) % heads_per_kv();
      attention::Tile& tile = group.tiles[r / kTileRows];
      attention::Row& row = tile.rows[tile.height++];
      row.data = output + (int64_t{starts[0] + token} * heads_ + head) * head_dim_;
      row.position = bidirectional_ ? length - 1 : first_position + token;  // the last token sees all the others
      row.first_visible = first_visible(row.position);
      row.alibi_slope = alibi_ ? in.position_terms.as<float>()[head] : 0;
      row.sink = sinks_.present() ? sinks_.as<float>() + head : nullptr;
    }
    return group;
  }

  int layer_, heads_, kv_heads_, head_dim_, rotary_dim_, window_;
  bool alibi_, bidirectional_;
  float scale_, rotary_gain_, soft_cap_;
  ort::Tensor sinks_;
  std::shared_ptr<ThreadPool> threads_ = ThreadPool::for_new_kernel();
};

}  // namespace

const ort::CustomOp* paged_attention_op() { return ort::describe<PagedAttention>(); }
