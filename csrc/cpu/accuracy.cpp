// The walk that measures accuracy on the CPU. The threads share one set of cells, so that the
// memory does not grow with their number.
#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "cpu/copy.h"
#include "cpu/folds.h"
#include "cpu/subnormals.h"

namespace torchclose::cpu {
namespace {

using accuracy::Input;
using accuracy::kInputs;
using accuracy::Totals;

// A task ends by adding its columns to the cells, so tasks are few. They stay short enough for a
// column's sums in float.
constexpr int64_t kEnoughTasks = 64;
constexpr int64_t kLeastElementsInTask = 65536;
constexpr int64_t kMaxRunsInTask = 4096;
constexpr int64_t kMaxCopiedColumns = 512;
constexpr size_t kMaxPending = 1024;
constexpr int64_t kElementsAhead = 1024;

// One thread's additions to the cells.
class Pending {
 public:
  Pending(Totals* cells, std::mutex& mutex) : cells_(cells), mutex_(mutex) {}

  // Successive additions along one dimension mostly go to one cell.
  void add(int dim, int64_t cell, const Totals& totals) {
    if (size_t& last = last_[dim]; last < entries_.size() && entries_[last].first == cell) {
      entries_[last].second.merge(totals);
    } else {
      last = entries_.size();
      entries_.emplace_back(cell, totals);
    }
    if (entries_.size() == kMaxPending) {
      flush();
    }
  }

  // Calls `adder` with the cells, for additions that are too many to be worth holding back.
  template <class Adder>
  void add_at_once(Adder adder) {
    const std::lock_guard lock(mutex_);
    adder(cells_);
  }

  void flush() {
    const std::lock_guard lock(mutex_);
    for (const auto& [cell, totals] : entries_) {
      cells_[cell].merge(totals);
    }
    entries_.clear();
  }

 private:
  Totals* cells_;
  std::mutex& mutex_;
  std::vector<std::pair<int64_t, Totals>> entries_;
  size_t last_[accuracy::kMaxDims] = {};
};

template <class Value>
Totals add_element_at(const accuracy::Problem& problem, const accuracy::Offsets& at,
                      accuracy::Whole& whole) {
  const auto value = [&](Input input) {
    const Operand& operand = problem.inputs[input];
    return visit_dtype(operand.dtype, [&]<class Stored>(Stored) -> Value {
      if constexpr (kWidensTo<Value, Stored>) {
        const Stored stored = static_cast<const Stored*>(operand.data)[at.of[input]];
        return widen<Value>(resolve(stored, operand.conjugate, operand.negate));
      } else {
        return {};
      }
    });
  };
  return problem.is_selected(at) ? add_element(value(accuracy::kActual), value(accuracy::kExpected),
                                               value(accuracy::kBaseline), problem, whole)
                                 : Totals{};
}

bool is_gathered(const accuracy::Problem& problem, int input) {
  return problem.dims[0].strides.of[input] != 1 || problem.inputs[input].is_lazy_view();
}

accuracy::Runs runs_for(const accuracy::Problem& problem, const AccuracyKernels& kernels) {
  bool is_copied = false;
  for (int input = 0; input < kInputs && problem.inputs[input].is_given(); ++input) {
    is_copied |= is_gathered(problem, input) || kernels.widen[input] != nullptr;
  }
  return accuracy::Runs::of(problem, is_copied ? kMaxCopiedColumns : kMaxColumns);
}

// One thread's buffers.
template <class Value>
class Walker {
 public:
  Walker(const accuracy::Problem& problem, const accuracy::Runs& runs,
         const AccuracyKernels& kernels, Pending& pending)
      : problem_(problem), runs_(runs), kernels_(kernels), pending_(pending) {
    // Only so many, which a small tensor would notice.
    kernels.clear_columns(columns_, smaller(problem.dims[0].size, kMaxColumns));
  }

