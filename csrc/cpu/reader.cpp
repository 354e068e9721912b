#include "cpu/reader.h"

#include <algorithm>

namespace torchclose::cpu {
namespace {

// Data that fails the screen once, such as an attention mask, mostly goes on failing it.
constexpr int kTilesUnscreenedAfterFailure = 15;
// The kernels leave a row that is shorter than one of their steps to the scalar rule.
constexpr int64_t kMinVectorRow = 32;

// Otherwise the mask and the tensor atol have one entry for each row, if they are given.
bool is_read_by_pair(const Problem& problem) {
  const Dim& row = problem.dims[0];
  return problem.has_mask_or_atol() &&
         (row.stride.mask != 0 || row.stride.atol != 0 || row.size < kMinVectorRow);
}

// Whether the entries for a tile are likely to follow those for the tile before it.
bool streams(const Problem& problem, int64_t Offsets::*operand) {
  const Dim& row = problem.dims[0];
  return row.stride.*operand == 1 &&
         (problem.ndim == 1 || problem.dims[1].stride.*operand == row.size);
}

}  // namespace

bool has_atol_per_pair(const Problem& problem) {
  return problem.atol.is_given() && is_read_by_pair(problem);
}

bool is_read_in_place(const Problem& problem) {
  const Offsets& stride = problem.dims[0].stride;
  return stride.a == 1 && stride.b == 1 && (problem.ndim == 1 || has_adjacent_rows(problem)) &&
         !problem.a.is_lazy_view() && !problem.b.is_lazy_view();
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

const char* Reader::Side::values(int64_t start, int64_t count) {
  if (widen == nullptr) {
    return elements + start * size;
  }
  widen(elements + start * size, count, widened);
  return widened;
}

// The bytes from `values`, if they are a copy of some elements, to the elements that follow those.
uintptr_t Reader::Side::lead(const void* values, int64_t start, int64_t count) const {
  const char* source = elements + start * size;
  return values == source ? 0
                          : reinterpret_cast<uintptr_t>(source + count * size) -
                                reinterpret_cast<uintptr_t>(values);
}

Reader::Reader(const Problem& problem, const Kernels& kernels)
    : a_(problem.a, kernels.widen_a, kernels.value_size),
      b_(problem.b, kernels.widen_b, kernels.value_size),
      mask_(problem.mask),
      atol_(problem.atol),
      tolerance_(problem.tolerance),
      kernels_(kernels),
      is_plain_(!problem.has_mask_or_atol()),
      by_pair_(is_read_by_pair(problem)),
      mask_streams_(streams(problem, &Offsets::mask)),
      atol_streams_(streams(problem, &Offsets::atol)) {}

void Reader::move_to(const Tile& tile) {
  a_.move_to(tile, &Offsets::a);
  b_.move_to(tile, &Offsets::b);
  tile_ = tile;
}

void Reader::read_mask_and_atols() {
  Tile tile = tile_;
  tile.columns = by_pair_ ? tile.columns : 1;
  // With one value for each column, tile after tile has the same ones.
  if (tile.origin.mask == last_read_.origin.mask && tile.origin.atol == last_read_.origin.atol &&
      tile.columns == last_read_.columns && tile.rows == last_read_.rows) {
    return;
  }
  last_read_ = tile;
  selected_ = tile.count();
  if (mask_.operand.is_given()) {
    mask_.move_to(tile, &Offsets::mask);
    mask_.prefetch_beyond(tile, &Offsets::mask);
    selected_ = kernels_.count_selected(mask(), tile.count());
  }
  if (atol_.operand.is_given()) {
    atol_.move_to(tile, &Offsets::atol);
    atol_.prefetch_beyond(tile, &Offsets::atol);
    const Kernels::Folds& folds = by_pair_ ? kernels_.per_pair : kernels_.per_row;
    folds.read_atols(atol_.elements, atol_.operand.dtype, mask(), tile.count(), atols_);
  }
  if (!by_pair_ && selected_ < tile.rows) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      const double atol = atol_.operand.is_given() ? atols_.doubles[row] : tolerance_.atol;
      atols_.doubles[row] = mask()[row].bits != 0 ? atol : kLeftOut;
    }
  }
}

Batch Reader::under_scalar_atol() const {
  return Batch::under(tolerance_, a_.elements, b_.elements, tile_.count());
}

Batch Reader::whole_tile() {
  Batch batch = under_scalar_atol();
  if (is_plain_) {
    return batch;
  }
  read_mask_and_atols();
  // Most tiles under a padding mask or a causal one are selected whole, or not at all.
  const bool is_masked = selected_ < last_read_.count();
  if (by_pair_) {
    batch.mask = is_masked ? mask() : nullptr;
    const Source& source = atol_streams_ ? atol_ : mask_;
    if (atol_streams_ || mask_streams_) {
      batch.next_entries =
          reinterpret_cast<uintptr_t>(source.elements + tile_.count() * source.size);
      batch.entry_size = source.size;
    }
  } else if (is_masked || atol_.operand.is_given()) {
    batch.columns = tile_.columns;
    batch.rows = tile_.rows;
    batch.atols = atols_.doubles;
  }
  if (atol_.operand.is_given()) {
    batch.atols = atols_.has_doubles ? atols_.doubles : nullptr;
    batch.float_atols = atols_.floats;
    batch.has_rare_atol = atols_.has_rare;
  }
  return batch;
}

Batch Reader::part_of(const Batch& whole, int64_t start, int64_t columns, int64_t rows) {
  Batch part = whole;
  part.columns = columns;
  part.rows = rows;
  if (!by_pair_) {
    part.atols += start / whole.columns;
  } else if (atol_.operand.is_given()) {
    part.atols += whole.atols == nullptr ? 0 : start;
    part.float_atols += start;
  }
  part.next_entries += start * whole.entry_size;
  part.mask += whole.mask == nullptr ? 0 : start;
  const int64_t count = part.count();
  const char* a = a_.values(start, count);
  const char* b = b_.values(start, count);
  if (part.mask != nullptr) {
    kernels_.copy_selected(a, b, part.mask, count, a_.selected, b_.selected);
  }
  part.a = part.mask == nullptr ? a : a_.selected;
  part.b = part.mask == nullptr ? b : b_.selected;
  part.a_lead = a_.lead(part.a, start, count);
  part.b_lead = b_.lead(part.b, start, count);
  return part;
}

int64_t Reader::left_out() {
  if (!mask_.operand.is_given()) {
    return 0;
  }
  read_mask_and_atols();
  return tile_.count() - selected_ * (by_pair_ ? 1 : tile_.columns);
}

bool Reader::is_plainly_close() {
  if (by_pair_ && atol_.operand.is_given()) {
    return false;
  }
  // What is close as a whole is close under any mask.
  const Batch batch = by_pair_ ? under_scalar_atol() : whole_tile();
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
