#include "Dispatch/Dispatch.h"
#include "Xla/Launch.h"

#include "tegula/Runtime/Pool.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include <bit>
#include <cstring>
#include <vector>

namespace nb = nanobind;
using namespace tegula::runtime;

using FaultRecord = std::array<int64_t, sizeof(TegulaFault) / sizeof(int64_t)>;

static bool pythonWasInterrupted() {
  nb::gil_scoped_acquire locked;
  return PyErr_CheckSignals() != 0;
}

static std::optional<FaultRecord> runFromPython(uintptr_t entry, size_t scratchBytes, bool mayWait,
                                                nb::bytes packed, std::array<int32_t, 3> grid,
                                                int threads) {
  std::vector<uint64_t> slots(packed.size() / sizeof(uint64_t) + 1);
  std::memcpy(slots.data(), packed.data(), packed.size());
  TegulaFault fault{};
  Outcome outcome;
  {
    nb::gil_scoped_release unlocked;
    outcome = runGrid({reinterpret_cast<TegulaKernel>(entry), scratchBytes, mayWait}, slots.data(),
                      grid.data(), threads, &fault, pythonWasInterrupted);
  }
  if (PyErr_Occurred())
    throw nb::python_error();
  if (outcome == Outcome::OutOfMemory)
    throw std::bad_alloc();
  if (outcome == Outcome::Fault)
    return std::bit_cast<FaultRecord>(fault);
  return std::nullopt;
}

NB_MODULE(_runtime, m) {
  nb::set_leak_warnings(false);
  m.def("default_thread_count", defaultThreadCount);
  m.def("run_grid", runFromPython);
  tegula::xla::addToModule(m);
  if (!tegula::dispatch::addToModule(m.ptr()))
    throw nb::python_error();
}