  void fold(int64_t begin, int64_t end) {
    accuracy::Whole whole{};
    for (int64_t number = begin; number < end;) {
      const accuracy::Run run = runs_.locate(problem_, number);
      const int64_t first_row = run.row % rows_.size;
      const int64_t rows = std::min({kMaxRows, rows_.size - first_row, end - number});
      const Totals totals = fold_tile(run, first_row, rows, whole);
      visit_row(problem_, run.row, [&](int d, int64_t position) {
        if (d > 1) {
          pending_.add(d, problem_.dims[d].cell_at(position), totals);
        }
      });
      number += rows;
      if (number == end || run.row + rows == runs_.rows) {
        end_columns(run);
      }
    }
    for (int cell = 0; cell < accuracy::kWholeCells; ++cell) {
      pending_.add(0, cell, whole.cells[cell]);
    }
  }

 private:
  // Complex numbers and pairs of 64-bit integers are rare enough to go one by one.
  static constexpr bool kHasKernel = std::is_same_v<Value, double>;

  void add_to_column(int64_t column, const Totals& totals) {
    pending_.add(0, problem_.dims[0].cell_at(column), totals);
  }

  // Adds to the slices of the first two dimensions, and returns the totals for the others.
  Totals fold_tile(const accuracy::Run& run, int64_t first_row, int64_t rows,
                   accuracy::Whole& whole) {
    if constexpr (kHasKernel) {
      const accuracy::FillSizes fill = problem_.fill ? *problem_.fill : accuracy::FillSizes{};
      AccuracyTile tile{{}, run.length, rows, fill, problem_.nearness};
      for (int input = 0; input < kInputs; ++input) {
        if (problem_.inputs[input].is_given()) {
          tile.inputs[input] = load(static_cast<Input>(input), run, rows);
        }
      }
      kernels_.fold(tile, whole, runs_.lie_in_one_slice ? nullptr : &columns_, results_);
    }
    Totals of_tile{};
    for (int64_t row = 0; row < rows; ++row) {
      const RowTotals& result = results_[row];
      Totals totals = kHasKernel ? result.totals : Totals{};
      if (runs_.lie_in_one_slice) {
        add_to_column(run.column, totals);
      }
      for (int64_t i = 0; i < (kHasKernel ? result.rare_count : run.length); ++i) {
        const int64_t column = kHasKernel ? result.rare[i] : i;
        accuracy::Offsets at = run.start;
        advance(at, problem_.dims[0], column);
        advance(at, rows_, row);
        const Totals own = add_element_at<Value>(problem_, at, whole);
        add_to_column(run.column + column, own);
        totals.merge(own);
      }
      if (problem_.ndim > 1) {
        pending_.add(1, rows_.cell_at(first_row + row), totals);
      }
      of_tile.merge(totals);
    }
    return of_tile;
  }

  void end_columns(const accuracy::Run& run) {
    if (kHasKernel && !runs_.lie_in_one_slice) {
      pending_.add_at_once(
          [&](Totals* cells) { kernels_.add_columns(columns_, run, problem_.dims[0], cells); });
      kernels_.clear_columns(columns_, run.length);
    }
  }

  AccuracyTile::Rows load(Input input, const accuracy::Run& run, int64_t rows) {
    const Operand& operand = problem_.inputs[input];
    const int size = element_size(operand.dtype);
    const StridedShape shape{run.length, rows, problem_.dims[0].strides.of[input],
                             rows_.strides.of[input]};
    // A walk with few rows soon comes back to each.
    const int64_t ahead = runs_.rows <= kMaxRows
                              ? kElementsAhead
                              : divide_up(kElementsAhead, run.length) * shape.row_stride;
    AccuracyTile::Rows found{static_cast<const char*>(operand.data) + run.start.of[input] * size,
                             shape.row_stride * size, ahead * size};
    if (is_gathered(problem_, input)) {
      gather(found.first, size, shape, gathered_[input]);
      resolve_all(operand, gathered_[input], rows * run.length);
      found = {gathered_[input], run.length * size, 0};
    }
    if (kernels_.widen[input] != nullptr) {
      const int64_t row_bytes = run.length * kernels_.value_size;
      for (int64_t row = 0; row < rows; ++row) {
        kernels_.widen[input](found.first + row * found.row_bytes, run.length,
                              widened_[input] + row * row_bytes);
      }
      found = {widened_[input], row_bytes, 0};
    }
    return found;
  }

  using TileBuffer = char[kMaxRows * kMaxCopiedColumns * sizeof(double)];

