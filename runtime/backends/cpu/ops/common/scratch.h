// Working memory that each thread keeps between calls.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#include "common/simd.h"

class Scratch {
 public:
  // Cache-line aligned and uninitialised.
  float* floats(int64_t count) {
    if (count > capacity_) {
      const int64_t wanted = simd::round_up(count + count / 2, 16);
      memory_.reset(static_cast<float*>(std::aligned_alloc(64, wanted * sizeof(float))));
      capacity_ = memory_ ? wanted : 0;
    }
    if (count > capacity_) throw std::bad_alloc();
    return memory_.get();
  }

 private:
  struct Free {
    void operator()(float* memory) const { std::free(memory); }
  };
  std::unique_ptr<float, Free> memory_;
  int64_t capacity_ = 0;
};
