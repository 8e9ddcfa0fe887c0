// The callable behind `kernel[grid]`: binds arguments to parameters, and walks a chain of wrappers
// down to a launch.
#include "Dispatch.h"

#include <structmember.h>

#include <limits>
#include <new>

namespace tegula::dispatch {

Known known;

namespace {

struct Dispatcher {
  PyObject base;
  vectorcallfunc vectorcall;
  PyObject *names;     ///< A tuple of the parameters' names.
  PyObject *positions; ///< A dict from each name to its position.
  PyObject *byValue;   ///< A byte for each parameter: whether its exact value matters.
  PyObject *defaults;  ///< A tuple with a value or `known.missing` for each parameter.
  PyObject *slow;      ///< Called as `(grid, args, kwargs)` for whatever the tables do not cover.
  PyObject *table;     ///< A dict from fingerprints to entries.
  PyObject *inner;     ///< For a wrapper, the dispatcher that it forwards to. Else None.
  PyObject *computed;  ///< For heuristics, a tuple of (name, function). Else None.
  int takesStream;

  std::array<PyObject **, 8> references() {
    return {&names, &positions, &byValue, &defaults, &slow, &table, &inner, &computed};
  }
};

enum LaunchEntry { Watches, Result, Types, Plan, OnFailure, Implied, Announcement };
enum AnnouncementField { WrittenArrays, WriteCheck, IncrementVersion };
enum KeywordEntry { Added = 1, OwnerDict, Notes };

PyObject *item(PyObject *tuple, Py_ssize_t index) { return PyTuple_GET_ITEM(tuple, index); }

/// `Watch` in python/tegula/frontend/dependencies.py defines this.
bool holds(PyObject *watch) {
  PyObject *holder = item(watch, 0), *name = item(watch, 1), *expected = item(watch, 2);
  auto isExpected = [&](PyObject *found) { return (found ? found : known.missing) == expected; };
  if (name != Py_None && PyDict_CheckExact(holder))
    return isExpected(PyDict_GetItemWithError(holder, name));
  if (name == Py_None && PyList_CheckExact(holder))
    return PyList_GET_SIZE(holder) == 0;
  if (name == Py_None && PyCell_Check(holder))
    return isExpected(PyCell_GET(holder));
  Keeper keeper;
  if (name == Py_None)
    return keeper.take(PyObject_CallNoArgs(holder)) == Py_True;
  PyObject *found = keeper.take(PyObject_GetAttr(holder, name));
  if (!found && PyErr_ExceptionMatches(PyExc_AttributeError))
    PyErr_Clear();
  return !PyErr_Occurred() && isExpected(found);
}

/// The arguments of one launch, as wrappers add to them.
class Call {
public:
  explicit Call(const Dispatcher &outermost) : shape(outermost) {}

  bool bind(PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    Py_ssize_t parameters = PyTuple_GET_SIZE(shape.names);
    positional = count;
    for (Py_ssize_t index = 0; index < parameters; ++index)
      values.push(index < count ? args[index] : nullptr);
    for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); ++index)
      if (!set(item(keywords, index), args[count + index]))
        return false;
    return count <= parameters;
  }

  bool set(PyObject *name, PyObject *value) {
    if (PyObject *position = PyDict_GetItemWithError(shape.positions, name)) {
      Py_ssize_t index = PyLong_AsSsize_t(position);
      values[index] = value;
      return index >= positional;
    }
    if (shape.takesStream && PyUnicode_Compare(name, known.stream) == 0) {
      stream = value;
      return true;
    }
    for (Option &option : options)
      if (PyUnicode_Compare(option.name, name) == 0) {
        option.value = value;
        return true;
      }
    options.push({name, value});
    return !PyErr_Occurred();
  }

