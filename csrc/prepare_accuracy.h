// Turns the arguments of the private operator _accuracy into an accuracy::Problem and its cells.
#pragma once

#include "core/accuracy.h"
#include "prepare.h"

namespace torchclose {

// In the order of accuracy::Input. The last may be null.
using AccuracyInputs = std::array<const at::Tensor*, accuracy::kInputs>;
// Not called for empty inputs.
using FillCells = void (*)(const accuracy::Problem& problem, at::Device device,
                           accuracy::Totals* cells);

// The inputs lie on one device and broadcast to one shape. They are the part of a tensor of `shape`
// that begins at `origin`, or all of it if `origin` is empty. The result has a row for each cell.
at::Tensor accuracy_cells(FillCells fill, const AccuracyInputs& inputs, bool equal_nan, double eps,
                          at::IntArrayRef shape, at::IntArrayRef origin);

template <FillCells fill>
at::Tensor accuracy_kernel(const at::Tensor& actual, const at::Tensor& expected,
                           const at::Tensor& baseline, const OptionalTensor& mask, bool equal_nan,
                           double eps, at::IntArrayRef shape, at::IntArrayRef origin) {
  return accuracy_cells(fill, {&actual, &expected, &baseline, mask ? &*mask : nullptr}, equal_nan,
                        eps, shape, origin);
}

}  // namespace torchclose
