// What Python needs beside torch.ops: a quick way to the dispatcher, build facts, and the choice
// of instruction set.
#include <ATen/PythonTorchFunctionTLS.h>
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
using Verdicts = at::Tensor(const at::Tensor&, const at::Tensor&, double, double, bool, bool,
                            const OptionalTensor&, const OptionalTensor&);

bool is_tensor(handle x) { return THPVariable_CheckExact(x.ptr()); }
bool is_tensor_or_none(handle x) { return x.is_none() || is_tensor(x); }
bool is_number(handle x) { return PyFloat_CheckExact(x.ptr()) || PyLong_CheckExact(x.ptr()); }
bool is_bool(handle x) { return PyBool_Check(x.ptr()); }

OptionalTensor unpack_optional(handle x) {
  return x.is_none() ? std::nullopt : OptionalTensor(THPVariable_Unpack(x.ptr()));
}

// torch.ops takes longer to parse its arguments than the operator takes on a small pair. This
// calls the same operator, but returns None unless all is plain: subclasses, __torch_function__
// modes and the wording of type errors are left to torch.ops.
auto shortcut_to(const char* name) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Verdicts>();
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
    return pybind11::cast(call());
    END_HANDLE_TH_ERRORS_PYBIND
  };
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("allclose", shortcut_to("torchclose::allclose"));
  module.def("isclose", shortcut_to("torchclose::isclose"));
  module.attr("compiler") = __VERSION__;
  module.def("instruction_set", torchclose::cpu::instruction_set_name);
  module.def("instruction_sets", torchclose::cpu::instruction_set_names);
  module.def("force_instruction_set", torchclose::cpu::force_instruction_set,
             pybind11::arg("name"));
}
