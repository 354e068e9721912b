// compare: each block leaves a record, and one more block merges those.
#include "cuda/plan.cuh"
#include "cuda/record.cuh"

namespace torchclose::cuda {
namespace {

// Merges scratch[begin, end) into scratch[0].
__global__ void __launch_bounds__(kThreads)
    merge_records(Record* scratch, int begin, int end, SummaryTarget summary) {
  const Record& merged = merge_all(scratch + begin, end - begin);
  if (threadIdx.x == 0) {
    scratch[0] = merged;
    summarize(merged, summary);
  }
}

}  // namespace

void make_record(const Problem& problem, const Gpu& gpu, Record* scratch, SummaryTarget summary) {
  if (problem.numel() == 0) {
    return launch(merge_records, 1, gpu.threads, gpu.stream, scratch, 0, 0, summary);
  }
  const Lattice lattice = coarser_lattice(problem.a.dtype, problem.b.dtype);
  const Tolerance least =
      problem.atol.is_given() ? with_atol(problem.tolerance, 0) : problem.tolerance;
  for_each_launch<RecordFold>(problem, gpu, [&](Launch shape, const auto& start) {
    start({ScreenTolerance::of(problem.tolerance), lattice, least, scratch + 1});
    // From the second piece on, scratch[0] holds the total so far.
    launch(merge_records, 1, gpu.threads, gpu.stream, scratch, shape.is_first ? 1 : 0,
           1 + shape.blocks, summary);
  });
}

}  // namespace torchclose::cuda
