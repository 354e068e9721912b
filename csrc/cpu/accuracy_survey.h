// The arithmetic on each of a tensor's cells, for which Python is too slow. The caller gives every
// number as a list of `rules`, and torchclose/_core/judge has their values and reasons.
#pragma once

#include <span>
#include <vector>

#include "core/accuracy.h"
#include "cpu/accuracy_layout.h"

namespace torchclose::accuracy {

using Cells = std::span<const Totals>;
using Numbers = std::span<const double>;

// Each function throws std::invalid_argument if it gets too many rules or too few.

// The median size and the evened error, and then the fields of four Findings: the worst mean, the
// worst maximum, the worst median slice and the worst band.
std::vector<double> survey(Cells cells, const Layout& layout, Numbers rules);

// For Task::kUnits. The fields of a Slice for each dimension that has one with enough elements.
std::vector<double> worst_slices(Cells cells, const Layout& layout, Numbers rules);

// What fills.py finds on other devices.
FillSizes sizes_of_fill(Cells sample, Numbers rules);

}  // namespace torchclose::accuracy
