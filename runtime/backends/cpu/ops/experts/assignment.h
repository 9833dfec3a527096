// Sorts a batch's choices by expert, so that each expert's weights are read once for all its rows.
#pragma once

#include <numeric>
#include <vector>

#include "common/ort.h"

namespace experts {

// A choice is one row's pick of one expert. Its place is its position once the choices are sorted.
struct Assignment {
  void sort(const int32_t* expert_ids, int64_t rows, int64_t top_k, int64_t experts) {
    const int64_t choices = rows * top_k;
    starts.assign(experts + 1, 0);
    for (int64_t choice = 0; choice < choices; ++choice) {
      ort::require(expert_ids[choice] >= 0 && expert_ids[choice] < experts, "an expert's number is out of range");
      ++starts[expert_ids[choice]];
    }
    // Each expert's end, which moves back to its start as its places are given out.
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    place_of_choice.resize(choices);
    row_at_place.resize(choices);
    for (int64_t choice = choices - 1; choice >= 0; --choice) {
      const int32_t place = --starts[expert_ids[choice]];
      place_of_choice[choice] = place;
      row_at_place[place] = choice / top_k;
    }
  }

  int64_t places() const { return starts.back(); }

  std::vector<int32_t> starts;  // expert e has the places from starts[e] to starts[e + 1]
  std::vector<int32_t> place_of_choice, row_at_place;
};

}  // namespace experts
