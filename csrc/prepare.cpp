#include "prepare.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

namespace torchclose {
namespace {

DType checked_dtype(const at::Tensor& tensor, const char* name) {
  switch (tensor.scalar_type()) {
#define TORCHCLOSE_CASE(dtype, type) \
  case at::ScalarType::dtype:        \
    return DType::dtype;
    TORCHCLOSE_DTYPES(TORCHCLOSE_CASE)
#undef TORCHCLOSE_CASE
    default:
      TORCH_CHECK(false, "torchclose: expected `", name,
                  "` to have a bool, integer, floating-point or complex dtype, but got ",
                  tensor.scalar_type(), tensor.is_quantized() ? "; dequantize it first" : "");
  }
}

void check_operand(const at::Tensor& tensor, const char* name) {
  TORCH_CHECK(!tensor.is_nested(), "torchclose: expected `", name,
              "` to have the strided layout, but got a nested tensor");
  TORCH_CHECK(tensor.layout() == at::kStrided, "torchclose: expected `", name,
              "` to have the strided layout, but got ", tensor.layout());
  const DType dtype = checked_dtype(tensor, name);
  TORCH_CHECK(
      !tensor.is_neg() || element_size(dtype) > 1 || dtype == DType::Byte || dtype == DType::Char,
      "torchclose: `", name, "` is a negative view of ", tensor.scalar_type(),
      ", which cannot be negated");
}

void check_tolerance(double value, const char* name) {
  TORCH_CHECK(value >= 0, "torchclose: expected `", name, "` to be zero or more, but got ", value);
}

bool is_cpu_scalar(const at::Tensor& tensor) { return tensor.dim() == 0 && tensor.is_cpu(); }

at::Device common_device(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.device() == b.device() || is_cpu_scalar(a) || is_cpu_scalar(b),
              "torchclose: expected `a` and `b` on one device, but got ", a.device(), " and ",
              b.device());
  return is_cpu_scalar(a) ? b.device() : a.device();
}

// Sizes that depend on data count as different from 1, and are checked when they are known.
at::SymDimVector broadcast_shape(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  const bool a_is_longer = a.size() >= b.size();
  at::SymDimVector shape(a_is_longer ? a : b);
  const c10::SymIntArrayRef other = a_is_longer ? b : a;
  for (size_t d = 0; d < other.size(); ++d) {
    c10::SymInt& size = shape[shape.size() - other.size() + d];
    if (TORCH_GUARD_OR_FALSE(size.sym_eq(1))) {
      size = other[d];
    } else if (!TORCH_GUARD_OR_FALSE(other[d].sym_eq(1))) {
      TORCH_SYM_CHECK(size.sym_eq(other[d]),
                      "torchclose: expected the shapes of `a` and `b` to broadcast, but got ", a,
                      " and ", b);
    }
  }
  return shape;
}

bool has_shape(const at::Tensor& tensor, c10::SymIntArrayRef shape) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  return std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(),
                    [](const auto& x, const auto& y) { return TORCH_GUARD_OR_FALSE(x.sym_eq(y)); });
}

// The dispatcher's share of a small call is worth avoiding on the CPU.
at::Tensor empty(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  return device.is_cpu() ? at::Tensor(at::detail::empty_cpu(shape, dtype))
                         : at::empty(shape, at::dtype(dtype).device(device));
}

Operand as_operand(const at::Tensor& tensor, const char* name, at::Device device) {
  // A ZeroTensor has no memory; it is read as a scalar from here.
  static constexpr Complex kZero{};
  if (tensor._is_zerotensor()) {
    return {&kZero, checked_dtype(tensor, name), false, false, true};
  }
  return {tensor.const_data_ptr(), checked_dtype(tensor, name), tensor.is_conj(), tensor.is_neg(),
          tensor.device() != device};
}

// A tensor of bytes that lends TensorIterator its strides, and is never read.
at::Tensor strides_only(at::IntArrayRef shape) {
  static char nothing = 0;
  return at::from_blob(&nothing, shape, at::kByte);
}

// The operands are those that Call::problem adds: `out_at` and `a_at` say where.
void copy_dims(const at::TensorIterator& iterator, int out_at, int a_at, Problem& problem) {
  problem.ndim = 0;
  for (int d = 0; d < iterator.ndim(); ++d) {
    const auto stride = [&](int operand) {
      return iterator.strides(operand)[d] / iterator.element_size(operand);
    };
    if (iterator.shape()[d] > 1) {
      problem.dims[problem.ndim++] = {
          iterator.shape()[d], {stride(a_at), stride(a_at + 1), out_at < 0 ? 0 : stride(out_at)}};
    }
  }
}

}  // namespace

