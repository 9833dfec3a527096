// How the AllReduce nodes of a session find the other ranks.
#pragma once

#include <cstdint>

namespace ranks {

struct Membership {
  void* memory = nullptr;  // of shared_bytes(ranks), mapped by every rank
  int rank = 0, ranks = 1;
};

int64_t shared_bytes(int ranks);

// For the kernels that this thread makes from now on. The memory must outlive them.
void set_next_membership(const Membership& membership);

}  // namespace ranks
