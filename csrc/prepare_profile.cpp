#include "prepare_profile.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "prepare.h"

namespace torchclose {
namespace {

constexpr const char* kNames[kInputs] = {"a", "b", "mask", "atol_tensor", "factor", "offset"};
constexpr int64_t kMaxCells = 1 << 20;
// A shorter run spends more on its cells than it saves by being dense.
constexpr int64_t kShortRun = 16;

struct Window {
  int64_t start, count, step, origin, width, bins;
};

constexpr size_t kWindowFields = sizeof(Window) / sizeof(int64_t);

void check(bool holds, const char* name, const char* what) {
  TORCH_CHECK(holds, "torchclose: expected `", name, "` of _profile to ", what);
}

Operand checked_input(const at::Tensor& tensor, Input input, const at::Tensor& a) {
  const DType dtype = checked_dtype(tensor, kNames[input]);
  check(tensor.layout() == at::kStrided && tensor.device() == a.device(), kNames[input],
        "be strided, and on the device of `a`");
  const bool is_coefficient = input == kFactor || input == kOffset;
  check(is_coefficient ? tensor.dim() == 0 || tensor.dim() == a.dim() : tensor.sizes() == a.sizes(),
        kNames[input], "have the dimensions of `a`");
  check((!is_coefficient || dtype == DType::Double) && (input != kMask || dtype == DType::Bool) &&
            (input != kAtol || is_real_float(dtype)),
        kNames[input], "have its own kind of dtype");
  check(!tensor._is_zerotensor(), kNames[input], "have memory");
  return {tensor.const_data_ptr(), dtype, tensor.is_conj(), tensor.is_neg()};
}

// Moves the input to the window's first element, and returns its stride within the window.
int64_t enter(Operand& operand, const at::Tensor& tensor, Input input, int64_t d, Window window) {
  const bool is_coefficient = input == kFactor || input == kOffset;
  if (is_coefficient && (tensor.dim() == 0 || tensor.size(d) == 1)) {
    return 0;
  }
  const int64_t start = is_coefficient ? window.origin : window.start;
  const int64_t step = is_coefficient ? 1 : window.step;
  check(start >= 0 && step > 0 && start + (window.count - 1) * step < tensor.size(d), "window",
        "lie within the inputs");
  operand.data =
      static_cast<const char*>(operand.data) + start * tensor.stride(d) * tensor.element_size();
  return step * tensor.stride(d);
}

void add_dim(ProfileProblem& problem, const ProfileInputs& inputs, int64_t d, Window window,
             int64_t index_stride, at::IntArrayRef grid) {
  ProfileDim dim{window.count,       {}, index_stride * window.step, window.origin, window.width,
                 problem.cell_count, {}};
  for (int input = 0; input < kInputs; ++input) {
    if (inputs[input]) {
      dim.strides[input] =
          enter(problem.inputs[input], *inputs[input], static_cast<Input>(input), d, window);
    }
  }
  check(window.origin >= 0 &&
            (window.width == 0 || window.origin + window.count <= window.width * window.bins),
        "window", "have a bin for each position");
  problem.first_index += window.start * index_stride;
  for (size_t axis = 0; axis < 2 && !grid.empty(); ++axis) {
    dim.weights[axis] = grid[axis * grid.size() / 2 + 3 + d];
    problem.grid[axis].base += window.origin * dim.weights[axis];
  }
  if (window.count > 1 || window.width > 0) {
    check(problem.ndim < kMaxProfileDims, "a", "have at most 32 dimensions longer than 1");
    problem.dims[problem.ndim++] = dim;
  }
}

void check_grid(const ProfileProblem& problem, int axis) {
  const GridAxis& bins = problem.grid[axis];
  int64_t least = bins.base;
  int64_t most = bins.base;
  for (int d = 0; d < problem.ndim; ++d) {
    const int64_t reach = (problem.dims[d].size - 1) * problem.dims[d].weights[axis];
    (reach < 0 ? least : most) += reach;
  }
  check(least >= 0 && most < bins.width * bins.count, "grid", "have a tile for each element");
}

// First the dimension to run along, then the one that best fills cache lines beside it.
void order_dims(ProfileProblem& problem) {
  const auto by_stride_of = [](Input input) {
    // As unsigned, a broadcast dimension comes last.
    const auto key = [input](const ProfileDim& dim) {
      return static_cast<uint64_t>((dim.size > 1 ? dim.strides[input] : 0) - 1);
    };
    return [key](const ProfileDim& x, const ProfileDim& y) { return key(x) < key(y); };
  };
  ProfileDim* dims = problem.dims;
  ProfileDim* end = dims + problem.ndim;
  const auto bring = [](ProfileDim* from, ProfileDim* to) { std::rotate(to, from, from + 1); };
  std::stable_sort(dims, end, by_stride_of(kA));
  ProfileDim* densest_of_b = std::min_element(dims, end, by_stride_of(kB));
  if (densest_of_b > dims) {
    bring(densest_of_b, dims + 1);
  }
  bring(std::max_element(dims, end,
                         [](const ProfileDim& x, const ProfileDim& y) {
                           return smaller(x.size, kShortRun) < smaller(y.size, kShortRun);
                         }),
        dims);
}

}  // namespace

Profile profile(FillProfile fill, const ProfileInputs& inputs, Tolerance tolerance,
                at::IntArrayRef window, at::IntArrayRef grid, at::ArrayRef<double> levels,
                Detail detail) {
  const at::Tensor& a = *inputs[kA];
  const size_t rank = a.dim();
  check(window.size() == kWindowFields * rank, "window", "have six numbers for each dimension");
  check(grid.empty() || grid.size() == 2 * (3 + rank), "grid", "describe two axes");
  check(levels.size() == 4, "levels", "be four numbers");
  check(inputs[kFactor].has_value() == inputs[kOffset].has_value(), "factor", "come with `offset`");

  ProfileProblem problem{{}, tolerance, {levels[0], levels[1], levels[2], levels[3]}, detail};
  for (int input = 0; input < kInputs; ++input) {
    if (inputs[input]) {
      problem.inputs[input] = checked_input(*inputs[input], static_cast<Input>(input), a);
    }
  }
  problem.rounding = message_rounding(problem.inputs[kA].dtype, problem.inputs[kB].dtype);
  for (size_t axis = 0; axis < 2 && !grid.empty(); ++axis) {
    const int64_t* numbers = grid.data() + axis * grid.size() / 2;
    check(numbers[1] > 0 && numbers[2] > 0 && numbers[2] <= kMaxCells, "grid", "have tiles");
    problem.grid[axis] = {numbers[0], numbers[1], numbers[2]};
  }

  problem.cell_count = 1;
  bool is_empty = false;
  for (size_t d = 0; d < rank; ++d) {
    is_empty |= window[d * kWindowFields + 1] <= 0;
  }
  for (size_t d = 0; d < rank; ++d) {
    Window part{};
    memcpy(&part, window.data() + d * kWindowFields, sizeof(part));
    check(part.width >= 0 && part.bins >= 0 && part.bins <= kMaxCells, "window", "have few bins");
    if (!is_empty) {
      const int64_t index_stride = c10::multiply_integers(a.sizes().slice(d + 1));
      add_dim(problem, inputs, static_cast<int64_t>(d), part, index_stride, grid);
    }
    problem.cell_count += part.bins;
  }
  if (!grid.empty()) {
    problem.first_tile = problem.cell_count;
    problem.cell_count += problem.grid[0].count * problem.grid[1].count;
  }
  check(problem.cell_count <= kMaxCells, "window", "have few bins");

  const at::TensorOptions doubles = at::dtype(at::kDouble).device(a.device());
  const at::Tensor cells = at::zeros({kTerms, problem.cell_count}, doubles);
  const at::Tensor notable =
      at::full({sizeof(Notable) / sizeof(Leader), 2}, -1, doubles.dtype(at::kLong));
  const at::Tensor histogram = at::zeros({kHistogramBins}, doubles);
  if (!is_empty) {
    if (problem.ndim == 0) {
      problem.dims[problem.ndim++].size = 1;
    }
    for (int axis = 0; axis < 2 && !grid.empty(); ++axis) {
      check_grid(problem, axis);
    }
    order_dims(problem);
    fill(problem, a.device(),
         {cells.mutable_data_ptr<double>(), histogram.mutable_data_ptr<double>(),
          static_cast<Notable*>(notable.mutable_data_ptr())});
  }
  return {cells, notable, histogram};
}

}  // namespace torchclose
