// The fold that measures accuracy. It pools the sizes of the exact values, and the errors of a
// result and of its baseline, into cells: for the whole, for a sample of single elements, and for
// the slices along each dimension. torchclose/_core/judge draws the conclusions.
#pragma once

#include "core/problem.h"

namespace torchclose::accuracy {

enum class Task {
  kErrors,  // fills all cells
  kSample,  // fills only those of the sample
  // The baseline's operand holds each element's unit. The size is then 0, the error is in that
  // unit, and its square takes the place of the baseline's error. There is no sample.
  kUnits
};

// The sizes of expected that the caller has found a mask's fill to have.
struct FillSizes {
  double low = kInfinity<double>, high = kInfinity<double>;  // a range, with both of its ends
  double cut = kInfinity<double>;                            // and all from here on

  TORCHCLOSE_INLINE bool has(double size) const {
    return size >= cut || (size >= low && size <= high);
  }
};

enum Quantity { kSize, kError, kBaselineError, kQuantities };

// One cell. The cells of two parts of a tensor merge by the same sums and maxima in Python.
struct Totals {
  double count;
  double sums[kQuantities];
  double maxima[kQuantities];

  TORCHCLOSE_INLINE void merge(const Totals& other) {
    count += other.count;
    for (int q = 0; q < kQuantities; ++q) {
      sums[q] += other.sums[q];
      maxima[q] = larger(other.maxima[q], maxima[q]);
    }
  }
};

// Values outside these bounds are multiplied by kRescale, or divided by it, before they are
// squared.
inline constexpr double kLeastModerate = 0x1p-400;
inline constexpr double kMostModerate = 0x1p400;
inline constexpr double kRescale = 0x1p600;

// The first cells. Their sums are of squares, and their maxima of the quantities themselves.
enum WholeCell {
  kSquares,      // of the finite elements, without the fills; its largest size is of no FillSizes
  kFills,        // a fill beyond kMostModerate is scaled down to that, with its errors
  kTinySquares,  // these two have only sums, which kSquares lacks
  kHugeSquares,
  // Counts what the mask selects, and sums the mismatches with a NaN or an infinity. Its largest
  // size is that of a fill which a result has missed.
  kTallies,
  kWholeCells
};

struct Whole {
  Totals cells[kWholeCells];

  TORCHCLOSE_INLINE void add_square(int q, double x, double times = 1) {
    if (x > kMostModerate) {
      cells[kHugeSquares].sums[q] += (x / kRescale) * (x / kRescale) * times;
    } else if (x < kLeastModerate) {
      cells[kTinySquares].sums[q] += (x * kRescale) * (x * kRescale) * times;
    } else {
      cells[kSquares].sums[q] += x * x * times;
    }
  }
};

// The sample's cells come next. Each element lies at a fixed, irregular place in its own stretch of
// the row-major order, so that no device or layout changes the sample and no period hides from it.
inline constexpr int64_t kMaxSamples = 1024;

TORCHCLOSE_INLINE int64_t sample_count(int64_t numel) { return smaller(numel, kMaxSamples); }

TORCHCLOSE_INLINE int64_t sampled_index(int64_t sample, int64_t numel) {
  const int64_t count = sample_count(numel);
  const auto start = [=](int64_t i) { return numel / count * i + numel % count * i / count; };
  const uint64_t mixed = static_cast<uint64_t>(sample * sample + 1) * 0x9E3779B97F4A7C15U;
  return start(sample) + static_cast<int64_t>(mixed >> 16) % (start(sample + 1) - start(sample));
}

// Without a baseline, actual stands in for it. A mask that is absent has no data.
enum Input { kActual, kExpected, kBaseline, kMask, kInputs };

struct Offsets {
  int64_t of[kInputs];
};

// The inputs may be a part of a larger tensor, whose cells they add to.
struct Dim {
  int64_t size;
  Offsets strides;
  int64_t origin, whole_size, index_stride;  // in that tensor
  int64_t first_cell, shift;                 // a slice is 2^shift adjacent positions wide

  TORCHCLOSE_INLINE int64_t cell_at(int64_t position) const {
    return first_cell + ((origin + position) >> shift);
  }
};

// Keeps a Problem within CUDA's limit on a kernel's arguments.
inline constexpr int kMaxDims = 32;

struct Problem {
  Operand inputs[kInputs];
  bool equal_nan;
  Task task;
  const FillSizes* fill;  // on the inputs' device; null for none
  // An element of those sizes is a fill if both of its errors are at most this share of it.
  double nearness;
  int64_t whole_numel;
  int ndim;            // at least 1, and no size is 0
  Dim dims[kMaxDims];  // densest first
  // Otherwise the CPU may hold the sizes and errors of a float64 `expected` in float.
  bool needs_range_of_double = false;

  TORCHCLOSE_INLINE bool is_selected(const Offsets& at) const {
    const auto* mask = static_cast<const Bool*>(inputs[kMask].data);
    return mask == nullptr || value_of(mask[at.of[kMask]]) != 0;
  }

  // False if that element of the sample lies in another part.
  TORCHCLOSE_INLINE bool find_sample(int64_t sample, Offsets& at) const;

