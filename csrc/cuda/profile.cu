// The profile on a GPU. Each pass pools into the tiles of one grid: the profile of a dimension is a
// grid of one column.
#include "cuda/profile.h"

#include <utility>

#include "cuda/block.cuh"
#include "cuda/source.cuh"
#include "cuda/strips.h"

namespace torchclose::cuda {
namespace {

struct Pass {
  ProfileProblem problem;
  AnySource a, b, atol;
  Strips strips;
  ProfileTarget target;  // `notable` has a slot for each block; it and `histogram` may be null
};

// One thread's share of the tile that it is in.
class Pool {
 public:
  __device__ Pool(const ProfileProblem& problem, double* cells)
      : problem_(problem), cells_(cells) {}

  __device__ __forceinline__ void move_to(int64_t row, int64_t column) {
    const GridAxis* grid = problem_.grid;
    if (static_cast<uint64_t>(row - row_) >= static_cast<uint64_t>(grid[0].width) ||
        static_cast<uint64_t>(column - column_) >= static_cast<uint64_t>(grid[1].width)) {
      flush();
      row_ = row - row % grid[0].width;
      column_ = column - column % grid[1].width;
      cell_ = problem_.first_tile + row / grid[0].width * grid[1].count + column / grid[1].width;
    }
  }

  __device__ __forceinline__ void add(Term term, double value) {
    terms_[term] = pooled(term, terms_[term], value);
  }

  __device__ __forceinline__ void flush() {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      if (terms_[term] != 0) {
        double* to = cells_ + term * problem_.cell_count + cell_;
        term == kMostUsed ? atomic_max(to, terms_[term]) : atomic_add(to, terms_[term]);
      }
      terms_[term] = 0;
    }
  }

