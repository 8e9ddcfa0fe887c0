#include "tegula/Target/Target.h"

#include "Interruptible.h"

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
  m.def("optimize", [](std::string ir, Machine machine, std::string pipeline,
                       std::vector<std::string> libraries) {
    return runInterruptibly([=] { return optimize(ir, machine, pipeline, libraries); });
  });
  m.def(
      "emit",
      [](std::string ir, Machine machine, bool assembly, int level,
         std::vector<std::string> skipped) {
        std::string output =
            runInterruptibly([=] { return emit(ir, machine, assembly, level, skipped); });
        return nb::bytes(output.data(), output.size());
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("skipped") = std::vector<std::string>());
  nb::class_<LoadedObject>(m, "LoadedObject")
      .def("__init__",
           [](LoadedObject *self, nb::bytes object) {
             new (self) LoadedObject(std::string(object.c_str(), object.size()));
           })
      .def("address", &LoadedObject::address);
}
