// Moves a tile between any strides and a dense buffer.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace torchclose::cpu {

// Strides are in elements.
struct StridedShape {
  int64_t columns, rows, column_stride, row_stride;

  bool is_dense() const {
    return (columns == 1 || column_stride == 1) && (rows == 1 || row_stride == columns);
  }
};

void gather(const void* from, int element_size, StridedShape shape, void* dense);

// Turns gathered elements into those that a conjugate or negative view shows.
void resolve_all(const Operand& operand, void* dense, int64_t count);

void scatter(const bool* dense, StridedShape shape, bool* to);

}  // namespace torchclose::cpu
