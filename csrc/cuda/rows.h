// How the threads of a grid share a piece. Its innermost dimension is a row of packs, and all the
// others number the rows.
#pragma once

#include <algorithm>

#include "cuda/pieces.h"

namespace torchclose::cuda {

// Where a pack starts, from the piece's origin.
struct Place {
  uint32_t a, b, mask, atol;
  int64_t out;
  unsigned present;  // a bit for each pair that exists
};

// A block takes one share in each step, with kStridedLoads slots for each thread. A share is a
// stretch of consecutive packs or, if an operand lies across the rows, a tile.
struct Rows {
  Piece piece;
  uint32_t count, shares;
  Divider width;  // of a row, in packs or in tiles
  bool a_is_across, b_is_across;
  int tile_width_bits, tile_height_bits;  // of one slot for each thread
  // Rows that start between two aligned addresses of the leading operand begin with a short pack.
  uint32_t phase, phase_mask;
  bool b_leads;

  TORCHCLOSE_INLINE bool has_tiles() const { return a_is_across || b_is_across; }

  // The slot of a tile that puts neighbouring threads in neighbouring rows.
  TORCHCLOSE_INLINE uint32_t transposed(uint32_t thread) const {
    const uint32_t row = thread & ((1U << tile_height_bits) - 1);
    return (row << tile_width_bits) + (thread >> tile_height_bits);
  }

  template <int kCount>
  TORCHCLOSE_INLINE Place locate(uint32_t share, uint32_t slot) const {
    const uint32_t slots = kStridedLoads << (tile_width_bits + tile_height_bits);
    const uint32_t position = has_tiles() ? share : share * slots + slot;
    uint32_t row = width.quotient(position);
    uint32_t pack = position - row * width.divisor;
    if (has_tiles()) {
      row = row * (kStridedLoads << tile_height_bits) + (slot >> tile_width_bits);
      pack = (pack << tile_width_bits) + (slot & ((1U << tile_width_bits) - 1));
    }
    const bool exists = row < count;
    Place place{};
#pragma unroll 1
    for (int d = 1; d < piece.ndim; ++d) {
      const PieceDim& dim = piece.dims[d];
      const uint32_t outer = dim.size.quotient(row);
      advance(place, dim, static_cast<int32_t>(row - outer * dim.size.divisor));
      row = outer;
    }
    const uint32_t skipped = (phase + (b_leads ? place.b : place.a)) & phase_mask;
    const uint32_t end = piece.dims[0].size.divisor + skipped;
    const uint32_t first = pack * kCount;
    if (exists && first < end) {
      advance(place, piece.dims[0], static_cast<int32_t>(first - skipped));
      place.present =
          ((1U << smaller<uint32_t>(end - first, kCount)) - 1) & (~0U << (pack == 0 ? skipped : 0));
    }
    return place;
  }

 private:
  TORCHCLOSE_INLINE static void advance(Place& place, const PieceDim& dim, int32_t steps) {
    place.a += steps * dim.a_stride;
    place.b += steps * dim.b_stride;
    place.mask += steps * dim.mask_stride;
    place.atol += steps * dim.atol_stride;
    place.out += steps * dim.out_stride;
  }
};

// The dimension along which an operand's elements lie closest.
inline int closest_dim(const Piece& piece, uint32_t PieceDim::*stride) {
  int closest = 0;
  for (int d = 1; d < piece.ndim; ++d) {
    const uint32_t step = piece.dims[d].*stride;
    closest = step != 0 && step < piece.dims[closest].*stride ? d : closest;
  }
  return closest;
}

// `a_address` and `b_address` are those of the piece's first pair, in elements.
inline Rows as_rows(const Piece& piece, uint32_t pack, uint32_t threads, uintptr_t a_address,
                    uintptr_t b_address) {
  const uint32_t columns = piece.dims[0].size.divisor;
  const int a_dim = closest_dim(piece, &PieceDim::a_stride);
  const int b_dim = closest_dim(piece, &PieceDim::b_stride);
  const int thread_bits = std::countr_zero(threads);
  Rows rows{};
  rows.piece = piece;
  rows.count = piece.numel / columns;
  rows.tile_width_bits = thread_bits;
  auto packs = static_cast<uint32_t>(divide_up(columns, pack));

  if (const int across = a_dim != 0 ? a_dim : b_dim; across != 0) {
    rows.a_is_across = a_dim == across;
    rows.b_is_across = b_dim == across;
    PieceDim* dims = rows.piece.dims;
    std::rotate(dims + 1, dims + across, dims + across + 1);
    // A short dimension on either side makes the tile longer on the other.
    const int height_bits = static_cast<int>(std::bit_width(dims[1].size.divisor)) - 1;
    const int width_bits =
        larger(smaller(kTileWidthBits, thread_bits / 2), thread_bits - height_bits);
    rows.tile_width_bits = smaller(width_bits, static_cast<int>(std::bit_width(packs - 1)));
    rows.tile_height_bits = thread_bits - rows.tile_width_bits;
    rows.width = Divider::by(divide_up(packs, 1 << rows.tile_width_bits));
    rows.shares =
        rows.width.divisor * divide_up(rows.count, kStridedLoads << rows.tile_height_bits);
    return rows;
  }

  rows.b_leads = piece.dims[0].a_stride != 1;
  const auto stride = rows.b_leads ? &PieceDim::b_stride : &PieceDim::a_stride;
  rows.phase = (rows.b_leads ? b_address : a_address) % pack;
  const bool is_ragged =
      rows.phase != 0 || std::any_of(piece.dims + 1, piece.dims + piece.ndim,
                                     [&](const PieceDim& dim) { return dim.*stride % pack != 0; });
  if (is_ragged && piece.dims[0].*stride == 1 && columns >= kLeastRaggedPacks * pack) {
    rows.phase_mask = pack - 1;
    packs = divide_up(int64_t{columns} + pack - 1, pack);
  }
  rows.width = Divider::by(packs);
  rows.shares = divide_up(int64_t{packs} * rows.count, int64_t{threads} * kStridedLoads);
  return rows;
}

}  // namespace torchclose::cuda
