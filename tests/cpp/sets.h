// The instruction sets that this processor runs, and AVX-512's width on any.
#pragma once

#include <gtest/gtest.h>

#include "cpu/instruction_set.h"

namespace torchclose::cpu {
namespace wide {
Kernels kernels_for(DType a, DType b);
AccuracyKernels accuracy_kernels_for(const accuracy::Problem& problem);
}  // namespace wide

inline std::vector<InstructionSet> sets_under_test() {
  std::vector<InstructionSet> sets = supported_instruction_sets();
  sets.push_back({"wide", wide::kernels_for, nullptr, wide::accuracy_kernels_for});
  return sets;
}

inline std::string set_name(const testing::TestParamInfo<InstructionSet>& test) {
  return std::string(test.param.name);
}

}  // namespace torchclose::cpu
