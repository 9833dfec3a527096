#include "matmul/product.h"

#include "common/scratch.h"
#include "matmul/integer_kernel.h"

namespace matmul {
namespace {

thread_local Scratch one_row;

// The form that the activations take for each weight format. It selects the kernel's `sweep`.
template <class Format>
using RowsFor =
    std::conditional_t<std::is_same_v<Format, QuadFormat>, RoundedRows<Int8Inputs>,
                       std::conditional_t<kHasIntegerProducts<Format>, RoundedRows<Int16Inputs>, PackedRows>>;

}  // namespace

Product::Product(const Panels& panels, int64_t rows, const Epilogue& outputs)
    : panels_(panels), outputs_(outputs), rows_(PackedRows(rows, panels)) {
  panels.with_format([&](auto format) {
    using Format = decltype(format);
    row_bytes_ = rows_.emplace<RowsFor<Format>>(rows, panels).row_bytes();
    multiply_ = multiply_as<Format>;
  });
  bands_ = ceil_div(tiling().tiles, std::clamp(kBandBytes / (kTileRows * row_bytes_), kMinBandTiles, kMaxBandTiles));
}

void Product::use_scratch(float* memory) {
  std::visit([&](auto& rows) { rows.memory = memory; }, rows_);
}

void Product::prepare(int64_t tile, const Prologue& prologue, const float* x, const int32_t* sources) const {
  const int64_t inputs = panels_.inputs();
  float* buffer = one_row.floats(round_up(inputs, kChunk));
  const auto put_rows = [&](const auto& rows) {
    for (int r = 0; r < rows.height(tile); ++r) {
      const int64_t row = rows.first_row(tile) + r;
      rows.put(tile, r, prologue.apply(x + (sources ? sources[row] : row) * inputs, buffer));
    }
  };
  std::visit(put_rows, rows_);
}

template <class Format>
void Product::multiply_as(const Product& product, int64_t index, int64_t panel) {
  const auto& x = *std::get_if<RowsFor<Format>>(&product.rows_);
  const int64_t bands = product.bands_;
  Band band(x, index * x.tiles / bands, (index + 1) * x.tiles / bands, product.panels_.inputs(), product.outputs_);
  sweep(Format{}, band, x, product.panels_, panel);
}

}  // namespace matmul
