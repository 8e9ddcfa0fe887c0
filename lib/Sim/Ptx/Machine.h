#pragma once

// The state of a launch: a Grid of Clusters of Programs (thread blocks), each made of Warps.

#include "Hazards.h"

#include <bitset>
#include <cstring>
#include <deque>
#include <random>
#include <utility>

namespace tegula::sim {

/// What one instruction has done in a launch.
struct Tally {
  uint64_t executed = 0, sectors = 0, conflicts = 0;
  uint32_t inFlight = 0;
};

/// Bytes that a lane may touch.
struct Place {
  std::byte *bytes;
  uint64_t address;
  Space space;
};

/// Lanes that are at the same instruction.
struct Path {
  enum State : uint8_t { Ready, Parked, Yielded };
  uint32_t pc;
  Mask mask;
  State state = Ready;
};

/// One cp.async that has not been waited for.
struct PendingCopy {
  Mask mask;
  uint32_t size, instruction;
  uint32_t address[kLanes], group[kLanes];
  uint64_t source[kLanes];
  uint8_t sourceSize[kLanes];
};

/// Asynchronous operations that are committed and waited for in groups, in order.
struct GroupQueue {
  unsigned actor = 0; ///< 0 until it is first used.
  uint32_t issued = 0, completed = 0;
  std::deque<uint32_t> groups; ///< The value of `issued` at each commit.
  const Instruction *latest = nullptr;

  void commit() { groups.push_back(issued); }
  void waitUntilAtMost(uint64_t pending);
};

/// A thread's bulk stores. They finish reading shared memory before they finish writing, so the
/// writes are the work of a second actor, `actor + 1`.
struct BulkStoreQueue : GroupQueue {
  GroupQueue writes;

  void commit() {
    groups.push_back(issued);
    writes.groups.push_back(issued);
  }
};

/// tcgen05 operations of one kind, which finish in order.
struct TensorQueue {
  unsigned actor = 0; ///< 0 until it is first used.
  uint32_t issued = 0;
};

/// What has been released at an address.
struct Flag {
  Published released;
  uint64_t writer = 0; ///< The last thread to add to it, counted over the grid.
};
using Flags = std::unordered_map<uint64_t, Flag>;

/// A tensor map in global memory, which TMA sees through a cache of its own.
struct TensorMapState {
  Stamp changed;
  std::optional<Stamp> unreleased; ///< The change, until a fence releases it.
  std::vector<Stamp> acquires;     ///< The fences that have acquired it since.
};

struct Program;
struct Cluster;
struct Grid;

struct Warp {
  enum State : uint8_t { Running, AtBarrier, AtWgmma, AtPeer, Done };

  void start(Program &owner, unsigned number);
  /// Runs until the warp ends, must wait, or has had its turn. After `instructions` it stops in the
  /// middle of the turn, and says so with false.
  bool run(uint64_t instructions);

  template <typename T> T *row(Operand operand) const {
    return reinterpret_cast<T *>(banks[int(operand.bank)] + operand.row);
  }
  uint64_t get(Operand operand, unsigned lane) const {
    return operand.bytes == 8 ? row<uint64_t>(operand)[lane]
                              : row<uint32_t>(operand)[lane] ^ operand.negated;
  }
  void set(Operand operand, unsigned lane, uint64_t value) {
    if (operand.bytes == 8)
      row<uint64_t>(operand)[lane] = value;
    else
      row<uint32_t>(operand)[lane] = value;
  }
  template <typename T> void setLanes(Operand operand, const T *values, Mask mask) {
    T *target = row<T>(operand);
    if (mask == kAllLanes)
      std::memcpy(target, values, sizeof(T) * kLanes);
    else
      for (unsigned lane : Lanes{mask})
        target[lane] = values[lane];
  }
  void widen(Operand operand, uint64_t *__restrict values) const;
  Mask test(Operand predicate) const;
  unsigned thread(unsigned lane) const { return index * kLanes + lane; }
  unsigned actor(unsigned lane) const { return firstActor + lane; }

