#include "tegula/Dialect/Access.h"
#include "tegula/Dialect/Registration.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

namespace nb = nanobind;
using namespace tegula;

namespace {

constexpr const char *operationCapsule = "mlir.ir.Operation._CAPIPtr",
                     *typeCapsule = "mlir.ir.Type._CAPIPtr",
                     *attributeCapsule = "mlir.ir.Attribute._CAPIPtr";

nb::object capsuleOf(nb::handle object) {
  static nb::handle name = PyUnicode_InternFromString("_CAPIPtr");
  return nb::getattr(object, name);
}

void *pointerIn(nb::handle capsule, const char *capsuleName) {
  void *pointer = PyCapsule_GetPointer(capsule.ptr(), capsuleName);
  if (!pointer)
    throw nb::python_error();
  return pointer;
}

void *unwrap(nb::handle object, const char *capsuleName) {
  return pointerIn(capsuleOf(object), capsuleName);
}

/// `views` gives each name a function from MLIR's object to ours, or None to leave those out.
nb::list viewsOf(const std::vector<NamedOperation> &operations, nb::handle views) {
  static nb::handle wrap =
      nb::object(nb::module_::import_("mlir.ir").attr("Operation").attr("_CAPICreate")).release();
  std::unordered_map<const char *, nb::object> byName;
  nb::list found;
  for (const auto &[operation, name] : operations) {
    nb::object &view = byName[name.data()];
    if (!view.is_valid())
      view = views[nb::str(name.data(), name.size())];
    if (!view.is_none())
      found.append(view(wrap(nb::capsule(operation, operationCapsule))));
  }
  return found;
}

/// By context and type. A new context may lie where a dead one lay, so it empties this.
auto &descriptions() {
  static auto *known =
      new std::unordered_map<const void *, std::unordered_map<const void *, nb::object>>;
  return *known;
}

/// The element and the shape of a type, or of a value's.
nb::object describe(nb::handle subject, int part) {
  nb::object capsule = capsuleOf(subject);
  const void *type = PyCapsule_IsValid(capsule.ptr(), typeCapsule)
                         ? pointerIn(capsule, typeCapsule)
                         : typeOfValue(pointerIn(capsule, "mlir.ir.Value._CAPIPtr"));
  auto &known = descriptions()[contextOfType(type)];
  if (auto found = known.find(type); found != known.end())
    return nb::borrow(PyTuple_GET_ITEM(found->second.ptr(), part));
  // Making Python objects may let another thread in.
  auto [element, shape] = describeType(type);
  nb::tuple description = nb::make_tuple(element, nb::tuple(nb::cast(shape)));
  descriptions()[contextOfType(type)][type] = description;
  return description[part];
}

} // namespace

NB_MODULE(_dialects, m) {
  nb::set_leak_warnings(false);
  m.def("register_dialects", [](nb::handle context) {
    descriptions().clear();
    registerDialects(unwrap(context, "mlir.ir.Context._CAPIPtr"));
  });
  m.def("bases_of",
        [](nb::handle attribute) { return basesOf(unwrap(attribute, attributeCapsule)); });
  m.def("tile_in", [](nb::handle type) {
    const void *tile = tileIn(unwrap(type, typeCapsule));
    if (!tile)
      throw nb::type_error("expected the type of a buffer or a view");
    return type.attr("_CAPICreate")(nb::capsule(tile, typeCapsule)).attr("maybe_downcast")();
  });
  m.def("translate_to_llvm",
        [](nb::handle operation) { return translateToLLVM(unwrap(operation, operationCapsule)); });

  m.def("operations_inside", [](nb::handle operation, nb::handle views) {
    return viewsOf(operationsInside(unwrap(operation, operationCapsule)), views);
  });
  m.def("operations_of", [](nb::handle block, nb::handle views) {
    return viewsOf(operationsOfBlock(unwrap(block, "mlir.ir.Block._CAPIPtr")), views);
  });
  m.def("element_of", [](nb::handle subject) { return describe(subject, 0); });
  m.def("shape_of", [](nb::handle subject) { return describe(subject, 1); });
  m.def("print_operation", [](nb::handle operation, bool withLocations) {
    return printOperation(unwrap(operation, operationCapsule), withLocations);
  });

  m.def("address_of", [](nb::handle object) {
    nb::object capsule = capsuleOf(object);
    return reinterpret_cast<uintptr_t>(pointerIn(capsule, PyCapsule_GetName(capsule.ptr())));
  });
  nb::class_<OperationForm>(m, "OperationForm")
      .def(
          "__init__",
          [](OperationForm *self, std::string_view name, nb::handle type, nb::handle attributes) {
            new (self) OperationForm(name, type.is_none() ? nullptr : unwrap(type, typeCapsule),
                                     unwrap(attributes, attributeCapsule));
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("append", [](const OperationForm &self, uintptr_t block, uintptr_t location,
                        const std::vector<uintptr_t> &operands,
                        const std::vector<uintptr_t> &successors) {
        return reinterpret_cast<uintptr_t>(appendOperation(self, reinterpret_cast<void *>(block),
                                                           reinterpret_cast<void *>(location),
                                                           operands, successors));
      });
}
