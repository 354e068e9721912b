// Cuts a problem into tiles: some columns of the innermost dimension by some rows of one other.
#pragma once

#include "core/problem.h"

namespace torchclose::cpu {

struct Tile {
  Offsets origin;
  int64_t columns, rows;
  Offsets column_stride, row_stride;

  int64_t count() const { return columns * rows; }
};

// Whether `a` and `b` run on from row to row, so that only the mask or the atol sets rows apart.
bool has_adjacent_rows(const Problem& problem);

class Tiling {
 public:
  // Tiles hold about `capacity` elements, or where an operand is transposed, `most`. None holds
  // more.
  Tiling(const Problem& problem, int64_t capacity, int64_t most);

  int64_t tile_count() const { return tile_count_; }

  // Calls `visitor` with the tiles [begin, end) until it returns false; returns whether none did.
  template <class Visitor>
  bool for_each(int64_t begin, int64_t end, Visitor visitor) const {
    const Dim* dims = problem_.dims;
    int64_t position[kMaxDims];
    position[0] = 0;
    for (int64_t d = 0, rest = begin; d < problem_.ndim; ++d) {
      const int64_t steps = divide_up(dims[d].size, step(d));
      position[d] = rest % steps * step(d);
      rest /= steps;
    }
    for (int64_t index = begin; index < end; ++index) {
      Tile tile{{}, smaller(columns_, dims[0].size - position[0]), 1, dims[0].stride, {}};
      if (row_dim_ > 0) {
        tile.rows = smaller(rows_, dims[row_dim_].size - position[row_dim_]);
        tile.row_stride = dims[row_dim_].stride;
      }
      for (int d = 0; d < problem_.ndim; ++d) {
        tile.origin = tile.origin.advanced(dims[d].stride, position[d]);
      }
      if (!visitor(tile)) {
        return false;
      }
      for (int d = 0; d < problem_.ndim && (position[d] += step(d)) >= dims[d].size; ++d) {
        position[d] = 0;
      }
    }
    return true;
  }

 private:
  int64_t step(int64_t d) const { return d == 0 ? columns_ : d == row_dim_ ? rows_ : 1; }

  const Problem& problem_;
  int row_dim_ = 0;  // 0 if tiles are single rows
  int64_t columns_;
  int64_t rows_ = 1;
  int64_t tile_count_ = 1;
};

}  // namespace torchclose::cpu