  // Memory.cpp
  /// The address in the two operands at `operands`.
  uint64_t addressAt(const Operand *operands, unsigned lane) const {
    uint64_t address = get(operands[0], lane) + *row<uint64_t>(operands[1]);
    return operands[0].bytes == 8 ? address : uint32_t(address);
  }
  Place locate(unsigned lane, Space space, uint64_t address, uint64_t size, unsigned alignment);
  /// A program of the cluster, which must be known to be running.
  Program &reach(unsigned lane, unsigned rank) const;
  /// Locates and counts one naturally aligned access by each lane in `mask`.
  void locateAll(Space space, const Operand *address, Mask mask, unsigned size, Place *places);
  Accessor accessor(unsigned lane) const;
  void checkRead(const Accessor &by, const Place &place, uint64_t size);
  void checkWrite(const Accessor &by, const Place &place, uint64_t size, bool unchanged);
  void load(unsigned lane, const Place &place, void *data, uint64_t size);
  void store(unsigned lane, const Place &place, const void *data, uint64_t size);
  /// Counts the sectors and bank conflicts of one access by the lanes in `mask`.
  void countTraffic(const Place *places, Mask mask, unsigned size);
  Tally &tally() const;

  // Ordering.cpp
  bool isEveryLane(Mask mask) const { return !(live & ~mask); }
  const Knowledge &knowledgeOf(unsigned lane) const {
    return informed >> lane & 1 ? laneKnows[lane] : knows;
  }
  /// Applies `change` to what the lanes in `mask` know.
  template <typename Change> void update(Mask mask, Change change) {
    if (isEveryLane(mask)) {
      change(knows);
      mask = informed;
    }
    for (unsigned lane : Lanes{mask & ~informed})
      laneKnows[lane] = knows;
    informed |= mask;
    for (unsigned lane : Lanes{mask})
      change(laneKnows[lane]);
  }
  void addOwnAccesses(Mask mask, Frontier &into) const;
  /// Adds all that the lanes in `mask` have done and know to `into`.
  void release(Mask mask, Knowledge &into);
  /// All that one lane has done and knows. The clock must advance before its next access.
  Published publish(unsigned lane);
  void synchronise(Mask members);
  void fence(Mask mask);
  /// For a release: if its scope holds the cluster, lets what the lanes know reach other programs.
  void spread(Mask mask);
  void pass(Mask mask, Milestone milestone);
  void fenceProxy(Mask mask, View view);
  /// What the current instruction's strong read of `place` acquires, or leaves for a fence to.
  void readFlag(Mask mask, const Place &place);
  /// What its strong write releases. An atomic `continues` the releases of other threads there.
  void writeFlag(unsigned lane, const Place &place, bool continues);
  /// A thread's relaxed accesses order nothing until they are paired with a fence.
  struct Fences {
    Published &released(Scope scope) { return releases[unsigned(scope) - 1]; }
    Published &observed(Scope scope) { return observations[unsigned(scope) - 1]; }

    std::array<Published, 3> releases, observations;
  };
  Fences &fencesOf(unsigned lane);

  // Dependents.cpp
  /// Checks an access to global memory against the launch ahead, and notes it for the one behind.
  void checkOverlap(const Accessor &by, uint64_t address, uint64_t size, bool writes);
  void launchDependents(unsigned lane);

  // Warp.cpp
  /// Notes a read that may be part of a spin loop. `observed` sums up what it saw.
  void poll(uint64_t observed, bool global);

  // Reports.cpp
  Fault describeFault(Fault::Kind kind, unsigned lane, const std::string &message) const;
  [[noreturn]] void fault(Fault::Kind kind, unsigned lane, const std::string &message) const;
  [[noreturn]] void report(const Hazard &hazard, const Accessor &by, Space space,
                           bool writes) const;

  Row *banks[3];
  Program *program;
  Cluster *cluster;
  Grid *grid;
  const Instruction *current = nullptr;
  unsigned index = 0, firstActor = 0;
  State state = Done;
  Mask launched = 0, live = 0, carry = 0;
  bool yields = false;
  std::vector<Path> paths;
  std::vector<Row> registers;
  Row special[kSpecialRows];
  std::vector<std::byte> local;
  std::array<uint64_t, 16> polls;

