// How a weight matrix is stored: [panels, inputs, row], a row holding one input's weights for 32 outputs.
// Some formats are dealt out over planes, as [planes, panels, inputs, part of a row]: memory serves a core
// several streams faster than it serves one. export/cpu_target.py writes this layout.
#pragma once

#include <algorithm>

#include "bf12.h"
#include "ort.h"
#include "simd.h"

constexpr int kPanelWidth = 32;
constexpr int kHalfPanel = kPanelWidth / 2;

// A slice is one vector from each half of a row.
constexpr int kSlices = kHalfPanel / simd::kLanes;

// Groups of inputs that share a scale are a multiple of this long.
constexpr int kChunk = 16;

struct Slice {
  simd::Floats low, high;
};

// Each format says how long a row is in one plane, and turns a slice of it into floats.
// One whose rows must be unpacked first names the format that they then have.

template <class Element>
struct PlainFormat {
  using Unpacked = PlainFormat;
  static constexpr int kPlanes = 1, kRowBytes = kPanelWidth * sizeof(Element);
  static constexpr bool kScaled = false;

  static ALWAYS_INLINE Slice widen(const char* row, int slice) {
    const Element* low = reinterpret_cast<const Element*>(row) + slice * simd::kLanes;
    return {simd::load(low), simd::load(low + kHalfPanel)};
  }
};

// Outputs j and j + 16 share a 32-bit word, so widening costs one shift or one mask.
struct Bfloat16Format {
  using Unpacked = Bfloat16Format;
  static constexpr int kPlanes = 1, kRowBytes = kPanelWidth * 2;
  static constexpr bool kScaled = false;

  static ALWAYS_INLINE Slice widen(const char* row, int slice) {
    const auto pairs = simd::read<simd::Words>(row + slice * sizeof(simd::Words));
    return {simd::Floats(pairs << 16), simd::Floats(pairs & 0xFFFF0000u)};
  }
};

struct Bf12Format {
  using Unpacked = Bfloat16Format;
  static constexpr int kPlanes = bf12::kPlanes, kRowBytes = bf12::kRowBytes;
  static constexpr bool kScaled = false;
};

// The value of sign-extended codes that are small floats, with no infinities.
template <int ExponentBits, int MantissaBits>
ALWAYS_INLINE simd::Floats small_float(simd::Ints codes) {
  constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  constexpr float kSmallest = 2.0f / (1 << (kBias + MantissaBits));
  const simd::Ints magnitude = codes & ((1 << (ExponentBits + MantissaBits)) - 1);
  const auto normal = simd::Floats((magnitude << (23 - MantissaBits)) + ((127 - kBias) << 23));
  const simd::Floats value = magnitude < (1 << MantissaBits) ? simd::to_floats(magnitude) * kSmallest : normal;
  return simd::Floats(simd::Words(value) | (simd::Words(codes) & 0x80000000u));
}

template <bool IsFloat>
struct ByteFormat {
  using Unpacked = ByteFormat;
  static constexpr int kPlanes = 1, kRowBytes = kPanelWidth;
  static constexpr bool kScaled = true;

  static ALWAYS_INLINE Slice widen(const char* row, int slice) {
    const char* low = row + slice * simd::kLanes;
    return {value(simd::load_signed_bytes(low)), value(simd::load_signed_bytes(low + kHalfPanel))};
  }
  static ALWAYS_INLINE simd::Floats value(simd::Ints codes) {
    return IsFloat ? small_float<4, 3>(codes) : simd::to_floats(codes);
  }
};

// Output j is in the low half of byte j, and output j + 16 in its high half.
template <bool IsFloat>
struct NibbleFormat {
  using Unpacked = NibbleFormat;
  static constexpr int kPlanes = 1, kRowBytes = kHalfPanel;
  static constexpr bool kScaled = true;

