// Joins the CUDA folds to PyTorch: its dispatcher, its current stream and its allocator.
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "cuda/folds.h"
#include "cuda/profile.h"
#include "prepare.h"
#include "prepare_profile.h"

namespace torchclose::cuda {
namespace {

// Keeps the call's device current while it lives.
class Scope {
 public:
  Scope(at::Device device, int blocks_per_multiprocessor) : guard_(device) {
    const c10::DeviceIndex index = guard_.current_device().index();
    int multiprocessors = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
    gpu = {c10::cuda::getCurrentCUDAStream(index).stream(),
           multiprocessors * blocks_per_multiprocessor};
  }

  Gpu gpu{};

 private:
  c10::cuda::CUDAGuard guard_;
};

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

}  // namespace

TORCH_LIBRARY_IMPL(torchclose, CUDA, library) {
  library.impl("allclose", kernel<allclose>);
  library.impl("isclose", kernel<isclose>);
  library.impl("compare", kernel<compare>);
  library.impl("_record", kernel<record>);
  library.impl("_profile", profile_kernel<fill_profile>);
}

}  // namespace torchclose::cuda
