// The profile's walk on the CPU: tiles of runs, in chunks that each have cells of their own.
#include <algorithm>
#include <atomic>
#include <bit>
#include <memory>
#include <vector>

#include "cpu/copy.h"
#include "cpu/folds.h"
#include "cpu/subnormals.h"

namespace torchclose::cpu {
namespace {

// The runs of a tile share their columns' cells, and a transposed input's cache lines.
constexpr int64_t kTileRows = 16;
constexpr int64_t kMinChunkElements = 65536;
constexpr int64_t kMaxChunks = 64;
constexpr int64_t kScratchBytes = 8 << 20;

int64_t step_of(int dim) { return dim == 0 ? kMaxRun : (dim == 1 ? kTileRows : 1); }

// The bins of a run's elements along one axis.
struct Ramp {
  int64_t start, slope, width, cell_stride;

  int64_t cell_at(int64_t i) const {
    return (width == 1 ? start + slope * i : (start + slope * i) / width) * cell_stride;
  }

  // How many elements from `i` on stay in its bin, at the least.
  int64_t stay(int64_t i) const {
    return slope > 0 ? divide_up(width - (start + slope * i) % width, slope)
                     : (slope < 0 ? 1 : kMaxRun);
  }

  bool counts_cells() const { return slope * cell_stride == 1 && width == 1; }
};

constexpr Ramp kFlat{0, 0, 1, 0};

// One thread's buffers.
class TileFolder {
 public:
  TileFolder(const ProfileProblem& problem, const ProfileKernels& kernels)
      : problem_(problem), kernels_(kernels) {}

  void fold(int64_t tile, const ProfileTarget& target) {
    const ProfileDim* dims = problem_.dims;
    target_ = target;
    for (int d = 0; d < problem_.ndim; ++d) {
      const int64_t steps = divide_up(dims[d].size, step_of(d));
      position_[d] = tile % steps * step_of(d);
      tile /= steps;
    }
    count_ = smaller(kMaxRun, dims[0].size - position_[0]);
    const int64_t rows = problem_.ndim > 1 ? smaller(kTileRows, dims[1].size - position_[1]) : 1;
    for (int input = 0; input < kInputs; ++input) {
      load(static_cast<Input>(input), rows);
    }
    pile_.present = 0;
    for (int64_t row = 0; row < rows; ++row, ++position_[1]) {
      kernels_.assess(run_at(row), problem_, terms_, target_);
      if (terms_.present != 0) {
        pool_run();
      }
    }
    spread(pile_, 0, kFlat, kFlat);
    for (int d = 0; d < problem_.ndim; ++d) {
      if (d != 1) {
        spread_along(pile_, d);
      }
    }
  }

 private:
  struct Side {
    const char* first;
    int64_t row_bytes, run_bytes;
    alignas(64) char gathered[kTileRows * kMaxRun * sizeof(Complex)];
    alignas(64) char widened[kMaxRun * sizeof(Complex)];
  };

  template <class Weight>
  int64_t weighted_position(Weight weight) const {
    int64_t sum = 0;
    for (int d = 0; d < problem_.ndim; ++d) {
      sum += position_[d] * weight(problem_.dims[d]);
    }
    return sum;
  }

  void load(Input input, int64_t rows) {
    if (!problem_.has(input)) {
      return;
    }
    const Operand& operand = problem_.inputs[input];
    const int size = element_size(operand.dtype);
    StridedShape shape{count_, rows, problem_.dims[0].strides[input],
                       problem_.ndim > 1 ? problem_.dims[1].strides[input] : 0};
    Side& side = sides_[input];
    side.first =
        static_cast<const char*>(operand.data) +
        size * weighted_position([&](const ProfileDim& dim) { return dim.strides[input]; });
    side.row_bytes = shape.row_stride * size;
    side.run_bytes = count_ * size;
    if (shape.column_stride != 1 || operand.is_lazy_view()) {
      shape.rows = shape.row_stride == 0 ? 1 : rows;
      gather(side.first, size, shape, side.gathered);
      resolve_all(operand, side.gathered, shape.rows * count_);
      side.first = side.gathered;
      side.row_bytes = shape.rows > 1 ? side.run_bytes : 0;
    }
  }

  const void* values(Input input, int64_t row) {
    if (!problem_.has(input)) {
      return nullptr;
    }
    Side& side = sides_[input];
    const char* elements = side.first + row * side.row_bytes;
    // The same row of the next tile, which lies too far off for the hardware's prefetcher.
    for (int64_t byte = 0; byte < side.run_bytes; byte += 64) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(elements) + side.run_bytes + byte;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie beyond the operand
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
    if (kernels_.widen[input] == nullptr) {
      return elements;
    }
    kernels_.widen[input](elements, count_, side.widened);
    return side.widened;
  }

