// The boundary between the walk that measures accuracy and its vector code.
#pragma once

#include "core/accuracy.h"
#include "cpu/kernels.h"

namespace torchclose::cpu {

// Memory is slow to deliver shorter pieces of long rows, and longer ones crowd the caches.
inline constexpr int64_t kMaxColumns = 8192;

// So many rows share the cache lines of a transposed input, and the cost of a call.
inline constexpr int64_t kMaxRows = 16;

// A Totals for each column, field by field, in the kernel's arithmetic type.
struct ColumnTotals {
  alignas(64) char fields[sizeof(accuracy::Totals) * kMaxColumns];
  int64_t rows;
};

// Some rows of adjacent elements of each input, in the types that the kernel reads.
struct AccuracyTile {
  struct Rows {
    const char* first;  // null for a mask that is absent
    int64_t row_bytes;
    int64_t bytes_ahead;  // to what is worth prefetching
  };

  Rows inputs[accuracy::kInputs];
  int64_t columns, rows;
  accuracy::FillSizes fill;
  double nearness;
};

struct RowTotals {
  accuracy::Totals totals;
  // The columns that are left to accuracy::add_element.
  int64_t rare_count;
  int16_t rare[kMaxColumns];
};

struct AccuracyKernels {
  Kernels::Widen widen[accuracy::kInputs];  // null where an input is read as it is
  int value_size;                           // of what those write
  // Adds to `whole`, and to `columns` unless that is null, and overwrites `rows`.
  void (*fold)(const AccuracyTile& tile, accuracy::Whole& whole, ColumnTotals* columns,
               RowTotals* rows);
  void (*clear_columns)(ColumnTotals& columns, int64_t count);
  // Adds the totals of the run's columns, which are positions along `dim`, to their cells.
  void (*add_columns)(const ColumnTotals& columns, const accuracy::Run& run,
                      const accuracy::Dim& dim, accuracy::Totals* cells);
};

// For a problem whose arithmetic type is double.
namespace portable {
AccuracyKernels accuracy_kernels_for(const accuracy::Problem& problem);
}
namespace neon {
AccuracyKernels accuracy_kernels_for(const accuracy::Problem& problem);
}
namespace avx2 {
AccuracyKernels accuracy_kernels_for(const accuracy::Problem& problem);
}
namespace avx512 {
AccuracyKernels accuracy_kernels_for(const accuracy::Problem& problem);
}

}  // namespace torchclose::cpu
