// Joins the CUDA folds to PyTorch: its dispatcher, its current stream and its allocator.
// It includes no CUDA header, so one adapter serves every build of a torch version.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <limits>

#include "cuda/folds.h"
#include "cuda/profile.h"
#include "cuda/runtime.h"
#include "prepare.h"
#include "prepare_accuracy.h"
#include "prepare_profile.h"

namespace torchclose::cuda {
namespace {

// Keeps the call's device current while it lives.
class Scope {
 public:
  Scope(at::Device device, int blocks_per_multiprocessor) : guard_(device) {
    const at::Device current = guard_.current_device();
    gpu = {c10::impl::VirtualGuardImpl(at::kCUDA).getStream(current).native_handle(),
           use_device(current.index()) * blocks_per_multiprocessor};
  }

  Gpu gpu{};

 private:
  c10::DeviceGuard guard_;
};

std::string why_on_host(at::Device device) {
  // ROCm's torch calls its devices cuda.
  if (at::detail::getCUDAHooks().hasROCM()) {
    return "this torch is built for ROCm";
  }
  const c10::DeviceGuard guard(device);
  return why_no_kernel(larger<int>(guard.current_device().index(), 0));
}

bool has_kernel(at::Device device) {
  enum class Answer : char { kNotAsked, kYes, kNo };
  static std::array<std::atomic<Answer>, std::numeric_limits<uint8_t>::max() + 1> answers;
  std::atomic<Answer>& answer = answers[static_cast<uint8_t>(device.index())];
  if (answer == Answer::kNotAsked) {
    answer = why_on_host(device).empty() ? Answer::kYes : Answer::kNo;
  }
  return answer == Answer::kYes;
}

// The operators of torchclose/_torch/host.py.
constexpr char kAllcloseOnHost[] = "torchclose::_allclose_on_host";
constexpr char kIscloseOnHost[] = "torchclose::_isclose_on_host";
constexpr char kCompareOnHost[] = "torchclose::_compare_on_host";

// Like `kernel`, but hands a card that the kernels cannot run on to the operator named `on_host`.
template <auto function, const char* on_host>
auto kernel_or(const at::Tensor& a, const at::Tensor& b, double rtol, double atol, bool equal_nan,
               bool symmetric, const OptionalTensor& mask, const OptionalTensor& atol_tensor) {
  const Call call(a, b, rtol, atol, equal_nan, symmetric, mask, atol_tensor);
  if (has_kernel(call.device())) {
    return function(call);
  }
  const auto fallback = c10::Dispatcher::singleton().findSchema({on_host, ""});
  TORCH_CHECK(fallback, "torchclose has no kernel for ", call.device(), ": ",
              why_on_host(call.device()), ". Outside of Python, move the tensors to the CPU");
  return fallback->typed<decltype(kernel<function>)>().call(a, b, rtol, atol, equal_nan, symmetric,
                                                            mask, atol_tensor);
}

at::Tensor allclose(const Call& call) {
  const Scope scope(call.device(), kVerdictBlocksPerMultiprocessor);
  at::Tensor verdict = call.empty_verdict();
  all_close(call.problem_for_verdict(), scope.gpu, verdict.mutable_data_ptr<bool>());
  return verdict;
}

at::Tensor isclose(const Call& call) {
  const Scope scope(call.device(), kVerdictBlocksPerMultiprocessor);
  at::Tensor mask = call.empty_mask();
  write_mask(call.problem_for_mask(mask), scope.gpu, mask.mutable_data_ptr<bool>());
  return mask;
}

// Returns the scratch. It is this call's own, and the allocator reuses it in stream order.
at::Tensor fill_statistics(const Call& call, const Problem& problem, const Statistics& statistics) {
  const Scope scope(call.device(), kRecordBlocksPerMultiprocessor);
  at::Tensor scratch = empty_records(1 + scope.gpu.max_blocks, call.device());
  make_record(problem, scope.gpu, static_cast<Record*>(scratch.mutable_data_ptr()),
              summary_target(statistics, problem));
  return scratch;
}

Statistics compare(const Call& call) {
  Statistics statistics = call.empty_statistics();
  fill_statistics(call, call.problem_for_statistics(), statistics);
  return statistics;
}

at::Tensor record(const Call& call) {
  return fill_statistics(call, call.problem_for_record(), call.empty_statistics()).narrow(0, 0, 1);
}

void fill_profile(const ProfileProblem& problem, at::Device device, ProfileTarget target) {
  const Scope scope(device, kProfileBlocksPerMultiprocessor);
  const at::Tensor scratch =
      at::empty({scope.gpu.max_blocks, sizeof(Notable)}, at::dtype(at::kByte).device(device));
  make_profile(problem, scope.gpu, static_cast<Notable*>(scratch.mutable_data_ptr()), target);
}

void fill_cells(const accuracy::Problem& problem, at::Device device, accuracy::Totals* cells) {
  const Scope scope(device, kAccuracyBlocksPerMultiprocessor);
  measure_accuracy(problem, scope.gpu, cells);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchclose, library) {
  // Private: why the kernels cannot run on a CUDA device, or "" if they can.
  library.def("_why_on_host(Device device) -> str", why_on_host);
}

TORCH_LIBRARY_IMPL(torchclose, CUDA, library) {
  library.impl("allclose", kernel_or<allclose, kAllcloseOnHost>);
  library.impl("isclose", kernel_or<isclose, kIscloseOnHost>);
  library.impl("compare", kernel_or<compare, kCompareOnHost>);
  library.impl("_record", kernel<record>);
  library.impl("_profile", profile_kernel<fill_profile>);
  library.impl("_accuracy", accuracy_kernel<fill_cells>);
}

}  // namespace torchclose::cuda
