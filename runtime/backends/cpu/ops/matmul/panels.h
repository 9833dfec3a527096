// How a weight matrix is stored. The exporter's CPU target writes this layout, and stored bundles depend on it.
//
// The outputs are cut into panels of 32. The matrix is [panels, inputs, row], where a row holds one input's weights for
// a panel's 32 outputs, so a kernel reads a panel from start to end.
//
// Some formats split each panel over several planes, as [planes, panels, inputs, part of a row]. A core reads several
// sequential streams from memory faster than it reads one.
#pragma once

#include <algorithm>

#include "common/ort.h"
#include "common/weight_prefetcher.h"
#include "matmul/float_formats.h"
#include "matmul/integer_formats.h"

// Dequantises one group's codes: weight = (code - zero point) * scale, computed as code * scale + offset.
struct GroupScaling {
  Slice scale, offset;

  ALWAYS_INLINE Slice apply(Slice codes) const {
    return {simd::multiply_add(codes.low, scale.low, offset.low),
            simd::multiply_add(codes.high, scale.high, offset.high)};
  }
};

// A node's `code` attribute, which names the format of its weights. With kNone they are plain floats.
enum class Code {
  kNone,
  kBf12Pairs,
  kInt8,
  kFp8,
  kInt4,
  kFp4,
  kInt16Pairs,
  kInt8Pairs,
  kInt4Pairs,
  kInt4Quads,
  kFp4Pairs
};

inline Code parse_code(const std::string& name) {
  if (name == "none") return Code::kNone;
  if (name == "bf12-pairs") return Code::kBf12Pairs;
  if (name == "int8") return Code::kInt8;
  if (name == "int16-pairs") return Code::kInt16Pairs;
  if (name == "int8-pairs") return Code::kInt8Pairs;
  if (name == "int4-pairs") return Code::kInt4Pairs;
  if (name == "int4-quads") return Code::kInt4Quads;
  if (name == "fp4-pairs") return Code::kFp4Pairs;
  if (name == "fp8") return Code::kFp8;
  if (name == "int4") return Code::kInt4;
  if (name == "fp4") return Code::kFp4;
  throw std::invalid_argument("unknown weight code: " + name);
}

// A weight matrix: the weight, and optionally scales and zero points, which are shaped [panels, groups, 32]. A group
// is `group_size` consecutive inputs.
class Panels {
 public:
  // From a node's inputs 1 to 3.
  explicit Panels(const ort::Node& node)
      : Panels(parse_code(node.text("code")), node.real("global_scale"), node.integer("group_size"), node.constant(1),
               node.constant(2), node.constant(3)) {}

  Panels(Code code, float global_scale, int64_t group_size, const ort::Tensor& weight, const ort::Tensor& scales,
         const ort::Tensor& zeros)
      : code_(code), global_scale_(global_scale), group_size_(group_size) {
    ort::require(weight.rank == 3 || weight.rank == 4, "the weight is not packed in panels");
    weight_ = weight.as<char>();
    weight_type_ = weight.type;
    count_ = weight.shape[weight.rank - 3];
    inputs_ = weight.shape[weight.rank - 2];
    with_format([&](auto format) { check_layout(format, weight); });
    if (code_ != Code::kNone) take_scaling(scales, zeros);
  }

  int64_t count() const { return count_; }
  int64_t inputs() const { return inputs_; }
  bool has_offsets() const {
    return code_ != Code::kBf12Pairs && code_ != Code::kInt16Pairs && code_ != Code::kFp4Pairs;
  }

  template <class Format>
  int64_t plane_bytes() const {
    return count() * inputs() * Format::kRowBytes;
  }

  int64_t group_size() const { return group_size_; }

  template <class Format>
  const char* rows(int64_t panel) const {
    return weight_ + panel * inputs() * Format::kRowBytes;
  }

  ALWAYS_INLINE GroupScaling scaling(int64_t panel, int64_t group, int slice, float bias = 0) const {
    const int64_t row = panel * groups_ + group;
    const Slice stored = has_half_scales_ ? slice_of<PlainFormat<simd::Half>>(scales_, row, slice)
                                          : slice_of<PlainFormat<float>>(scales_, row, slice);
    const Slice scale{stored.low * global_scale_, stored.high * global_scale_};
    const Slice zero = zeros_ ? slice_of<ByteFormat<false>>(zeros_, row, slice) : Slice{};
    return {scale, {(-bias - zero.low) * scale.low, (-bias - zero.high) * scale.high}};
  }

  // The same for the integers that Format::unpack gives, which may be biased or shifted.
  template <class Format>
  ALWAYS_INLINE GroupScaling integer_scaling(int64_t panel, int64_t group, int slice) const {
    GroupScaling result = scaling(panel, group, slice, Format::kBias);
    result.scale.high *= 1.0f / Format::kHighFactor;
    return result;
  }

