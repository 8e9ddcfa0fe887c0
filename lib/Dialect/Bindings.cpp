#include "tegula/Dialect/Registration.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

namespace nb = nanobind;

static void *unwrap(nb::handle object, const char *capsuleName) {
  void *pointer = PyCapsule_GetPointer(object.attr("_CAPIPtr").ptr(), capsuleName);
  if (!pointer)
    throw nb::python_error();
  return pointer;
}

NB_MODULE(_dialects, m) {
  m.def("register_dialects", [](nb::handle context) {
    tegula::registerDialects(unwrap(context, "mlir.ir.Context._CAPIPtr"));
  });
  m.def("translate_to_llvm", [](nb::handle operation) {
    return tegula::translateToLLVM(unwrap(operation, "mlir.ir.Operation._CAPIPtr"));
  });
}
