// What Python needs beside torch.ops: a quick way to the dispatcher, build facts, and the choice
// of instruction set.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "cpu/choice.h"

namespace {

using pybind11::handle;
using pybind11::object;
using OptionalTensor = std::optional<at::Tensor>;
using Statistics = std::tuple<at::Tensor, at::Tensor>;
template <class Result>
using Signature = Result(const at::Tensor&, const at::Tensor&, double, double, bool, bool,
                         const OptionalTensor&, const OptionalTensor&);

bool is_tensor(handle x) { return THPVariable_CheckExact(x.ptr()); }
bool is_tensor_or_none(handle x) { return x.is_none() || is_tensor(x); }
bool is_number(handle x) { return PyFloat_CheckExact(x.ptr()) || PyLong_CheckExact(x.ptr()); }
bool is_bool(handle x) { return PyBool_Check(x.ptr()); }

OptionalTensor unpack_optional(handle x) {
  return x.is_none() ? std::nullopt : OptionalTensor(THPVariable_Unpack(x.ptr()));
}

object to_python(const at::Tensor& verdicts) { return pybind11::cast(verdicts); }

template <class T>
object to_list(const at::Tensor& vector) {
  if (!vector.is_cpu() || at::isTensorSubclassLike(vector)) {
    return pybind11::cast(vector).attr("tolist")();
  }
  const T* values = vector.const_data_ptr<T>();
  return pybind11::cast(std::vector<T>(values, values + vector.numel()));
}

object to_python(const Statistics& statistics) {
  return pybind11::make_tuple(to_list<int64_t>(std::get<0>(statistics)),
                              to_list<double>(std::get<1>(statistics)));
}

// torch.ops takes longer to parse its arguments than the operator takes on a small pair. This
// calls the same operator, but returns None unless all is plain: subclasses, __torch_function__
// modes and the wording of type errors are left to torch.ops.
template <class Result>
auto shortcut_to(const char* name) {
  const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature<Result>>();
  return [op](handle a, handle b, handle rtol, handle atol, handle equal_nan, handle symmetric,
              handle mask, handle atol_tensor) -> object {
    HANDLE_TH_ERRORS
    if (!is_tensor(a) || !is_tensor(b) || !is_number(rtol) || !is_number(atol) ||
        !is_bool(equal_nan) || !is_bool(symmetric) || !is_tensor_or_none(mask) ||
        !is_tensor_or_none(atol_tensor) || at::impl::torch_function_mode_enabled()) {
      return pybind11::none();
    }
    const auto call = [&, rtol = rtol.cast<double>(), atol = atol.cast<double>(),
                       mask = unpack_optional(mask), atol_tensor = unpack_optional(atol_tensor)] {
      const pybind11::gil_scoped_release unlocked;
      return op.call(THPVariable_Unpack(a.ptr()), THPVariable_Unpack(b.ptr()), rtol, atol,
                     equal_nan.ptr() == Py_True, symmetric.ptr() == Py_True, mask, atol_tensor);
    };
    return to_python(call());
    END_HANDLE_TH_ERRORS_PYBIND
  };
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("allclose", shortcut_to<at::Tensor>("torchclose::allclose"));
  module.def("isclose", shortcut_to<at::Tensor>("torchclose::isclose"));
  module.def("compare", shortcut_to<Statistics>("torchclose::compare"));
  module.attr("compiler") = __VERSION__;
  module.def("instruction_set", torchclose::cpu::instruction_set_name);
  module.def("instruction_sets", torchclose::cpu::instruction_set_names);
  module.def("force_instruction_set", torchclose::cpu::force_instruction_set,
             pybind11::arg("name"));
}