  /// A wrapper tells a default from the same value given, since it may supply that parameter.
  PyObject *describe(const Dispatcher &level, Fingerprint &fingerprint) {
    fingerprint.addPositionalCount(positional);
    const char *byValue = PyBytes_AS_STRING(level.byValue);
    for (size_t index = 0; index < values.size(); ++index) {
      PyObject *value = valueOrDefault(index);
      if (!values[index] && (!value || level.inner != Py_None))
        fingerprint.addAbsent();
      else if (!(byValue[index] ? fingerprint.addConstant(value) : fingerprint.addArgument(value)))
        return nullptr;
    }
    for (const Option &option : options)
      if (!fingerprint.addConstant(option.name) || !fingerprint.addConstant(option.value))
        return nullptr;
    return fingerprint.finish();
  }

  /// What Python remembered for such a call, if nothing that it rests on has changed.
  PyObject *lookUp(const Dispatcher &level, Fingerprint &fingerprint) {
    PyObject *key = describe(level, fingerprint);
    PyObject *entry = key ? PyDict_GetItemWithError(level.table, key) : nullptr;
    if (!entry)
      return nullptr;
    keeper.take(Py_NewRef(entry));
    PyObject *watches = item(entry, Watches);
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(watches); ++index)
      if (!holds(item(watches, index)))
        return nullptr;
    return entry;
  }

  /// Calls a user's function with every argument by name.
  PyObject *ask(PyObject *function, PyObject *implied = Py_None) {
    PyObject *named = keeper.take(PyDict_Copy(shape.positions)); // It has the right keys already.
    if (!named)
      return nullptr;
    for (size_t index = 0; index < values.size(); ++index) {
      PyObject *name = item(shape.names, index), *value = valueOrDefault(index);
      if (value ? PyDict_SetItem(named, name, value) : PyDict_DelItem(named, name))
        return nullptr;
    }
    for (const Option &option : options)
      if (PyDict_SetItem(named, option.name, option.value))
        return nullptr;
    if (implied != Py_None && PyDict_Update(named, implied))
      return nullptr;
    seen.clear(); // The function may resize a tensor.
    return keeper.take(PyObject_CallOneArg(function, named));
  }

  /// False if several streams are involved, since Python must then order them with events.
  bool findStream(const Fingerprint &fingerprint, std::optional<void *> &found) {
    if (stream != Py_None) {
      PyObject *handle = stream;
      if (!PyLong_CheckExact(handle))
        handle = keeper.take(PyObject_CallOneArg(known.streamHandle, stream));
      found = handle ? PyLong_AsVoidPtr(handle) : nullptr;
    }
    // CU_STREAM_LEGACY is another name for the null stream.
    auto canonical = [](void *handle) { return uintptr_t(handle) == 1 ? nullptr : handle; };
    for (const Array &array : fingerprint.arrays) {
      std::optional<void *> own;
      if (!streamOf(array, own) || (own && found && canonical(*own) != canonical(*found)))
        return false;
      found = own ? own : found;
    }
    return !PyErr_Occurred();
  }

  Keeper keeper;
  SeenArrays seen;

private:
  PyObject *valueOrDefault(size_t index) const {
    PyObject *value = values[index] ? values[index] : item(shape.defaults, index);
    return value == known.missing ? nullptr : value;
  }

  struct Option {
    PyObject *name, *value;
  };
  const Dispatcher &shape;
  InlineVector<PyObject *, 32> values;
  InlineVector<Option, 8> options;
  Py_ssize_t positional = 0;
  PyObject *stream = Py_None;
};

bool passThroughWrapper(const Dispatcher &wrapper, Call &call) {
  if (wrapper.computed != Py_None) {
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(wrapper.computed); ++index) {
      PyObject *rule = item(wrapper.computed, index), *value = call.ask(item(rule, 1));
      if (!value || !call.set(item(rule, 0), value))
        return false;
    }
    return true;
  }
  Fingerprint fingerprint(call.keeper, call.seen);
  PyObject *entry = call.lookUp(wrapper, fingerprint), *name, *value;
  if (!entry)
    return false;
  for (Py_ssize_t at = 0; PyDict_Next(item(entry, Added), &at, &name, &value);)
    if (!call.set(name, value))
      return false;
  return PyDict_Update(item(entry, OwnerDict), item(entry, Notes)) == 0;
}

