// Multiplies integer weights (integer_formats.h) by rows that are rounded to integers (rounded_rows.h).
//
// One instruction multiplies a 32-bit word of a row, which holds two 16-bit codes or four 8-bit ones, by the matching
// weights of every output in a vector. The kernel is the same for both widths.
#pragma once

#include <utility>

#include "common/dot_products.h"
#include "matmul/rounded_rows.h"

namespace matmul {

static_assert(kSpan % kLongestRun == 0, "a span holds whole runs");

// Whether a band's first tile leaves these weights in Int16Format for the other tiles, which then need not unpack them.
// Beside the first tile's products, those stores cost nothing.
template <class Format>
constexpr bool kIsUnpackedOnce = Format::kInputsInWord == 2 && !std::is_same_v<Format, Int16Format>;

// The integer products of one run of inputs, for Rows rows and kAtOnce slices of a panel. They live in registers.
template <class Format, int Rows>
class RunProducts {
  static constexpr bool kHasQuads = Format::kInputsInWord == 4;
  static constexpr int kSlicesThatFit = kAccumulators / (2 * Rows + 2);

 public:
  static constexpr int kAtOnce = slices_at_once(kHasQuads ? std::min(kSlicesThatFit, 2) : kSlicesThatFit);

  // Adds one chunk of inputs. weights_of(word, s) gives the weights for a word of them, in slice s of those at hand.
  template <class Code, class WeightsOf>
  ALWAYS_INLINE void add_chunk(const Code* codes, WeightsOf weights_of) {
    static_assert(sizeof(Code) * Format::kInputsInWord == sizeof(int32_t));
    UNROLL for (int word = 0; word < kChunk / Format::kInputsInWord; ++word) {
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        const IntegerSlice weights = weights_of(word, s);
        const typename Sums::Weights low(weights.low), high(weights.high);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints inputs = splat_word(codes + r * kChunk + word * Format::kInputsInWord);
          low_[r][s][word % kChains].add(low, inputs);
          high_[r][s][word % kChains].add(high, inputs);
        }
      }
    }
  }

  // Stores `before` plus the products of slice s, scaled back to floats, in `sums`. Both point at that slice.
  template <bool HasOffsets>
  ALWAYS_INLINE void add_scaled(int s, const GroupScaling& scaling, const RunFactors* factors, const float* before,
                                float* sums) const {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const auto add = [&](int at, const Sums* chains, Floats scale, Floats offset) {
        Ints products = chains[0].totals();
        if constexpr (kChains == 2) products += chains[1].totals();
        Floats total = load(before + at);
        if constexpr (HasOffsets) total = multiply_add(offset, splat(factors[r].sum), total);
        store(sums + at, multiply_add(to_floats(products) * factors[r].scale, scale, total));
      };
      add(r * kPanelWidth, low_[r][s], scaling.scale.low, scaling.offset.low);
      add(r * kPanelWidth + kHalfPanel, high_[r][s], scaling.scale.high, scaling.offset.high);
    }
  }

 private:
  using Sums = std::conditional_t<kHasQuads, QuadSums, PairSums>;
  // With few sums, each addition would wait for the one before. So a long run's words take turns between two sums,
  // which changes nothing: integers add up alike in any order.
  static constexpr int kChains = !kHasQuads && Rows * kAtOnce <= 2 ? 2 : 1;

  Sums low_[Rows][kAtOnce][kChains], high_[Rows][kAtOnce][kChains];
};

