#pragma once

#include "tegula/Runtime/abi.h"

#include <cstddef>

namespace tegula::runtime {

struct CpuKernel {
  TegulaKernel entry;
  size_t scratchBytes;
  /// Its programs may wait for each other, so no thread may claim two at once.
  bool mayWait;
};

enum class Outcome { Done, Fault, Interrupted, OutOfMemory };

/// As many threads as this process's affinity and CPU quota can keep busy.
int defaultThreadCount();

/// Runs a grid on the calling thread and the pool, `threads` in all. It needs no Python and may be
/// called from any thread. If given, `interrupted` is asked on the calling thread now and then, and
/// true abandons the programs where they are. More threads start while programs wait for each
/// other.
Outcome runGrid(const CpuKernel &kernel, const uint64_t *arguments, const int32_t *grid,
                int threads, TegulaFault *fault, bool (*interrupted)() = nullptr);

} // namespace tegula::runtime
