// What the compare operator returns: the figures derived from a finished record.
// The order of the fields is public; see docs/reference.md.
#pragma once

#include "core/record.h"

namespace torchclose {

struct Counts {
  int64_t numel, mismatches, nonfinite_mismatches, worst_index;
  uint64_t max_ulp;
  int64_t max_abs_excess;
};

struct Figures {
  double max_abs_error, max_rel_error, tolerance_used, required_atol, relative_l2, cosine;
};

// Where a summary goes, and what it needs to know beyond the record.
struct SummaryTarget {
  Counts* counts;
  Figures* figures;
  int64_t numel;  // of the whole shape, whatever the mask selects
  bool both_integers;
  int64_t repeats = 1;  // of each pair that the record and `numel` count
};

// The greatest error itself, held to the range of the field.
TORCHCLOSE_INLINE uint64_t integer_ulp(const Record& record) {
  // Below 2^64 by a margin that covers any excess, the conversion cannot overflow.
  constexpr uint64_t kMargin = 1 << 14;
  if (record.max_abs_error < 0x1p53) {
    return static_cast<uint64_t>(record.max_abs_error);
  }
  if (record.max_abs_error > 0x1p64 ||
      (record.max_abs_error == 0x1p64 && record.max_abs_excess >= 0)) {
    return ~uint64_t{0};
  }
  return static_cast<uint64_t>(record.max_abs_error - kMargin) +
         static_cast<uint64_t>(record.max_abs_excess + kMargin);
}

TORCHCLOSE_INLINE double cosine(const Record& record) {
  const Sum a = square_root(record.a_squares);
  const Sum b = square_root(record.b_squares);
  if (record.error_squares.value == 0) {
    return 1;
  }
  if (a.value == 0 || b.value == 0) {
    return 0;
  }
  // Near 1, what matters is the distance from 1, and the error gives that far more precisely.
  const double error = square_root(record.error_squares) / b;
  const double ratio = a / b;
  const double quotient = error < 0.5
                              ? 1 - (error * error - (ratio - 1) * (ratio - 1)) / (2 * ratio)
                              : record.products / Sum{a.value * b.value, a.exponent + b.exponent};
  return larger(smaller(quotient, 1.0), -1.0);
}

TORCHCLOSE_INLINE void summarize(const Record& record, SummaryTarget target) {
  *target.counts = {(target.numel - record.left_out) * target.repeats,
                    record.mismatches * target.repeats,
                    record.nonfinite_mismatches * target.repeats,
                    record.worst_index,
                    target.both_integers ? integer_ulp(record) : record.max_ulp,
                    static_cast<int64_t>(record.max_abs_excess)};
  const double relative_l2 = record.error_squares.value == 0 ? 0
                                                             : square_root(record.error_squares) /
                                                                   square_root(record.b_squares);
  *target.figures = {record.max_abs_error, record.max_rel_error, record.tolerance_used,
                     record.required_atol, relative_l2,          cosine(record)};
}

}  // namespace torchclose
