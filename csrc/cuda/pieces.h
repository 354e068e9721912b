// Cuts a strided problem into pieces that 32-bit arithmetic can address.
#pragma once

#include <bit>

#include "core/problem.h"
#include "cuda/tuning.h"

namespace torchclose::cuda {

// Division of numbers below 2^31 by a multiplication and a shift (Granlund and Montgomery).
struct Divider {
  uint32_t divisor, multiplier, shift;

  static Divider by(uint32_t divisor) {
    const auto shift = static_cast<uint32_t>(std::bit_width(divisor - 1));
    const uint64_t remainder = (uint64_t{1} << shift) - divisor;
    return {divisor, static_cast<uint32_t>((remainder << 32) / divisor + 1), shift};
  }

  TORCHCLOSE_INLINE uint32_t quotient(uint32_t n) const {
    return (static_cast<uint32_t>((uint64_t{n} * multiplier) >> 32) + n) >> shift;
  }
};

struct PieceDim {
  Divider size;
  uint32_t a_stride, b_stride, mask_stride, atol_stride;
  int64_t out_stride;
};

struct Piece {
  Offsets origin;
  uint32_t numel;
  int ndim;
  PieceDim dims[kMaxPieceDims];
};

inline int64_t largest_of_inputs(Offsets offsets) {
  return larger(larger(offsets.a, offsets.b), larger(offsets.mask, offsets.atol));
}

// The dimension to halve, or -1 if the problem fits in one piece.
inline int dim_to_split(const Problem& problem, int64_t max_piece) {
  Offsets last{};
  int ndim = 0;
  int widest = 0;
  int64_t widest_extent = 0;
  for (int d = 0; d < problem.ndim; ++d) {
    const Dim& dim = problem.dims[d];
    last = last.advanced(dim.stride, dim.size - 1);
    ndim += dim.size > 1 ? 1 : 0;
    const int64_t extent = (dim.size - 1) * larger<int64_t>(largest_of_inputs(dim.stride), 1);
    if (extent > widest_extent) {
      widest = d;
      widest_extent = extent;
    }
  }
  const bool fits =
      problem.numel() <= max_piece && largest_of_inputs(last) < max_piece && ndim <= kMaxPieceDims;
  return fits ? -1 : widest;
}

inline Piece as_piece(const Problem& problem, Offsets origin) {
  Piece piece{origin, static_cast<uint32_t>(problem.numel()), 0, {}};
  piece.dims[0].size = Divider::by(1);
  for (int d = 0; d < problem.ndim; ++d) {
    const Dim& dim = problem.dims[d];
    if (dim.size > 1) {
      piece.dims[piece.ndim++] = {
          Divider::by(static_cast<uint32_t>(dim.size)), static_cast<uint32_t>(dim.stride.a),
          static_cast<uint32_t>(dim.stride.b),          static_cast<uint32_t>(dim.stride.mask),
          static_cast<uint32_t>(dim.stride.atol),       dim.stride.out};
    }
  }
  piece.ndim = larger(piece.ndim, 1);
  return piece;
}

// Calls `visitor` with each piece of a problem that is not empty.
template <class Visitor>
void for_each_piece(Problem problem, int64_t max_piece, Offsets origin, const Visitor& visitor) {
  for (int d = dim_to_split(problem, max_piece); d >= 0; d = dim_to_split(problem, max_piece)) {
    Dim& dim = problem.dims[d];
    const int64_t size = dim.size;
    dim.size = size / 2;
    for_each_piece(problem, max_piece, origin, visitor);
    origin = origin.advanced(dim.stride, dim.size);
    dim.size = size - dim.size;
  }
  visitor(as_piece(problem, origin));
}

}  // namespace torchclose::cuda
