// One batch of rows times one matrix, cut into tasks for the thread pool.
//
// Operators reach the kernels only through this class, so that the kernels are compiled once, in product.cc.
#pragma once

#include <variant>

#include "matmul/epilogue.h"
#include "matmul/float_kernel.h"
#include "matmul/prologue.h"
#include "matmul/rounded_rows.h"

namespace matmul {

class Product {
 public:
  Product(const Panels& panels, int64_t rows, const Epilogue& outputs);

  // The memory that the prepared rows need, in whole cache lines. It must be given before they are prepared.
  int64_t scratch_floats() const { return round_up(tiling().rows * row_bytes_, 64) / sizeof(float); }
  void use_scratch(float* memory);

  const Tiling& tiling() const {
    return std::visit([](const Tiling& rows) -> const Tiling& { return rows; }, rows_);
  }
  int64_t bands() const { return bands_; }

  // Stores a tile's rows in the form that the kernel reads. Row r is row `sources[r]` of x, or row r if that is null.
  void prepare(int64_t tile, const Prologue& prologue, const float* x, const int32_t* sources = nullptr) const;

  // Multiplies a band of prepared rows by a panel, and writes those outputs.
  void multiply(int64_t band, int64_t panel) const { multiply_(*this, band, panel); }

 private:
  using Rows = std::variant<PackedRows, RoundedRows<Int16Inputs>, RoundedRows<Int8Inputs>>;

  template <class Format>
  static void multiply_as(const Product& product, int64_t band, int64_t panel);

  // Copies: with references, the other cores would take a cache miss for each pointer that they follow.
  Panels panels_;
  Epilogue outputs_;
  Rows rows_;
  int64_t row_bytes_, bands_;
  void (*multiply_)(const Product&, int64_t, int64_t);
};

}  // namespace matmul
