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

// The fields of accuracy::Problem that have these names.
struct AccuracyOptions {
  const OptionalTensor& fill;  // the three numbers of accuracy::FillSizes
  const std::string& task;     // "errors", "sample" or "units"
  bool equal_nan;
  double nearness;
};

// The inputs lie on one device, or are 0-d tensors on the host, and broadcast to one shape. They
// are the part of a tensor of `shape` that begins at `origin`, or all of it if `origin` is empty.
// The result has a row for each cell.
at::Tensor accuracy_cells(FillCells fill_cells, const AccuracyInputs& inputs,
                          const AccuracyOptions& options, at::IntArrayRef shape,
                          at::IntArrayRef origin);

template <FillCells fill_cells>
at::Tensor accuracy_kernel(const at::Tensor& actual, const at::Tensor& expected,
                           const at::Tensor& baseline, const OptionalTensor& mask,
                           const OptionalTensor& fill, const std::string& task, bool equal_nan,
                           double nearness, at::IntArrayRef shape, at::IntArrayRef origin) {
  return accuracy_cells(fill_cells, {&actual, &expected, &baseline, mask ? &*mask : nullptr},
                        {fill, task, equal_nan, nearness}, shape, origin);
}

}  // namespace torchclose
