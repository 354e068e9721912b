// The boundary between the tile walk, compiled once, and the vector code, compiled per
// instruction set. A kernel sees `count` adjacent elements of each operand.
#pragma once

#include <concepts>
#include <optional>

#include "core/record.h"

namespace torchclose::cpu {

// The row-major positions of a tile's elements, from its element `start` on.
struct Positions {
  int64_t lowest;  // that of the tile's first element
  int64_t columns, column_stride, row_stride;
  int64_t start;

  int64_t at(int64_t i) const {
    return lowest + (start + i) % columns * column_stride + (start + i) / columns * row_stride;
  }
};

struct Kernels {
  using Widen = void (*)(const void* elements, int64_t count, void* values);

  bool (*all_close)(const void* a, const void* b, int64_t count, const Tolerance& tolerance);
  void (*write_mask)(const void* a, const void* b, int64_t count, const Tolerance& tolerance,
                     bool* mask);
  void (*add_to_record)(const void* a, const void* b, int64_t count, const Tolerance& tolerance,
                        const Lattice& lattice, const Positions& positions, Record& record);
  // True only if all are close. It reads the operands' own dtypes, and may be null.
  bool (*screen)(const void* a, const void* b, int64_t count, const Tolerance& tolerance) = nullptr;
  // Null where the three folds read the operand's dtype themselves.
  Widen widen_a = nullptr;
  Widen widen_b = nullptr;
  int value_size = 0;  // of what those two write
};

namespace portable {
Kernels kernels_for(DType a, DType b);
}
namespace avx2 {
Kernels kernels_for(DType a, DType b);
}
namespace avx512 {
Kernels kernels_for(DType a, DType b);
}

}  // namespace torchclose::cpu
