#include "cpu/reader.h"

#include <algorithm>

namespace torchclose::cpu {
namespace {

// Data that fails the screen once, such as an attention mask, mostly goes on failing it.
constexpr int kTilesUnscreenedAfterFailure = 15;
// The kernels leave a row that is shorter than one of their steps to the whole rule.
constexpr int64_t kMinVectorRow = 32;

}  // namespace

bool has_atol_per_pair(const Problem& problem) {
  const Dim& row = problem.dims[0];
  return problem.has_mask_or_atol() &&
         (row.stride.mask != 0 || row.stride.atol != 0 || row.size < kMinVectorRow);
}

bool is_read_in_place(const Problem& problem) {
  const Offsets& stride = problem.dims[0].stride;
  return stride.a == 1 && stride.b == 1 && (problem.ndim == 1 || has_adjacent_rows(problem)) &&
         !problem.a.is_lazy_view() && !problem.b.is_lazy_view() && !has_atol_per_pair(problem);
}

void Reader::Source::move_to(const Tile& tile, int64_t Offsets::*member) {
  elements = static_cast<const char*>(operand.data) + tile.origin.*member * size;
  const StridedShape shape = shape_of(tile, member);
  if (shape.is_dense() && !operand.is_lazy_view()) {
    return;
  }
  gather(elements, static_cast<int>(size), shape, gathered);
  elements = gathered;
  resolve_all(operand, gathered, tile.count());
}

// With one entry for each row, the stream is too slow for the hardware's prefetcher to follow.
void Reader::Source::prefetch_beyond(const Tile& tile, int64_t Offsets::*member) const {
  if (tile.columns == 1) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(operand.data) + tile.origin.*member * size;
    const int64_t extent = tile.rows * tile.row_stride.*member * size;
    for (int64_t byte = 0; byte <= smaller(extent, tile.rows * 64); byte += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie beyond the operand
      __builtin_prefetch(reinterpret_cast<const void*>(start + extent + 64 + byte));
    }
  }
}

const void* Reader::Side::values(int64_t start, int64_t count) {
  if (widen == nullptr) {
    return elements + start * size;
  }
  widen(elements + start * size, count, widened);
  return widened;
}

Reader::Reader(const Problem& problem, const Kernels& kernels)
    : a_(problem.a, kernels.widen_a),
      b_(problem.b, kernels.widen_b),
      mask_(problem.mask),
      atol_(problem.atol),
      tolerance_(problem.tolerance),
      kernels_(kernels),
      is_plain_(!problem.has_mask_or_atol()),
      per_pair_(has_atol_per_pair(problem)) {}

void Reader::move_to(const Tile& tile) {
  a_.move_to(tile, &Offsets::a);
  b_.move_to(tile, &Offsets::b);
  tile_ = tile;
}

void Reader::read_atols() {
  Tile tile = tile_;
  tile.columns = per_pair_ ? tile.columns : 1;
  // With one value for each column, tile after tile has the same ones.
  if (tile.origin.mask == atols_tile_.origin.mask && tile.origin.atol == atols_tile_.origin.atol &&
      tile.columns == atols_tile_.columns && tile.rows == atols_tile_.rows) {
    return;
  }
  atols_tile_ = tile;
  if (mask_.operand.is_given()) {
    mask_.move_to(tile, &Offsets::mask);
    mask_.prefetch_beyond(tile, &Offsets::mask);
  }
  if (atol_.operand.is_given()) {
    atol_.move_to(tile, &Offsets::atol);
    atol_.prefetch_beyond(tile, &Offsets::atol);
    kernels_.widen_atols(atol_.elements, atol_.operand.dtype, tile.count(), atols_);
  }
  survey_ = kernels_.mark_atols(reinterpret_cast<const Bool*>(mask_.elements),
                                atol_.operand.is_given() ? nullptr : &tolerance_.atol, tile.count(),
                                atols_);
}

Batch Reader::under_scalar_atol() const {
  return Batch::under(tolerance_, a_.elements, b_.elements, tile_.count());
}

Batch Reader::whole_tile() {
  if (is_plain_) {
    return under_scalar_atol();
  }
  read_atols();
  // Most tiles under a padding mask are selected whole, and need not be taken a row at a time.
  if (!per_pair_ && !atol_.operand.is_given() && survey_.selected == tile_.rows) {
    return under_scalar_atol();
  }
  const int64_t rows = per_pair_ ? 1 : tile_.rows;
  return {a_.elements, b_.elements, per_pair_ ? tile_.count() : tile_.columns,
          rows,        atols_,      survey_.has_rare_atol};
}

int64_t Reader::left_out() {
  if (!mask_.operand.is_given()) {
    return 0;
  }
  read_atols();
  return tile_.count() - survey_.selected * (per_pair_ ? 1 : tile_.columns);
}

bool Reader::is_plainly_close() {
  if (per_pair_ && atol_.operand.is_given()) {
    return false;
  }
  // What is close as a whole is close under any mask.
  const Batch batch = per_pair_ ? under_scalar_atol() : whole_tile();
  if (batch.has_rare_atol) {
    return false;
  }
  // Integers are mostly expected to be identical.
  if (a_.operand.dtype == b_.operand.dtype && is_integer(a_.operand.dtype) &&
      memcmp(a_.elements, b_.elements, tile_.count() * a_.size) == 0) {
    return true;
  }
  if (kernels_.screen == nullptr || tiles_to_leave_unscreened_ > 0) {
    tiles_to_leave_unscreened_ = larger(tiles_to_leave_unscreened_ - 1, 0);
    return false;
  }
  const bool passed = kernels_.screen(batch, tolerance_);
  tiles_to_leave_unscreened_ = passed ? 0 : kTilesUnscreenedAfterFailure;
  return passed;
}

}  // namespace torchclose::cpu
