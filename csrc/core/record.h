// The statistics of any set of pairs. Tiles, threads, blocks and ranks all combine through merge().
#pragma once

#include "core/rule.h"
#include "core/sum.h"
#include "core/ulp.h"

namespace torchclose {

// Searches the values of T, not a formula, so the answer passes under the rule's own rounding.
template <class T, class Value>
TORCHCLOSE_INLINE T search_atol(Value a, Value b, Tolerance tolerance) {
  const auto passes = [&](Bits<T> atol) {
    tolerance.atol = bit_cast<T>(atol);
    return is_close(a, b, tolerance);
  };
  const auto gap = measure(a, b, tolerance.symmetric);
  const T error = static_cast<T>(gap.error);
  const T guess = tolerance.symmetric ? error : error - static_cast<T>(tolerance.rtol * gap.scale);
  const T slack = error * (2 * kEpsilon<T>);
  Bits<T> failing = to_bits(larger<T>(guess - slack, 0));
  Bits<T> passing = to_bits(larger<T>(guess + slack, 0));
  if (passes(failing) || !passes(passing)) {
    failing = 0;
    passing = to_bits(kInfinity<T>);
  }
  while (passing - failing > 1) {
    const Bits<T> middle = failing + (passing - failing) / 2;
    const bool middle_passes = passes(middle);
    passing = middle_passes ? middle : passing;
    failing = middle_passes ? failing : middle;
  }
  return bit_cast<T>(passing);
}

// The smallest atol that passes a finite pair which fails without one.
template <class Value>
TORCHCLOSE_RARE double smallest_atol(Value a, Value b, Tolerance tolerance) {
  if constexpr (std::is_same_v<Value, float>) {
    const float atol = search_atol<float>(a, b, tolerance);
    if (atol < kInfinity<float>) {
      return atol;
    }
  }
  return search_atol<double>(a, b, tolerance);
}

// Calls `visitor` with each pair of real parts of two values.
template <class Value, class Visitor>
TORCHCLOSE_INLINE void visit_parts(Value a, Value b, Visitor visitor) {
  if constexpr (kIsComplex<Value>) {
    visitor(a.real, b.real);
    visitor(a.imag, b.imag);
  } else if constexpr (std::is_same_v<Value, Integer>) {
    visitor(a.high + a.low, b.high + b.low);
  } else {
    visitor(a, b);
  }
}

// All but the counts range over finite pairs. It has no constructor so that it can live in a CUDA
// block's shared memory: start from Record::empty().
struct Record {
  int64_t worst_index;  // -1 without a finite pair
  int64_t mismatches;
  int64_t nonfinite_mismatches;
  uint64_t max_ulp;
  double tolerance_used;
  double max_abs_error;
  double max_abs_excess;
  double max_rel_error;
  double required_atol;
  Sum error_squares, a_squares, b_squares, products;
  int64_t left_out;  // by the mask; such pairs are in no other field

  TORCHCLOSE_INLINE static Record empty() {
    Record record{};
    record.worst_index = -1;
    return record;
  }

  // As unsigned, -1 comes after every index.
  TORCHCLOSE_INLINE bool is_new_worst(double used, int64_t index) const {
    return used > tolerance_used ||
           (used == tolerance_used &&
            static_cast<uint64_t>(index) < static_cast<uint64_t>(worst_index));
  }

  TORCHCLOSE_INLINE void note_worst(double used, int64_t index) {
    if (is_new_worst(used, index)) {
      tolerance_used = used;
      worst_index = index;
    }
  }

  TORCHCLOSE_INLINE void note_error(double error, double excess) {
    if (error > max_abs_error || (error == max_abs_error && excess > max_abs_excess)) {
      max_abs_error = error;
      max_abs_excess = excess;
    }
  }

  template <class Value>
  TORCHCLOSE_INLINE void note_required_atol(Value a, Value b, Tolerance tolerance) {
    tolerance.atol = required_atol;
    if (!is_close(a, b, tolerance)) {
      required_atol = smallest_atol(a, b, tolerance);
    }
  }

  // Adds the pair at the row-major position `index`.
  template <class Value>
  TORCHCLOSE_INLINE void add(Value a, Value b, int64_t index, Tolerance tolerance,
                             const Lattice& lattice) {
    add_pair(a, b, index, tolerance, lattice, true);
  }

  // Likewise with an atol of its own. Under an invalid one it is a mismatch that, if finite, uses
  // an infinite share of its bound.
  template <class Value>
  TORCHCLOSE_INLINE void add(Value a, Value b, int64_t index, Tolerance tolerance,
                             const Lattice& lattice, double atol) {
    const bool can_pass = is_valid_atol(atol);
    add_pair(a, b, index, with_atol(tolerance, can_pass ? atol : 0), lattice, can_pass);
  }

  TORCHCLOSE_INLINE void merge(const Record& other) {
    mismatches += other.mismatches;
    nonfinite_mismatches += other.nonfinite_mismatches;
    max_ulp = larger(max_ulp, other.max_ulp);
    note_worst(other.tolerance_used, other.worst_index);
    note_error(other.max_abs_error, other.max_abs_excess);
    max_rel_error = larger(max_rel_error, other.max_rel_error);
    required_atol = larger(required_atol, other.required_atol);
    error_squares = error_squares + other.error_squares;
    a_squares = a_squares + other.a_squares;
    b_squares = b_squares + other.b_squares;
    products = products + other.products;
    left_out += other.left_out;
  }

 private:
  template <class Value>
  TORCHCLOSE_INLINE void add_pair(Value a, Value b, int64_t index, Tolerance tolerance,
                                  const Lattice& lattice, bool can_pass) {
    using T = Real<Value>;
    const Gap<T> gap = measure(a, b, tolerance.symmetric);
    const T limit = bound(gap.scale, tolerance);
    if (is_ordinary(gap, limit) && gap.scale < kInfinity<T>) {
      add_gap<T>(gap, limit, 0, index, can_pass);
    } else if (is_finite(a) && is_finite(b)) {
      const Rescaled wide = rescale(a, b, tolerance);
      add_gap<T>(wide.gap, wide.limit, wide.exponent, index, can_pass);
    } else {
      const int miss = can_pass && is_nonfinite_close(a, b, tolerance.equal_nan) ? 0 : 1;
      mismatches += miss;
      nonfinite_mismatches += miss;
      return;
    }
    note_required_atol(a, b, tolerance);
    visit_parts(a, b, [&](T x, T y) {
      max_ulp = larger<uint64_t>(max_ulp, ulp_distance(x, y, lattice));
      add_product<T>(a_squares, x, x);
      add_product<T>(b_squares, y, y);
      add_product<T>(products, x, y);
    });
  }

  template <class Arithmetic, class T>
  TORCHCLOSE_INLINE void add_gap(Gap<T> gap, T limit, int exponent, int64_t index, bool can_pass) {
    const bool close = can_pass && within(gap, limit);
    mismatches += close ? 0 : 1;
    // 0 / 0 counts as 0. An integer's error can round to its bound and still exceed it.
    const T used = larger<T>(gap.error / limit, close ? 0 : 1 + kEpsilon<T>);
    note_worst(can_pass ? used : kInfinity<T>, index);
    note_error(exponent == 0 ? gap.error : gap.error * (1 << exponent), gap.excess);
    max_rel_error = larger<double>(gap.error / gap.scale, max_rel_error);
    add_product<Arithmetic>(error_squares, gap.error, gap.error, 2 * exponent);
  }
};

}  // namespace torchclose
