#include "Launch.h"

#include "tegula/Runtime/Pool.h"

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cstring>
#include <stdexcept>
#include <utility>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tegula::xla {

int64_t Launch::items() const {
  int64_t count = 1;
  for (int64_t size : batch)
    count *= size;
  return count;
}

std::vector<uint64_t> Launch::slotsOf(int64_t item, const std::vector<uint64_t> &buffers) const {
  std::vector<uint64_t> filled = slots;
  for (size_t i = 0; i < operands.size(); ++i) {
    uint64_t address = buffers[i];
    int64_t rest = item;
    for (size_t axis = batch.size(); axis-- > 0; rest /= batch[axis])
      address += rest % batch[axis] * operands[i].strides[axis];
    filled[operands[i].slot] = address;
  }
  return filled;
}

namespace {

/// XLA's threads flush denormals to zero. Kernels keep them, on this thread as on the pool's.
class KeptDenormals {
#if defined(__x86_64__)
public:
  KeptDenormals() { _mm_setcsr(_MM_MASK_MASK); }
  ~KeptDenormals() { _mm_setcsr(saved); }

private:
  unsigned saved = _mm_getcsr();
#else
public:
  KeptDenormals() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  ~KeptDenormals() { std::fesetenv(&saved); }

private:
  std::fenv_t saved;
#endif
};

struct Batch {
  const CpuLaunch &launch;
  const std::vector<uint64_t> &buffers;
  int64_t programs;
};

/// A kernel whose programs are those of every item in turn, so that the pool shares out a whole
/// batch even when each grid is small.
int32_t runItems(const uint64_t *arguments, const int32_t *, int64_t first, int64_t end,
                 void *scratch, TegulaFault *fault) {
  const auto &[launch, buffers, programs] = *reinterpret_cast<const Batch *>(arguments);
  while (first < end) {
    int64_t item = first / programs, start = first % programs;
    int64_t count = std::min(end - first, programs - start);
    if (reinterpret_cast<TegulaKernel>(launch.entry)(launch.slotsOf(item, buffers).data(),
                                                     launch.grid.data(), start, start + count,
                                                     scratch, fault))
      return 1;
    first += count;
  }
  return 0;
}

void check(const runtime::GpuKernel &kernel, CUresult status) {
  if (!status)
    return;
  const char *name = nullptr;
  kernel.driver.getErrorName(status, &name);
  throw std::runtime_error(std::string("the CUDA driver reports ") +
                           (name ? name : std::to_string(status)));
}

class CurrentContext {
public:
  explicit CurrentContext(const runtime::GpuKernel &kernel) : kernel(kernel) {
    check(kernel, kernel.driver.ctxPushCurrent(kernel.context));
  }
  ~CurrentContext() {
    CUcontext popped;
    kernel.driver.ctxPopCurrent(&popped);
  }

private:
  const runtime::GpuKernel &kernel;
};

void copyAndWait(const runtime::GpuKernel &kernel, void *host, CUdeviceptr address, size_t bytes,
                 CUstream stream) {
  check(kernel, kernel.driver.memcpyDtoHAsync(host, address, bytes, stream));
  check(kernel, kernel.driver.streamSynchronize(stream));
}

} // namespace

std::optional<FaultRecord> CpuLaunch::run(const std::vector<uint64_t> &buffers) const {
  KeptDenormals mode;
  TegulaFault fault{};
  runtime::Outcome outcome;
  if (items() == 1) {
    outcome = runtime::runGrid({reinterpret_cast<TegulaKernel>(entry), scratchBytes, mayWait},
                               slotsOf(0, buffers).data(), grid.data(), threads, &fault);
  } else {
    Batch all{*this, buffers, int64_t{grid[0]} * grid[1] * grid[2]};
    int32_t whole[] = {static_cast<int32_t>(all.programs), static_cast<int32_t>(items()), 1};
    outcome = runtime::runGrid({runItems, scratchBytes, mayWait},
                               reinterpret_cast<const uint64_t *>(&all), whole, threads, &fault);
  }
  if (outcome == runtime::Outcome::OutOfMemory)
    throw std::runtime_error("no memory for " + std::to_string(scratchBytes) + " bytes of scratch");
  if (outcome == runtime::Outcome::Fault)
    return std::bit_cast<FaultRecord>(fault);
  return std::nullopt;
}

CUcontext GpuLaunch::contextOf(void *stream) const {
  CUcontext context;
  check(kernel(), kernel().driver.streamGetCtx(stream, &context));
  return context;
}

void GpuLaunch::fetch(std::vector<uint64_t> &words, const void *address, void *stream) const {
  CurrentContext current(kernel());
  copyAndWait(kernel(), words.data(), reinterpret_cast<CUdeviceptr>(address),
              words.size() * sizeof(uint64_t), stream);
}

std::optional<FaultRecord> GpuLaunch::run(const std::vector<uint64_t> &buffers, uint64_t workspace,
                                          void *stream) const {
  const runtime::GpuKernel &gpu = kernel();
  CurrentContext current(gpu);
  CUdeviceptr faultAddress = workspace + gpu.launch.scratch_bytes * grid[0] * grid[1] * grid[2];
  FaultRecord fault{};
  if (gpu.launch.has_fault_record)
    check(gpu, gpu.driver.memsetD8Async(faultAddress, 0, sizeof fault, stream));
  std::vector<CUtensorMap> maps(gpu.launch.tensor_maps);
  for (int64_t item = 0; item < items(); ++item) {
    std::vector<uint64_t> values = slotsOf(item, buffers);
    for (size_t index = 0; index < maps.size(); ++index)
      check(gpu, gpu.encodeMap(index, values.data(), maps[index]));
    check(gpu,
          gpu.enqueue(grid.data(), stream, values.data(), maps.data(), workspace, faultAddress));
  }
  if (gpu.launch.has_fault_record)
    copyAndWait(gpu, fault.data(), faultAddress, sizeof fault, stream);
  return fault[0] ? std::optional(fault) : std::nullopt;
}

} // namespace tegula::xla