  uint32_t clock = 1;
  Knowledge knows;        ///< What every lane knows.
  Frontier behindBarrier; ///< What came before its last barrier.
  Mask informed = 0;      ///< The lanes that know more, all of which is in `laneKnows`.
  std::array<Knowledge, kLanes> laneKnows;
  std::vector<Fences> fences; ///< By lane, or empty until one is needed.

  std::vector<PendingCopy> copies;
  std::array<uint32_t, kLanes> copyGroups, copyGroupsDone;
  std::map<unsigned, BulkStoreQueue> bulkStores; ///< By lane.
  std::vector<Stamp> bulkLoads; ///< Those it has started and may not have seen end.
  GroupQueue wgmma;
  /// Whether anything else has touched wgmma's registers since the last wgmma.fence.
  bool wgmmaTouched = true;
  /// For each register row, the last wgmma to use it: twice its number, plus 1 if it writes.
  std::vector<uint32_t> wgmmaUses;
  TensorQueue tensorLoads, tensorStores;
  /// The phase of the cluster's barrier that it has arrived at and not yet waited for, or 0.
  uint32_t clusterPhase = 0;

private:
  Shadow &shadowOf(const Accessor &by, uint64_t shared);
  Flags *flagsOf(Scope scope, const Place &place) const;
  void runPath(Path path);
  bool converge(Path &path, Mask mask);
  bool meetAcrossInstructions();
  void leave(Mask mask);
  void jumpEach(Path &path, Mask mask);
  void checkWgmmaRegisters(Mask mask);
  bool followsFlagAt(const Place &place) const;

  uint32_t loopsLeft = 0;
  uint64_t instructionsLeft = 0;
  bool midTurn = false;
  Mask strays = 0; ///< Lanes that went on working while others waited at a barrier.
};

struct Barrier {
  uint32_t arrived = 0, expected = 0, waiting = 0; ///< `waiting` has a bit for each warp.
  uint32_t votes = 0, voters = 0;
  const Instruction *first = nullptr;
  Knowledge knows;
};

struct Mbarrier {
  unsigned actor = 0;
  uint32_t expected = 0, pending = 0, phase = 0;
  uint32_t clock = 1; ///< Counts phases over every initialisation.
  int64_t bytes = 0;
  Knowledge arriving, completed;
};

/// A program's tensor memory.
struct TensorMemory {
  static constexpr unsigned kRows = 128, kColumns = 512;
  /// Accesses come in bands of 16 lanes. Each column of a band is one cell of the shadow.
  static constexpr unsigned kBand = 16, kCellBytes = 16;

  uint32_t *at(unsigned lane, unsigned column) { return &words[lane * kColumns + column]; }

  std::vector<uint32_t> words;
  Shadow shadow;
  std::bitset<kColumns> taken;
  std::map<uint32_t, uint32_t> allocations; ///< The width of each, by its first column.
  uint32_t widest = kColumns;               ///< What it may still ask for.
  const Instruction *allocatedBy = nullptr;
  Warp *waiting = nullptr; ///< For the other program of the pair to allocate or free too.
};

struct Program {
  void start(Cluster &owner, unsigned position);
  void releaseBarrier(Barrier &barrier);
  void warpEnded(const Warp &warp);
  void end();

  Grid *grid;
  Cluster *cluster;
  uint64_t number = 0;
  unsigned rank = 0;
  std::vector<Warp> warps;
  unsigned liveWarps = 0;
  std::vector<std::byte> shared;
  Shadow shadow;
  /// The last access to its shared memory by each actor of another program.
  std::unordered_map<unsigned, Stamp> visits;
  TensorMemory tensorMemory;
  std::array<Barrier, 16> barriers;
  std::map<uint32_t, Mbarrier> mbarriers;
  Flags flags; ///< What its own threads have released, in any scope.
  std::map<uint64_t, TensorMapState> tensorMaps;
  bool waitedForPredecessor = false, launchedDependents = false;
  bool hasRunBefore = false; ///< In this launch, so that its registers hold leftovers.

private:
  bool hasSeen(const Stamp &stamp) const;
};

/// Programs that run together. With no cluster attribute, each is alone in one.
struct Cluster {
  enum class Outcome : uint8_t {
    Ended,
    Stalled, ///< It seems to wait for another cluster.
    Paused   ///< A random schedule lets another cluster run.
  };

