#pragma once

// The boundary inside the simulator: the driver (lib/Sim/Driver) owns devices, memory and streams,
// and the engine (lib/Sim/Ptx) parses and runs PTX.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

namespace tegula::sim {

/// One allocation in the device's address space.
struct Allocation {
  uint64_t address = 0;
  uint64_t size = 0;
  std::byte *host = nullptr; ///< Where the bytes are; null once freed.
};

class DeviceMemory {
public:
  virtual ~DeviceMemory() = default;
  /// The allocation, live or freed, that holds `address`. It stays valid during a launch.
  virtual std::optional<Allocation> find(uint64_t address) const = 0;
  /// Memory for a module's own variables. It lives as long as the module.
  virtual Allocation allocate(uint64_t size) = 0;
};

/// What `cuTensorMapEncodeTiled` writes into a CUtensorMap. Enumerations have the driver's values.
struct TensorMap {
  static constexpr uint32_t kMagic = 0x70614d54;
  uint64_t address;
  uint64_t strides[4];     ///< In bytes, for axes 1 to 4. Axis 0 is the innermost.
  uint32_t lastIndices[5]; ///< Each size less one, as the hardware keeps it: 0 becomes 2^32.
  uint16_t box[5];
  uint8_t elementStrides[5];
  uint8_t rank, dataType, interleave, swizzle, oobFill;
  uint8_t atomicity; ///< Of the 128-byte swizzle, as `tensormap.replace` numbers it.
  uint32_t magic;
};
static_assert(sizeof(TensorMap) <= 128);

struct KernelInfo {
  struct Parameter {
    uint32_t offset, size;
  };
  std::string name;
  std::vector<Parameter> parameters;
  uint32_t staticSharedBytes = 0, localBytes = 0, constantBytes = 0;
  uint32_t maxRegisters = 0;                           ///< From .maxnreg; 0 if absent.
  uint32_t maxThreads = 0;                             ///< From .maxntid or .reqntid; 0 if absent.
  std::optional<std::array<uint32_t, 3>> exactBlock;   ///< From .reqntid.
  std::optional<std::array<uint32_t, 3>> exactCluster; ///< From .reqnctapercluster.
  uint32_t maxClusterSize = 0;                         ///< From .maxclusterrank; 0 if absent.
  bool needsCluster = false;                           ///< From .explicitcluster.
};

/// The order in which programs, warps and lanes run, where hardware leaves it open.
struct Schedule {
  enum Kind { Forward, Reverse, Random } kind = Forward;
  uint32_t seed = 0;
};

/// What a launch did to global memory, kept for a dependent launch that may overlap it.
struct Traffic {
  static constexpr unsigned kLineBytes = 64;
  struct Touch {
    uint64_t bytes = 0;                      ///< A bit for each.
    std::shared_ptr<const std::string> last; ///< The kernel and the source line.
  };
  struct Line {
    Touch read, written;
  };
  bool wanted = false;
  std::unordered_map<uint64_t, Line> lines;
};

struct Launch {
  std::array<uint32_t, 3> grid, block, cluster{1, 1, 1};
  bool explicitCluster = false, dependent = false;
  std::shared_ptr<Traffic> traffic;
  /// Set if the launch may start before the one ahead of it ends.
  std::shared_ptr<const Traffic> predecessor;
  uint32_t dynamicSharedBytes = 0;
  std::vector<std::byte> parameters;
  bool cooperative = false;
  bool checkGlobalRaces = false;
  Schedule schedule;
  int sm = 0; ///< The chip's, which may be later than the code's.
  unsigned multiprocessors = 0;
  uint64_t residentClusters = 0; ///< How many fit on the device at once.
};

/// While it is set, a launch ends early with a fault. A signal handler sets it.
inline std::atomic<bool> interruptRequested;

struct Fault {
  enum class Kind {
    IllegalAddress,
    Misaligned,
    IllegalInstruction,
    Assert,
    Trap,
    Hazard,
    Deadlock
  };
  Kind kind;
  std::string report;       ///< With the source line, the program and the thread.
  std::string printed = {}; ///< What CUDA writes to stderr for it.
};

struct LaunchResult {
  std::optional<Fault> fault;
  std::string printed;  ///< What printf wrote.
  std::string counters; ///< JSON, per source line.
};

/// PTX that does not parse, or that needs what the engine or the architecture lacks.
struct LoadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Whether PTX for a `.target` such as sm_100f, whose suffix is 'a', 'f' or none, runs on `sm`.
constexpr bool runsOn(int target, char suffix, int sm) {
  return suffix == 'a' ? target == sm : target <= sm && (suffix != 'f' || target / 10 == sm / 10);
}

class Module {
public:
  /// Links PTX texts for compute capability `sm`, such as 90. Throws LoadError.
  static std::unique_ptr<Module> load(const std::vector<std::string> &sources, int sm,
                                      DeviceMemory &memory);
  virtual ~Module() = default;
  virtual const std::vector<KernelInfo> &kernels() const = 0;
  virtual std::optional<Allocation> variable(const std::string &name) const = 0;
  /// Runs `kernels()[kernel]` to its end or its first fault.
  virtual LaunchResult run(size_t kernel, const Launch &launch,
                           const DeviceMemory &memory) const = 0;
};

} // namespace tegula::sim
