#include "prepare_accuracy.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>

#include "cpu/accuracy_judge.h"

namespace torchclose {
namespace {

constexpr const char* kAccuracyNames[] = {"actual", "expected", "baseline", "mask"};
constexpr int64_t kFieldsOfCell = sizeof(accuracy::Totals) / sizeof(double);

Operand accuracy_operand(const AccuracyInputs& inputs, int input) {
  const at::Tensor& tensor = *inputs[input];
  const DType dtype = checked_dtype(tensor, kAccuracyNames[input]);
  TORCH_CHECK(tensor.layout() == at::kStrided && tensor.device() == inputs[0]->device() &&
                  (input != accuracy::kMask || dtype == DType::Bool),
              "torchclose: expected `", kAccuracyNames[input], "` to be a strided ",
              input == accuracy::kMask ? "bool " : "", "tensor on ", inputs[0]->device());
  return {tensor.const_data_ptr(), dtype, tensor.is_conj(), tensor.is_neg()};
}

// 0 where the tensor is broadcast. Dimensions count from the last, which is -1.
int64_t stride_from_end(const at::Tensor* tensor, int64_t dim) {
  return tensor == nullptr || -dim > tensor->dim() || tensor->size(dim) == 1 ? 0
                                                                             : tensor->stride(dim);
}

// First the dimension to run along, then the one that best fills cache lines beside it.
void order_accuracy_dims(accuracy::Problem& problem) {
  // A shorter run spends more on its cells than it saves by being dense.
  constexpr int64_t kEnoughInRun = 16;
  const std::span dims(problem.dims, problem.ndim);
  // As unsigned, a broadcast dimension comes last.
  const auto stride_of = [](int input) {
    return [input](const accuracy::Dim& dim) {
      return static_cast<uint64_t>(dim.strides.of[input] - 1);
    };
  };
  const auto bring = [](auto from, auto to) { std::rotate(to, from, from + 1); };
  std::ranges::sort(dims, {}, stride_of(accuracy::kExpected));
  for (const int input : {accuracy::kBaseline, accuracy::kActual}) {
    if (const auto densest = std::ranges::min_element(dims, {}, stride_of(input));
        densest > dims.begin()) {
      bring(densest, dims.begin() + 1);
    }
  }
  bring(std::ranges::max_element(
            dims, {}, [](const accuracy::Dim& dim) { return smaller(dim.size, kEnoughInRun); }),
        dims.begin());
}

accuracy::Problem accuracy_problem(const AccuracyInputs& inputs, const accuracy::Layout& layout,
                                   at::IntArrayRef part, at::IntArrayRef shape,
                                   at::IntArrayRef origin) {
  TORCH_CHECK(layout.families.size() <= accuracy::kMaxDims,
              "torchclose: expected at most 32 dimensions longer than 1, but got ", shape);
  accuracy::Problem problem{};
  problem.whole_numel = layout.numel;
  int64_t index_stride = layout.numel;
  for (const accuracy::Layout::Family& family : layout.families) {
    index_stride /= family.size;
    accuracy::Dim& dim = problem.dims[problem.ndim++];
    dim = {1, {}, 0, family.size, index_stride, family.first_cell, family.shift};
    if (family.dim >= 0) {
      dim.size = part[family.dim];
      dim.origin = origin.empty() ? 0 : origin[family.dim];
      for (int input = 0; input < accuracy::kInputs; ++input) {
        dim.strides.of[input] = stride_from_end(inputs[input], family.dim - std::ssize(shape));
      }
    }
  }
  order_accuracy_dims(problem);
  return problem;
}

at::DimVector checked_part(const AccuracyInputs& inputs, at::IntArrayRef shape,
                           at::IntArrayRef origin) {
  at::DimVector part;
  for (const at::Tensor* tensor : inputs) {
    part = tensor == nullptr ? part : at::infer_size_dimvector(part, tensor->sizes());
  }
  bool fits = origin.empty() ? shape == at::IntArrayRef(part)
                             : part.size() == shape.size() && origin.size() == shape.size();
  for (size_t d = 0; fits && d < origin.size(); ++d) {
    fits = origin[d] >= 0 && origin[d] <= shape[d] - part[d];
  }
  TORCH_CHECK(fits, "torchclose: expected tensors that lie within the shape ", shape,
              ", but got the shape ", at::IntArrayRef(part));
  return part;
}

// The fields of accuracy::Conclusions, in their order.
std::vector<double> judge_accuracy(const at::Tensor& cells, at::IntArrayRef shape, double eps,
                                   double tiny, bool has_baseline) {
  const accuracy::Layout layout(shape);
  TORCH_CHECK(cells.is_cpu() && cells.is_contiguous() && cells.scalar_type() == at::kDouble &&
                  cells.numel() == layout.cell_count * kFieldsOfCell,
              "torchclose: expected `cells` to come from _accuracy, and to lie on the CPU");
  const auto numbers = bit_cast<std::array<double, sizeof(accuracy::Conclusions) / sizeof(double)>>(
      judge(static_cast<const accuracy::Totals*>(cells.const_data_ptr()), layout,
            {eps, tiny, has_baseline}));
  return {numbers.begin(), numbers.end()};
}

// For the tests that run the CUDA kernels outside of PyTorch: the number of cells, and the Dims.
std::vector<int64_t> accuracy_dims(const at::Tensor& actual, const at::Tensor& expected,
                                   const at::Tensor& baseline, const OptionalTensor& mask,
                                   at::IntArrayRef shape, at::IntArrayRef origin) {
  const AccuracyInputs inputs{&actual, &expected, &baseline, mask ? &*mask : nullptr};
  const accuracy::Layout layout(shape);
  const accuracy::Problem problem =
      accuracy_problem(inputs, layout, checked_part(inputs, shape, origin), shape, origin);
  std::vector<int64_t> numbers(1 + problem.ndim * sizeof(accuracy::Dim) / sizeof(int64_t));
  numbers[0] = layout.cell_count;
  memcpy(numbers.data() + 1, problem.dims, problem.ndim * sizeof(accuracy::Dim));
  return numbers;
}

}  // namespace

at::Tensor accuracy_cells(FillCells fill, const AccuracyInputs& inputs, bool equal_nan, double eps,
                          at::IntArrayRef shape, at::IntArrayRef origin) {
  const at::DimVector part = checked_part(inputs, shape, origin);
  const accuracy::Layout layout(shape);
  const at::Device device = inputs[0]->device();
  at::Tensor cells =
      at::zeros({layout.cell_count, kFieldsOfCell}, at::dtype(at::kDouble).device(device));
  if (c10::multiply_integers(part) > 0) {
    accuracy::Problem problem = accuracy_problem(inputs, layout, part, shape, origin);
    problem.equal_nan = equal_nan;
    problem.eps = eps;
    for (int input = 0; input < accuracy::kInputs && inputs[input] != nullptr; ++input) {
      problem.inputs[input] = accuracy_operand(inputs, input);
    }
    fill(problem, device, static_cast<accuracy::Totals*>(cells.mutable_data_ptr()));
  }
  return cells;
}

TORCH_LIBRARY_FRAGMENT(torchclose, library) {
  library.def(
      "_accuracy(Tensor actual, Tensor expected, Tensor baseline, Tensor? mask, bool equal_nan, "
      "float eps, int[] shape, int[] origin) -> Tensor");
  // It reads the flags of lazy views itself, and its result has no gradient.
  for (const auto key :
       {at::DispatchKey::Autograd, at::DispatchKey::Conjugate, at::DispatchKey::Negative}) {
    library.impl("_accuracy", torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
  library.def(
      "_judge_accuracy(Tensor cells, int[] shape, float eps, float tiny, bool has_baseline) -> "
      "float[]",
      judge_accuracy);
  library.def(
      "_accuracy_dims(Tensor actual, Tensor expected, Tensor baseline, Tensor? mask, int[] shape, "
      "int[] origin) -> int[]",
      accuracy_dims);
}

}  // namespace torchclose
