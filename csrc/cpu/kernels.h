// The boundary between the tile walk, compiled once, and the vector code, compiled per
// instruction set.
#pragma once

#include <concepts>
#include <optional>
#include <utility>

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

// In place of the atol of a row that the mask leaves out. An invalid atol is NaN.
inline constexpr double kLeftOut = -1;
// With a finite tolerance above this a bound could overflow, so compare takes the scalar rule.
inline constexpr double kMaxCommonTolerance = 0x1p60;

inline bool is_rare_tolerance(double tolerance) {
  return tolerance > kMaxCommonTolerance && tolerance < kInfinity<double>;
}

// What a kernel sees: adjacent elements of each operand, and the atols that replace the
// tolerance's. Those are one for each row, or one for each pair of a single row.
struct Batch {
  const void *a, *b;
  int64_t columns, rows;
  const double* atols;  // null where float_atols holds them exactly
  bool has_rare_atol;   // set if any is invalid, or finite and above kMaxCommonTolerance
  const float* float_atols = nullptr;  // for each pair, where the arithmetic type is float
  // If given, the pairs that it leaves out have been made zeros, under a valid atol. Zeros are
  // close, and add nothing to a count, a maximum or a sum.
  const Bool* mask = nullptr;
  // Where `a` or `b` is a copy: the bytes from it to what will be copied next, for prefetching.
  uintptr_t a_lead = 0, b_lead = 0;
  // Where the entries of the next tile's tensor atol, or else of its mask, are likely to be.
  uintptr_t next_entries = 0;
  int64_t entry_size = 0;  // 0 if there are none to prefetch

  // One row, under the tolerance's own atol.
  static Batch under(const Tolerance& tolerance, const void* a, const void* b, int64_t count) {
    return {a, b, count, 1, &tolerance.atol, is_rare_tolerance(tolerance.atol)};
  }

  int64_t count() const { return columns * rows; }

  bool selects(int64_t i) const { return mask == nullptr || mask[i].bits != 0; }

  // Reading them all between two tiles would leave the arithmetic idle, and then the memory.
  [[gnu::always_inline]] void prefetch_entries(int64_t start, int64_t length) const {
    for (int64_t byte = start * entry_size; byte < (start + length) * entry_size; byte += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie beyond the operand
      __builtin_prefetch(reinterpret_cast<const void*>(next_entries + byte));
    }
  }

  template <class T>
  const T* atols_as() const {
    if constexpr (std::is_same_v<T, float>) {
      return float_atols;
    } else {
      return atols;
    }
  }
};

// The atols of a tile, in the form of a batch.
struct Atols {
  static constexpr int64_t kCapacity = 4096;

  alignas(64) double doubles[kCapacity];
  alignas(64) float floats[kCapacity];
  bool has_doubles, has_rare;
};

enum class Size : uint8_t { kModerate, kTiny, kHuge };

// How compare scans a tile. What one tile needed, the next mostly needs too.
struct ScanPlan {
  Size errors = Size::kModerate, a = Size::kModerate, b = Size::kModerate;
  bool drops_nonfinite = false;
  int line_alarms = 0;  // the recent ones, weighted; they change no result

  bool is_careful() const { return *this != ScanPlan{.line_alarms = line_alarms}; }

  bool operator==(const ScanPlan&) const = default;
};

struct Kernels {
  using Widen = void (*)(const void* elements, int64_t count, void* values);

  struct Folds {
    bool (*all_close)(const Batch& batch, const Tolerance& tolerance);
    void (*write_verdicts)(const Batch& batch, const Tolerance& tolerance, bool* verdicts);
    // Leaves Record::left_out to the caller.
    void (*add_to_record)(const Batch& batch, const Tolerance& tolerance, const Lattice& lattice,
                          const Positions& positions, ScanPlan& plan, Record& record);
    // `mask` may be null. An entry that it leaves out becomes 0.
    void (*read_atols)(const void* entries, DType dtype, const Bool* mask, int64_t count,
                       Atols& atols);
  };

  Folds per_row, per_pair;  // by what the batch has an atol for
  // True only if all are close. It reads the operands' own dtypes, takes an atol for each row and
  // no rare one, and may be null.
  bool (*screen)(const Batch& batch, const Tolerance& tolerance) = nullptr;
  int64_t (*count_selected)(const Bool* mask, int64_t count) = nullptr;
  // Copies what the three folds read, with zeros for the pairs that the mask leaves out.
  void (*copy_selected)(const char* a, const char* b, const Bool* mask, int64_t count, char* a_copy,
                        char* b_copy) = nullptr;
  // Null where the three folds read the operand's dtype themselves.
  Widen widen_a = nullptr;
  Widen widen_b = nullptr;
  int value_size = 0;  // of what those two write
};

namespace portable {
Kernels kernels_for(DType a, DType b);
}
namespace neon {
Kernels kernels_for(DType a, DType b);
}
namespace avx2 {
Kernels kernels_for(DType a, DType b);
}
namespace avx512 {
Kernels kernels_for(DType a, DType b);
}

}  // namespace torchclose::cpu
