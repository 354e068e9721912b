// The folds on the CPU, free of PyTorch.
#pragma once

#include <functional>

#include "core/problem.h"
#include "cpu/instruction_set.h"

namespace torchclose::cpu {

struct Machine {
  InstructionSet instruction_set;
  // Runs `work` on up to `wanted` threads at once, and waits for them.
  void (*run_on_threads)(int64_t wanted, const std::function<void()>& work);
};

bool all_close(const Problem& problem, const Machine& machine);

void write_mask(const Problem& problem, const Machine& machine, bool* mask);

// The same bits for any number of threads.
Record make_record(const Problem& problem, const Machine& machine);

// The same bits for any number of threads.
void make_profile(const ProfileProblem& problem, const Machine& machine, ProfileTarget target);

// Adds to cells that the caller has zeroed. The threads add in any order, so a sum's last bit may
// vary.
void measure_accuracy(const accuracy::Problem& problem, const Machine& machine,
                      accuracy::Totals* cells);

}  // namespace torchclose::cpu