  static ALWAYS_INLINE Slice widen(const char* row, int slice) {
    const simd::Ints bytes = simd::load_signed_bytes(row + slice * simd::kLanes);
#if defined(__AVX512F__)
    // All 16 values fit in one register, and a shuffle reads only its indices' low four bits.
    const simd::Floats table = value(low_nibbles(simd::lane_numbers()));
    return {_mm512_maskz_permutexvar_ps(0xFFFF, __m512i(bytes), table),
            _mm512_maskz_permutexvar_ps(0xFFFF, __m512i(bytes >> 4), table)};
#else
    return {value(low_nibbles(bytes)), value(bytes >> 4)};
#endif
  }
  static ALWAYS_INLINE simd::Ints low_nibbles(simd::Ints bytes) { return simd::Ints(simd::Words(bytes) << 28) >> 28; }
  static ALWAYS_INLINE simd::Floats value(simd::Ints codes) {
    return IsFloat ? small_float<2, 1>(codes) : simd::to_floats(codes);
  }
};

struct PairSlice {
  simd::Ints low, high;
};

// Integers for integer_kernel.h, stored with kBias added. A unit is 16 words, and word j serves outputs j and
// j + 16: its low 16 bits an even input, and its high 16 bits the next. From the lowest bits up, those hold
// output j, output j + 16 and, with 4 bits, the same again for the next pair of inputs.
// Of each chunk's units, every plane has two.
template <int Bits>
struct PairFormat {
  static constexpr int kPlanes = Bits / 2, kRowBytes = 8, kBias = 1 << (Bits - 1), kPairsInUnit = 8 / Bits;
  static constexpr uint16_t kMask = (1 << Bits) - 1;

  static ALWAYS_INLINE PairSlice pair(const char* chunk, int64_t plane, int pair, int slice) {
    using Halves = uint16_t __attribute__((vector_size(sizeof(simd::Ints))));
    const int unit = pair / kPairsInUnit;
    const auto halves = simd::read<Halves>(chunk + unit / 2 * plane + unit % 2 * 64 + slice * sizeof(Halves));
    const int shift = pair % kPairsInUnit * 2 * Bits;
    return {simd::Ints(halves >> shift & kMask), simd::Ints(halves >> (shift + Bits) & kMask)};
  }
};

template <class Format>
constexpr bool kIsPaired = std::is_same_v<Format, PairFormat<4>> || std::is_same_v<Format, PairFormat<8>>;

// Turns one group's codes into weights: (code - zero) * scale.
struct GroupScaling {
  Slice scale, offset;

  ALWAYS_INLINE Slice apply(Slice codes) const {
    return {simd::multiply_add(codes.low, scale.low, offset.low),
            simd::multiply_add(codes.high, scale.high, offset.high)};
  }
};

// The attributes that say how a weight is encoded.
struct Encoding {
  enum class Code { kNone, kBf12, kInt8, kFp8, kInt4, kFp4, kInt8Pairs, kInt4Pairs };

  explicit Encoding(const ort::Attributes& attributes)
      : code(parse(attributes.text("code"))),
        group_size(attributes.integer("group_size")),
        global_scale(attributes.real("global_scale")),
        table(code == Code::kBf12 ? attributes.integer("exponent_tops") : 0) {}

  static Code parse(const std::string& name) {
    if (name == "none") return Code::kNone;
    if (name == "bf12") return Code::kBf12;
    if (name == "int8") return Code::kInt8;
    if (name == "int8-pairs") return Code::kInt8Pairs;
    if (name == "int4-pairs") return Code::kInt4Pairs;
    if (name == "fp8") return Code::kFp8;
    if (name == "int4") return Code::kInt4;
    if (name == "fp4") return Code::kFp4;
    throw std::invalid_argument("unknown weight code: " + name);
  }

  Code code;
  int64_t group_size;
  float global_scale;
  bf12::Table table;
};

