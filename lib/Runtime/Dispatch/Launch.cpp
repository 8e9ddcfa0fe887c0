#include "../GpuKernel.h"
#include "Dispatch.h"

#include "tegula/Runtime/Pool.h"
#include "tegula/Runtime/Preconditions.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <utility>

namespace tegula::dispatch {

namespace {

enum CpuField { Entry, ScratchBytes, MayWait, Threads, CpuFields };
enum GpuField { Kernel, Preconditions, GpuFields };

template <typename T> T field(PyObject *plan, int index) {
  return (T)PyLong_AsSize_t(PyTuple_GET_ITEM(plan, index));
}

double asDouble(const Leaf &leaf) {
  if (leaf.kind == Leaf::Float)
    return std::bit_cast<double>(leaf.bits);
  return leaf.kind == Leaf::Signed ? double(int64_t(leaf.bits)) : double(leaf.bits);
}

template <typename T> bool packInteger(const Leaf &leaf, uint64_t &slot) {
  slot = std::make_unsigned_t<T>(leaf.bits);
  if (leaf.kind == Leaf::Signed)
    return std::in_range<T>(int64_t(leaf.bits));
  return leaf.kind == Leaf::Unsigned && std::in_range<T>(leaf.bits);
}

bool pack(const Leaf &leaf, char type, uint64_t &slot) {
  switch (type) {
  case 'P':
    return packInteger<uint64_t>(leaf, slot) || leaf.kind == Leaf::Pointer;
  case 'b':
    return packInteger<int8_t>(leaf, slot);
  case 'B':
    return packInteger<uint8_t>(leaf, slot);
  case 'h':
    return packInteger<int16_t>(leaf, slot);
  case 'H':
    return packInteger<uint16_t>(leaf, slot);
  case 'i':
    return packInteger<int32_t>(leaf, slot);
  case 'I':
    return packInteger<uint32_t>(leaf, slot);
  case 'q':
    return packInteger<int64_t>(leaf, slot);
  case 'Q':
    return packInteger<uint64_t>(leaf, slot);
  case '?':
    slot = asDouble(leaf) != 0;
    return true;
  case 'f':
    slot = std::bit_cast<uint32_t>(float(asDouble(leaf)));
    return true;
  case 'd':
    slot = std::bit_cast<uint64_t>(asDouble(leaf));
    return true;
  }
  return false;
}

bool wasInterrupted() {
  PyGILState_STATE state = PyGILState_Ensure();
  bool interrupted = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return interrupted;
}

bool report(PyObject *onFailure, PyObject *details) {
  Keeper keeper;
  if (keeper.take(details) && keeper.take(PyObject_CallOneArg(onFailure, details)))
    PyErr_SetString(PyExc_SystemError, "a launch failed, but its failure was not raised");
  return false;
}

bool launchOnCpu(PyObject *plan, const Grid &grid, const uint64_t *slots, PyObject *onFailure) {
  runtime::CpuKernel kernel{field<TegulaKernel>(plan, Entry), field<size_t>(plan, ScratchBytes),
                            field<bool>(plan, MayWait)};
  int threads = field<int>(plan, Threads);
  TegulaFault fault{};
  PyThreadState *state = PyEval_SaveThread();
  runtime::Outcome outcome = runGrid(kernel, slots, grid.data(), threads, &fault, wasInterrupted);
  PyEval_RestoreThread(state);
  if (outcome == runtime::Outcome::OutOfMemory)
    PyErr_NoMemory();
  if (PyErr_Occurred())
    return false;
  if (outcome != runtime::Outcome::Fault)
    return true;
  using Word = long long;
  return report(onFailure, Py_BuildValue("(LLLLLL)", Word(fault.site), Word(fault.program[0]),
                                         Word(fault.program[1]), Word(fault.program[2]),
                                         Word(fault.lane), Word(fault.detail)));
}

bool isGpuPlan(PyObject *plan) { return PyTuple_GET_SIZE(plan) == GpuFields; }

const runtime::GpuKernel &gpuKernelOf(PyObject *plan) {
  return *reinterpret_cast<const runtime::GpuKernel *>(
      PyBytes_AS_STRING(PyTuple_GET_ITEM(plan, Kernel)));
}

bool launchOnGpu(const runtime::GpuKernel &kernel, const Grid &grid, Parameters &parameters,
                 void *stream, PyObject *onFailure) {
  // The driver blocks when its queue is full.
  PyThreadState *state = PyEval_SaveThread();
  CUdeviceptr scratch = 0;
  CUresult status = CUDA_SUCCESS;
  if (size_t bytes = kernel.launch.scratch_bytes)
    status = kernel.driver.memAllocFromPoolAsync(&scratch, bytes * grid[0] * grid[1] * grid[2],
                                                 kernel.scratchPool, stream);
  if (!status) {
    status = kernel.enqueue(grid.data(), stream, parameters.slots.begin(), parameters.maps.begin(),
                            scratch, 0);
    CUresult freed = scratch ? kernel.driver.memFreeAsync(scratch, stream) : CUDA_SUCCESS;
    status = status ? status : freed;
  }
  PyEval_RestoreThread(state);
  return !status || report(onFailure, PyLong_FromLong(status));
}

} // namespace

bool packSlots(const Fingerprint &fingerprint, PyObject *types, Parameters &parameters) {
  const char *type = PyBytes_AS_STRING(types);
  std::string_view letters(type, PyBytes_GET_SIZE(types));
  bool takesBounds = letters.ends_with('+');
  if (letters.size() - takesBounds != fingerprint.leaves.size())
    return false;
  for (const Leaf &leaf : fingerprint.leaves) {
    uint64_t slot;
    if (!pack(leaf, *type++, slot))
      return false;
    parameters.slots.push(slot);
  }
  if (!takesBounds)
    return true;
  for (const Array &array : fingerprint.arrays) {
    parameters.slots.push(array.storage.low - array.address);
    parameters.slots.push(array.storage.high - array.address);
  }
  return size_t(std::ranges::count(letters, 'P')) == fingerprint.arrays.size();
}

bool prepare(PyObject *plan, const Grid &grid, const Fingerprint &fingerprint,
             Parameters &parameters) {
  if (!isGpuPlan(plan))
    return true;
  const runtime::GpuKernel &kernel = gpuKernelOf(plan);
  for (int axis = 0; axis < 3; ++axis)
    if (grid[axis] > kernel.gridLimits[axis])
      return false;
  if (int64_t{grid[0]} * grid[1] * grid[2] > kernel.mostPrograms)
    return false;
  PyObject *steps = PyTuple_GET_ITEM(plan, Preconditions);
  if (!runtime::preconditionsHold(
          {PyBytes_AS_STRING(steps), size_t(PyBytes_GET_SIZE(steps))}, grid.data(),
          [&](int64_t position) { return int64_t(fingerprint.leaves[position].bits); }))
    return false;
  CUcontext current = nullptr;
  if (kernel.driver.ctxGetCurrent(&current) || current != kernel.context)
    return false;
  for (int64_t index = 0; index < kernel.launch.tensor_maps; ++index) {
    CUtensorMap map;
    if (kernel.encodeMap(index, parameters.slots.begin(), map))
      return false;
    parameters.maps.push(map);
  }
  return true;
}

bool launch(PyObject *plan, const Grid &grid, Parameters &parameters, void *stream,
            PyObject *onFailure) {
  return isGpuPlan(plan) ? launchOnGpu(gpuKernelOf(plan), grid, parameters, stream, onFailure)
                         : launchOnCpu(plan, grid, parameters.slots.begin(), onFailure);
}

} // namespace tegula::dispatch
