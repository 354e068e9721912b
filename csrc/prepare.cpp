#include "prepare.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

namespace torchclose {
namespace {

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

// -0 would make the ratios to a bound negative. This and the check below use no arithmetic, in
// which torch.set_flush_denormal would turn a subnormal tolerance into zero.
double unsigned_zero(double value) { return to_bits(value) == to_bits(-0.0) ? 0 : value; }

void check_tolerance(double value, const char* name) {
  TORCH_CHECK(!std::signbit(value) && !std::isnan(value), "torchclose: expected `", name,
              "` to be zero or more, but got ", value);
}

const at::Tensor* given(const OptionalTensor& tensor) {
  return tensor.has_value() && tensor->defined() ? &*tensor : nullptr;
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

struct Strided {
  const at::Tensor* tensor;  // null if not given
  int64_t Offsets::*stride;
};

// The earlier tensors decide the order of the walk where layouts conflict.
void find_dims(c10::ArrayRef<Strided> tensors, Problem& problem) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).check_all_same_device(false).set_check_mem_overlap(false);
  c10::SmallVector<int64_t Offsets::*, 5> strides;
  for (const auto& [tensor, stride] : tensors) {
    if (tensor != nullptr) {
      config.add_const_input(*tensor);
      strides.push_back(stride);
    }
  }
  const at::TensorIterator iterator = config.build();
  if (iterator.numel() <= 1) {
    problem.dims[0] = {iterator.numel(), {1, 1, 1}};
    return;
  }
  problem.ndim = 0;
  for (int d = 0; d < iterator.ndim(); ++d) {
    if (iterator.shape()[d] > 1) {
      Dim& dim = problem.dims[problem.ndim++] = {iterator.shape()[d], {}};
      for (int i = 0; i < iterator.ntensors(); ++i) {
        dim.stride.*strides[i] = iterator.strides(i)[d] / iterator.element_size(i);
      }
    }
  }
}

// Drops the dimensions along which every input is expanded. The first position on each stays.
void leave_out_repeats(Problem& problem) {
  int kept = 0;
  for (int d = 0; d < problem.ndim; ++d) {
    const auto [size, stride] = problem.dims[d];
    if (size > 1 && (stride.a | stride.b | stride.mask | stride.atol) == 0) {
      problem.repeats *= size;
    } else {
      problem.dims[kept++] = {size, stride};
    }
  }
  if (kept == 0) {
    problem.dims[kept++].size = 1;
  }
  problem.ndim = kept;
}

}  // namespace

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

Call::Call(const at::Tensor& a, const at::Tensor& b, double rtol, double atol, bool equal_nan,
           bool symmetric, const OptionalTensor& mask, const OptionalTensor& atol_tensor)
    : a_(a),
      b_(b),
      mask_(given(mask)),
      atol_(given(atol_tensor)),
      tolerance_{unsigned_zero(rtol), unsigned_zero(atol), equal_nan, symmetric},
      device_(common_device(a, b)) {
  check_tolerance(tolerance_.rtol, "rtol");
  check_tolerance(tolerance_.atol, "atol");
  check_operand(a, "a");
  check_operand(b, "b");
  shape_ = broadcast_shape(a.sym_sizes(), b.sym_sizes());
  if (mask_ != nullptr) {
    TORCH_CHECK(mask_->scalar_type() == at::kBool,
                "torchclose: expected `mask` to have the dtype bool, but got ",
                mask_->scalar_type());
    check_beside_operands(*mask_, "mask");
  }
  if (atol_ != nullptr) {
    TORCH_CHECK(atol_->is_floating_point(),
                "torchclose: expected `atol_tensor` to have a real floating-point dtype, but got ",
                atol_->scalar_type());
    check_beside_operands(*atol_, "atol_tensor");
  }
}

// It may not enlarge the shape: a column beside a vector would compare every pair many times over.
void Call::check_beside_operands(const at::Tensor& tensor, const char* name) const {
  check_operand(tensor, name);
  TORCH_CHECK(tensor.device() == device_ || is_cpu_scalar(tensor), "torchclose: expected `", name,
              "` on the operands' device ", device_, ", but got ", tensor.device());
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  c10::SymBool fits = sizes.size() <= shape_.size();
  for (size_t d = 1; d <= std::min(sizes.size(), shape_.size()); ++d) {
    const c10::SymInt& size = sizes[sizes.size() - d];
    if (!TORCH_GUARD_OR_FALSE(size.sym_eq(1))) {
      fits = fits & size.sym_eq(shape_[shape_.size() - d]);
    }
  }
  TORCH_SYM_CHECK(fits, "torchclose: expected `", name, "` to broadcast to the operands' shape ",
                  c10::SymIntArrayRef(shape_), ", but got ", sizes);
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

Problem Call::problem_for_verdict() const {
  Problem result = problem(nullptr, false);
  leave_out_repeats(result);
  return result;
}

Problem Call::problem_for_mask(const at::Tensor& mask) const { return problem(&mask, true); }

Problem Call::problem_for_record() const {
  if (is_one_run()) {
    return problem(nullptr, false);
  }
  const at::Tensor positions = strides_only(c10::asIntArrayRefUnchecked(shape_));
  return problem(&positions, false);
}

Problem Call::problem_for_statistics() const {
  Problem result = problem_for_record();
  leave_out_repeats(result);
  return result;
}

// Then no iterator is needed, and building one would take longer than comparing a small pair.
bool Call::is_one_run() const {
  return a_.sizes() == b_.sizes() && a_.is_contiguous() && b_.is_contiguous() && mask_ == nullptr &&
         atol_ == nullptr;
}

Problem Call::problem(const at::Tensor* out, bool out_leads) const {
  Problem problem;
  problem.a = as_operand(a_, "a", device_);
  problem.b = as_operand(b_, "b", device_);
  if (mask_ != nullptr) {
    problem.mask = as_operand(*mask_, "mask", device_);
  }
  if (atol_ != nullptr) {
    problem.atol = as_operand(*atol_, "atol_tensor", device_);
  }
  problem.tolerance = tolerance_;
  problem.ndim = 1;
  if (is_one_run()) {
    problem.dims[0] = {a_.numel(), {1, 1, 1}};
  } else {
    find_dims({{out_leads ? out : nullptr, &Offsets::out},
               {&a_, &Offsets::a},
               {&b_, &Offsets::b},
               {out_leads ? nullptr : out, &Offsets::out},
               {mask_, &Offsets::mask},
               {atol_, &Offsets::atol}},
              problem);
  }
  for (int d = 0; d < problem.ndim; ++d) {
    Offsets& stride = problem.dims[d].stride;
    stride = {problem.a.is_host_scalar ? 0 : stride.a, problem.b.is_host_scalar ? 0 : stride.b,
              stride.out, problem.mask.is_host_scalar ? 0 : stride.mask,
              problem.atol.is_host_scalar ? 0 : stride.atol};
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
  SummaryTarget target = summary_target(statistics, problem.numel(),
                                        is_integer(problem.a.dtype) && is_integer(problem.b.dtype));
  target.repeats = problem.repeats;
  return target;
}

}  // namespace torchclose
