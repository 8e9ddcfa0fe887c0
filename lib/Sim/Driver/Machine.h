#pragma once

// Everything that the simulated driver knows, behind one lock.

#include "AddressSpace.h"
#include "Queue.h"
#include "tegula/Sim/Engine.h"

#include <mutex>
#include <set>
#include <utility>

namespace tegula::sim::driver {

constexpr uint64_t roundUp(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// What differs between the GPUs that we model.
struct Chip {
  const char *name;
  int sm, multiprocessors;
  int threadsPerMultiprocessor, blocksPerMultiprocessor, sharedPerMultiprocessor;
  int l2Bytes, clockKHz, memoryClockKHz, memoryBusBits, singleToDoubleRatio;
  uint64_t memoryBytes;

  static constexpr int kMaxThreadsPerBlock = 1024, kRegisters = 65536, kDefaultShared = 48 << 10,
                       kReservedShared = 1024;
  static constexpr std::array<uint32_t, 3> kMaxBlock{1024, 1024, 64},
      kMaxGrid{0x7fffffff, 65535, 65535};

  int maxSharedPerBlock() const { return sharedPerMultiprocessor - kReservedShared; }
  static const Chip *find(int sm);
};

struct Device {
  int ordinal;
  uint64_t usedBytes = 0;
  Context *primary = nullptr;
  unsigned retains = 0;
};

struct Context {
  Device &device;
  Handle handle = 0;
  bool active = false;
  unsigned flags = 0;
  uint64_t id = 0; ///< Changes when the context is reset.
  std::optional<Failure> sticky;
  std::set<Handle> peers;
  std::map<int, size_t> limits;

  std::shared_ptr<Stream> legacy;
  std::map<std::thread::id, std::shared_ptr<Stream>> threadStreams;
  std::vector<std::shared_ptr<Work>> queued, blockingSinceLegacy;

  void checkUsable() const;
  /// Makes every later call in this context fail.
  void raise(Failure failure);
};

/// The memory that a context's kernels can reach.
class ContextMemory : public DeviceMemory {
public:
  explicit ContextMemory(Context &context) : context(context) {}
  ContextMemory(const ContextMemory &) = delete;
  ~ContextMemory() override;
  std::optional<Allocation> find(uint64_t address) const override;
  Allocation allocate(uint64_t size) override;

private:
  Context &context;
  std::vector<Address> variables;
};

struct LoadedModule {
  explicit LoadedModule(Context &context)
      : context(&context), contextId(context.id), memory(context) {}

  Context *context;
  uint64_t contextId;
  ContextMemory memory;
  std::unique_ptr<Module> code;
  int targetSm = 0;
  char targetSuffix = 0; ///< As in sm_90a, which no later GPU runs.
  std::map<std::string, Handle> functions;
};

struct Function {
  Context *context;
  std::shared_ptr<LoadedModule> module;
  size_t index;
  int maxDynamicShared;
  int carveout = -1;
  std::array<uint32_t, 3> cluster{}; ///< What cuFuncSetAttribute requires.
  bool allowsLargeClusters = false;

  const KernelInfo &info() const { return module->code->kernels()[index]; }
};

struct Linker {
  Context *context;
  std::vector<std::string> sources;
  std::string image;
  char *log = nullptr;
  size_t logSize = 0;
};

struct Pool {};

Handle newHandle();

template <class T> struct Table {
  const char *noun;
  Result whenMissing = INVALID_HANDLE;
  std::map<Handle, std::shared_ptr<T>> all = {};

  Handle add(std::shared_ptr<T> object) {
    return all.emplace(newHandle(), std::move(object)).first->first;
  }
  const std::shared_ptr<T> &get(Handle handle) const {
    auto found = all.find(handle);
    if (found == all.end())
      fail(whenMissing, "%#lx is not a live %s", handle, noun);
    return found->second;
  }
  void remove(Handle handle) {
    get(handle);
    all.erase(handle);
  }
  void removeAll(const Context &context) {
    std::erase_if(all, [&](auto &entry) { return entry.second->context == &context; });
  }
};

struct Machine {
  static constexpr int kMaxDevices = 16;

  Machine();
  Device &device(int ordinal);
  uint64_t totalBytes() const { return memoryLimit ? memoryLimit : chip->memoryBytes; }
  uint64_t freeBytes(const Device &device) const {
    return totalBytes() - std::min(totalBytes(), device.usedBytes);
  }

  std::mutex lock;
  bool initialized = false, forked = false;

  const Chip *chip;
  int deviceCount = 1;
  uint64_t memoryLimit = 0;
  bool checkGlobalRaces = false;
  Schedule schedule;
  std::string badSetting;
  bool printReports = true; ///< Off when the caller fetches them instead.
  bool recording = false;
  std::string launchRecords; ///< A line of JSON for each.

  std::array<Device, kMaxDevices> devices;
  AddressSpace memory;
  Table<Context> contexts{"context", INVALID_CONTEXT};
  Table<Stream> streams{"stream"};
  Table<Event> events{"event"};
  Table<LoadedModule> modules{"module"};
  Table<Function> functions{"function"};
  Table<Linker> linkers{"linker"};
  Table<Graph> graphs{"graph", INVALID_VALUE}, executableGraphs{"executable graph", INVALID_VALUE};
  Table<Pool> pools{"memory pool", INVALID_VALUE};
  std::vector<std::shared_ptr<Capture>> captures;
};

struct ThreadState {
  std::vector<Handle> contexts;
  CaptureMode captureMode = CaptureMode::Global;
  bool inCallback = false;
  std::string report; ///< Why this thread's last failed call failed.
};

/// From "forward", "reverse", "random" or "random:SEED".
std::optional<Schedule> parseSchedule(std::string_view text);

Machine &machine();
ThreadState &thisThread();
/// Throws unless the thread has a current context that is free of sticky errors.
Context &currentContext();

Result runCall(bool needsInit, void (*body)(void *), void *closure) noexcept;

/// Runs the body of an entry point under the lock, and turns a Failure into its code.
template <class Body> Result call(Body body, bool needsInit = true) {
  return runCall(needsInit, [](void *closure) { (*static_cast<Body *>(closure))(); }, &body);
}

} // namespace tegula::sim::driver