  // Calls `visitor` with a zero of the type that holds the values of all three tensors.
  template <class Visitor>
  void visit_arithmetic(Visitor visitor) const {
    const DType a = inputs[kActual].dtype;
    const DType e = inputs[kExpected].dtype;
    const DType b = inputs[kBaseline].dtype;
    if (is_complex(a) || is_complex(e) || is_complex(b)) {
      visitor(Complex{});
    } else if (is_integer(b) && is_arithmetic_of<Integer>(a, e)) {
      visitor(Integer{});
    } else {
      visitor(0.0);
    }
  }
};

TORCHCLOSE_INLINE void advance(Offsets& at, const Dim& dim, int64_t steps) {
  for (int input = 0; input < kInputs; ++input) {
    at.of[input] += steps * dim.strides.of[input];
  }
}

TORCHCLOSE_INLINE bool Problem::find_sample(int64_t sample, Offsets& at) const {
  const int64_t index = sampled_index(sample, whole_numel);
  at = {};
  for (int d = 0; d < ndim; ++d) {
    const int64_t position = index / dims[d].index_stride % dims[d].whole_size - dims[d].origin;
    if (position < 0 || position >= dims[d].size) {
      return false;
    }
    advance(at, dims[d], position);
  }
  return true;
}

TORCHCLOSE_INLINE Totals totals_of(double size, double error, double other) {
  return {1, {size, error, other}, {size, error, other}};
}

// Of one finite pair. It counts for nothing if its unit is infinite.
TORCHCLOSE_INLINE Totals totals_in_units(double error, double unit) {
  if (unit == kInfinity<double>) {
    return {};
  }
  const double ratio = error == 0 ? 0 : (unit > 0 ? error / unit : kInfinity<double>);
  return totals_of(0, ratio, ratio * ratio);
}

// Adds a selected element to the whole, and returns what it adds to its slices.
template <class Value>
TORCHCLOSE_INLINE Totals add_element(Value actual, Value expected, Value baseline,
                                     const Problem& problem, Whole& whole) {
  Totals& tallies = whole.cells[kTallies];
  tallies.count += 1;
  const bool in_units = problem.task == Task::kUnits;
  if (!is_finite(actual) || !is_finite(expected) || !(in_units || is_finite(baseline))) {
    const auto misses = [&](Value x) {
      return !(is_finite(x) && is_finite(expected)) &&
             !is_nonfinite_close(x, expected, problem.equal_nan);
    };
    tallies.sums[kError] += misses(actual) ? 1 : 0;
    tallies.sums[kBaselineError] += !in_units && misses(baseline) ? 1 : 0;
    return {};
  }
  const double size = magnitude(expected);
  const double error = measure(actual, expected, false).error;
  const double other = in_units ? magnitude(baseline) : measure(baseline, expected, false).error;
  const Totals own = in_units ? totals_in_units(error, other) : totals_of(size, error, other);

  const bool has_size_of_fill =
      problem.fill != nullptr && size >= kLeastModerate && problem.fill->has(size);
  if (has_size_of_fill && larger(error, other) <= problem.nearness * size && is_finite(size)) {
    const double scale = size > kMostModerate ? kMostModerate / size : 1;
    Totals fill = totals_of(size * scale, error * scale, other * scale);
    for (double& sum : fill.sums) {
      sum *= sum;
    }
    whole.cells[kFills].merge(fill);
    return {};
  }
  Totals& squares = whole.cells[kSquares];
  squares.count += own.count;
  tallies.maxima[kSize] = larger(has_size_of_fill ? size : 0, tallies.maxima[kSize]);
  for (int q = 0; q < kQuantities; ++q) {
    const double most = q == kSize && has_size_of_fill ? 0 : own.maxima[q];
    squares.maxima[q] = larger(most, squares.maxima[q]);
    whole.add_square(q, own.sums[q]);
  }
  return own;
}

// Some adjacent columns of one row. The columns are the positions along the first dimension, and
// the rows those along all others.
struct Run {
  Offsets start;
  int64_t column, length, row;
};

// Calls visitor(d, position) for each dimension but the first.
template <class Visitor>
TORCHCLOSE_INLINE void visit_row(const Problem& problem, int64_t row, Visitor visitor) {
  for (int d = 1; d < problem.ndim; ++d) {
    visitor(d, row % problem.dims[d].size);
    row /= problem.dims[d].size;
  }
}

// Numbers the runs so that those of the same columns come together, and a walk can keep the
// columns' totals at hand. Where the first dimension's slices are wide, each run lies in one slice.
struct Runs {
  static constexpr int64_t kWideSlice = 32;

  bool lie_in_one_slice;
  int64_t longest, rows, count;
  int64_t lead;  // the first columns begin so far into their run

  // `most` is a power of two.
  static Runs of(const Problem& problem, int64_t most) {
    const Dim& columns = problem.dims[0];
    const int64_t width = int64_t{1} << columns.shift;
    Runs runs{width >= kWideSlice, width >= kWideSlice ? smaller(width, most) : most, 1, 0, 0};
    for (int d = 1; d < problem.ndim; ++d) {
      runs.rows *= problem.dims[d].size;
    }
    runs.lead = columns.origin % runs.longest;
    runs.count = runs.rows * divide_up(runs.lead + columns.size, runs.longest);
    return runs;
  }

  TORCHCLOSE_INLINE Run locate(const Problem& problem, int64_t number) const {
    const int64_t first = number / rows * longest - lead;
    Run run{{}, larger<int64_t>(first, 0), 0, number % rows};
    run.length = smaller(first + longest, problem.dims[0].size) - run.column;
    advance(run.start, problem.dims[0], run.column);
    visit_row(problem, run.row,
              [&](int d, int64_t position) { advance(run.start, problem.dims[d], position); });
    return run;
  }
};

}  // namespace torchclose::accuracy
