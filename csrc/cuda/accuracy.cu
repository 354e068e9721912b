// The fold that measures accuracy, on a GPU. A block takes a few runs at a time, with a thread for
// each column. The thread keeps its column's totals, and the runs' totals meet in shared memory.
#include "cuda/folds.h"
#include "cuda/source.cuh"

namespace torchclose::cuda {
namespace {

using accuracy::kMask;
using accuracy::kQuantities;
using accuracy::Totals;

struct Job {
  accuracy::Problem problem;
  accuracy::Runs runs;
  AnySource sources[kMask];
  Totals* cells;
};

// The fields of a Totals that are summed: its count, and then each quantity.
constexpr int kFields = 1 + kQuantities;
constexpr int kLines = kFields * kAccuracyRuns;

// A line for each field of each run, with a place for each thread. The padding gives the threads
// that each read one line a bank of their own.
using Table = double[kLines][kThreads + 1];

__device__ __forceinline__ void post(Table& table, int run, const Totals& totals) {
  const int first = run * kFields;
  table[first][threadIdx.x] = totals.count;
#pragma unroll
  for (int q = 0; q < kQuantities; ++q) {
    table[first + 1 + q][threadIdx.x] = totals.sums[q];
  }
}

// One field of a cell.
struct Field {
  double sum, maximum;

  __device__ __forceinline__ static Field of_line(const Table& table, int line, int64_t length) {
    Field field{};
    for (int i = 0; i < length; ++i) {
      field.sum += table[line][i];
      field.maximum = larger(table[line][i], field.maximum);
    }
    return field;
  }

