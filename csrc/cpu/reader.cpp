#include "cpu/reader.h"

#include <algorithm>

namespace torchclose::cpu {
namespace {

// Data that fails the screen once, such as an attention mask, mostly goes on failing it.
constexpr int kTilesUnscreenedAfterFailure = 15;

}  // namespace

void Reader::Side::move_to(const Tile& tile, int64_t Offsets::*member) {
  elements = static_cast<const char*>(operand.data) + tile.origin.*member * size;
  const StridedShape shape = shape_of(tile, member);
  if (shape.is_dense() && !operand.is_lazy_view()) {
    return;
  }
  gather(elements, static_cast<int>(size), shape, gathered);
  elements = gathered;
  if (operand.is_lazy_view()) {
    visit_dtype(operand.dtype, [&]<class Stored>(Stored) {
      auto* stored = reinterpret_cast<Stored*>(gathered);
      std::transform(stored, stored + tile.count(), stored, [view = operand](Stored x) {
        return resolve(x, view.conjugate, view.negate);
      });
    });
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
      tolerance_(problem.tolerance),
      kernels_(kernels) {}

void Reader::move_to(const Tile& tile) {
  a_.move_to(tile, &Offsets::a);
  b_.move_to(tile, &Offsets::b);
  count_ = tile.count();
}

bool Reader::is_plainly_close() {
  // Integers are mostly expected to be identical.
  if (a_.operand.dtype == b_.operand.dtype && is_integer(a_.operand.dtype) &&
      memcmp(a_.elements, b_.elements, count_ * a_.size) == 0) {
    return true;
  }
  if (kernels_.screen == nullptr || tiles_to_leave_unscreened_ > 0) {
    tiles_to_leave_unscreened_ = larger(tiles_to_leave_unscreened_ - 1, 0);
    return false;
  }
  const bool passed = kernels_.screen(a_.elements, b_.elements, count_, tolerance_);
  tiles_to_leave_unscreened_ = passed ? 0 : kTilesUnscreenedAfterFailure;
  return passed;
}

}  // namespace torchclose::cpu
