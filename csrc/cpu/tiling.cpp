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

// The dimension along which `a` or `b`, or failing that the mask or the atol, is densest, or 0.
int transposed_dim(const Problem& problem) {
  const int dim = larger(denser_dim(problem, &Offsets::a), denser_dim(problem, &Offsets::b));
  return dim > 0 ? dim
                 : larger(denser_dim(problem, &Offsets::mask), denser_dim(problem, &Offsets::atol));
}

}  // namespace

bool has_adjacent_rows(const Problem& problem) {
  const Dim& row = problem.dims[0];
  return problem.ndim > 1 && problem.dims[1].stride.a == row.size * row.stride.a &&
         problem.dims[1].stride.b == row.size * row.stride.b;
}

Tiling::Tiling(const Problem& problem, int64_t capacity, int64_t most)
    : problem_(problem), columns_(smaller(problem.dims[0].size, capacity)) {
  const int64_t width = problem.dims[0].size;
  const int transposed = transposed_dim(problem);
  if (transposed > 0 && width * problem.dims[transposed].size >= kLongRow) {
    row_dim_ = transposed;
    columns_ = smaller(width, larger(kSquareColumns, most / problem.dims[row_dim_].size));
    rows_ = most / columns_;
  } else if (problem.ndim > 1 && width < kLongRow) {
    row_dim_ = filling_dim(problem);
    rows_ = capacity / columns_;
  } else if (width <= smaller(2 * capacity, most) && has_adjacent_rows(problem)) {
    row_dim_ = 1;
    columns_ = width;
    rows_ = smaller(divide_up(capacity, width), most / width);
  }
  for (int d = 0; d < problem.ndim; ++d) {
    tile_count_ *= divide_up(problem.dims[d].size, step(d));
  }
}

}  // namespace torchclose::cpu
