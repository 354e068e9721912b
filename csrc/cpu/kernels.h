// The boundary between the tile walk, compiled once, and the vector code, compiled per
// instruction set.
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

// In place of the atol of a pair that the mask leaves out. An invalid atol is NaN.
inline constexpr double kLeftOut = -1;
// With a finite tolerance above this a bound could overflow, so compare takes the whole rule.
inline constexpr double kMaxCommonTolerance = 0x1p60;

inline bool is_rare_tolerance(double tolerance) {
  return tolerance > kMaxCommonTolerance && tolerance < kInfinity<double>;
}

// What a kernel sees: adjacent elements of each operand, and the atols that replace the
// tolerance's. Those are one for each row, or one for each pair of a single row.
struct Batch {
  const void *a, *b;
  int64_t columns, rows;
  const double* atols;
  bool has_rare_atol;  // set if any is invalid, or finite and above kMaxCommonTolerance

  // One row, under the tolerance's own atol.
  static Batch under(const Tolerance& tolerance, const void* a, const void* b, int64_t count) {
    return {a, b, count, 1, &tolerance.atol, is_rare_tolerance(tolerance.atol)};
  }

  int64_t count() const { return columns * rows; }
};

struct AtolSurvey {
  int64_t selected;
  bool has_rare_atol;
};

struct Kernels {
  using Widen = void (*)(const void* elements, int64_t count, void* values);

  struct Folds {
    bool (*all_close)(const Batch& batch, const Tolerance& tolerance);
    void (*write_verdicts)(const Batch& batch, const Tolerance& tolerance, bool* verdicts);
    // Leaves Record::left_out to the caller.
    void (*add_to_record)(const Batch& batch, const Tolerance& tolerance, const Lattice& lattice,
                          const Positions& positions, Record& record);
  };

  Folds per_row, per_pair;  // by what the batch has an atol for
  // True only if all are close. It reads the operands' own dtypes, takes an atol for each row and
  // no rare one, and may be null.
  bool (*screen)(const Batch& batch, const Tolerance& tolerance) = nullptr;
  void (*widen_atols)(const void* entries, DType dtype, int64_t count, double* atols) = nullptr;
  // Brings `atols`, or `shared` in the place of each, into the form of a batch. `mask` and `shared`
  // may be null. It touches `atols` up to the next multiple of 8.
  AtolSurvey (*mark_atols)(const Bool* mask, const double* shared, int64_t count,
                           double* atols) = nullptr;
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