// Three inputs in a row: weight, scales? and zeros?, the last two shaped [panels, groups, 32].
//
// For bf12 they are the stray rows, and an index: where each panel's strays start, the end of the last
// panel's, and then the input of each stray.
class Panels {
 public:
  Panels(const ort::Context& context, size_t first_input, const Encoding& encoding)
      : weight_(context.input(first_input)), encoding_(encoding) {
    ort::require(weight_.rank == 3 || weight_.rank == 4, "the weight is not packed in panels");
    if (encoding.code == Encoding::Code::kNone) return;
    if (encoding.code == Encoding::Code::kBf12) {
      strays_ = context.input(first_input + 1);
      stray_index_ = context.input(first_input + 2);
      check_strays();
      return;
    }
    scales_ = context.input(first_input + 1);
    zeros_ = context.input(first_input + 2);
    ort::require(encoding.group_size > 0 && encoding.group_size % kChunk == 0, "group_size is wrong");
    ort::require(is_per_group(scales_) && (!zeros_.present() || is_per_group(zeros_)), "the scales are misshapen");
    ort::require(!zeros_.present() || zeros_.type == ort::kInt8, "the zeros' type is wrong");
    ort::require(scales_.type == ort::kFloat32 || scales_.type == ort::kFloat16, "the scales' type is wrong");
  }

  int64_t count() const { return weight_.shape[weight_.rank - 3]; }
  int64_t inputs() const { return weight_.shape[weight_.rank - 2]; }

  template <class Format>
  int64_t plane_bytes() const { return count() * inputs() * Format::kRowBytes; }

  int64_t group_size() const { return encoding_.group_size; }

  template <class Format>
  const char* rows(int64_t panel) const { return weight_.as<char>() + panel * inputs() * Format::kRowBytes; }

  // The rows from `begin` to `end` as Format::Unpacked: where they are stored, or else in `buffer`.
  template <class Format>
  ALWAYS_INLINE const char* unpacked_rows(int64_t panel, int64_t begin, int64_t end, char* buffer) const {
    const char* stored = rows<Format>(panel) + begin * Format::kRowBytes;
    if (!std::is_same_v<Format, Bf12Format>) return stored;
    constexpr int kBytes = Bfloat16Format::kRowBytes;
    bf12::unpack(encoding_.table, stored, plane_bytes<Format>(), end - begin, buffer);
    const int32_t *starts = stray_index_.as<int32_t>(), *stray_inputs = starts + count() + 1;
    for (int64_t stray = starts[panel]; stray < starts[panel + 1]; ++stray) {
      const int64_t k = stray_inputs[stray];
      if (k < begin || k >= end) continue;
      std::memcpy(buffer + (k - begin) * kBytes, strays_.as<char>() + stray * kBytes, kBytes);
    }
    return buffer;
  }

  ALWAYS_INLINE GroupScaling scaling(int64_t panel, int64_t group, int slice, float bias = 0) const {
    const int64_t row = panel * scales_.shape[1] + group;
    const Slice stored = scales_.type == ort::kFloat16 ? slice_of<PlainFormat<simd::Half>>(scales_, row, slice)
                                                       : slice_of<PlainFormat<float>>(scales_, row, slice);
    const Slice scale{stored.low * encoding_.global_scale, stored.high * encoding_.global_scale};
    const Slice zero = zeros_.present() ? slice_of<ByteFormat<false>>(zeros_, row, slice) : Slice{};
    return {scale, {(-bias - zero.low) * scale.low, (-bias - zero.high) * scale.high}};
  }

  void prefetch_scaling(int64_t panel) const {
    const int64_t count = scales_.shape[1] * kPanelWidth, size = count * (scales_.type == ort::kFloat16 ? 2 : 4);
    for (int64_t at = 0; at < size; at += 64) __builtin_prefetch(scales_.as<char>() + panel * size + at, 0, 2);
    for (int64_t at = 0; zeros_.present() && at < count; at += 64) {
      __builtin_prefetch(zeros_.as<char>() + panel * count + at, 0, 2);
    }
  }

