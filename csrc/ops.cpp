// The schemas, and the kernels that belong to no device.
#include <torch/library.h>

#include <map>

#include "core/accuracy.h"
#include "prepare.h"

namespace torchclose {
namespace {

at::Tensor allclose_meta(const Call& call) { return call.empty_verdict(); }

at::Tensor isclose_meta(const Call& call) { return call.empty_mask(); }

Statistics compare_meta(const Call& call) { return call.empty_statistics(); }

at::Tensor record_meta(const Call& call) { return empty_records(1, call.device()); }

// Each dimension's size and strides, as the kernel of `fold` would get them.
std::vector<int64_t> dims(const std::string& fold, const at::Tensor& a, const at::Tensor& b,
                          const OptionalTensor& mask, const OptionalTensor& atol_tensor) {
  const Call call(a, b, 0, 0, false, false, mask, atol_tensor);
  const Problem problem = fold == "allclose"  ? call.problem_for_verdict()
                          : fold == "isclose" ? call.problem_for_mask(call.empty_mask())
                                              : call.problem_for_record();
  std::vector<int64_t> numbers;
  for (const auto& [size, stride] : c10::ArrayRef(problem.dims, problem.ndim)) {
    numbers.insert(numbers.end(), {size, stride.a, stride.b, stride.out, stride.mask, stride.atol});
  }
  return numbers;
}

// Python finds a field of a struct by its name, among the 8-byte words of a tensor's row.
int64_t column(const std::string& field) {
#define TORCHCLOSE_FIELD(type, name) \
  { #type "." #name, offsetof(type, name) }
  using accuracy::Totals;
  static const std::map<std::string, size_t> offsets{
      TORCHCLOSE_FIELD(Record, worst_index), TORCHCLOSE_FIELD(Record, mismatches),
      TORCHCLOSE_FIELD(Record, nonfinite_mismatches), TORCHCLOSE_FIELD(Record, tolerance_used),
      TORCHCLOSE_FIELD(Totals, maxima)};
#undef TORCHCLOSE_FIELD
  TORCH_CHECK(offsets.contains(field), "torchclose: _column knows no field ", field);
  return static_cast<int64_t>(offsets.at(field) / sizeof(int64_t));
}

// Reached when no backend has a kernel. The checks in Call have named any bad layout or dtype.
template <class Result>
Result refuse(const Call& call) {
  TORCH_CHECK(
      !call.device().is_cuda(),
      "torchclose: got a CUDA tensor, but this build is CPU-only. Reinstall torchclose with "
      "a CUDA build of torch, the CUDA toolkit's nvcc, and TORCHCLOSE_CUDA=1");
  TORCH_CHECK_NOT_IMPLEMENTED(false, "torchclose: expected CPU or CUDA tensors, but got ",
                              call.device());
}

void refuse_all(torch::Library& library) {
  library.impl("allclose", kernel<refuse<at::Tensor>>);
  library.impl("isclose", kernel<refuse<at::Tensor>>);
  library.impl("compare", kernel<refuse<Statistics>>);
  library.impl("_record", kernel<refuse<at::Tensor>>);
}

// The kernels read the flags of lazy views themselves, and no result has a gradient.
void fall_through(torch::Library& library) {
  for (const char* name : {"allclose", "isclose", "compare", "_record", "_profile"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace

// Saved models name these schemas: only ever append arguments, with defaults.
TORCH_LIBRARY(torchclose, library) {
  const std::string arguments =
      "(Tensor a, Tensor b, float rtol=1e-05, float atol=1e-08, bool equal_nan=False, "
      "bool symmetric=False, Tensor? mask=None, Tensor? atol_tensor=None)";
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  library.def(("allclose" + arguments + " -> Tensor").c_str(), tags);
  library.def(("isclose" + arguments + " -> Tensor").c_str(), tags);
  library.def(("compare" + arguments + " -> (Tensor counts, Tensor figures)").c_str(), tags);
  // Private: compare in two halves, so that ranks can exchange records in between.
  library.def(("_record" + arguments + " -> Tensor").c_str());
  // Private: what a failure's diagnosis is made from. See prepare_profile.h.
  library.def(
      "_profile(Tensor a, Tensor b, float rtol, float atol, bool equal_nan, bool symmetric, "
      "Tensor? mask, Tensor? atol_tensor, Tensor? factor, Tensor? offset, int[] window, int[] "
      "grid, float[] levels, bool sums, bool notable, bool picture) -> (Tensor, Tensor, Tensor)");
  library.def("_summarize(Tensor records, int numel, bool both_integers) -> (Tensor, Tensor)");
  library.def("_column(str field) -> int", column);
  // Private: for the tests that run the CUDA kernels outside of PyTorch.
  library.def("_dims(str fold, Tensor a, Tensor b, Tensor? mask, Tensor? atol_tensor) -> int[]",
              dims);
}

TORCH_LIBRARY_IMPL(torchclose, Meta, library) {
  library.impl("allclose", kernel<allclose_meta>);
  library.impl("isclose", kernel<isclose_meta>);
  library.impl("compare", kernel<compare_meta>);
  library.impl("_record", kernel<record_meta>);
}

TORCH_LIBRARY_IMPL(torchclose, CompositeExplicitAutograd, library) { refuse_all(library); }
TORCH_LIBRARY_IMPL(torchclose, NestedTensorCPU, library) { refuse_all(library); }
TORCH_LIBRARY_IMPL(torchclose, NestedTensorCUDA, library) { refuse_all(library); }
TORCH_LIBRARY_IMPL(torchclose, Autograd, library) { fall_through(library); }
TORCH_LIBRARY_IMPL(torchclose, Conjugate, library) { fall_through(library); }
TORCH_LIBRARY_IMPL(torchclose, Negative, library) { fall_through(library); }
TORCH_LIBRARY_IMPL(torchclose, ZeroTensor, library) { fall_through(library); }

}  // namespace torchclose