  __device__ __forceinline__ void add_to(Totals& cell, int field) const {
    if (sum != 0) {
      atomic_add(field == 0 ? &cell.count : &cell.sums[field - 1], sum);
    }
    if (field > 0 && maximum != 0) {
      atomic_max(&cell.maxima[field - 1], maximum);
    }
  }
};

__device__ __forceinline__ void add_to(Totals& cell, const Totals& totals) {
  Field{totals.count, 0}.add_to(cell, 0);
#pragma unroll
  for (int q = 0; q < kQuantities; ++q) {
    Field{totals.sums[q], totals.maxima[q]}.add_to(cell, 1 + q);
  }
}

struct Fetched {
  RawElement of[kMask];
  bool is_selected;
};

__device__ __forceinline__ Fetched fetch(const Job& job, const accuracy::Offsets& at) {
  Fetched fetched{{}, job.problem.is_selected(at)};
#pragma unroll
  for (int input = 0; input < kMask; ++input) {
    fetched.of[input] = job.sources[input].fetch(at.of[input]);
  }
  return fetched;
}

template <class Value>
__device__ __forceinline__ Totals add_fetched(const Job& job, const Fetched& fetched,
                                              accuracy::Whole& whole) {
  const auto value = [&](accuracy::Input input) {
    return decoded<Value>(job.sources[input], fetched.of[input]);
  };
  return fetched.is_selected ? add_element(value(accuracy::kActual), value(accuracy::kExpected),
                                           value(accuracy::kBaseline), job.problem, whole)
                             : Totals{};
}

__device__ __forceinline__ void add_runs_to_slices(const Job& job, const accuracy::Run* runs,
                                                   const Table& table) {
  const accuracy::Problem& problem = job.problem;
  for (int line = static_cast<int>(threadIdx.x); line < kLines;
       line += static_cast<int>(blockDim.x)) {
    const accuracy::Run& run = runs[line / kFields];
    const Field field = Field::of_line(table, line, run.length);
    const auto add = [&](int d, int64_t position) {
      field.add_to(job.cells[problem.dims[d].cell_at(position)], line % kFields);
    };
    visit_row(problem, run.row, add);
    if (job.runs.lie_in_one_slice) {
      add(0, run.column);
    }
  }
}

// By the whole block, so that few atomic sums meet in the cell.
__device__ __forceinline__ void add_by_block(Totals& cell, const Totals& own, Table& table) {
  post(table, 0, own);
  post(table, 1, {0, {own.maxima[0], own.maxima[1], own.maxima[2]}, {}});
  __syncthreads();
  for (int field = static_cast<int>(threadIdx.x); field < kFields;
       field += static_cast<int>(blockDim.x)) {
    Field{Field::of_line(table, field, blockDim.x).sum,
          Field::of_line(table, kFields + field, blockDim.x).maximum}
        .add_to(cell, field);
  }
  __syncthreads();
}

template <class Value>
__global__ void __launch_bounds__(kThreads, sizeof(Value) > 8 ? 1 : kResidentBlocks)
    walk_runs(const __grid_constant__ Job job) {
  __shared__ Table table;
  __shared__ accuracy::Run runs[kAccuracyRuns];
  const accuracy::Dim& columns = job.problem.dims[0];
  const int64_t share = divide_up(job.runs.count, gridDim.x);
  const int64_t end = smaller(share * (blockIdx.x + 1), job.runs.count);
  accuracy::Whole whole{};
  Totals column{};
  for (int64_t first = share * blockIdx.x; first < end; first += kAccuracyRuns) {
    for (unsigned i = threadIdx.x; i < kAccuracyRuns; i += blockDim.x) {
      runs[i] = first + i < end ? job.runs.locate(job.problem, first + i) : accuracy::Run{};
    }
    __syncthreads();
    Fetched fetched[kAccuracyRuns]{};
#pragma unroll
    for (int i = 0; i < kAccuracyRuns; ++i) {
      if (threadIdx.x < runs[i].length) {
        accuracy::Offsets at = runs[i].start;
        advance(at, columns, threadIdx.x);
        fetched[i] = fetch(job, at);
      }
    }
#pragma unroll
    for (int i = 0; i < kAccuracyRuns; ++i) {
      const Totals own = add_fetched<Value>(job, fetched[i], whole);
      post(table, i, own);
      if (threadIdx.x < runs[i].length && !job.runs.lie_in_one_slice) {
        column.merge(own);
        if (first + i + 1 == end || runs[i].row + 1 == job.runs.rows) {
          add_to(job.cells[columns.cell_at(runs[i].column + threadIdx.x)], column);
          column = {};
        }
      }
    }
    __syncthreads();
    add_runs_to_slices(job, runs, table);
    __syncthreads();
  }
#pragma unroll
  for (int cell = 0; cell < accuracy::kWholeCells; ++cell) {
    add_by_block(job.cells[cell], whole.cells[cell], table);
  }
}

template <class Value>
__global__ void __launch_bounds__(kThreads) take_sample(const __grid_constant__ Job job) {
  accuracy::Whole unused{};
  for (int64_t sample = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       sample < accuracy::sample_count(job.problem.whole_numel);
       sample += int64_t{gridDim.x} * blockDim.x) {
    if (accuracy::Offsets at{}; job.problem.find_sample(sample, at)) {
      job.cells[accuracy::kWholeCells + sample] = add_fetched<Value>(job, fetch(job, at), unused);
    }
  }
}

}  // namespace

void measure_accuracy(const accuracy::Problem& problem, const Gpu& gpu, Totals* cells) {
  Job job{problem, accuracy::Runs::of(problem, gpu.threads), {}, cells};
  for (int input = 0; input < kMask; ++input) {
    job.sources[input] = AnySource::of(problem.inputs[input], 0);
  }
  const int blocks = gpu.blocks_for(divide_up(job.runs.count, kAccuracyRuns) * gpu.threads);
  problem.visit_arithmetic([&]<class Value>(Value) {
    if (problem.task != accuracy::Task::kSample) {
      launch(walk_runs<Value>, blocks, gpu.threads, gpu.stream, job);
    }
    if (problem.task != accuracy::Task::kUnits) {
      launch(take_sample<Value>, gpu.blocks_for(accuracy::sample_count(problem.whole_numel)),
             gpu.threads, gpu.stream, job);
    }
  });
}

}  // namespace torchclose::cuda
