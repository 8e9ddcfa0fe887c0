#pragma once

// A module after decoding. One instruction runs for all the lanes of a warp at once.

#include "Floats.h"
#include "tegula/Sim/Engine.h"

#include <map>

namespace tegula::sim {

constexpr unsigned kLanes = 32;
using Mask = uint32_t;
constexpr Mask kAllLanes = ~0u;

/// Lets `for (unsigned lane : Lanes{mask})` visit the set bits.
struct Lanes {
  Mask mask;
  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  bool operator!=(const Lanes &other) const { return mask != other.mask; }
  void operator++() { mask &= mask - 1; }
  unsigned operator*() const { return std::countr_zero(mask); }
};

inline unsigned firstLane(Mask mask) { return std::countr_zero(mask); }

/// A 32-bit value for each lane. A 64-bit register takes two rows, as one array of uint64_t.
struct alignas(64) Row {
  uint32_t lanes[kLanes];
};

enum class Bank : uint8_t { Registers, Constants, Special };

/// The rows of the special bank.
// clang-format off
enum SpecialRow : uint32_t {
  kTid = 0, kNtid = 3, kCtaid = 6, kNctaid = 9, kLaneId = 12, kWarpId, kLaneMaskEq, kLaneMaskLt,
  kLaneMaskLe, kLaneMaskGt, kLaneMaskGe, kSmId, kSmCount, kDynamicSharedSize, kTotalSharedSize,
  kWorkspaceHigh, kWorkspaceLow, kDynamicShared, kDynamicSharedWide,
  kOwnShared = kDynamicSharedWide + 2, kOwnSharedWide, kClusterId = kOwnSharedWide + 2,
  kClusterCount = kClusterId + 3, kIdInCluster = kClusterCount + 3, kClusterShape = kIdInCluster + 3,
  kRank = kClusterShape + 3, kRanks, kExplicitCluster, kSink, kSpecialRows = kSink + 2
};
// clang-format on

struct Operand {
  uint32_t row = 0;
  Bank bank = Bank::Constants;
  uint8_t bytes = 4; ///< 0 for a predicate, which is 0 or 1 in each lane.
  bool negated = false;
  bool written = false;
};

enum class Space : uint8_t { Generic, Global, Shared, Local, Param, Const, Tensor };

/// Where the other state spaces lie among generic addresses: far from any real pointer.
constexpr uint64_t windowOf(Space space) {
  bool windowed = space == Space::Shared || space == Space::Local || space == Space::Param;
  return windowed ? (0x7ff0ull + unsigned(space)) << 48 : 0;
}

/// The first kilobyte of shared memory is the system's, as on hardware.
constexpr uint32_t kSharedBase = 1024;

/// As on hardware, the top byte of a shared address is its program's rank in the cluster.
constexpr unsigned rankOf(uint64_t shared) { return uint32_t(shared) >> 24; }
constexpr uint32_t offsetOf(uint64_t shared) { return shared & 0xffffff; }
constexpr uint32_t inRank(uint64_t shared, unsigned rank) { return rank << 24 | offsetOf(shared); }

/// What an instruction needs from the warp's control flow.
enum class Flow : uint8_t {
  Next,
  Poll,    ///< May read a flag in a loop, and then lets others run.
  Members, ///< Waits for the lanes in its last operand.
  Aligned, ///< Waits for the whole warp.
  Branch,
  Call,
  Indirect, ///< Each lane goes to the instruction in operand 0, or in `table` at that index.
  Exit
};

// clang-format off
enum class Class : uint8_t {
  Integer, Float, Special, Convert, Move, Control, Shuffle, Barrier, Fence, GlobalLoad, GlobalStore,
  SharedLoad, SharedStore, Local, Parameter, Generic, Atomic, Ldmatrix, Stmatrix, Mma, Wgmma,
  AsyncCopy, Tma, Mbarrier, Wait, Tcgen05, TensorMemory, Count
};
// clang-format on

enum class Order : uint8_t { Weak, Volatile, Relaxed, Acquire, Release, AcquireRelease };
/// The threads that an access is atomic among. The host is idle.
enum class Scope : uint8_t { Thread, Program, Cluster, Device };

enum class Proxy : uint8_t {
  Generic,
  Async,
  Neither, ///< An mbarrier or a tensor map, which have rules of their own.
  ReadOnly ///< ld.global.nc, whose cache no write reaches.
};

/// The part that a `mul`, `add` or `sub` with no rounding may take in an fma.
enum class Contraction : uint8_t { None, Product, Sum };

struct Warp;
struct Instruction;
using Handler = void (*)(Warp &, const Instruction &, Mask);
/// The operands of an instruction, widened to 64 bits. The result replaces the first.
using Wide = uint64_t[4][kLanes];
using LaneLoop = void (*)(const Instruction &, Wide &, Mask);

struct Instruction {
  Handler run = nullptr;
  std::vector<Operand> operands; ///< Results first, unless the handler says otherwise.
  Operand guard;
  bool guarded = false;
  Flow flow = Flow::Next;
  Class kind = Class::Integer;
  Type type = Type::B32, sourceType = Type::B32, otherType = Type::B32;
  Space space = Space::Generic;
  Order order = Order::Weak;
  Scope scope = Scope::Thread;
  Proxy proxy = Proxy::Generic;
  Rounding rounding = Rounding::NearestEven;
  Contraction contraction = Contraction::None;
  bool flush = false, saturate = false, finite = false, relu = false;
  bool ofMagnitudes = false, keepsNan = false;
  bool copies = false;        ///< A plain move between registers.
  bool meetsAnywhere = false; ///< Lanes may wait for each other at different instructions.
  bool reachesPeers = false;  ///< Its shared addresses may be of other programs in the cluster.
  bool byPair = false;        ///< cta_group::2.
  uint32_t mode = 0, count = 0, target = 0;
  Handler inner = nullptr;
  LaneLoop perLane = nullptr;
  std::vector<uint32_t> table;
  uint32_t location = 0;
  uint32_t ptxLine = 0;
  std::string_view opcode;
};

/// A place in the user's source. Location 0 stands for none.
struct Location {
  uint32_t source = 0, file = 0, line = 0;
  uint32_t caller = 0; ///< Where it was inlined.
};

struct Kernel {
  uint32_t entry = 0, end = 0, rows = 0, dynamicSharedBase = kSharedBase;
};

struct Code {
  static constexpr uint32_t kMostInstructions = 1 << 20;

  int sm = 0;
  std::vector<std::string> sources;
  std::vector<Instruction> instructions; ///< Functions, each before its callers; then kernels.
  uint32_t functionsEnd = 0;
  std::vector<Row> constants;
  std::vector<Location> locations{1};
  std::map<std::pair<uint32_t, uint32_t>, std::string> files; ///< By source and number.
  std::vector<Kernel> kernels;
  std::vector<KernelInfo> infos;
  std::map<std::string, Allocation> variables;
  /// Where a cooperative grid keeps its barrier, if any kernel asks.
  Allocation workspace;

  std::string fileOf(const Location &location) const;
};

/// Parses and links `code.sources`. Throws LoadError.
void parse(Code &code, DeviceMemory &memory);

LaunchResult execute(const Code &code, size_t kernel, const Launch &launch,
                     const DeviceMemory &memory);

/// printf into a string.
[[gnu::format(printf, 1, 2)]] std::string formatted(const char *format, ...);

} // namespace tegula::sim
