// What Python needs that is no operator: build facts and the choice of instruction set.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/choice.h"

PYBIND11_MODULE(_native, module) {
  module.attr("compiler") = __VERSION__;
  module.def("instruction_set", torchclose::cpu::instruction_set_name);
  module.def("instruction_sets", torchclose::cpu::instruction_set_names);
  module.def("force_instruction_set", torchclose::cpu::force_instruction_set,
             pybind11::arg("name"));
}
