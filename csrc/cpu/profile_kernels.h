// The boundary between the profile's walk and its vector code.
#pragma once

#include <array>

#include "core/profile.h"
#include "cpu/kernels.h"

namespace torchclose::cpu {

// Short enough that a run's terms stay in the first-level cache.
inline constexpr int64_t kMaxRun = 256;

// Adjacent pairs along one dimension. Inputs that are absent are null.
struct Run {
  const void* a;  // these two in the arithmetic type
  const void* b;
  const Bool* mask;
  const double* atol;
  const double* factor;
  const double* offset;
  int64_t count;
  int64_t first_index, index_stride;
};

// Only the terms in `present` are written; the others are zero for every pair.
struct RunTerms {
  uint32_t present;
  double totals[kTerms];
  alignas(64) char each[kTerms][kMaxRun * sizeof(double)];  // in the arithmetic's real type
};

struct ProfileKernels {
  Kernels::Widen widen[kInputs];  // null where an input has its type already
  void (*assess)(const Run& run, const ProfileProblem& problem, RunTerms& terms,
                 const ProfileTarget& target);
  // Pools a run into the runs above it, pair by pair.
  void (*stack)(const RunTerms& terms, int64_t count, RunTerms& pile);
  // Pools a term of the pairs from `begin` on: into one cell, or each into the next.
  void (*pool)(const RunTerms& terms, Term term, int64_t begin, int64_t count, double& cell);
  void (*pool_each)(const RunTerms& terms, Term term, int64_t count, double* cells);
};

namespace portable {
ProfileKernels profile_kernels_for(const ProfileProblem& problem);
}
namespace neon {
ProfileKernels profile_kernels_for(const ProfileProblem& problem);
}
namespace avx2 {
ProfileKernels profile_kernels_for(const ProfileProblem& problem);
}
namespace avx512 {
ProfileKernels profile_kernels_for(const ProfileProblem& problem);
}

}  // namespace torchclose::cpu
