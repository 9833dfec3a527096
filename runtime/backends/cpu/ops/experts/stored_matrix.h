// How a layer's experts are stored. export/targets/cpu_experts.py writes this layout, and stored bundles depend on it.
//
// The tensors that Linear takes as inputs lie one after another in a single tensor of bytes. A directory says where
// they are, with an entry for each matrix, so experts need not share a format.
#pragma once

#include <cstring>

#include "common/ort.h"

namespace experts {

struct StoredTensor {
  int64_t offset;
  int32_t type, rank;  // a rank of 0 if it is left out
  int64_t shape[ort::Tensor::kMaxRank];

  ort::Tensor within(const ort::Tensor& bytes) const {
    if (rank == 0) return {};
    ort::require(rank > 0 && rank <= int{ort::Tensor::kMaxRank} && offset >= 0 && offset <= bytes.shape[0],
                 "the experts' directory is damaged");
    ort::Tensor tensor{bytes.as<char>() + offset, ort::ElementType(type), rank};
    int64_t room = (bytes.shape[0] - offset) / element_bytes();
    for (int axis = 0; axis < rank; ++axis) {
      ort::require(shape[axis] > 0 && shape[axis] <= room, "an expert lies outside its layer's weights");
      room /= tensor.shape[axis] = shape[axis];
    }
    return tensor;
  }

  int element_bytes() const {
    if (type == ort::kUint8 || type == ort::kInt8) return 1;
    return type == ort::kFloat16 || type == ort::kBfloat16 ? 2 : 4;
  }
};

struct StoredMatrix {
  char code[24];  // filled up with zeros
  float global_scale;
  int32_t group_size;
  StoredTensor weight, scales, zeros, input_order, bias;

  std::string code_name() const { return {code, strnlen(code, sizeof code)}; }
};

static_assert(sizeof(StoredMatrix) == 272);

}  // namespace experts
