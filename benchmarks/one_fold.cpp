// Runs one fold on one thread, for instruction_counts.py to trace.
//
//   one_fold INSTRUCTION_SET OPERATOR DTYPE PAIRS < operands
//
// The input is the bytes of one operand and then of the other. All of it is read, whatever PAIRS
// is, so that two runs differ only in the fold. The exit status tells whether any pair is not
// close.
#include <cstdio>
#include <cstdlib>
#include <map>

#include "cpu/folds.h"

namespace {

using namespace torchclose;
using namespace torchclose::cpu;

constexpr int kUsageError = 2;
constexpr size_t kMaxBytes = 1 << 20;
constexpr Tolerance kTolerance{0.02, 1e-5, false, false};

alignas(64) char operands[kMaxBytes];
alignas(64) bool verdicts[kMaxBytes];

int run(std::string_view name, const Problem& problem, const Machine& machine) {
  if (name == "allclose") {
    return all_close(problem, machine) ? 0 : 1;
  }
  if (name == "isclose") {
    write_mask(problem, machine, verdicts);
    return verdicts[0] ? 0 : 1;
  }
  if (name == "compare") {
    return make_record(problem, machine).mismatches == 0 ? 0 : 1;
  }
  return kUsageError;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) {
    return kUsageError;
  }
  const std::map<std::string_view, DType> dtypes{
      {"float32", DType::Float}, {"bfloat16", DType::BFloat16}, {"float16", DType::Half}};
  const DType dtype = dtypes.at(argv[3]);
  const size_t bytes = std::fread(operands, 1, kMaxBytes, stdin);
  const Problem problem{.a = {operands, dtype},
                        .b = {operands + bytes / 2, dtype},
                        .tolerance = kTolerance,
                        .ndim = 1,
                        .dims = {{std::atol(argv[4]), {1, 1, 1}}}};
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (set.name == argv[1]) {
      return run(argv[2], problem, {set, [](int64_t, const auto& work) { work(); }});
    }
  }
  return kUsageError;
}
