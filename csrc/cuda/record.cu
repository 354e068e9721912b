// The fold of compare: each block leaves a record, and one more block merges those.
#include "cuda/plan.cuh"

namespace torchclose::cuda {
namespace {

// Returns the whole block's record to thread 0. The order is fixed, so sums are reproducible.
__device__ __forceinline__ Record merge_block(Record record) {
  __shared__ Record handed_over[kThreads];
  // Each slot is written once, by its own thread, in the round in which that thread drops out.
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) {
      handed_over[threadIdx.x] = record;
    }
    __syncthreads();
    if (threadIdx.x < half) {
      record.merge(handed_over[threadIdx.x + half]);
    }
  }
  return record;
}

class RecordFold {
 public:
  static constexpr int kLoads = kRecordLoads;
  static constexpr int kResidentBlocks = kRecordResidentBlocks;
  static constexpr bool kHasKernelPerDtype = false;  // each is large, and slow to compile

  struct Arguments {
    Tolerance tolerance;
    Lattice lattice;
    Record* per_block;
  };

  __device__ explicit RecordFold(const Arguments& arguments) : arguments_(arguments) {}

  __device__ __forceinline__ static bool proceed(int /*step*/) { return true; }

  template <class Value>
  __device__ __forceinline__ void add(Value a, Value b, int64_t out) {
    record_.add(a, b, out, arguments_.tolerance, arguments_.lattice);
  }

  // Record::add for a pack of ordinary reals that needs no more atol. The maxima stay in the
  // arithmetic type until the end, since a GPU converts to double slowly.
  template <class A, class B, int kCount>
  __device__ __forceinline__ bool try_add(const Pack<A, kCount>& a, const Pack<B, kCount>& b,
                                          int64_t out) {
    using T = ArithmeticOf<A, B>;
    const Tolerance given = arguments_.tolerance;
    Tolerance required = given;
    required.atol = record_.required_atol;
    Record pack = Record::empty();
    T max_error = 0;
    T max_relative = 0;
    T max_used = 0;
    Bits<T> max_ulp = 0;
    int worst = 0;
    int misses = 0;
    bool accepted = true;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const T x = widen<T>(a.elements[i]);
      const T y = widen<T>(b.elements[i]);
      const Gap<T> gap = measure(x, y, given.symmetric);
      const T limit = bound(gap.scale, given);
      const T required_limit = bound(gap.scale, required);
      accepted &=
          is_ordinary(gap, limit) & is_ordinary(gap, required_limit) & within(gap, required_limit);
      misses += within(gap, limit) ? 0 : 1;
      if (gap.error > 0) {
        const T used = gap.error / limit;
        worst = used > max_used ? i : worst;
        max_used = larger(used, max_used);
        max_relative = larger(gap.error / gap.scale, max_relative);
      }
      max_error = larger(gap.error, max_error);
      max_ulp = larger(ulp_distance(x, y, arguments_.lattice), max_ulp);
      add_product<T>(pack.error_squares, gap.error, gap.error);
      add_product<T>(pack.a_squares, x, x);
      add_product<T>(pack.b_squares, y, y);
      add_product<T>(pack.products, x, y);
    }
    if (accepted) {
      pack.worst_index = out + worst;
      pack.mismatches = misses;
      pack.max_ulp = max_ulp;
      pack.tolerance_used = max_used;
      pack.max_abs_error = max_error;
      pack.max_rel_error = max_relative;
      record_.merge(pack);
    }
    return accepted;
  }

  __device__ __forceinline__ void finish() const {
    const Record merged = merge_block(record_);
    if (threadIdx.x == 0) {
      arguments_.per_block[blockIdx.x] = merged;
    }
  }

 private:
  const Arguments arguments_;
  Record record_ = Record::empty();
};

// Merges scratch[begin, end) into scratch[0].
__global__ void __launch_bounds__(kThreads)
    merge_records(Record* scratch, int begin, int end, SummaryTarget summary) {
  Record record = Record::empty();
  for (int i = begin + static_cast<int>(threadIdx.x); i < end; i += static_cast<int>(blockDim.x)) {
    record.merge(scratch[i]);
  }
  record = merge_block(record);
  if (threadIdx.x == 0) {
    scratch[0] = record;
    summarize(record, summary);
  }
}

}  // namespace

void make_record(const Problem& problem, const Gpu& gpu, Record* scratch, SummaryTarget summary) {
  if (problem.numel() == 0) {
    return launch(merge_records, 1, gpu.threads, gpu.stream, scratch, 0, 0, summary);
  }
  const Lattice lattice = coarser_lattice(problem.a.dtype, problem.b.dtype);
  for_each_launch<RecordFold>(problem, gpu, [&](Launch shape, const auto& start) {
    start({problem.tolerance, lattice, scratch + 1});
    // From the second piece on, scratch[0] holds the total so far.
    launch(merge_records, 1, gpu.threads, gpu.stream, scratch, shape.is_first ? 1 : 0,
           1 + shape.blocks, summary);
  });
}

}  // namespace torchclose::cuda