bool readGrid(PyObject *given, Grid &grid, Keeper &keeper) {
  if (PyList_Check(given) && !(given = keeper.take(PyList_AsTuple(given))))
    return false;
  Py_ssize_t rank = PyTuple_Check(given) ? PyTuple_GET_SIZE(given) : 1;
  if (rank < 1 || rank > 3)
    return false;
  grid = {1, 1, 1};
  for (Py_ssize_t axis = 0; axis < rank; ++axis) {
    long long size = PyLong_AsLongLong(PyTuple_Check(given) ? item(given, axis) : given);
    if (size < 0 || size > std::numeric_limits<int32_t>::max())
      return false;
    grid[axis] = int32_t(size);
  }
  return true;
}

/// Does as `announce_writes` in python/tegula/arguments/writes.py. False if that raised.
bool announceWrites(PyObject *entry, const Fingerprint &fingerprint, Keeper &keeper) {
  PyObject *announcement = item(entry, Announcement);
  if (announcement == Py_None)
    return true;
  PyObject *positions = item(announcement, WrittenArrays), *check;
  PyObject *tensors = keeper.take(PyTuple_New(PyTuple_GET_SIZE(positions)));
  if (!tensors)
    return false;
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(positions); ++index) {
    const Array &array = fingerprint.arrays[PyLong_AsSize_t(item(positions, index))];
    PyTuple_SET_ITEM(tensors, index, Py_NewRef(array.owner));
  }
  if (PyContextVar_Get(item(announcement, WriteCheck), nullptr, &check))
    return false;
  if (keeper.take(check) != Py_None &&
      !keeper.take(PyObject_CallFunctionObjArgs(check, item(entry, Result), tensors, nullptr)))
    return false;
  return keeper.take(PyObject_CallOneArg(item(announcement, IncrementVersion), tensors));
}

/// Empty if the call is Python's to make. Otherwise its result, which is null if it raised.
std::optional<PyObject *> launchWarm(const Dispatcher *level, PyObject *givenGrid,
                                     PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
  Call call(*level);
  if (!call.bind(args, count, keywords))
    return {};
  for (; level->inner != Py_None; level = reinterpret_cast<Dispatcher *>(level->inner))
    if (!passThroughWrapper(*level, call))
      return {};
  if (PyDict_GET_SIZE(level->table) == 0)
    return {};

  Fingerprint fingerprint(call.keeper, call.seen);
  Parameters parameters;
  PyObject *entry = call.lookUp(*level, fingerprint);
  if (!entry || !packSlots(fingerprint, item(entry, Types), parameters))
    return {};
  if (PyCallable_Check(givenGrid) && !(givenGrid = call.ask(givenGrid, item(entry, Implied))))
    return nullptr;
  Grid grid;
  std::optional<void *> stream;
  PyObject *plan = item(entry, Plan);
  if (!readGrid(givenGrid, grid, call.keeper) || !prepare(plan, grid, fingerprint, parameters) ||
      !call.findStream(fingerprint, stream))
    return {};
  bool isEmpty = !grid[0] || !grid[1] || !grid[2];
  if (!isEmpty && !announceWrites(entry, fingerprint, call.keeper))
    return nullptr;
  if (!isEmpty && !launch(plan, grid, parameters, stream.value_or(nullptr), item(entry, OnFailure)))
    return nullptr;
  return Py_NewRef(item(entry, Result));
}

/// False if the pending exception is an interrupt or an exit, which must not be lost.
bool dropError() {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
    return false;
  PyErr_Clear();
  return true;
}

