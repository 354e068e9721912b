#include "cpu/tiling.h"

namespace torchclose::cpu {
namespace {

// A row this long is worth a call to a kernel by itself.
constexpr int64_t kLongRow = 256;
// A square tile is at least this wide.
constexpr int64_t kSquareColumns = 128;

// The dimension along which an operand is denser than along the innermost, or 0.
int denser_dim(const Problem& problem, int64_t Offsets::*operand) {
  int best = 0;
  for (int d = 1; d < problem.ndim; ++d) {
    const int64_t stride = problem.dims[d].stride.*operand;
    if (stride > 0 && stride < problem.dims[best].stride.*operand) {
      best = d;
    }
  }
  return best;
}

// The innermost dimension that fills a tile of short rows, or failing that the longest.
int filling_dim(const Problem& problem) {
  int best = 1;
  for (int d = 2; d < problem.ndim && problem.dims[0].size * problem.dims[best].size < kLongRow;
       ++d) {
    best = problem.dims[d].size > problem.dims[best].size ? d : best;
  }
  return best;
}

}  // namespace

Tiling::Tiling(const Problem& problem, int64_t capacity, int64_t square_capacity)
    : problem_(problem), columns_(smaller(problem.dims[0].size, capacity)) {
  const int64_t width = problem.dims[0].size;
  const int transposed = larger(denser_dim(problem, &Offsets::a), denser_dim(problem, &Offsets::b));
  if (transposed > 0 && width * problem.dims[transposed].size >= kLongRow) {
    row_dim_ = transposed;
    columns_ =
        smaller(width, larger(kSquareColumns, square_capacity / problem.dims[row_dim_].size));
    rows_ = square_capacity / columns_;
  } else if (problem.ndim > 1 && width < kLongRow) {
    row_dim_ = filling_dim(problem);
    rows_ = capacity / columns_;
  }
  for (int d = 0; d < problem.ndim; ++d) {
    tile_count_ *= divide_up(problem.dims[d].size, step(d));
  }
}

}  // namespace torchclose::cpu