  // Calls visit(input, weights) down one slice of the rows that `unpacked_rows` gave.
  template <class Format, class Visit>
  ALWAYS_INLINE void for_each_row(const char* row, int64_t panel, int64_t begin, int64_t end, int slice,
                                  Visit visit) const {
    for (int64_t k = begin, group = Format::kScaled ? begin / group_size() : 0; k < end; ++group) {
      const GroupScaling group_scaling = Format::kScaled ? scaling(panel, group, slice) : GroupScaling{};
      const int64_t group_end = Format::kScaled ? std::min(end, (group + 1) * group_size()) : end;
      for (; k < group_end; ++k, row += Format::kRowBytes) {
        const Slice codes = Format::widen(row, slice);
        visit(k, Format::kScaled ? group_scaling.apply(codes) : codes);
      }
    }
  }

  template <class Body>
  void with_format(Body body) const {
    const auto run = [&](auto format, ort::ElementType type) {
      const int64_t length = type == ort::kUint8 ? format.kRowBytes : kPanelWidth;
      const int64_t planes = weight_.rank == 4 ? weight_.shape[0] : 1;
      ort::require(weight_.type == type && weight_.shape[weight_.rank - 1] == length && planes == format.kPlanes,
                   "the weight does not suit its code");
      ort::require(!kIsPaired<decltype(format)> || inputs() % kChunk == 0, "paired weights come in whole chunks");
      body(format);
    };
    switch (encoding_.code) {
      case Encoding::Code::kBf12: return run(Bf12Format{}, ort::kUint8);
      case Encoding::Code::kInt8: return run(ByteFormat<false>{}, ort::kUint8);
      case Encoding::Code::kInt8Pairs: return run(PairFormat<8>{}, ort::kUint8);
      case Encoding::Code::kInt4Pairs: return run(PairFormat<4>{}, ort::kUint8);
      case Encoding::Code::kFp8: return run(ByteFormat<true>{}, ort::kUint8);
      case Encoding::Code::kInt4: return run(NibbleFormat<false>{}, ort::kUint8);
      case Encoding::Code::kFp4: return run(NibbleFormat<true>{}, ort::kUint8);
      case Encoding::Code::kNone: break;
    }
    if (weight_.type == ort::kBfloat16) return run(Bfloat16Format{}, ort::kBfloat16);
    if (weight_.type == ort::kFloat16) return run(PlainFormat<simd::Half>{}, ort::kFloat16);
    run(PlainFormat<float>{}, ort::kFloat32);
  }

 private:
  template <class Format>
  static ALWAYS_INLINE Slice slice_of(const ort::Tensor& tensor, int64_t row, int slice) {
    return Format::widen(tensor.as<char>() + row * Format::kRowBytes, slice);
  }

  bool is_per_group(const ort::Tensor& tensor) const {
    const int64_t groups = simd::ceil_div(inputs(), encoding_.group_size);
    return tensor.rank == 3 && tensor.shape[0] == count() && tensor.shape[1] == groups &&
           tensor.shape[2] == kPanelWidth;
  }

  void check_strays() const {
    const int64_t strays = strays_.shape[0];
    ort::require(strays_.type == ort::kBfloat16 && strays_.is_matrix(strays, kPanelWidth), "the strays are misshapen");
    ort::require(stray_index_.type == ort::kInt32 && stray_index_.is_vector(count() + 1 + strays),
                 "the strays' index is misshapen");
    const int32_t* starts = stray_index_.as<int32_t>();
    ort::require(starts[0] == 0 && starts[count()] <= strays && std::is_sorted(starts, starts + count() + 1),
                 "the strays' index is wrong");
  }

  ort::Tensor weight_, scales_, zeros_, strays_, stray_index_;
  Encoding encoding_;
};
