// What every backend shares before its kernel runs: the checks, the outputs, and the problem.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "core/problem.h"
#include "core/summary.h"

namespace torchclose {

using OptionalTensor = std::optional<at::Tensor>;
using Statistics = std::tuple<at::Tensor, at::Tensor>;

// One call's arguments, checked. All but the problem_* functions work on symbolic shapes.
class Call {
 public:
  Call(const at::Tensor& a, const at::Tensor& b, double rtol, double atol, bool equal_nan,
       bool symmetric, const OptionalTensor& mask, const OptionalTensor& atol_tensor);

  at::Device device() const { return device_; }

  at::Tensor empty_verdict() const;
  // Laid out like an operand if one is dense and has the full shape.
  at::Tensor empty_mask() const;
  Statistics empty_statistics() const;

  Problem problem_for_verdict() const;
  Problem problem_for_mask(const at::Tensor& mask) const;
  Problem problem_for_record() const;
  // The same with its `repeats` left out, which summarize() makes up for.
  Problem problem_for_statistics() const;

 private:
  void check_beside_operands(const at::Tensor& tensor, const char* name) const;
  bool is_one_run() const;
  Problem problem(const at::Tensor* out, bool out_leads) const;

  const at::Tensor& a_;
  const at::Tensor& b_;
  const at::Tensor* mask_;  // these two are null if not given
  const at::Tensor* atol_;
  Tolerance tolerance_;
  at::Device device_;
  at::SymDimVector shape_;
};

// Refuses a dtype that the kernels do not read.
DType checked_dtype(const at::Tensor& tensor, const char* name);

Statistics empty_statistics(at::Device device);

// Room for `count` records, one to a row.
at::Tensor empty_records(int64_t count, at::Device device);

SummaryTarget summary_target(const Statistics& statistics, int64_t numel, bool both_integers);
SummaryTarget summary_target(const Statistics& statistics, const Problem& problem);

// Gives `function(const Call&)` the signature that the schemas share.
template <auto function>
auto kernel(const at::Tensor& a, const at::Tensor& b, double rtol, double atol, bool equal_nan,
            bool symmetric, const OptionalTensor& mask, const OptionalTensor& atol_tensor) {
  return function(Call(a, b, rtol, atol, equal_nan, symmetric, mask, atol_tensor));
}

}  // namespace torchclose