PyObject *dispatch(PyObject *self, PyObject *const *args, size_t flags, PyObject *keywords) try {
  auto *dispatcher = reinterpret_cast<Dispatcher *>(self);
  Py_ssize_t count = PyVectorcall_NARGS(flags) - 1;
  if (count < 0)
    return PyErr_Format(PyExc_TypeError, "a dispatcher takes the grid first");
  PyObject *grid = *args++;
  if (auto result = launchWarm(dispatcher, grid, args, count, keywords))
    return *result;
  if (!dropError())
    return nullptr;

  Keeper keeper;
  PyObject *positional = keeper.take(PyTuple_New(count)), *named = keeper.take(PyDict_New());
  if (!positional || !named)
    return nullptr;
  for (Py_ssize_t index = 0; index < count; ++index)
    PyTuple_SET_ITEM(positional, index, Py_NewRef(args[index]));
  for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); ++index)
    if (PyDict_SetItem(named, item(keywords, index), args[count + index]))
      return nullptr;
  return PyObject_CallFunctionObjArgs(dispatcher->slow, grid, positional, named, nullptr);
} catch (const std::bad_alloc &) {
  return PyErr_NoMemory();
}

/// An integer as it is, an array as its address and its storage's two ends, and a float as None.
PyObject *listLeaves(const Fingerprint &fingerprint) {
  using Word = unsigned long long;
  PyObject *listed = PyTuple_New(fingerprint.leaves.size());
  const Array *array = fingerprint.arrays.begin();
  for (size_t index = 0; listed && index < fingerprint.leaves.size(); ++index) {
    auto [kind, bits] = fingerprint.leaves[index];
    PyObject *shown;
    if (kind == Leaf::Pointer) {
      shown = Py_BuildValue("KKK", Word(bits), Word(array->storage.low), Word(array->storage.high));
      ++array;
    } else {
      shown = Py_BuildValue(kind == Leaf::Signed     ? "L"
                            : kind == Leaf::Unsigned ? "K"
                                                     : "",
                            Word(bits));
    }
    if (!shown || PyTuple_SetItem(listed, index, shown))
      Py_CLEAR(listed);
  }
  return listed;
}

/// For Python, as it fills a table: (key, the values passed, pinned objects), or None.
PyObject *fingerprintOf(PyObject *self, PyObject *const *args, Py_ssize_t count,
                        PyObject *keywords) try {
  auto &dispatcher = *reinterpret_cast<Dispatcher *>(self);
  Call call(dispatcher);
  Fingerprint fingerprint(call.keeper, call.seen);
  PyObject *key =
      call.bind(args, count, keywords) ? call.describe(dispatcher, fingerprint) : nullptr;
  if (!key)
    return dropError() ? Py_NewRef(Py_None) : nullptr;
  PyObject *pinned = PyTuple_New(fingerprint.pinned.size());
  for (size_t index = 0; pinned && index < fingerprint.pinned.size(); ++index)
    PyTuple_SET_ITEM(pinned, index, Py_NewRef(fingerprint.pinned[index]));
  return Py_BuildValue("ONN", key, listLeaves(fingerprint), pinned);
} catch (const std::bad_alloc &) {
  return PyErr_NoMemory();
}

PyObject *bindGrid(PyObject *self, PyObject *grid) { return PyMethod_New(self, grid); }

PyObject *create(PyTypeObject *type, PyObject *args, PyObject *) {
  Dispatcher given;
  if (!PyArg_ParseTuple(args, "O!O!SO!OO!OOp", &PyTuple_Type, &given.names, &PyDict_Type,
                        &given.positions, &given.byValue, &PyTuple_Type, &given.defaults,
                        &given.slow, &PyDict_Type, &given.table, &given.inner, &given.computed,
                        &given.takesStream))
    return nullptr;
  auto *self = reinterpret_cast<Dispatcher *>(type->tp_alloc(type, 0));
  if (!self)
    return nullptr;
  self->vectorcall = dispatch;
  self->takesStream = given.takesStream;
  for (size_t index = 0; index < given.references().size(); ++index)
    *self->references()[index] = Py_NewRef(*given.references()[index]);
  return &self->base;
}

