#include "cuda/plan.cuh"
#include "cuda/verdicts.cuh"

namespace torchclose::cuda {
namespace {

// Cheaper than a one-byte memset.
__global__ void set_true(bool* result) { *result = true; }

}  // namespace

void all_close(const Problem& problem, const Gpu& gpu, bool* result) {
  if (problem.numel() == 0) {
    return launch(set_true, 1, 1, gpu.stream, result);
  }
  for_each_launch<AllCloseFold>(problem, gpu, [&](Launch shape, const auto& start) {
    const bool is_alone = shape.is_only && shape.blocks == 1;
    if (shape.is_first && !is_alone) {
      launch(set_true, 1, 1, gpu.stream, result);
    }
    start({ScreenTolerance::of(problem.tolerance), result, is_alone});
  });
}

}  // namespace torchclose::cuda