  MatrixBytes bytes() const {
    MatrixBytes bytes;
    with_format([&](auto format) {
      bytes = {weight_, scales_, format.kPlanes, count_, inputs_ * format.kRowBytes, panel_scale_bytes()};
    });
    return bytes;
  }

  void prefetch_scaling(int64_t panel) const {
    const int64_t count = groups_ * kPanelWidth, size = panel_scale_bytes();
    for (int64_t at = 0; at < size; at += 64) simd::prefetch<simd::Fetch::kSoon>(scales_ + panel * size + at);
    for (int64_t at = 0; zeros_ && at < count; at += 64) {
      simd::prefetch<simd::Fetch::kSoon>(zeros_ + panel * count + at);
    }
  }

  // Calls visit(input, weights) down one slice of a panel.
  template <class Format, class Visit>
  ALWAYS_INLINE void for_each_row(int64_t panel, int64_t begin, int64_t end, int slice, Visit visit) const {
    const char* row = rows<Format>(panel) + begin * Format::kRowBytes;
    for (int64_t k = begin, group = Format::kScaled ? begin / group_size() : 0; k < end; ++group) {
      const GroupScaling group_scaling = Format::kScaled ? scaling(panel, group, slice) : GroupScaling{};
      const int64_t group_end = Format::kScaled ? std::min(end, (group + 1) * group_size()) : end;
      for (; k < group_end; ++k, row += Format::kRowBytes) {
        const Slice codes = Format::widen(row, slice);
        visit(k, Format::kScaled ? group_scaling.apply(codes) : codes);
      }
    }
  }

  // Calls body with a value of the matrix's Format type, so that each kernel is compiled for each format.
  template <class Body>
  void with_format(Body body) const {
    switch (code_) {
      case Code::kBf12Pairs: return body(Bf12Format{});
      case Code::kInt8: return body(ByteFormat<false>{});
      case Code::kInt16Pairs: return body(Int16Format{});
      case Code::kInt8Pairs: return body(BiasedFormat<8>{});
      case Code::kInt4Pairs: return body(BiasedFormat<4>{});
      case Code::kInt4Quads: return body(QuadFormat{});
      case Code::kFp4Pairs: return body(Fp4Format{});
      case Code::kFp8: return body(ByteFormat<true>{});
      case Code::kInt4: return body(NibbleFormat<false>{});
      case Code::kFp4: return body(NibbleFormat<true>{});
      case Code::kNone: break;
    }
    if (weight_type_ == ort::kBfloat16) return body(Bfloat16Format{});
    if (weight_type_ == ort::kFloat16) return body(PlainFormat<simd::Half>{});
    ort::require(weight_type_ == ort::kFloat32, "the weight's type is wrong");
    body(PlainFormat<float>{});
  }

 private:
  int64_t panel_scale_bytes() const { return groups_ * kPanelWidth * (has_half_scales_ ? 2 : 4); }

  template <class Format>
  static ALWAYS_INLINE Slice slice_of(const char* rows, int64_t row, int slice) {
    return Format::widen(rows + row * Format::kRowBytes, slice);
  }

  template <class Format>
  void check_layout(Format, const ort::Tensor& weight) const {
    const bool is_coded = code_ != Code::kNone;
    const int64_t planes = weight.rank == 4 ? weight.shape[0] : 1, length = weight.shape[weight.rank - 1];
    ort::require(is_coded == (weight.type == ort::kUint8) && planes == Format::kPlanes &&
                     length == (is_coded ? Format::kRowBytes : kPanelWidth),
                 "the weight does not suit its code");
    ort::require(!kHasIntegerProducts<Format> || inputs_ % kChunk == 0, "paired weights come in whole chunks");
    ort::require(code_ != Code::kInt4Quads || (group_size_ == QuadFormat::kGroupSize && inputs_ % group_size_ == 0),
                 "quads come in whole groups of 32");
  }

  void take_scaling(const ort::Tensor& scales, const ort::Tensor& zeros) {
    ort::require(group_size_ > 0 && group_size_ % kChunk == 0, "group_size is wrong");
    groups_ = simd::ceil_div(inputs_, group_size_);
    const auto is_per_group = [&](const ort::Tensor& each) {
      return each.rank == 3 && each.shape[0] == count_ && each.shape[1] == groups_ && each.shape[2] == kPanelWidth;
    };
    ort::require(is_per_group(scales) && (!zeros.present() || is_per_group(zeros)), "the scales are misshapen");
    ort::require(!zeros.present() || (zeros.type == ort::kInt8 && has_offsets()), "the zeros are wrong");
    ort::require(scales.type == ort::kFloat32 || scales.type == ort::kFloat16, "the scales' type is wrong");
    scales_ = scales.as<char>();
    zeros_ = zeros.as<char>();
    has_half_scales_ = scales.type == ort::kFloat16;
  }

  Code code_;
  ort::ElementType weight_type_;
  float global_scale_;
  bool has_half_scales_ = false;
  int64_t group_size_, groups_ = 0, count_, inputs_;
  const char *weight_, *scales_ = nullptr, *zeros_ = nullptr;
};
