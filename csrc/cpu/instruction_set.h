// The choice of vector code at run time.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/accuracy_kernels.h"
#include "cpu/kernels.h"
#include "cpu/profile_kernels.h"

namespace torchclose::cpu {

struct InstructionSet {
  std::string_view name;
  Kernels (*kernels_for)(DType a, DType b);
  ProfileKernels (*profile_kernels_for)(const ProfileProblem& problem) = nullptr;
  AccuracyKernels (*accuracy_kernels_for)(const accuracy::Problem& problem) = nullptr;
};

// The sets that this processor runs, from the portable one to the widest.
const std::vector<InstructionSet>& supported_instruction_sets();

// The set that goes with PyTorch's name for its own choice, as far as this processor allows.
const InstructionSet& instruction_set_for(std::string_view capability);

}  // namespace torchclose::cpu
