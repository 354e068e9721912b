// Joins the CPU folds to PyTorch: its dispatcher, its threads and its choice of instruction set.
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>
#include <torch/library.h>

#include <atomic>
#include <memory>

#include "cpu/choice.h"
#include "cpu/folds.h"
#include "prepare.h"
#include "prepare_accuracy.h"
#include "prepare_profile.h"

namespace torchclose::cpu {
namespace {

// Follows PyTorch's own choice, and with it ATEN_CPU_CAPABILITY.
std::atomic<const InstructionSet*>& chosen_set() {
  static std::atomic<const InstructionSet*> chosen = &instruction_set_for(at::get_cpu_capability());
  return chosen;
}

// Unlike at::parallel_for, this threads inside libtorch, whichever runtime that was built with.
void run_on_threads(int64_t wanted, const std::function<void()>& work) {
  torch::stable::parallel_for(0, smaller<int64_t>(wanted, at::get_num_threads()), 1,
                              [&](int64_t /*begin*/, int64_t /*end*/) { work(); });
}

Machine machine() { return {*chosen_set().load(), run_on_threads}; }

at::Tensor allclose(const Call& call) {
  at::Tensor verdict = call.empty_verdict();
  *verdict.mutable_data_ptr<bool>() = all_close(call.problem_for_verdict(), machine());
  return verdict;
}

// Faulting a large mask in, a small page at a time, takes longer than computing it.
void prefer_huge_pages([[maybe_unused]] const at::Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  void* start = tensor.mutable_data_ptr();
  size_t length = tensor.nbytes();
  if (length >= 2 * kHugePage && std::align(kHugePage, kHugePage, start, length) != nullptr) {
    madvise(start, length - length % kHugePage, MADV_HUGEPAGE);
  }
#endif
}

at::Tensor isclose(const Call& call) {
  at::Tensor mask = call.empty_mask();
  prefer_huge_pages(mask);
  write_mask(call.problem_for_mask(mask), machine(), mask.mutable_data_ptr<bool>());
  return mask;
}

Statistics compare(const Call& call) {
  const Problem problem = call.problem_for_statistics();
  Statistics statistics = call.empty_statistics();
  summarize(make_record(problem, machine()), summary_target(statistics, problem));
  return statistics;
}

at::Tensor record(const Call& call) {
  at::Tensor records = empty_records(1, call.device());
  *static_cast<Record*>(records.mutable_data_ptr()) =
      make_record(call.problem_for_record(), machine());
  return records;
}

void fill_profile(const ProfileProblem& problem, at::Device /*device*/, ProfileTarget target) {
  make_profile(problem, machine(), target);
}

void fill_cells(const accuracy::Problem& problem, at::Device /*device*/, accuracy::Totals* cells) {
  measure_accuracy(problem, machine(), cells);
}

Statistics summarize_records(const at::Tensor& records, int64_t numel, bool both_integers) {
  TORCH_CHECK(records.is_contiguous() && records.dim() == 2 && records.scalar_type() == at::kLong &&
                  records.size(1) * sizeof(int64_t) == sizeof(Record),
              "torchclose: expected `records` to be rows from _record, but got ",
              records.scalar_type(), " of shape ", records.sizes());
  Record total = Record::empty();
  for (int64_t i = 0; i < records.size(0); ++i) {
    total.merge(static_cast<const Record*>(records.const_data_ptr())[i]);
  }
  Statistics statistics = empty_statistics(records.device());
  summarize(total, summary_target(statistics, numel, both_integers));
  return statistics;
}

}  // namespace

std::string instruction_set_name() { return std::string(chosen_set().load()->name); }

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported_instruction_sets()) {
    names.emplace_back(set.name);
  }
  return names;
}

void force_instruction_set(const std::string& name) {
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (set.name == name) {
      chosen_set() = &set;
      return;
    }
  }
  throw std::invalid_argument(c10::str("expected `name` to be one of ",
                                       c10::Join(", ", instruction_set_names()), ", but got ",
                                       name));
}

TORCH_LIBRARY_IMPL(torchclose, CPU, library) {
  library.impl("allclose", kernel<allclose>);
  library.impl("isclose", kernel<isclose>);
  library.impl("compare", kernel<compare>);
  library.impl("_record", kernel<record>);
  library.impl("_profile", profile_kernel<fill_profile>);
  library.impl("_accuracy", accuracy_kernel<fill_cells>);
  library.impl("_summarize", summarize_records);
}

}  // namespace torchclose::cpu
