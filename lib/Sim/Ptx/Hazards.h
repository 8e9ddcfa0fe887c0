#pragma once

// Finds conflicting accesses that nothing orders.
//
// Each access is stamped with its agent's clock. Asynchronous work is done when it is issued, but
// nobody may touch its bytes until a wait has made its stamp known, which is as if it finished as
// late as it may.

#include "Knowledge.h"

namespace tegula::sim {

constexpr unsigned kGroupWarps = 4;

struct Stamp {
  /// The clock of a cp.async that its thread has not waited for.
  static constexpr uint32_t kPending = ~0u;

  uint32_t clock = 0; ///< 0 if there was no access.
  uint32_t cluster = 0;
  uint32_t instruction = 0;
  uint16_t actor = 0;
  Proxy proxy = Proxy::Generic;
  Scope scope : 2 = Scope::Thread; ///< Wider if it is atomic or volatile.
  bool writes : 1 = false;
  bool byGroup : 1 = false; ///< A wgmma: it lasts until four actors from `actor` on are done.
  uint8_t rank : 4 = 0;

  bool sharesProgramWith(const Stamp &other) const {
    return cluster == other.cluster && rank == other.rank;
  }
  bool isStrong() const { return scope != Scope::Thread; }
};

struct Accessor {
  Stamp stamp;
  unsigned thread; ///< Whose own earlier accesses come before this one.
  const Knowledge *knows;
  /// The warp's part of `knows`, which changes less often and is searched first.
  const Knowledge *common;
  History *history;
  /// For a wgmma, what each of its warps knows. All must know of an access.
  const Knowledge *const *group = nullptr;

  bool follows(const Stamp &earlier, View view = kOrdered) const {
    return plainlyFollows(earlier, view) || (view == kOrdered && isOwn(earlier)) ||
           searchFor(earlier, view);
  }
  /// By the vector clock alone, which speaks for all the lanes of a warp.
  bool plainlyFollows(const Stamp &earlier, View view = kOrdered) const {
    if (earlier.cluster != stamp.cluster)
      return !earlier.clock;
    const Frontier &frontier = (*knows)[view];
    uint32_t reached = frontier.of(agentOf(earlier.actor));
    for (unsigned i = 1; earlier.byGroup && i < kGroupWarps; ++i)
      reached = std::min(reached, frontier.of(agentOf(earlier.actor + i)));
    return earlier.clock <= reached;
  }
  bool follows(Milestone milestone) const {
    return follows(Stamp{1, stamp.cluster, 0, uint16_t(milestone)});
  }
  bool isOwn(const Stamp &earlier) const {
    return earlier.cluster == stamp.cluster && earlier.actor == thread &&
           earlier.clock != Stamp::kPending;
  }

private:
  bool searchFor(const Stamp &earlier, View view) const;
};

struct Hazard {
  enum Kind : uint8_t { Unwritten, Unordered, NoProxyFence, NotReadOnly, NotSpread };
  Kind kind;
  uint64_t address;
  Stamp earlier;
};

/// For each byte of one memory, the accesses that a later one could conflict with.
class Shadow {
public:
  /// Forgets everything. Shared memory has a size and its program's rank; global memory has
  /// neither.
  void reset(uint64_t sharedBytes, unsigned rank);
  std::optional<Hazard> read(const Accessor &by, uint64_t address, uint64_t size);
  /// `unchanged` says that the bytes already hold what is written.
  std::optional<Hazard> write(const Accessor &by, uint64_t address, uint64_t size, bool unchanged);
  /// A read and then a write.
  std::optional<Hazard> modify(const Accessor &by, uint64_t address, uint64_t size);
  /// Gives the pending write, or read, of a thread's cp.async the time of its wait, `by`.
  void completeWrite(const Accessor &by, uint64_t address, uint64_t size);
  void completeRead(const Accessor &by, uint64_t address, uint64_t size);

private:
  static constexpr unsigned kLineBytes = 128;

  /// An index into `accesses`; 0 for the empty list.
  using List = uint32_t;
  /// One instruction's access by some lanes of a warp. Lists have the newest first.
  struct Access {
    Stamp stamp;
    Mask lanes;
    List next;
  };
  struct Cell {
    Stamp write;      ///< The last weak write.
    List weak = 0;    ///< The weak reads since, and unordered writes of the same value.
    List atomic = 0;  ///< The last strong write since. It has observed the earlier ones.
    List watches = 0; ///< The strong reads since either write.
  };
  /// Cells start at 16 bytes and are split when a smaller access comes.
  struct Line {
    unsigned shift = 4;
    std::vector<Cell> cells;
  };
  struct Conflict {
    Hazard::Kind kind;
    Stamp earlier;
  };
  using Finding = std::optional<Conflict>;

  Line &lineFor(uint64_t address, uint64_t size);
  void split(Line &line, unsigned shift);
  template <typename Visit>
  std::optional<Hazard> forCells(uint64_t address, uint64_t size, Visit visit);

  void push(List &list, const Stamp &stamp, Mask lanes);
  void pop(List &list);
  void clear(List &list);
  List copyOf(List list);
  void note(List &list, const Accessor &by);
  void completeIn(List &list, const Accessor &by, bool writes);
  /// The stamp of the first lane in `list` for which `test` holds.
  template <typename Skip, typename Test>
  std::optional<Stamp> findLane(List list, Skip skip, Test test) const;

  bool lacksFence(const Accessor &by, const Stamp &earlier) const;
  bool lacksSpread(const Accessor &by, const Stamp &write) const;
  Finding checkAll(const Accessor &by, List list) const;
  Finding checkAtomic(const Accessor &by, const Cell &cell) const;
  Finding readCell(const Accessor &by, Cell &cell);
  Finding writeCell(const Accessor &by, Cell &cell, bool unchanged);

  bool shared = false;
  unsigned owner = 0;
  std::vector<Access> accesses{1};
  List unused = 0;
  std::vector<Line> dense;
  std::unordered_map<uint64_t, Line> sparse;
  Line *lastLine = nullptr;
  uint64_t lastNumber = 0;
};

} // namespace tegula::sim
