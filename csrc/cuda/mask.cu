#include "cuda/plan.cuh"
#include "cuda/verdicts.cuh"

namespace torchclose::cuda {

void write_mask(const Problem& problem, const Gpu& gpu, bool* mask) {
  if (problem.numel() > 0) {
    for_each_launch<MaskFold>(problem, gpu, [&](Launch /*shape*/, const auto& start) {
      start({ScreenTolerance::of(problem.tolerance), mask});
    });
  }
}

}  // namespace torchclose::cuda