Call::Call(const at::Tensor& a, const at::Tensor& b, double rtol, double atol, bool equal_nan,
           bool symmetric)
    // Adding 0 turns -0 into 0, which would otherwise make the ratios to a bound negative.
    : a_(a),
      b_(b),
      tolerance_{rtol + 0.0, atol + 0.0, equal_nan, symmetric},
      device_(common_device(a, b)) {
  check_tolerance(rtol, "rtol");
  check_tolerance(atol, "atol");
  check_operand(a, "a");
  check_operand(b, "b");
  shape_ = broadcast_shape(a.sym_sizes(), b.sym_sizes());
}

at::Tensor Call::empty_verdict() const { return empty({}, at::kBool, device_); }

at::Tensor Call::empty_mask() const {
  const at::TensorOptions options = at::dtype(at::kBool).device(device_);
  for (const at::Tensor* operand : {&a_, &b_}) {
    if (has_shape(*operand, shape_) && operand->is_non_overlapping_and_dense()) {
      return at::empty_strided_symint(shape_, operand->sym_strides(), options);
    }
  }
  return at::empty_symint(shape_, options);
}

Statistics Call::empty_statistics() const { return torchclose::empty_statistics(device_); }

Problem Call::problem_for_verdict() const { return problem(nullptr, false); }

Problem Call::problem_for_mask(const at::Tensor& mask) const { return problem(&mask, true); }

Problem Call::problem_for_record() const {
  const at::Tensor positions = strides_only(c10::asIntArrayRefUnchecked(shape_));
  return problem(&positions, false);
}

Problem Call::problem(const at::Tensor* out, bool out_leads) const {
  Problem problem;
  problem.a = as_operand(a_, "a", device_);
  problem.b = as_operand(b_, "b", device_);
  problem.tolerance = tolerance_;
  problem.ndim = 1;
  // Building an iterator would take longer than comparing a small pair.
  if (a_.sizes() == b_.sizes() && a_.is_contiguous() && b_.is_contiguous()) {
    problem.dims[0] = {a_.numel(), {1, 1, 1}};
  } else {
    // The first operand decides the order of the walk where layouts conflict.
    at::TensorIteratorConfig config;
    config.check_all_same_dtype(false).check_all_same_device(false).set_check_mem_overlap(false);
    if (out != nullptr && out_leads) {
      config.add_const_input(*out);
    }
    config.add_const_input(a_).add_const_input(b_);
    if (out != nullptr && !out_leads) {
      config.add_const_input(*out);
    }
    const at::TensorIterator iterator = config.build();
    if (iterator.numel() <= 1) {
      problem.dims[0] = {iterator.numel(), {1, 1, 1}};
    } else {
      copy_dims(iterator, out == nullptr ? -1 : (out_leads ? 0 : 2), out_leads ? 1 : 0, problem);
    }
  }
  for (int d = 0; d < problem.ndim; ++d) {
    Offsets& stride = problem.dims[d].stride;
    stride = {problem.a.is_host_scalar ? 0 : stride.a, problem.b.is_host_scalar ? 0 : stride.b,
              stride.out};
  }
  return problem;
}

Statistics empty_statistics(at::Device device) {
  return {empty({sizeof(Counts) / sizeof(int64_t)}, at::kLong, device),
          empty({sizeof(Figures) / sizeof(double)}, at::kDouble, device)};
}

at::Tensor empty_records(int64_t count, at::Device device) {
  return empty({count, sizeof(Record) / sizeof(int64_t)}, at::kLong, device);
}

SummaryTarget summary_target(const Statistics& statistics, int64_t numel, bool both_integers) {
  return {static_cast<Counts*>(std::get<0>(statistics).mutable_data_ptr()),
          static_cast<Figures*>(std::get<1>(statistics).mutable_data_ptr()), numel, both_integers};
}

SummaryTarget summary_target(const Statistics& statistics, const Problem& problem) {
  return summary_target(statistics, problem.numel(),
                        is_integer(problem.a.dtype) && is_integer(problem.b.dtype));
}

}  // namespace torchclose
