// Cuts a shape into the slices whose accuracy is measured.
#pragma once

#include <span>
#include <vector>

#include "core/accuracy.h"

namespace torchclose::accuracy {

// Where a tensor's cells lie.
struct Layout {
  // The slices along one dimension.
  struct Family {
    int64_t dim, size, first_cell, count, shift;
  };

  explicit Layout(std::span<const int64_t> shape);

  int64_t numel = 1, cell_count;
  std::vector<Family> families;  // one for each dimension longer than 1
};

}  // namespace torchclose::accuracy