  const accuracy::Problem& problem_;
  const accuracy::Runs& runs_;
  const AccuracyKernels& kernels_;
  Pending& pending_;
  const accuracy::Dim rows_ =
      problem_.ndim > 1 ? problem_.dims[1] : accuracy::Dim{1, {}, 0, 1, 1, 0, 0};
  ColumnTotals columns_;
  RowTotals results_[kMaxRows];
  alignas(64) TileBuffer gathered_[kInputs];
  alignas(64) TileBuffer widened_[accuracy::kMask];
};

template <class Value>
void walk(const accuracy::Problem& problem, const Machine& machine, Totals* cells) {
  const AccuracyKernels kernels = machine.instruction_set.accuracy_kernels_for(problem);
  const accuracy::Runs runs = runs_for(problem, kernels);
  const int64_t least = kLeastElementsInTask / smaller(runs.longest, problem.dims[0].size);
  const int64_t in_task = smaller(larger(runs.count / kEnoughTasks, least), kMaxRunsInTask);
  const int64_t tasks = divide_up(runs.count, in_task);
  std::mutex mutex;
  std::atomic<int64_t> next_task = 0;
  const auto work = [&] {
    const KeepSubnormals guard;
    Pending pending(cells, mutex);
    const auto walker = std::make_unique<Walker<Value>>(problem, runs, kernels, pending);
    for (int64_t task = next_task++; task < tasks; task = next_task++) {
      walker->fold(task * in_task, smaller((task + 1) * in_task, runs.count));
    }
    pending.flush();
  };
  tasks == 1 ? work() : machine.run_on_threads(tasks, work);
}

// Whether float lanes may have flushed the figures of a float64 `expected` to zero.
bool may_have_underflowed(const accuracy::Problem& problem, const Totals* cells) {
  // An error of one rounding of this is still a normal float.
  constexpr double kLeastSize = 0x1p-100;
  return problem.task == accuracy::Task::kErrors &&
         problem.inputs[accuracy::kExpected].dtype == DType::Double &&
         problem.inputs[accuracy::kActual].dtype != DType::Double &&
         cells[accuracy::kSquares].maxima[accuracy::kSize] < kLeastSize;
}

template <class Value>
void walk_again_in_double(accuracy::Problem problem, const Machine& machine, Totals* cells) {
  int64_t last = 0;
  for (const accuracy::Dim& dim : std::span(problem.dims, problem.ndim)) {
    last = larger(dim.cell_at(dim.size - 1), last);
  }
  std::fill_n(cells, last + 1, Totals{});
  problem.needs_range_of_double = true;
  walk<Value>(problem, machine, cells);
}

template <class Value>
void take_sample(const accuracy::Problem& problem, Totals* cells) {
  const KeepSubnormals guard;
  // Each element misses the caches, so all are asked for before the first is read.
  std::vector<std::pair<int64_t, accuracy::Offsets>> places;
  places.reserve(accuracy::sample_count(problem.whole_numel));
  for (int64_t sample = 0; sample < accuracy::sample_count(problem.whole_numel); ++sample) {
    if (accuracy::Offsets at{}; problem.find_sample(sample, at)) {
      places.emplace_back(sample, at);
    }
  }
  for (int input = 0; input < accuracy::kMask; ++input) {
    const auto* data = static_cast<const char*>(problem.inputs[input].data);
    const int size = element_size(problem.inputs[input].dtype);
    for (const auto& [sample, at] : places) {
      __builtin_prefetch(data + at.of[input] * size);
    }
  }
  accuracy::Whole unused{};
  for (const auto& [sample, at] : places) {
    cells[accuracy::kWholeCells + sample] = add_element_at<Value>(problem, at, unused);
  }
}

}  // namespace

void measure_accuracy(const accuracy::Problem& problem, const Machine& machine, Totals* cells) {
  problem.visit_arithmetic([&]<class Value>(Value) {
    if (problem.task != accuracy::Task::kSample) {
      walk<Value>(problem, machine, cells);
    }
    if (may_have_underflowed(problem, cells)) {
      walk_again_in_double<Value>(problem, machine, cells);
    }
    if (problem.task != accuracy::Task::kUnits) {
      take_sample<Value>(problem, cells);
    }
  });
}

}  // namespace torchclose::cpu
