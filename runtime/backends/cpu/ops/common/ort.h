// The few parts of ONNX Runtime's C API that the operators use.
//
// Its wheels ship no header. The API is an append-only table of function pointers, so a slot's
// number and signature hold for every version from kApiVersion on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <stdexcept>
#include <string>

namespace ort {

constexpr uint32_t kApiVersion = 17;

enum Slot {
  kCreateStatus = 0,
  kGetErrorMessage = 2,
  kCreateCustomOpDomain = 26,
  kCustomOpDomainAdd = 27,
  kAddCustomOpDomain = 28,
  kGetTensorMutableData = 51,
  kGetTensorElementType = 60,
  kGetDimensionsCount = 61,
  kGetDimensions = 62,
  kGetTensorTypeAndShape = 65,
  kGetFloatAttribute = 85,
  kGetInt64Attribute = 86,
  kGetStringAttribute = 87,
  kGetInput = 90,
  kGetOutput = 91,
  kReleaseStatus = 93,
  kReleaseTensorTypeAndShapeInfo = 99,
  kGetInputCount = 230,
  kGetInputName = 232,
  kGetConstantInput = 249,
};

enum ElementType : int { kAnyType = 0, kFloat32 = 1, kUint8 = 2, kInt8 = 3, kInt32 = 6, kFloat16 = 10, kBfloat16 = 16 };

struct Status;
using AnyFunction = void (*)();

struct ApiBase {
  const AnyFunction* (*get_api)(uint32_t version);
};

inline const AnyFunction* api = nullptr;

template <class Result, class... Args>
Result invoke(Slot slot, Args... args) {
  return reinterpret_cast<Result (*)(Args...)>(api[slot])(args...);
}

template <class... Args>
void call(Slot slot, Args... args) {
  if (Status* status = invoke<Status*>(slot, args...)) {
    const std::string message = invoke<const char*>(kGetErrorMessage, status);
    invoke<void>(kReleaseStatus, status);
    throw std::runtime_error(message);
  }
}

// Exceptions must not cross the C boundary.
template <class Body>
Status* guarded(Body body) {
  constexpr int kFail = 1;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return invoke<Status*>(kCreateStatus, kFail, error.what());
  }
}

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

struct Tensor {
  static constexpr size_t kMaxRank = 4;
  void* data = nullptr;
  ElementType type = kAnyType;
  int rank = 0;  // 0 for an optional input that was left out
  int64_t shape[kMaxRank] = {};

  static Tensor of(void* value) {
    Tensor tensor;
    if (!value) return tensor;
    void* info;
    size_t rank;
    call(kGetTensorTypeAndShape, value, &info);
    call(kGetTensorElementType, info, &tensor.type);
    call(kGetDimensionsCount, info, &rank);
    call(kGetDimensions, info, +tensor.shape, kMaxRank);
    invoke<void>(kReleaseTensorTypeAndShapeInfo, info);
    call(kGetTensorMutableData, value, &tensor.data);
    tensor.rank = rank;
    return tensor;
  }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  bool present() const { return rank > 0; }
  bool is_vector(int64_t length) const { return rank == 1 && shape[0] == length; }
  bool is_matrix(int64_t rows, int64_t columns) const { return rank == 2 && shape[0] == rows && shape[1] == columns; }
};

// A node's attributes and weights.
class Node {
 public:
  explicit Node(const void* info) : info_(info) {}

  int64_t integer(const char* name) const {
    int64_t value;
    call(kGetInt64Attribute, info_, name, &value);
    return value;
  }
  // For an attribute that stored graphs may lack.
  bool flag(const char* name) const {
    int64_t value = 0;
    if (Status* absent = invoke<Status*>(kGetInt64Attribute, info_, name, &value)) invoke<void>(kReleaseStatus, absent);
    return value != 0;
  }
  float real(const char* name) const {
    float value;
    call(kGetFloatAttribute, info_, name, &value);
    return value;
  }
  std::string text(const char* name) const {
    char value[64];
    size_t size = sizeof value;
    call(kGetStringAttribute, info_, name, +value, &size);
    return value;
  }

