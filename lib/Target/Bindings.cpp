#include "tegula/Target/Target.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;
using namespace tegula;

NB_MODULE(_llvm, m) {
  nb::set_leak_warnings(false);
  nb::class_<Machine>(m, "Machine")
      .def(nb::init<std::string, std::string, std::string>())
      .def_ro("triple", &Machine::triple)
      .def_ro("cpu", &Machine::cpu)
      .def_ro("features", &Machine::features);
  m.def("host_machine", hostMachine);
  m.def("version", llvmVersion);
  m.def("set_option", setOption);
  m.def("optimize", optimize, nb::call_guard<nb::gil_scoped_release>());
  m.def("emit", [](const std::string &ir, const Machine &machine, bool assembly, int level) {
    std::string output;
    {
      nb::gil_scoped_release unlocked;
      output = emit(ir, machine, assembly, level);
    }
    return nb::bytes(output.data(), output.size());
  });
  nb::class_<LoadedObject>(m, "LoadedObject")
      .def("__init__",
           [](LoadedObject *self, nb::bytes object) {
             new (self) LoadedObject(std::string(object.c_str(), object.size()));
           })
      .def("address", &LoadedObject::address);
}
