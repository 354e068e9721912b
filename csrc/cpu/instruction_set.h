// The choice of vector code at run time.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/kernels.h"

namespace torchclose::cpu {

struct InstructionSet {
  std::string_view name;
  Kernels (*kernels_for)(DType a, DType b);
};

// The sets that this processor runs, from the portable one to the widest.
const std::vector<InstructionSet>& supported_instruction_sets();

}  // namespace torchclose::cpu
