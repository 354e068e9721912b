#include "prepare_accuracy.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>

#include "cpu/accuracy_layout.h"
#include "cpu/accuracy_survey.h"

namespace torchclose {
namespace {

constexpr const char* kAccuracyNames[] = {"actual", "expected", "baseline", "mask"};
constexpr int64_t kFieldsOfCell = sizeof(accuracy::Totals) / sizeof(double);

at::Device accuracy_device(const AccuracyInputs& inputs) {
  for (const at::Tensor* tensor : inputs) {
    if (tensor != nullptr && !tensor->is_cpu()) {
      return tensor->device();
    }
  }
  return at::kCPU;
}

Operand accuracy_operand(const at::Tensor& tensor, int input, at::Device device) {
  const DType dtype = checked_dtype(tensor, kAccuracyNames[input]);
  const bool is_elsewhere = tensor.device() != device;
  TORCH_CHECK(tensor.layout() == at::kStrided &&
                  (!is_elsewhere || (tensor.is_cpu() && tensor.dim() == 0)) &&
                  (input != accuracy::kMask || dtype == DType::Bool),
              "torchclose: expected `", kAccuracyNames[input], "` to be a strided ",
              input == accuracy::kMask ? "bool " : "", "tensor on ", device);
  return {tensor.const_data_ptr(), dtype, tensor.is_conj(), tensor.is_neg(), is_elsewhere};
}

accuracy::Task accuracy_task(const std::string& name) {
  TORCH_CHECK(name == "errors" || name == "sample" || name == "units",
              "torchclose: expected `task` to be errors, sample or units, but got ", name);
  using accuracy::Task;
  return name == "errors" ? Task::kErrors : (name == "sample" ? Task::kSample : Task::kUnits);
}

const accuracy::FillSizes* fill_sizes(const OptionalTensor& fill, at::Device device) {
  if (!fill) {
    return nullptr;
  }
  TORCH_CHECK(fill->device() == device && fill->scalar_type() == at::kDouble &&
                  fill->is_contiguous() && fill->nbytes() == sizeof(accuracy::FillSizes),
              "torchclose: expected `fill` to be three float64 numbers on ", device);
  return static_cast<const accuracy::FillSizes*>(fill->const_data_ptr());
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

accuracy::Cells checked_cells(const at::Tensor& cells, int64_t least) {
  TORCH_CHECK(cells.scalar_type() == at::kDouble && cells.is_contiguous() && cells.dim() == 2 &&
                  cells.size(0) >= least && cells.size(1) == kFieldsOfCell,
              "torchclose: expected `cells` to be a result of _accuracy");
  return {static_cast<const accuracy::Totals*>(cells.const_data_ptr()),
          static_cast<size_t>(cells.size(0))};
}

template <auto conclude>
std::vector<double> from_cells(const at::Tensor& cells, at::IntArrayRef shape,
                               at::ArrayRef<double> rules) {
  const accuracy::Layout layout(shape);
  return conclude(checked_cells(cells, layout.cell_count), layout, rules);
}

at::Tensor accuracy_fill(const at::Tensor& cells, at::ArrayRef<double> rules) {
  const auto sample = checked_cells(cells, accuracy::kWholeCells).subspan(accuracy::kWholeCells);
  at::Tensor fill = at::empty({sizeof(accuracy::FillSizes) / sizeof(double)}, cells.options());
  *static_cast<accuracy::FillSizes*>(fill.mutable_data_ptr()) =
      accuracy::sizes_of_fill(sample, rules);
  return fill;
}

// For tests: the fields of each of the layout's families.
std::vector<int64_t> accuracy_families(at::IntArrayRef shape) {
  std::vector<int64_t> numbers;
  const accuracy::Layout layout(shape);
  for (const auto& [dim, size, first_cell, count, shift] : layout.families) {
    numbers.insert(numbers.end(), {dim, size, first_cell, count, shift});
  }
  return numbers;
}

// The row-major positions of the sample.
std::vector<int64_t> accuracy_sample(int64_t numel) {
  std::vector<int64_t> positions;
  for (int64_t sample = 0; sample < accuracy::sample_count(numel); ++sample) {
    positions.push_back(accuracy::sampled_index(sample, numel));
  }
  return positions;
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

at::Tensor accuracy_cells(FillCells fill_cells, const AccuracyInputs& inputs,
                          const AccuracyOptions& options, at::IntArrayRef shape,
                          at::IntArrayRef origin) {
  const at::DimVector part = checked_part(inputs, shape, origin);
  const accuracy::Layout layout(shape);
  const accuracy::Task task = accuracy_task(options.task);
  const at::Device device = accuracy_device(inputs);
  const int64_t count = task == accuracy::Task::kSample
                            ? accuracy::kWholeCells + accuracy::sample_count(layout.numel)
                            : layout.cell_count;
  at::Tensor cells = at::zeros({count, kFieldsOfCell}, at::dtype(at::kDouble).device(device));
  if (c10::multiply_integers(part) == 0) {
    return cells;
  }
  accuracy::Problem problem = accuracy_problem(inputs, layout, part, shape, origin);
  problem.equal_nan = options.equal_nan;
  problem.task = task;
  problem.fill = fill_sizes(options.fill, device);
  problem.nearness = options.nearness;
  for (int input = 0; input < accuracy::kInputs && inputs[input] != nullptr; ++input) {
    problem.inputs[input] = accuracy_operand(*inputs[input], input, device);
  }
  // The kernels read a mask only from their own device.
  if (Operand& mask = problem.inputs[accuracy::kMask]; mask.is_host_scalar) {
    if (value_of(*static_cast<const Bool*>(mask.data)) == 0) {
      return cells;
    }
    mask = {};
  }
  fill_cells(problem, device, static_cast<accuracy::Totals*>(cells.mutable_data_ptr()));
  return cells;
}

TORCH_LIBRARY_FRAGMENT(torchclose, library) {
  library.def(
      "_accuracy(Tensor actual, Tensor expected, Tensor baseline, Tensor? mask, Tensor? fill, "
      "str task, bool equal_nan, float nearness, int[] shape, int[] origin) -> Tensor");
  // It reads the flags of lazy views itself, and its result has no gradient.
  for (const auto key :
       {at::DispatchKey::Autograd, at::DispatchKey::Conjugate, at::DispatchKey::Negative}) {
    library.impl("_accuracy", torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
  const auto on_host = [&](const char* name, const char* signature, auto* function) {
    library.def((std::string(name) + signature).c_str());
    library.impl(name, torch::dispatch(at::DispatchKey::CPU, function));
    library.impl(name,
                 torch::dispatch(at::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  };
  const char* of_cells = "(Tensor cells, int[] shape, float[] rules) -> float[]";
  on_host("_accuracy_survey", of_cells, &from_cells<accuracy::survey>);
  on_host("_accuracy_worst_slices", of_cells, &from_cells<accuracy::worst_slices>);
  on_host("_accuracy_fill", "(Tensor cells, float[] rules) -> Tensor", accuracy_fill);
  library.def("_accuracy_families(int[] shape) -> int[]", accuracy_families);
  library.def("_accuracy_sample(int numel) -> int[]", accuracy_sample);
  library.def(
      "_accuracy_dims(Tensor actual, Tensor expected, Tensor baseline, Tensor? mask, int[] shape, "
      "int[] origin) -> int[]",
      accuracy_dims);
}

}  // namespace torchclose
