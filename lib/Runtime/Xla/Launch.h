// Launches that Python prepares while JAX lowers a program, and that XLA later runs without it.
#pragma once

#include "../GpuKernel.h"

#include "tegula/Runtime/abi.h"

#include <nanobind/nanobind.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace tegula::xla {

using FaultRecord = std::array<int64_t, sizeof(TegulaFault) / sizeof(int64_t)>;

/// An array argument. Under `vmap` its buffer holds one array for each item of the batch.
struct Operand {
  std::string name;
  size_t slot;
  bool isResult;
  size_t index; ///< Among XLA's results, or its arguments.
  int64_t elements, bytes, alignment;
  std::vector<int64_t> strides; ///< In bytes, for each axis of the batch.
};

/// XLA's threads may copy this without the GIL. The registry holds the last reference.
struct SharedObject : std::shared_ptr<nanobind::object> {
  SharedObject(nanobind::object object)
      : shared_ptr(std::make_shared<nanobind::object>(std::move(object))) {}
};

struct Launch {
  std::string name;
  std::vector<uint64_t> slots;
  std::vector<Operand> operands;
  std::array<int32_t, 3> grid;
  std::vector<int64_t> batch;
  /// Turns a fault record into a message, and keeps the kernel's code loaded.
  SharedObject describeFault;
  /// If set, XLA's last argument holds 64-bit words: the grid, and a value for each of these slots.
  std::optional<std::vector<size_t>> passedSlots;

  int64_t items() const;
  /// The arguments of one item of the batch, given the address of each operand's buffer.
  std::vector<uint64_t> slotsOf(int64_t item, const std::vector<uint64_t> &buffers) const;
};

struct CpuLaunch : Launch {
  uintptr_t entry;
  size_t scratchBytes;
  bool mayWait;
  int threads;

  std::optional<FaultRecord> run(const std::vector<uint64_t> &buffers) const;
};

/// XLA's last result is a workspace, if one is needed: scratch memory, then the fault record.
struct GpuLaunch : Launch {
  std::vector<uint64_t> record; ///< Holds a `GpuKernel`.

  const runtime::GpuKernel &kernel() const {
    return *reinterpret_cast<const runtime::GpuKernel *>(record.data());
  }
  CUcontext contextOf(void *stream) const;
  /// Waits for the stream, and copies from the GPU.
  void fetch(std::vector<uint64_t> &words, const void *address, void *stream) const;
  std::optional<FaultRecord> run(const std::vector<uint64_t> &buffers, uint64_t workspace,
                                 void *stream) const;
};

/// Adds the submodule `xla`.
void addToModule(nanobind::module_ &parent);

} // namespace tegula::xla
