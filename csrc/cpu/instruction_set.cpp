#include "cpu/instruction_set.h"

namespace torchclose::cpu {

const std::vector<InstructionSet>& supported_instruction_sets() {
  static const std::vector<InstructionSet> supported = [] {
    std::vector<InstructionSet> sets{{"portable", portable::kernels_for,
                                      portable::profile_kernels_for,
                                      portable::accuracy_kernels_for}};
#ifdef __x86_64__
    // Every processor with AVX2 and FMA also has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      sets.push_back(
          {"avx2", avx2::kernels_for, avx2::profile_kernels_for, avx2::accuracy_kernels_for});
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
        sets.push_back({"avx512", avx512::kernels_for, avx512::profile_kernels_for,
                        avx512::accuracy_kernels_for});
      }
    }
#elif defined(__aarch64__)
    sets.push_back(
        {"neon", neon::kernels_for, neon::profile_kernels_for, neon::accuracy_kernels_for});
#endif
    return sets;
  }();
  return supported;
}

const InstructionSet& instruction_set_for([[maybe_unused]] std::string_view capability) {
  const std::vector<InstructionSet>& sets = supported_instruction_sets();
#ifdef __aarch64__
  // Even PyTorch's default kernels use NEON.
  return sets.back();
#else
  const size_t wanted = capability == "AVX512" ? 2 : (capability == "AVX2" ? 1 : 0);
  return sets[smaller(wanted, sets.size() - 1)];
#endif
}

}  // namespace torchclose::cpu
