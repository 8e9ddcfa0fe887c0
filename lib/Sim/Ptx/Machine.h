#pragma once

// The state of a launch: a Grid of Programs (thread blocks), each made of Warps.

#include "Hazards.h"

#include <cstring>
#include <deque>

namespace tegula::sim {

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
  uint32_t size;
  uint32_t address[kLanes], group[kLanes];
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

struct Program;
struct Grid;

struct Warp {
  enum State : uint8_t { Running, AtBarrier, AtWgmma, Done };

  void start(Program &owner, unsigned number);
  /// Runs until the warp ends, must wait, or has had its turn.
  void run();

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

  // Memory.cpp
  /// The address in the two operands at `operands`.
  uint64_t addressAt(const Operand *operands, unsigned lane) const {
    uint64_t address = get(operands[0], lane) + *row<uint64_t>(operands[1]);
    return operands[0].bytes == 8 ? address : uint32_t(address);
  }
  Place locate(unsigned lane, Space space, uint64_t address, uint64_t size, unsigned alignment);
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

  // Warp.cpp
  /// Adds all that this warp has done and knows to `into`.
  void release(Knowledge &into);
  /// Notes a read that may be part of a spin loop. `observed` sums up what it saw.
  void poll(uint64_t observed, bool global);

  // Reports.cpp
  [[noreturn]] void fault(Fault::Kind kind, unsigned lane, const std::string &message) const;
  [[noreturn]] void report(const Hazard &hazard, const Accessor &by, Space space,
                           bool writes) const;

  Row *banks[3];
  Program *program;
  Grid *grid;
  const Instruction *current = nullptr;
  unsigned index = 0;
  State state = Done;
  Mask live = 0, carry = 0;
  bool yields = false;
  std::vector<Path> paths;
  std::vector<Row> registers;
  Row special[kSpecialRows];
  std::vector<std::byte> local;
  std::array<uint64_t, 16> polls;

  uint32_t clock = 1;
  Knowledge knows;
  Knowledge atFence;  ///< What a relaxed write publishes: all that came before the last fence.
  Knowledge unfenced; ///< What relaxed reads have seen, and the next fence will acquire.

  std::vector<PendingCopy> copies;
  std::array<uint32_t, kLanes> copyGroups, copyGroupsDone;
  std::map<unsigned, GroupQueue> bulkStores; ///< By lane.
  std::vector<Stamp> bulkLoads;              ///< Those it has started and may not have seen end.
  GroupQueue wgmma;
  /// Since the last wgmma: was there a wgmma.fence, and did anything else touch wgmma's registers?
  bool wgmmaFenced = false, wgmmaTouched = true;
  /// For each register row, the last wgmma to use it: twice its number, plus 1 if it writes.
  std::vector<uint32_t> wgmmaUses;

private:
  void runPath(Path path);
  bool converge(Path &path, Mask mask);
  bool meetAcrossInstructions();
  void leave(Mask mask);
  void jumpEach(Path &path, Mask mask);
  void checkWgmmaRegisters(Mask mask);

  uint32_t loopsLeft = 0;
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

struct Program {
  enum class Agent : uint8_t { Mbarrier, Wgmma, BulkStore };

  void start(Grid &owner, uint64_t position);
  /// Runs until it ends (true) or seems to wait for another program (false).
  bool run();
  void releaseBarrier(Barrier &barrier);
  void warpEnded();
  unsigned newActor(const Warp &warp, Agent kind);
  [[noreturn]] void reportDeadlock(const std::string &cause) const;

  Grid *grid;
  uint64_t number = 0;
  std::vector<Warp> warps;
  unsigned liveWarps = 0;
  std::vector<std::byte> shared;
  Shadow shadow;
  std::array<Barrier, 16> barriers;
  std::map<uint32_t, Mbarrier> mbarriers;
  std::unordered_map<uint64_t, Knowledge> flags; ///< What was released at each address.
  std::vector<Agent> agents;
  /// Tensor maps that were changed and not yet acquired, and whether they were released.
  std::map<uint64_t, bool> changedMaps;
  uint32_t patience = 0; ///< How much more it may spin before another program gets a turn.

private:
  void checkEnd();
};

struct Grid {
  Grid(const Code &code, size_t kernel, const Launch &launch, const DeviceMemory &memory);
  void run();
  void progress() { idlePolls = 0; }
  std::string counters() const;
  std::string describeThread(uint64_t program, unsigned thread) const;
  std::string describe(const Instruction &instruction) const;
  unsigned multiprocessors() const { return code.sm >= 90 ? 132 : 108; }

  const Code &code;
  const Kernel &kernel;
  const KernelInfo &info;
  const Launch &launch;
  const DeviceMemory &memory;
  unsigned threads;
  std::vector<Tally> tallies;
  std::string printed;
  std::array<Allocation, 4> recent{};
  unsigned nextRecent = 0;
  Shadow shadow;
  std::unordered_map<uint64_t, Knowledge> flags;
  uint64_t idlePolls = 0; ///< Reads that saw nothing new, since anything last changed.
  uint64_t time = 0;
};

/// A spin loop that sees nothing change this many times is a deadlock.
constexpr uint64_t kMostIdlePolls = 1 << 18;

inline Accessor Warp::accessor(unsigned lane) const {
  uint32_t instruction = current - grid->code.instructions.data();
  Stamp stamp{clock, uint32_t(program->number), instruction, current->order != Order::Weak,
              thread(lane)};
  return {stamp, thread(lane), &knows};
}

inline Tally &Warp::tally() const {
  return grid->tallies[current - grid->code.instructions.data()];
}

} // namespace tegula::sim