  bool has_input(size_t index) const {
    size_t count, name_size = 0;
    call(kGetInputCount, info_, &count);
    if (index < count) call(kGetInputName, info_, index, static_cast<char*>(nullptr), &name_size);
    return name_size > 1;
  }
  Tensor constant(size_t index) const {
    if (!has_input(index)) return {};
    int is_constant;
    void* value;
    call(kGetConstantInput, info_, index, &is_constant, &value);
    require(is_constant, "a weight is not a constant of the graph");
    return Tensor::of(value);
  }

 private:
  const void* info_;
};

class Context {
 public:
  explicit Context(void* context) : context_(context) {}

  Tensor input(size_t index) const {
    void* value = nullptr;
    call(kGetInput, context_, index, &value);
    return Tensor::of(value);
  }

  template <class T = float>
  T* output(int64_t rows, int64_t columns, size_t index = 0) const {
    const int64_t shape[] = {rows, columns};
    void* value;
    void* data;
    call(kGetOutput, context_, index, +shape, size_t{2}, &value);
    call(kGetTensorMutableData, value, &data);
    return static_cast<T*>(data);
  }

 private:
  void* context_;
};

struct Input {
  ElementType type;
  bool optional = false;
};

// Laid out as OrtCustomOp at kApiVersion. Entries left null are never called for our operators.
struct CustomOp {
  uint32_t version = kApiVersion;
  AnyFunction create_without_status = nullptr;
  const char* (*name)(const CustomOp*);
  const char* (*execution_provider)(const CustomOp*);
  ElementType (*input_type)(const CustomOp*, size_t);
  size_t (*input_count)(const CustomOp*);
  ElementType (*output_type)(const CustomOp*, size_t);
  size_t (*output_count)(const CustomOp*);
  AnyFunction compute_without_status = nullptr;
  void (*destroy)(void*);
  int (*input_is_optional)(const CustomOp*, size_t);
  int (*output_is_optional)(const CustomOp*, size_t);
  int (*input_memory_type)(const CustomOp*, size_t);
  AnyFunction variadic_traits[4] = {};
  Status* (*create)(const CustomOp*, const void* api, const void* info, void** kernel);
  Status* (*compute)(void* kernel, void* context);
  AnyFunction infer_output_shape = nullptr;
  AnyFunction opset_range[2] = {};
};

// A kernel makes one float matrix, unless it lists other types in kOutputs.
template <class Kernel, class = void>
struct OutputsOf {
  static constexpr ElementType kOutputs[] = {kFloat32};
};
template <class Kernel>
struct OutputsOf<Kernel, decltype(void(Kernel::kOutputs))> {
  static constexpr const auto& kOutputs = Kernel::kOutputs;
};

// Kernel has kName, kInputs, a constructor from a Node, and compute(Context).
template <class Kernel>
const CustomOp* describe() {
  static const CustomOp described = [] {
    CustomOp op{};
    op.name = [](const CustomOp*) { return Kernel::kName; };
    op.execution_provider = [](const CustomOp*) { return "CPUExecutionProvider"; };
    op.input_type = [](const CustomOp*, size_t i) { return Kernel::kInputs[i].type; };
    op.input_count = [](const CustomOp*) { return sizeof Kernel::kInputs / sizeof(Input); };
    op.output_type = [](const CustomOp*, size_t i) { return OutputsOf<Kernel>::kOutputs[i]; };
    op.output_count = [](const CustomOp*) { return std::size(OutputsOf<Kernel>::kOutputs); };
    op.destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    op.input_is_optional = [](const CustomOp*, size_t i) { return int{Kernel::kInputs[i].optional}; };
    op.output_is_optional = [](const CustomOp*, size_t) { return 0; };
    op.input_memory_type = [](const CustomOp*, size_t) { return 0; };
    op.create = [](const CustomOp*, const void*, const void* info, void** kernel) {
      return guarded([&] { *kernel = new Kernel(Node(info)); });
    };
    op.compute = [](void* kernel, void* context) {
      return guarded([&] { static_cast<const Kernel*>(kernel)->compute(Context(context)); });
    };
    return op;
  }();
  return &described;
}

}  // namespace ort
