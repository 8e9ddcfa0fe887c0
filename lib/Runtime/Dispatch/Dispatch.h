// Warm launches. python/tegula/arguments/dispatch.py explains the scheme and fills the tables.
//
// A function here that returns false means "leave this call to Python". It may have set an
// exception, which is dropped unless it is an interrupt: Python will meet the same problem, and say
// it better.
#pragma once

#include "../Cuda.h"
#include "InlineVector.h"

#include <Python.h>

#include <array>
#include <cstdint>
#include <optional>

namespace tegula::dispatch {

/// Python objects that `configure_dispatch` was given. They live as long as the process.
struct Known {
  PyTypeObject *ndarray, *numpyScalar, *constexprType, *buffer;
  PyObject *constantKinds; ///< Types that are compiled in wherever they are passed.
  PyObject *resolve;       ///< Applies adapters, and makes a `Buffer` of any other array.
  PyObject *streamHandle;
  PyObject *missing;
  PyObject *item, *value, *stream, *base, *dlpack,
      *cudaInterface; ///< Names.
};
extern Known known;

/// Owns references until a call ends.
class Keeper {
public:
  PyObject *take(PyObject *object) {
    if (object)
      objects.push(object);
    return object;
  }
  ~Keeper() {
    for (PyObject *object : objects)
      Py_DECREF(object);
  }

private:
  InlineVector<PyObject *, 16> objects;
};

struct Exchange;

/// The addresses from a first byte to just past a last one.
struct ByteRange {
  uint64_t low, high;

  uint64_t size() const { return high - low; }
  bool overlaps(const ByteRange &other) const {
    return std::max(low, other.low) < std::min(high, other.high);
  }
};

struct Array {
  uint64_t address;
  ByteRange extent, storage;
  uint64_t elementType; ///< Equal only for equal types. Its meaning depends on the framework.
  uint64_t itemSize;
  int32_t device; ///< -1 for the host.
  bool readonly;
  const Exchange *exchange; ///< Knows the current stream, if set.
  PyObject *stream;         ///< Or else this does, if set.
  PyObject *owner;          ///< The framework's own object, for all but a plain NumPy array.
};

/// Functions of PyTorch's stable C interface, and where in a Python tensor the handle for them is.
struct TensorStorageQueries {
  using Query = int32_t (*)(void *handle, int64_t *result);
  Query offset, bytes;
  bool (*isNegated)(void *handle); ///< Of ATen, since that interface has none.
  Py_ssize_t handleOffset;
};

/// Takes a dict of tensors and Nones, and whether to refuse those that require gradients. Gives
/// bytes that hold each one's type, device, shape, strides and address modulo 16, or else None.
PyObject *layoutsOf(PyObject *, PyObject *const *arguments, Py_ssize_t count);

bool readNumpy(PyObject *object, Array &array);
bool readBuffer(PyObject *object, Array &array);
bool readTensor(const Exchange &exchange, PyObject *object, Array &array);
const Exchange *exchangeFor(PyTypeObject *type);
bool registerExchange(PyTypeObject *type, PyObject *capsule, const TensorStorageQueries &queries);
/// Leaves `stream` empty if the array's framework names none.
bool streamOf(const Array &array, std::optional<void *> &stream);

/// A value that the kernel is passed.
struct Leaf {
  enum Kind : uint8_t { Signed, Unsigned, Float, Pointer } kind;
  uint64_t bits;
};

/// Arrays that were costly to read. Each wrapper of a kernel describes the same ones.
struct SeenArray {
  PyObject *object;
  Array array;
  uint64_t framework;
};
using SeenArrays = InlineVector<SeenArray, 12>;

/// Reduces arguments to words. Two calls with the same words get the same treatment from Python.
class Fingerprint {
public:
  Fingerprint(Keeper &keeper, SeenArrays &seen) : keeper(keeper), seen(seen) {}

  void addAbsent();
  void addPositionalCount(size_t count);
  bool addConstant(PyObject *value, int depth = 0);
  bool addArgument(PyObject *value, int depth = 0);
  /// The words as bytes, once it is known which arrays overlap.
  PyObject *finish();

  InlineVector<Leaf, 32> leaves;
  InlineVector<Array, 12> arrays;
  /// Objects that stand in the words by address, and so must outlive them.
  InlineVector<PyObject *, 8> pinned;

private:
  bool addResolved(PyObject *value, int depth);
  bool addNumber(PyObject *value);
  bool addArray(const Array &array, uint64_t framework);
  void pin(void *object);

  Keeper &keeper;
  SeenArrays &seen;
  InlineVector<uint64_t, 96> words;
};

using Grid = std::array<int32_t, 3>;

/// What the kernel is called with.
struct Parameters {
  InlineVector<uint64_t, 32> slots;
  InlineVector<CUtensorMap, 4> maps;
};

/// Fills a slot for each leaf. `types` has a letter for each, as Python's `struct` has them.
/// A last `+` asks for the bounds of each array too, which a debug build takes.
bool packSlots(const Fingerprint &fingerprint, PyObject *types, Parameters &parameters);

/// `plan` is a tuple. For the CPU: the fields of `CpuKernel`, then threads. For a GPU, as
/// bytes: a `GpuKernel` that takes no fault record, and the preconditions.
///
/// This checks the grid, the preconditions and the current context, and makes the tensor maps.
bool prepare(PyObject *plan, const Grid &grid, const Fingerprint &fingerprint,
             Parameters &parameters);

/// False only with an exception that must be raised: the kernel may have run. `onFailure` is called
/// with a fault record or a CUDA status, to raise it.
bool launch(PyObject *plan, const Grid &grid, Parameters &parameters, void *stream,
            PyObject *onFailure);

/// Adds `Dispatcher` and the functions that go with it to a module.
bool addToModule(PyObject *module);

} // namespace tegula::dispatch
