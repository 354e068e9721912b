// Draws conclusions from the cells of core/accuracy.h, on the host, whichever device filled them.
// torchclose/_core/accuracy.py says what each field means, and docs/tolerances.md gives the rule.
#pragma once

#include "cpu/accuracy_layout.h"

namespace torchclose::accuracy {

// Never NaN, so that it can be sorted. An error that has overflowed stays infinite.
inline double quotient(double x, double y) { return x == 0 || x == kInfinity<double> ? x : x / y; }

struct Finding {
  double error, baseline, unit;
  double dim = -1, start = 0, stop = 0;

  double ratio() const { return quotient(error, unit); }
};

struct Conclusions {
  double selected, nonfinite, baseline_nonfinite, largest_size, typical_size, evened, fills;
  Finding largest, l2, slice, slice_largest, median_slice, band;
};

struct Setting {
  double eps, tiny;  // of the result; 0 for integers
  bool has_baseline;
};

Conclusions judge(const Totals* cells, const Layout& layout, const Setting& setting);

}  // namespace torchclose::accuracy
