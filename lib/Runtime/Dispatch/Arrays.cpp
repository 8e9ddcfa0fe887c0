// Reads arrays with no call into Python: NumPy's by layout, and tensors by DLPack's exchange API.
#include "Dispatch.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/ndarraytypes.h>

#include <cstdlib>
#include <cstring>

namespace tegula::dispatch {

/// DLPack 1.x's `DLTensor`.
struct Tensor {
  void *data;
  int32_t deviceType, deviceId, rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byteOffset;
};

/// DLPack 1.x's `DLPackExchangeAPI`.
struct Exchange {
  uint32_t major, minor;
  const Exchange *previous;
  void *allocate, *exportManaged, *importManaged;
  int (*describe)(void *object, Tensor *out);
  int (*currentStream)(int32_t deviceType, int32_t deviceId, void **out);
};

namespace {

constexpr int32_t hostDevice = 1, cudaDevice = 2, pinnedDevice = 3;

struct Registered {
  PyTypeObject *type;
  const Exchange *exchange;
};
InlineVector<Registered, 4> exchanges;

TensorStorageQueries storageQueries;

constexpr int mostBases = 64;

/// False for misaligned elements. Strides count `unit` bytes.
template <typename Int>
bool measure(Array &array, int rank, const Int *shape, const Int *strides, int64_t unit) {
  ByteRange &extent = array.extent = {array.address, array.address + array.itemSize};
  uint64_t offsets = array.address;
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis] == 0) {
      extent = {array.address, array.address};
      return true;
    }
    if (shape[axis] > 1) {
      int64_t step = strides[axis] * unit;
      offsets |= step;
      (step < 0 ? extent.low : extent.high) += (shape[axis] - 1) * step;
    }
  }
  return array.itemSize && (offsets & (array.itemSize - 1)) == 0;
}

bool measureNumpy(PyObject *object, Array &array) {
  auto *fields = reinterpret_cast<PyArrayObject_fields *>(object);
  const PyArray_Descr *type = fields->descr;
  array = {.address = reinterpret_cast<uint64_t>(fields->data),
           .elementType = uint64_t(uint32_t(type->type_num)) << 8 | uint8_t(type->byteorder),
           .itemSize = uint64_t(type->elsize),
           .device = -1,
           .readonly = !(fields->flags & NPY_ARRAY_WRITEABLE)};
  return measure(array, fields->nd, fields->dimensions, fields->strides, 1);
}

bool describeTensor(const Exchange &exchange, PyObject *object, Array &array) {
  Tensor tensor;
  if (exchange.describe(object, &tensor) || (tensor.rank && !tensor.strides))
    return false;
  bool onHost = tensor.deviceType == hostDevice || tensor.deviceType == pinnedDevice;
  if (!onHost && tensor.deviceType != cudaDevice)
    return false;
  array = {.address = reinterpret_cast<uint64_t>(tensor.data) + tensor.byteOffset,
           .elementType = uint64_t(tensor.code) << 24 | uint64_t(tensor.bits) << 16 | tensor.lanes,
           .itemSize = tensor.bits / 8u,
           .device = onHost ? -1 : tensor.deviceId,
           .exchange = &exchange};
  if (!measure(array, tensor.rank, tensor.shape, tensor.strides, array.itemSize))
    return false;
  array.storage = array.extent;
  if (!array.extent.size())
    return true;
  void *handle = reinterpret_cast<char *>(object) + storageQueries.handleOffset;
  int64_t offset, bytes;
  if (!tensor.data || storageQueries.offset(handle, &offset) ||
      storageQueries.bytes(handle, &bytes))
    return false;
  uint64_t start = array.address - offset * array.itemSize;
  array.storage = {start, start + bytes};
  return true;
}

/// The steps of `_storage` in python/tegula/arguments/buffers.py.
bool findNumpyStorage(PyObject *base, Array &array) {
  Keeper keeper;
  array.storage = array.extent;
  auto include = [&](ByteRange found) {
    if (found.low <= array.extent.low && array.extent.low <= found.high)
      array.storage = {std::min(array.storage.low, found.low),
                       std::max(array.storage.high, found.high)};
  };
  for (int count = 0; base && base != Py_None && count < mostBases; ++count) {
    Array whole;
    if (PyObject_TypeCheck(base, known.ndarray)) {
      measureNumpy(base, whole); // A base need not be aligned.
      include(whole.extent);
      base = reinterpret_cast<PyArrayObject_fields *>(base)->base;
      continue;
    }
    if (const Exchange *exchange = exchangeFor(Py_TYPE(base))) {
      if (!describeTensor(*exchange, base, whole))
        return false;
      include(whole.storage);
      return true;
    }
    Py_buffer buffer;
    if (PyObject_CheckBuffer(base) && PyObject_GetBuffer(base, &buffer, PyBUF_SIMPLE) == 0) {
      auto start = reinterpret_cast<uint64_t>(buffer.buf);
      include({start, start + buffer.len});
      PyBuffer_Release(&buffer);
    } else {
      PyErr_Clear();
      if (PyObject_HasAttr(base, known.dlpack) || PyObject_HasAttr(base, known.cudaInterface))
        return false;
    }
    if (PyMemoryView_Check(base))
      base = PyMemoryView_GET_BASE(base);
    else
      base = PyObject_HasAttr(base, known.base) ? keeper.take(PyObject_GetAttr(base, known.base))
                                                : nullptr;
  }
  return !PyErr_Occurred();
}

