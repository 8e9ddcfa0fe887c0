#pragma once

// Finds accesses that nothing orders, with vector clocks.
//
// An agent is a warp or a source of asynchronous work: an mbarrier (for the copies that signal
// it), a warpgroup's wgmma queue, or a thread's bulk stores. Each access is stamped with its
// agent's clock, and a warp knows how far it has synchronised with each agent. Asynchronous work is
// done when it is issued, but nobody may touch its bytes until a wait has made its stamp known,
// which is as if it finished as late as it may. So a report does not depend on the order of
// execution.

#include "Code.h"

#include <unordered_map>

namespace tegula::sim {

constexpr unsigned kMostWarps = 32, kMostThreads = kMostWarps * kLanes;
/// An actor is a thread, or kMostThreads plus the number of an asynchronous agent.
constexpr unsigned kNoActor = 2047;
constexpr unsigned agentOf(unsigned actor) {
  return actor < kMostThreads ? actor / kLanes : actor - kMostThreads + kMostWarps;
}

struct Knowledge {
  /// The clocks of other programs' warps, sorted by program * kMostWarps + warp.
  using Foreign = std::vector<std::pair<uint64_t, uint32_t>>;

  uint32_t of(unsigned agent) const { return agent < seen.size() ? seen[agent] : 0; }
  void learn(unsigned agent, uint32_t clock);
  void join(const Knowledge &other);
  void joinForeign(const std::shared_ptr<const Foreign> &other);
  /// Keeps only what `other` knows too.
  void meet(const Knowledge &other);
  void clear();

  std::vector<uint32_t> seen;
  std::array<uint32_t, kMostWarps> fenced{}; ///< How far each warp's writes reach the async proxy.
  std::shared_ptr<const Foreign> foreign;
};

struct Stamp {
  /// The clock of a cp.async that its thread has not waited for.
  static constexpr uint32_t kPending = ~0u;

  uint32_t clock = 0; ///< 0 if there was no access.
  uint32_t program = 0;
  uint32_t instruction : 20 = 0;
  uint32_t strong : 1 = 0; ///< Atomic or volatile.
  uint32_t actor : 11 = 0;
};

struct Accessor {
  Stamp stamp;
  unsigned thread; ///< Whose own earlier accesses come before this one.
  const Knowledge *knows;

  bool isAsync() const { return stamp.actor >= kMostThreads; }
  bool follows(const Stamp &earlier) const;
  bool followsForeign(const Stamp &earlier) const;
};

struct Hazard {
  enum Kind : uint8_t { Unwritten, AfterWrite, AfterRead, NoProxyFence };
  Kind kind;
  uint64_t address;
  Stamp earlier;
};

/// The latest accesses to each byte of one memory.
class Shadow {
public:
  /// Forgets everything. Shared memory has a size; global memory has none.
  void reset(uint64_t sharedBytes);
  std::optional<Hazard> read(const Accessor &by, uint64_t address, uint64_t size);
  /// `unchanged` says that the bytes already hold what is written.
  std::optional<Hazard> write(const Accessor &by, uint64_t address, uint64_t size, bool unchanged);
  /// Gives a thread's pending cp.async the time of its wait.
  void complete(unsigned thread, uint32_t clock, uint64_t address, uint64_t size);

private:
  static constexpr unsigned kLineBytes = 128;

  struct Cell {
    Stamp write;
    Stamp reads[3];
    uint32_t writers = 0; ///< The warps that wrote the same value, if several threads did.
    bool needsFence = false;
  };
  /// Cells start at 16 bytes and are split when a smaller access comes.
  struct Line {
    unsigned shift = 4;
    std::vector<Cell> cells;
  };

  Line &lineFor(uint64_t address, uint64_t size);
  template <typename Visit>
  std::optional<Hazard> forCells(uint64_t address, uint64_t size, Visit visit);
  static void noteRead(Cell &cell, const Accessor &by);

  bool shared = false;
  std::vector<Line> dense;
  std::unordered_map<uint64_t, Line> sparse;
  Line *lastLine = nullptr;
  uint64_t lastNumber = 0;
};

} // namespace tegula::sim