// Adds a span's products to the sums of the tile that starts at `first_row`. The span's weights are in Format, which is
// either the one that the matrix is Stored in, or Int16Format if an earlier tile has unpacked them.
template <class Stored, class Format, int Rows, bool Keeps = false, class Inputs>
NEVER_INLINE void accumulate(const RoundedRows<Inputs>& x, int64_t first_row, const Panels& panels, const Span& span,
                             Prefetcher<Stored::kPlanes>& shared_prefetcher, float* sums, char* unpacked = nullptr) {
  using Products = RunProducts<Format, Rows>;
  constexpr int kAtOnce = Products::kAtOnce;
  // Copies can stay in registers. What is behind a reference would be read again after every store.
  auto prefetcher = shared_prefetcher;
  const int64_t panel = span.panel, begin = span.begin, end = span.end;
  const int64_t run = Inputs::kFixedRun ? Inputs::kFixedRun : x.run;
  const int64_t group_size = panels.group_size(), plane_bytes = panels.plane_bytes<Stored>();
  const char* const span_weights = span.weights;
  const auto* const tile_codes = x.codes(first_row);
  const RunFactors* factors = x.factors(first_row) + (begin ? begin / run * Rows : 0);
  int64_t group = begin ? begin / group_size : 0;

  for (int64_t start = begin; start < end; start += run, factors += Rows) {
    // A run's slices follow each other, so that the later ones find its weights in the L1 cache.
    NO_UNROLL for (int first_slice = 0; first_slice < kSlices; first_slice += kAtOnce) {
      const char* weights = span_weights + (start - begin) * Format::kRowBytes;
      char* kept = Keeps ? unpacked + (start - begin) * Int16Format::kRowBytes : nullptr;
      const auto* codes = tile_codes + start * Rows;
      Products products;
      const auto add_chunk = [&]() INLINE_LAMBDA {
        prefetcher.advance(kSlices / kAtOnce);
        products.add_chunk(codes, [&](int word, int s) INLINE_LAMBDA {
          const IntegerSlice slice = Format::unpack(weights, plane_bytes, word, first_slice + s);
          if constexpr (Keeps) Int16Format::keep(kept, word, first_slice + s, slice);
          return slice;
        });
        codes += kChunk * Rows;
        weights += kChunk * Format::kRowBytes;
        if constexpr (Keeps) kept += kChunk * Int16Format::kRowBytes;
      };
      if constexpr (Inputs::kFixedRun != 0) {
        UNROLL for (int chunk = 0; chunk < Inputs::kFixedRun / kChunk; ++chunk) add_chunk();
      } else {
        for (int64_t left = std::min(run, end - start); left > 0; left -= kChunk) add_chunk();
      }

      const float* before = start == 0 ? kNoSums : sums;
      UNROLL for (int s = 0; s < kAtOnce; ++s) {
        const int slice = first_slice + s;
        const GroupScaling scaling = panels.integer_scaling<Stored>(panel, group, slice);
        products.template add_scaled<Stored::kBias != 0>(s, scaling, factors, before + slice * kLanes,
                                                         sums + slice * kLanes);
      }
    }
    const bool ends_group = Inputs::kFixedRun != 0 || start + run == (group + 1) * group_size;
    group += ends_group;
  }
  shared_prefetcher = prefetcher;
}

// Multiplies a band by one panel.
template <class Format, class Band, class Inputs>
void sweep(Format, Band& band, const RoundedRows<Inputs>& x, const Panels& panels, int64_t panel) {
  // Quads are small enough for a whole panel to stay in the cache.
  const int64_t span_length = Format::kInputsInWord == 4 ? x.inputs : std::min(kSpan, x.inputs);
  auto prefetcher = prefetcher_for<Format>(panels, panel, band.tiles, span_length);
  panels.prefetch_scaling(panel + 1);
  alignas(64) char unpacked[kIsUnpackedOnce<Format> ? kSpan * Int16Format::kRowBytes : 1];
  for (int64_t begin = 0; begin < x.inputs; begin += span_length) {
    const int64_t end = std::min(x.inputs, begin + span_length);
    const Span stored{panels.rows<Format>(panel) + begin * Format::kRowBytes, panel, begin, end};
    bool is_first_tile = true;
    band.add_span(stored, [&](auto height, int64_t row, float* sums) {
      if constexpr (kIsUnpackedOnce<Format> && may_have_neighbours(height())) {
        if (!std::exchange(is_first_tile, false)) {
          const Span span{unpacked, panel, begin, end};
          return accumulate<Format, Int16Format, height()>(x, row, panels, span, prefetcher, sums);
        }
        if (band.tiles > 1) {
          return accumulate<Format, Format, height(), true>(x, row, panels, stored, prefetcher, sums, unpacked);
        }
      }
      accumulate<Format, Format, height()>(x, row, panels, stored, prefetcher, sums);
    });
  }
}

}  // namespace matmul