 private:
  const ProfileProblem& problem_;
  double* cells_;
  // It starts in the cell of the whole, which no bin leads to.
  int64_t cell_ = 0, row_ = INT64_MIN / 2, column_ = 0;
  double terms_[kTerms] = {};
};

// The pair at step `i` of a strip.
template <class Value>
__device__ __forceinline__ void add_pair(const Pass& pass, const Cursor& first, int i, Value a,
                                         Value b, Pool& pool, Notable& notable,
                                         uint32_t* histogram) {
  using T = Real<Value>;
  const ProfileProblem& problem = pass.problem;
  const Cursor& step = pass.strips.step;
  const auto offset = [&](Input input) { return first.offsets[input] + i * step.offsets[input]; };
  const auto entry = [&]<class Stored>(Input input, Stored) {
    return value_of(static_cast<const Stored*>(problem.inputs[input].data)[offset(input)]);
  };
  if (problem.has(kFactor)) {
    b = transformed(b, static_cast<T>(entry(kFactor, 0.0)), static_cast<T>(entry(kOffset, 0.0)));
  }
  const bool selected = !problem.has(kMask) || entry(kMask, Bool{}) != 0;
  const bool has_atol = problem.has(kAtol);
  const double atol = has_atol ? decoded<double>(pass.atol, pass.atol.fetch(offset(kAtol)))
                               : problem.tolerance.atol;
  const bool missed = selected && !(has_atol ? is_close(a, b, problem.tolerance, atol)
                                             : is_close(a, b, problem.tolerance));
  if (selected && !missed && !problem.detail.sums && !problem.detail.picture) {
    return;
  }

  pool.move_to(first.bins[0] + i * step.bins[0], first.bins[1] + i * step.bins[1]);
  assess(a, b, selected, missed, problem.levels, [&](Term term, T value) {
    if (value != 0 && (term < kUnsummed || problem.detail.sums)) {
      pool.add(term, value);
    }
  });
  const Tolerance tolerance = for_ratios(problem.tolerance, atol);
  if (missed && pass.target.notable != nullptr) {
    notable.add(a, b, first.index + i * step.index, tolerance, problem.rounding);
  }
  if (selected && problem.detail.picture) {
    const double used = shade(a, b, missed, tolerance);
    pool.add(kMostUsed, used);
    if (pass.target.histogram != nullptr && used < kInfinity<double>) {
      atomic_increment(histogram + histogram_bin(used));
    }
  }
}

template <class Value>
__global__ void __launch_bounds__(kThreads, sizeof(Value) > 4 ? 1 : kResidentBlocks)
    walk_strips(const __grid_constant__ Pass pass) {
  // A block would need minutes to overflow a bin.
  __shared__ uint32_t histogram[kHistogramBins];
  for (unsigned bin = threadIdx.x; bin < kHistogramBins; bin += blockDim.x) {
    histogram[bin] = 0;
  }
  __syncthreads();

  const Cursor& step = pass.strips.step;
  Pool pool(pass.problem, pass.target.cells);
  Notable notable = Notable::empty();
  for (int64_t number = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; number < pass.strips.count;
       number += int64_t{gridDim.x} * blockDim.x) {
    const Strip strip = pass.strips.locate(pass.problem, number);
    // Queues, so that several loads are in flight though add_pair is compiled only once.
    RawElement a[kStripLoads]{};
    RawElement b[kStripLoads]{};
#pragma unroll 1
    for (int i = 0; i < strip.length; ++i) {
      if (i % kStripLoads == 0) {
#pragma unroll
        for (int k = 0; k < kStripLoads; ++k) {
          const int at = smaller(i + k, strip.length - 1);
          a[k] = pass.a.fetch(strip.first.offsets[kA] + at * step.offsets[kA]);
          b[k] = pass.b.fetch(strip.first.offsets[kB] + at * step.offsets[kB]);
        }
      }
      add_pair(pass, strip.first, i, decoded<Value>(pass.a, a[0]), decoded<Value>(pass.b, b[0]),
               pool, notable, histogram);
#pragma unroll
      for (int k = 1; k < kStripLoads; ++k) {
        a[k - 1] = a[k];
        b[k - 1] = b[k];
      }
    }
  }
  pool.flush();

  __syncthreads();
  for (unsigned bin = threadIdx.x; bin < kHistogramBins; bin += blockDim.x) {
    if (histogram[bin] != 0) {
      atomic_add(pass.target.histogram + bin, histogram[bin]);
    }
  }
  if (pass.target.notable != nullptr) {
    block_slots<Notable>()[threadIdx.x] = notable;
    merge_block_slots<Notable>();
    if (threadIdx.x == 0) {
      pass.target.notable[blockIdx.x] = *block_slots<Notable>();
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    merge_notable(const Notable* of_blocks, int blocks, Notable* result) {
  const Notable& merged = merge_all(of_blocks, blocks);
  if (threadIdx.x == 0) {
    *result = merged;
  }
}

// The tiles of any grid add up to the whole, which spares that a pass.
__global__ void __launch_bounds__(kThreads)
    pool_tiles(const __grid_constant__ ProfileProblem problem, double* cells) {
  Pool whole(problem, cells);
  const int64_t tiles = problem.grid[0].count * problem.grid[1].count;
  for (int64_t tile = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; tile < tiles;
       tile += int64_t{gridDim.x} * blockDim.x) {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      whole.add(static_cast<Term>(term),
                cells[term * problem.cell_count + problem.first_tile + tile]);
    }
  }
  whole.flush();
}

// Returns the number of blocks.
int run_pass(const ProfileProblem& problem, const Gpu& gpu, ProfileTarget target) {
  const Operand* inputs = problem.inputs;
  const Pass pass{problem,
                  AnySource::of(inputs[kA], 0),
                  AnySource::of(inputs[kB], 0),
                  AnySource::of(inputs[kAtol], 0),
                  Strips::of(problem, int64_t{gpu.max_blocks} * gpu.threads),
                  target};
  const int blocks = gpu.blocks_for(pass.strips.count);
  visit_arithmetic(inputs[kA].dtype, inputs[kB].dtype, [&]<class Value>(Value) {
    launch(walk_strips<Value>, blocks, gpu.threads, gpu.stream, pass);
  });
  return blocks;
}

// With the profile of dimension `along` for its grid, or with the whole if there is no such one.
ProfileProblem with_one_column(ProfileProblem problem, int along) {
  problem.first_tile = 0;
  problem.grid[0] = problem.grid[1] = {0, 1, 1};
  for (int d = 0; d < problem.ndim; ++d) {
    ProfileDim& dim = problem.dims[d];
    dim.weights[0] = d == along ? 1 : 0;
    dim.weights[1] = 0;
    if (d == along) {
      problem.first_tile = dim.first_cell;
      problem.grid[0] = {dim.origin, dim.width, divide_up(dim.origin + dim.size, dim.width)};
    }
  }
  return problem;
}

}  // namespace

void make_profile(const ProfileProblem& problem, const Gpu& gpu, Notable* scratch,
                  ProfileTarget target) {
  bool is_first = true;
  const auto pool_into = [&](const ProfileProblem& gridded) {
    if (!std::exchange(is_first, false)) {
      run_pass(gridded, gpu, {target.cells, nullptr, nullptr});
      return;
    }
    const bool wants_notable = problem.detail.notable;
    const int blocks =
        run_pass(gridded, gpu, {target.cells, target.histogram, wants_notable ? scratch : nullptr});
    if (wants_notable) {
      launch(merge_notable, 1, gpu.threads, gpu.stream, static_cast<const Notable*>(scratch),
             blocks, target.notable);
    }
    if (gridded.first_tile > 0) {
      launch(pool_tiles, gpu.blocks_for(gridded.grid[0].count * gridded.grid[1].count), gpu.threads,
             gpu.stream, gridded, target.cells);
    }
  };
  for (int d = 0; d < problem.ndim; ++d) {
    if (problem.dims[d].width > 0) {
      pool_into(with_one_column(problem, d));
    }
  }
  if (problem.first_tile > 0) {
    pool_into(problem);
  }
  if (is_first) {
    pool_into(with_one_column(problem, -1));
  }
}

}  // namespace torchclose::cuda