bool readRange(PyObject *pair, ByteRange &range) {
  if (!PyTuple_Check(pair) || PyTuple_GET_SIZE(pair) != 2)
    return false;
  range = {PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(pair, 0)),
           PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(pair, 1))};
  return true;
}

} // namespace

bool readNumpy(PyObject *object, Array &array) {
  return measureNumpy(object, array) &&
         findNumpyStorage(reinterpret_cast<PyArrayObject_fields *>(object)->base, array);
}

bool readTensor(const Exchange &exchange, PyObject *object, Array &array) {
  // A lazily negated tensor's memory does not hold its values, and DLPack cannot say so.
  return describeTensor(exchange, object, array) &&
         !storageQueries.isNegated(reinterpret_cast<char *>(object) + storageQueries.handleOffset);
}

PyObject *layoutsOf(PyObject *, PyObject *const *arguments, Py_ssize_t count) {
  static PyObject *requiresGrad = PyUnicode_InternFromString("requires_grad");
  if (count != 2 || !PyDict_Check(arguments[0]))
    return PyErr_Format(PyExc_TypeError, "layouts_of takes a dict and a bool");
  InlineVector<int64_t, 48> words;
  Keeper keeper;
  PyObject *value;
  for (Py_ssize_t position = 0; PyDict_Next(arguments[0], &position, nullptr, &value);) {
    if (value == Py_None) {
      words.push(-1);
      continue;
    }
    const Exchange *exchange = exchangeFor(Py_TYPE(value));
    Tensor tensor;
    if (!exchange || exchange->describe(value, &tensor) || (tensor.rank && !tensor.strides) ||
        storageQueries.isNegated(reinterpret_cast<char *>(value) + storageQueries.handleOffset) ||
        (arguments[1] == Py_True &&
         keeper.take(PyObject_GetAttr(value, requiresGrad)) != Py_False)) {
      PyErr_Clear();
      Py_RETURN_NONE;
    }
    for (int64_t word : {tensor.rank, tensor.deviceType, tensor.deviceId,
                         tensor.code << 24 | tensor.bits << 16 | tensor.lanes})
      words.push(word);
    words.push((reinterpret_cast<uint64_t>(tensor.data) + tensor.byteOffset) % 16);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      words.push(tensor.shape[axis]);
      words.push(tensor.strides[axis]);
    }
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char *>(words.begin()),
                                   words.size() * sizeof(int64_t));
}

bool readBuffer(PyObject *object, Array &array) {
  enum { Address, ElementType, Device, Extent, Storage, Readonly, Owner, Stream };
  auto field = [&](int index) { return PyTuple_GET_ITEM(object, index); };
  Py_ssize_t length;
  const char *spelled = PyUnicode_AsUTF8AndSize(field(ElementType), &length);
  if (!spelled || length > 8)
    return false;
  array = {.address = PyLong_AsUnsignedLongLong(field(Address)),
           .device = field(Device) == Py_None ? -1 : int32_t(PyLong_AsLong(field(Device))),
           .readonly = PyObject_IsTrue(field(Readonly)) != 0,
           .stream = field(Stream) == Py_None ? nullptr : field(Stream)};
  for (Py_ssize_t index = 0; index < length; ++index)
    array.elementType = array.elementType << 8 | uint8_t(spelled[index]);
  // The first number in "bf16" or "fp8e5" is the width.
  int bits = std::atoi(spelled + std::strcspn(spelled, "0123456789"));
  array.itemSize = std::max(1, bits / 8);
  return readRange(field(Extent), array.extent) && readRange(field(Storage), array.storage) &&
         !PyErr_Occurred();
}

const Exchange *exchangeFor(PyTypeObject *type) {
  for (const Registered &each : exchanges)
    if (each.type == type)
      return each.exchange;
  return nullptr;
}

bool registerExchange(PyTypeObject *type, PyObject *capsule, const TensorStorageQueries &queries) {
  if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api"))
    return false;
  auto *exchange =
      static_cast<const Exchange *>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  while (exchange && exchange->major != 1)
    exchange = exchange->previous;
  if (!exchange || !exchange->describe)
    return false;
  storageQueries = queries;
  if (!exchangeFor(type)) {
    Py_INCREF(type);
    exchanges.push({type, exchange});
  }
  return true;
}

bool streamOf(const Array &array, std::optional<void *> &stream) {
  if (array.device < 0)
    return true;
  if (array.exchange)
    return array.exchange->currentStream(cudaDevice, array.device, &stream.emplace()) == 0;
  if (array.stream)
    stream = PyLong_AsVoidPtr(array.stream);
  return !PyErr_Occurred();
}

} // namespace tegula::dispatch