// There is no tp_clear: the fields never change, and every cycle also passes through a dict.
int traverse(PyObject *self, visitproc visit, void *arg) {
  Py_VISIT(Py_TYPE(self));
  for (PyObject **reference : reinterpret_cast<Dispatcher *>(self)->references())
    Py_VISIT(*reference);
  return 0;
}

void destroy(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  for (PyObject **reference : reinterpret_cast<Dispatcher *>(self)->references())
    Py_CLEAR(*reference);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject *configure(PyObject *, PyObject *args) {
  if (!PyArg_ParseTuple(args, "O!O!O!O!OOOO", &PyType_Type, &known.ndarray, &PyType_Type,
                        &known.numpyScalar, &PyType_Type, &known.constexprType, &PyType_Type,
                        &known.buffer, &known.constantKinds, &known.resolve, &known.streamHandle,
                        &known.missing))
    return nullptr;
  Py_INCREF(args);
  known.item = PyUnicode_InternFromString("item");
  known.value = PyUnicode_InternFromString("value");
  known.base = PyUnicode_InternFromString("base");
  known.dlpack = PyUnicode_InternFromString("__dlpack__");
  known.cudaInterface = PyUnicode_InternFromString("__cuda_array_interface__");
  known.stream = PyUnicode_InternFromString("stream");
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

PyObject *addExchange(PyObject *, PyObject *args) {
  PyTypeObject *type;
  PyObject *capsule;
  unsigned long long offset, bytes, isNegated;
  Py_ssize_t handleOffset;
  if (!PyArg_ParseTuple(args, "O!OKKKn", &PyType_Type, &type, &capsule, &offset, &bytes, &isNegated,
                        &handleOffset))
    return nullptr;
  using Query = TensorStorageQueries::Query;
  TensorStorageQueries queries{reinterpret_cast<Query>(offset), reinterpret_cast<Query>(bytes),
                               reinterpret_cast<bool (*)(void *)>(isNegated), handleOffset};
  return PyBool_FromLong(registerExchange(type, capsule, queries));
}

template <typename Function> void *erased(Function *function) {
  return reinterpret_cast<void *>(function);
}

} // namespace

bool addToModule(PyObject *module) {
  static PyMethodDef functions[] = {
      {"configure_dispatch", configure, METH_VARARGS, nullptr},
      {"register_exchange", addExchange, METH_VARARGS, nullptr},
      {"layouts_of", reinterpret_cast<PyCFunction>(erased(layoutsOf)), METH_FASTCALL, nullptr},
      {}};
  static PyMethodDef methods[] = {{"bind", bindGrid, METH_O, nullptr},
                                  {"fingerprint",
                                   reinterpret_cast<PyCFunction>(erased(fingerprintOf)),
                                   METH_FASTCALL | METH_KEYWORDS, nullptr},
                                  {}};
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Dispatcher, vectorcall), READONLY, nullptr},
      {}};
  static PyType_Slot slots[] = {{Py_tp_new, erased(create)},
                                {Py_tp_dealloc, erased(destroy)},
                                {Py_tp_traverse, erased(traverse)},
                                {Py_tp_call, erased(PyVectorcall_Call)},
                                {Py_tp_methods, methods},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec = {"tegula._native._runtime.Dispatcher", sizeof(Dispatcher), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                                 Py_TPFLAGS_IMMUTABLETYPE,
                             slots};
  Keeper keeper;
  PyObject *type = keeper.take(PyType_FromSpec(&spec));
  return type && PyModule_AddObjectRef(module, "Dispatcher", type) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

} // namespace tegula::dispatch