  void start(Grid &owner, uint64_t position);
  Outcome run();
  void arrive(Warp &warp);
  void wait(Warp &warp);
  void warpEnded(const Warp &warp);
  /// The first of `count` new asynchronous actors.
  unsigned newActors(const Warp &warp, unsigned count);
  [[noreturn]] void reportDeadlock(const std::string &cause) const;

  Grid *grid;
  uint64_t number = 0;
  std::vector<Program> programs;
  Flags flags; ///< What was released to the cluster.
  bool releasedToDevice = false;
  /// Each thread's tcgen05 products and copies: `actor` finishes them, and the next one issues
  /// them.
  std::map<unsigned, TensorQueue> tensorPipes;
  uint32_t patience = 0; ///< How much more it may spin before another cluster gets a turn.

private:
  void beginRound();
  void countArrival();

  unsigned liveWarps = 0, nextActor = 0;
  std::vector<Warp *> turns; ///< The warps whose turn in this round is not over.
  uint64_t idleBefore = 0;
  bool paused = false;

  // barrier.cluster
  uint32_t phase = 1, missing = 0;
  Knowledge arriving, completed;
  std::vector<Warp *> waiting;
};

struct Grid {
  Grid(const Code &code, size_t kernel, const Launch &launch, const DeviceMemory &memory);
  void run();
  void progress() { idlePolls = 0; }
  std::string counters() const;
  /// The number in the grid of a cluster's program.
  uint64_t programAt(uint64_t cluster, unsigned rank) const;
  std::string describeThread(uint64_t program, unsigned thread) const;
  /// The program that made an access, and the thread unless it is asynchronous.
  std::string describeActor(const Stamp &stamp) const;
  /// A launch that lets its dependents start before it waits lets them overlap its predecessor.
  void passOnTraffic() const;
  std::string describe(const Instruction &instruction) const;
  /// A number below `count`, by the schedule's seed.
  uint32_t draw(uint32_t count) { return random() % count; }

  const Code &code;
  const Kernel &kernel;
  const KernelInfo &info;
  const Launch &launch;
  const DeviceMemory &memory;
  unsigned threads, warps, ranks;
  bool overlaps;     ///< Whether another launch may run beside this one.
  bool checksGlobal; ///< Whether accesses to global memory need more than their bounds checked.
  bool holdsDependents = false; ///< Whether they can start only after the predecessor has ended.
  std::unordered_map<uint32_t, std::shared_ptr<const std::string>> origins; ///< For `Traffic`.
  std::vector<Tally> tallies;
  std::string printed;
  std::array<Allocation, 4> recent{};
  unsigned nextRecent = 0;
  Shadow shadow;
  History history;
  Flags flags; ///< What was released to the whole device.
  std::mt19937 random;
  uint64_t idlePolls = 0; ///< Reads that saw nothing new, since anything last changed.
  uint64_t time = 0;
};

/// A spin loop that sees nothing change this many times is a deadlock.
constexpr uint64_t kMostIdlePolls = 1 << 18;

inline Accessor Warp::accessor(unsigned lane) const {
  uint32_t instruction = current - grid->code.instructions.data();
  Stamp stamp{clock,
              uint32_t(cluster->number),
              instruction,
              uint16_t(actor(lane)),
              current->proxy,
              current->scope,
              false,
              false,
              uint8_t(program->rank)};
  return {stamp, actor(lane), &knowledgeOf(lane), &knows, &grid->history};
}

inline Tally &Warp::tally() const {
  return grid->tallies[current - grid->code.instructions.data()];
}

} // namespace tegula::sim
