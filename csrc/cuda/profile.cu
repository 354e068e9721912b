// The profile on a GPU: one launch for each way of binning. A thread follows a strip of elements
// along the dimension that stays longest in one cell, and adds to memory only when it leaves it.
#include "cuda/profile.h"

#include "cuda/primitives.cuh"
#include "cuda/strided.cuh"

namespace torchclose::cuda {
namespace {

struct Binning {
  int64_t first_cell;
  GridAxis axes[2];
  int dim;  // the profile of this dimension; otherwise kWhole or kGrid
  int strip_dim;
  int64_t interleave;  // strips that share a stretch of strip_dim, element by element
};

constexpr int kWhole = -1;
constexpr int kGrid = -2;

TORCHCLOSE_INLINE int64_t weight(const ProfileProblem& problem, const Binning& binning, int d,
                                 int axis) {
  return binning.dim == kGrid ? problem.dims[d].weights[axis]
                              : (axis == 0 && d == binning.dim ? 1 : 0);
}

TORCHCLOSE_INLINE int64_t strips_along(const ProfileProblem& problem, const Binning& binning,
                                       int d) {
  const int64_t size = problem.dims[d].size;
  return d == binning.strip_dim
             ? divide_up(size, binning.interleave * kProfileStrip) * binning.interleave
             : size;
}

// Where a thread is, in every input and in the binning.
struct Cursor {
  int64_t offsets[kInputs];
  int64_t index;
  int64_t bins[2];  // before the division by their widths

  __device__ __forceinline__ void advance(const ProfileProblem& problem, const Binning& binning,
                                          int d, int64_t steps) {
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      offsets[input] += steps * problem.dims[d].strides[input];
    }
    index += steps * problem.dims[d].index_stride;
    bins[0] += steps * weight(problem, binning, d, 0);
    bins[1] += steps * weight(problem, binning, d, 1);
  }

  __device__ __forceinline__ int64_t cell(const Binning& binning) const {
    return binning.first_cell + bins[0] / binning.axes[0].width * binning.axes[1].count +
           bins[1] / binning.axes[1].width;
  }
};

template <class Value>
__device__ __forceinline__ Value read(const Operand& operand, int64_t offset) {
  if constexpr (std::is_floating_point_v<Value>) {
    if (!operand.negate && operand.dtype == DType::Float) {
      return static_cast<const float*>(operand.data)[offset];
    }
    if (!operand.negate && operand.dtype == DType::BFloat16) {
      return value_of(static_cast<const BFloat16*>(operand.data)[offset]);
    }
  }
  const int size = visit_dtype(operand.dtype, [](auto x) { return static_cast<int>(sizeof(x)); });
  const AnySource source{static_cast<const char*>(operand.data) + offset * size,
                         {},
                         size,
                         operand.dtype,
                         operand.conjugate,
                         operand.negate};
  return source.decode<Value>(source.fetch(0));
}

// One thread's share of the cell that it is in.
class Pool {
 public:
  __device__ Pool(double* cells, int64_t cell_count) : cells_(cells), cell_count_(cell_count) {}

  __device__ __forceinline__ void add(Term term, double value) {
    terms_[term] = pooled(term, terms_[term], value);
  }

  __device__ __forceinline__ void move_to(int64_t cell) {
    if (cell == cell_) {
      return;
    }
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      if (terms_[term] != 0) {
        double* to = cells_ + term * cell_count_ + cell_;
        term == kMostUsed ? atomic_max(to, terms_[term]) : atomic_add(to, terms_[term]);
      }
      terms_[term] = 0;
    }
    cell_ = cell;
  }

 private:
  double* cells_;
  int64_t cell_count_;
  int64_t cell_ = -1;
  double terms_[kTerms] = {};
};

template <class Value>
__device__ __forceinline__ void add_pair(const ProfileProblem& problem, const Cursor& at,
                                         Pool& pool, double* histogram, Notable* notable) {
  using T = Real<Value>;
  const Operand* inputs = problem.inputs;
  const Value a = read<Value>(inputs[kA], at.offsets[kA]);
  Value b = read<Value>(inputs[kB], at.offsets[kB]);
  if (problem.has(kFactor)) {
    const auto coefficient = [&](Input input) {
      return static_cast<T>(static_cast<const double*>(inputs[input].data)[at.offsets[input]]);
    };
    b = transformed(b, coefficient(kFactor), coefficient(kOffset));
  }
  const bool selected =
      !problem.has(kMask) ||
      value_of(static_cast<const Bool*>(inputs[kMask].data)[at.offsets[kMask]]) != 0;
  const double atol =
      problem.has(kAtol) ? read<double>(inputs[kAtol], at.offsets[kAtol]) : problem.tolerance.atol;
  const bool missed = selected && !is_close(a, b, problem.tolerance, atol);
  const Tolerance tolerance = for_ratios(problem.tolerance, atol);
  assess(a, b, selected, missed, problem.levels, [&](Term term, T value) {
    if (term < kUnsummed || problem.detail.sums) {
      pool.add(term, value);
    }
  });
  if (missed && notable != nullptr) {
    notable->add(a, b, at.index, tolerance, problem.rounding);
  }
  if (problem.detail.picture && selected) {
    const double used = shade(a, b, missed, tolerance);
    pool.add(kMostUsed, used);
    if (histogram != nullptr && used < kInfinity<double>) {
      atomic_add(histogram + histogram_bin(used), 1);
    }
  }
}

