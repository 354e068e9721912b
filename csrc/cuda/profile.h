// The profile on a GPU, free of PyTorch. It only enqueues work on the stream.
#pragma once

#include "core/profile.h"
#include "cuda/folds.h"

namespace torchclose::cuda {

// `scratch` has room for a Notable for each of gpu.max_blocks blocks. No input is on the host.
void make_profile(const ProfileProblem& problem, const Gpu& gpu, Notable* scratch,
                  ProfileTarget target);

}  // namespace torchclose::cuda
