// The instruction set that the operators use. Exported for the binding module.
#pragma once

#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace torchclose::cpu {

std::string instruction_set_name();

std::vector<std::string> instruction_set_names();

// For tests and benchmarks. Throws std::invalid_argument if this processor lacks the set.
void force_instruction_set(const std::string& name);

}  // namespace torchclose::cpu
#pragma GCC visibility pop
