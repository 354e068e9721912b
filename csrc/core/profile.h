// The fold that runs after a failure: it pools terms of each pair into cells, for the whole, for
// each position along each dimension, and for the tiles of one grid.
#pragma once

#include "core/problem.h"
#include "core/profile_notable.h"

namespace torchclose {

// What a cell holds. torchclose/_explain/profile.py repeats the order. Most counts are of the
// rare kind of pair, so that most runs have nothing to add.
enum Term {
  kMaskedOut,
  kMismatches,
  kMarginal,           // finite mismatches that are not gross
  kActualNonfinite,    // mismatches in which only `a` is NaN or infinite
  kExpectedNonfinite,  // only `b`
  kBothNonfinite,
  kConstant,  // mismatches in which `a` is Levels::constant
  kUnsummed,  // pairs that are masked out, not finite or wild; the next four leave them out
  kError,     // a - b, or its real part
  kAbsError,
  kOutwardError,  // the part of a - b that points away from zero
  kSize,          // |b|
  kMostUsed,      // a maximum, not a sum
  kTerms
};

template <class T>
TORCHCLOSE_INLINE T pooled(Term term, T cell, T value) {
  return term == kMostUsed ? larger(value, cell) : cell + value;
}

// Errors are graded as shares of |b| + typical, which unlike a tolerance is fair to small values.
struct Levels {
  double typical, gross, wild;
  double constant;
};

// What is wanted beyond the counts.
struct Detail {
  bool sums, notable, picture;
};

// The picture's histogram of error over tolerance, in tenths of a decade around 1.
inline constexpr int kHistogramBins = 60;

// `b` is read as factor * b + offset. Those two are doubles, and come together. An input that is
// absent has no data.
enum Input { kA, kB, kMask, kAtol, kFactor, kOffset, kInputs };

// Maps an element to one of `count` bins: (base + the sum of weight * position) / width.
struct GridAxis {
  int64_t base, width, count;
};

struct ProfileDim {
  int64_t size;
  int64_t strides[kInputs];
  int64_t index_stride;  // of the row-major index that names a notable element
  // Position p goes to the cell first_cell + (origin + p) / width; to none if width is 0.
  int64_t origin, width, first_cell;
  int64_t weights[2];  // for the grid's rows and columns
};

// Keeps a ProfileProblem within CUDA's limit on a kernel's arguments.
inline constexpr int kMaxProfileDims = 32;

// Unlike a Problem it keeps the tensor's dimensions apart. Cell 0 is the whole.
struct ProfileProblem {
  Operand inputs[kInputs];
  Tolerance tolerance;
  Levels levels;
  Detail detail;
  Rounding rounding;
  int64_t first_index;
  GridAxis grid[2];
  int64_t first_tile;  // a cell; 0 without a grid
  int64_t cell_count;
  int ndim;                          // at least 1, and no size is 0
  ProfileDim dims[kMaxProfileDims];  // densest first

  TORCHCLOSE_INLINE bool has(Input input) const { return inputs[input].data != nullptr; }
};

// The caller zeroes the cells and the histogram.
struct ProfileTarget {
  double* cells;  // one row for each term
  double* histogram;
  Notable* notable;
};

template <class Value>
TORCHCLOSE_INLINE Value transformed(Value b, Real<Value> factor, Real<Value> offset) {
  if constexpr (kIsComplex<Value>) {
    return {b.real * factor + offset, b.imag * factor};
  } else if constexpr (std::is_same_v<Value, Integer>) {
    return {b.high * factor, b.low * factor + offset};
  } else {
    return b * factor + offset;
  }
}

template <class T>
struct Direction {
  T error, outward;
};

template <class Value>
TORCHCLOSE_INLINE Direction<Real<Value>> direction(Value a, Value b, Real<Value> size) {
  if constexpr (kIsComplex<Value>) {
    const double real = a.real - b.real;
    const double imag = a.imag - b.imag;
    return {real, size > 0 ? real * (b.real / size) + imag * (b.imag / size) : 0};
  } else if constexpr (std::is_same_v<Value, Integer>) {
    const double error = (a.high - b.high) + (a.low - b.low);
    return {error, size == 0 ? 0 : (b.high + b.low < 0 ? -error : error)};
  } else {
    const Value outward = b < 0 ? b - a : a - b;
    return {a - b, size == 0 ? 0 : outward};
  }
}

// Calls put(term, value) for each term but kMostUsed.
template <class Value, class Put>
TORCHCLOSE_INLINE void assess(Value a, Value b, bool selected, bool missed, Levels levels,
                              Put put) {
  using T = Real<Value>;
  const Gap<T> gap = measure(a, b, false);
  const T yardstick = gap.scale + static_cast<T>(levels.typical);
  const bool a_finite = is_finite(a);
  const bool b_finite = is_finite(b);
  const bool measurable = gap.error < kInfinity<T>;
  const bool summed =
      selected & measurable & !(gap.error > static_cast<T>(levels.wild) * yardstick);
  const Direction<T> way = direction(a, b, gap.scale);
  const auto count = [&](Term term, bool holds) { put(term, holds ? T{1} : T{0}); };
  count(kMaskedOut, !selected);
  count(kMismatches, missed);
  count(kMarginal, missed & measurable & (gap.error <= static_cast<T>(levels.gross) * yardstick));
  count(kActualNonfinite, missed & !a_finite & b_finite);
  count(kExpectedNonfinite, missed & a_finite & !b_finite);
  count(kBothNonfinite, missed & !a_finite & !b_finite);
  count(kConstant,
        missed & is_equal(a, transformed(Value{}, T{0}, static_cast<T>(levels.constant))));
  count(kUnsummed, !summed);
  put(kError, summed ? way.error : 0);
  put(kAbsError, summed ? gap.error : 0);
  put(kOutwardError, summed ? way.outward : 0);
  put(kSize, summed ? gap.scale : 0);
}

// Error over tolerance as a picture shows it: on the verdict's side of 1, and infinite only for a
// mismatch with a NaN or an infinity.
template <class Value>
TORCHCLOSE_INLINE double shade(Value a, Value b, bool missed, Tolerance tolerance) {
  if (!is_finite(a) || !is_finite(b)) {
    return missed ? kInfinity<double> : 0;
  }
  const double used = tolerance_used(a, b, tolerance);
  return missed ? smaller(larger(used, 1.001), 1e30) : smaller(used, 1.0);
}

// For a finite shade. Those up to 1 fill the lower half.
TORCHCLOSE_INLINE int histogram_bin(double shade) {
  const double bin = std::ceil(10 * std::log10(shade)) + (kHistogramBins / 2.0 - 1);
  return static_cast<int>(smaller(larger(bin, 0.0), kHistogramBins - 1.0));
}

}  // namespace torchclose