// `target.notable` is null, or has a slot for each thread.
template <class Value>
__global__ void __launch_bounds__(kThreads)
    pool_strips(const __grid_constant__ ProfileProblem problem, const Binning binning,
                int64_t strips, const ProfileTarget target) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int along = binning.strip_dim;
  const bool changes_cell =
      weight(problem, binning, along, 0) != 0 || weight(problem, binning, along, 1) != 0;
  Pool pool(target.cells, problem.cell_count);
  Notable notable = Notable::empty();
  for (int64_t strip = thread; strip < strips; strip += int64_t{gridDim.x} * blockDim.x) {
    Cursor at{{}, problem.first_index, {binning.axes[0].base, binning.axes[1].base}};
    int64_t first = 0;
    for (int64_t d = 0, rest = strip; d < problem.ndim; ++d) {
      const int64_t count = strips_along(problem, binning, static_cast<int>(d));
      int64_t position = rest % count;
      rest /= count;
      if (d == along) {
        const int64_t lane = position % binning.interleave;
        first = position = (position - lane) * kProfileStrip + lane;
      }
      at.advance(problem, binning, static_cast<int>(d), position);
    }
    const int64_t end =
        smaller(first + binning.interleave * kProfileStrip, problem.dims[along].size);
    for (int64_t position = first; position < end; position += binning.interleave) {
      if (changes_cell || position == first) {
        pool.move_to(at.cell(binning));
      }
      add_pair<Value>(problem, at, pool, target.histogram,
                      target.notable != nullptr ? &notable : nullptr);
      at.advance(problem, binning, along, binning.interleave);
    }
  }
  pool.move_to(-1);
  if (target.notable != nullptr) {
    target.notable[thread] = notable;
  }
}

// Thread t merges every blockDim.x-th of `from` into to[t]. It alone reads from[t], so `to` may be
// `from`.
__global__ void __launch_bounds__(kThreads)
    merge_notable(const Notable* from, int count, Notable* to) {
  Notable merged = Notable::empty();
  for (int i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x)) {
    merged.merge(from[i]);
  }
  to[threadIdx.x] = merged;
}

// Across the densest dimension if possible, so that a warp's loads are adjacent.
void choose_strips(const ProfileProblem& problem, Binning& binning) {
  constexpr int64_t kWarp = 32;
  int64_t longest = -1;
  for (int d = problem.ndim - 1; d >= 0; --d) {
    int64_t stay = problem.dims[d].size;
    for (int axis = 0; axis < 2; ++axis) {
      if (const int64_t step = std::abs(weight(problem, binning, d, axis)); step != 0) {
        stay = smaller(stay, binning.axes[axis].width / step);
      }
    }
    const int64_t interleave = d == 0 && stay >= kWarp * kWarp ? kWarp : 1;
    stay = smaller(stay / interleave, kProfileStrip);
    if (stay > longest) {
      longest = stay;
      binning.strip_dim = d;
      binning.interleave = interleave;
    }
  }
}

void pool_by(const ProfileProblem& problem, const Gpu& gpu, Binning binning, ProfileTarget target,
             Notable* result) {
  choose_strips(problem, binning);
  int64_t strips = 1;
  for (int d = 0; d < problem.ndim; ++d) {
    strips *= strips_along(problem, binning, d);
  }
  const auto blocks =
      static_cast<int>(smaller<int64_t>(divide_up(strips, gpu.threads), gpu.max_blocks));
  visit_arithmetic(problem.inputs[kA].dtype, problem.inputs[kB].dtype, [&]<class Value>(Value) {
    launch(pool_strips<Value>, blocks, gpu.threads, gpu.stream, problem, binning, strips, target);
  });
  if (const Notable* slots = target.notable; slots != nullptr) {
    launch(merge_notable, 1, gpu.threads, gpu.stream, slots, blocks * gpu.threads, target.notable);
    launch(merge_notable, 1, 1, gpu.stream, slots, gpu.threads, result);
  }
}

}  // namespace

void make_profile(const ProfileProblem& problem, const Gpu& gpu, Notable* scratch,
                  ProfileTarget target) {
  constexpr GridAxis kOneBin{0, 1, 1};
  const ProfileTarget cells_only{target.cells, nullptr, nullptr};
  pool_by(problem, gpu, {0, {kOneBin, kOneBin}, kWhole, 0, 1},
          {target.cells, target.histogram, problem.detail.notable ? scratch : nullptr},
          target.notable);
  for (int d = 0; d < problem.ndim; ++d) {
    if (const ProfileDim& dim = problem.dims[d]; dim.width > 0) {
      pool_by(problem, gpu, {dim.first_cell, {{dim.origin, dim.width, 1}, kOneBin}, d, 0, 1},
              cells_only, nullptr);
    }
  }
  if (problem.first_tile > 0) {
    pool_by(problem, gpu, {problem.first_tile, {problem.grid[0], problem.grid[1]}, kGrid, 0, 1},
            cells_only, nullptr);
  }
}

}  // namespace torchclose::cuda