  Run run_at(int64_t row) {
    const auto doubles = [&](Input input) {
      return static_cast<const double*>(values(input, row));
    };
    return {values(kA, row),
            values(kB, row),
            static_cast<const Bool*>(values(kMask, row)),
            doubles(kAtol),
            doubles(kFactor),
            doubles(kOffset),
            count_,
            problem_.first_index +
                weighted_position([](const ProfileDim& dim) { return dim.index_stride; }),
            problem_.dims[0].index_stride};
  }

  void spread_along(const RunTerms& terms, int d) {
    const ProfileDim& dim = problem_.dims[d];
    if (dim.width > 0) {
      spread(terms, dim.first_cell, {dim.origin + position_[d], d == 0 ? 1 : 0, dim.width, 1},
             kFlat);
    }
  }

  // Into the cells that differ between a tile's rows. The others get the pile of all its runs.
  void pool_run() {
    const bool needs_pairs = problem_.dims[0].width > 0;
    kernels_.stack(terms_, needs_pairs ? count_ : 0, pile_);
    if (problem_.ndim > 1) {
      spread_along(terms_, 1);
    }
    if (problem_.first_tile > 0) {
      const auto ramp = [&](int axis, int64_t cell_stride) {
        const int64_t moved =
            weighted_position([&](const ProfileDim& dim) { return dim.weights[axis]; });
        return Ramp{problem_.grid[axis].base + moved, problem_.dims[0].weights[axis],
                    problem_.grid[axis].width, cell_stride};
      };
      spread(terms_, problem_.first_tile, ramp(0, problem_.grid[1].count), ramp(1, 1));
    }
  }

  void spread(const RunTerms& terms, int64_t first_cell, Ramp x, Ramp y) {
    const bool one_each = (x.counts_cells() && y.slope == 0) || (y.counts_cells() && x.slope == 0);
    for (int64_t i = 0, length = 0; i < count_; i += length) {
      length = one_each ? count_ : std::min({x.stay(i), y.stay(i), count_ - i});
      double* cells = target_.cells + first_cell + x.cell_at(i) + y.cell_at(i);
      for (uint32_t rest = terms.present; rest != 0; rest &= rest - 1) {
        const auto term = static_cast<Term>(std::countr_zero(rest));
        double& cell = cells[term * problem_.cell_count];
        if (one_each) {
          kernels_.pool_each(terms, term, count_, &cell);
        } else if (length < count_) {
          kernels_.pool(terms, term, i, length, cell);
        } else {
          cell = pooled(term, cell, terms.totals[term]);
        }
      }
    }
  }

  const ProfileProblem& problem_;
  const ProfileKernels& kernels_;
  ProfileTarget target_{};
  int64_t position_[kMaxProfileDims] = {};
  int64_t count_ = 0;
  RunTerms terms_, pile_;
  Side sides_[kInputs];
};

struct Chunk {
  std::vector<double> cells;
  double histogram[kHistogramBins] = {};
  Notable notable = Notable::empty();
};

}  // namespace

void make_profile(const ProfileProblem& problem, const Machine& machine, ProfileTarget target) {
  const ProfileKernels kernels = machine.instruction_set.profile_kernels_for(problem);
  int64_t tiles = 1;
  int64_t numel = 1;
  for (int d = 0; d < problem.ndim; ++d) {
    tiles *= divide_up(problem.dims[d].size, step_of(d));
    numel *= problem.dims[d].size;
  }
  const int64_t values = kTerms * problem.cell_count;
  const int64_t room = kScratchBytes / (values * static_cast<int64_t>(sizeof(double)));
  // A power of two, so that the usual numbers of threads share the chunks evenly.
  const auto count = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(
      std::clamp<int64_t>(numel / kMinChunkElements, 1, smaller(room + 1, kMaxChunks)))));
  // The first chunk pools into the target itself.
  std::vector<Chunk> others(count - 1);
  *target.notable = Notable::empty();

  std::atomic<int64_t> next_chunk = 0;
  const auto work = [&] {
    const KeepSubnormals guard;
    const auto folder = std::make_unique<TileFolder>(problem, kernels);
    for (int64_t chunk = next_chunk++; chunk < count; chunk = next_chunk++) {
      ProfileTarget own = target;
      if (chunk > 0) {
        Chunk& other = others[chunk - 1];
        other.cells.resize(values);
        own = {other.cells.data(), other.histogram, &other.notable};
      }
      for (int64_t tile = tiles * chunk / count; tile < tiles * (chunk + 1) / count; ++tile) {
        folder->fold(tile, own);
      }
    }
  };
  if (count == 1) {
    return work();
  }
  machine.run_on_threads(count, work);

  for (const Chunk& other : others) {
    for (int term = 0; term < kTerms; ++term) {
      for (int64_t i = term * problem.cell_count; i < (term + 1) * problem.cell_count; ++i) {
        target.cells[i] = pooled(static_cast<Term>(term), target.cells[i], other.cells[i]);
      }
    }
    for (int bin = 0; bin < kHistogramBins; ++bin) {
      target.histogram[bin] += other.histogram[bin];
    }
    target.notable->merge(other.notable);
  }
}

}  // namespace torchclose::cpu
