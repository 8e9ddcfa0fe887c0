#pragma once

// Happens-before, as the PTX memory model defines it: what a thread knows to have been done.
//
// An agent is a warp or a source of asynchronous work: an mbarrier (for the copies that signal it),
// a queue of tensor-core work, or a thread's bulk stores. Each has a clock. What barriers spread is
// a vector clock over the cluster's agents. What one thread releases, or another cluster, would
// make those vectors huge, so it is kept as a graph that is searched only when two accesses
// conflict.

#include "Code.h"

#include <queue>
#include <unordered_map>

namespace tegula::sim {

constexpr unsigned kMostThreads = 1024, kMostRanks = 16;
/// An actor is a thread, counted over its cluster, or an asynchronous agent.
constexpr unsigned kFirstAsyncActor = kMostRanks * kMostThreads, kNoActor = UINT16_MAX;
constexpr bool isThread(unsigned actor) { return actor < kFirstAsyncActor; }
/// The two kinds alternate, which keeps vector clocks short.
constexpr unsigned agentOf(unsigned actor) {
  return isThread(actor) ? actor / kLanes * 2 : (actor - kFirstAsyncActor) * 2 + 1;
}

/// Actors that stand for an event, which is behind whoever knows their clock to be 1.
enum Milestone : unsigned { kPeersStarted = kFirstAsyncActor, kPredecessorEnded, kFirstFreeActor };

/// The releases and acquires of a launch.
class History {
public:
  /// Stands for a set of accesses; 0 is the empty set.
  using Event = uint32_t;

  /// `before`, and what one thread, or a whole agent, did up to `clock`.
  Event addThread(Event before, uint32_t cluster, unsigned thread, uint32_t clock);
  Event addAgent(Event before, uint32_t cluster, unsigned agent, uint32_t clock);
  Event join(Event a, Event b) { return !a || a == b ? b : !b ? a : joinDistinct(a, b); }
  bool includes(Event event, uint32_t cluster, unsigned actor, uint32_t clock);

  /// Notes a cluster that ended and released nothing, so that no other can ever follow it.
  void isolate(uint32_t cluster);
  bool isIsolated(uint32_t cluster) const { return cluster < isolated.size() && isolated[cluster]; }

private:
  struct Node {
    Event left, right;
    uint32_t cluster, who, clock;
  };
  /// A walk back from `root`, newest first, which goes only as far as it has been asked.
  struct Search {
    Event root = 0;
    std::priority_queue<Event> ahead;
    std::unordered_map<uint64_t, uint32_t> clocks;
  };

  Event add(Node node);
  Event joinDistinct(Event a, Event b);
  Search &searchFrom(Event root);

  std::vector<Node> nodes{1};
  std::array<Event, 64> recentJoins{};
  std::array<Search, 8> searches;
  std::vector<bool> isolated;
};

/// A set of accesses: those of the cluster's agents up to `clocks`, and those of `event`.
struct Frontier {
  uint32_t of(unsigned agent) const { return agent < clocks.size() ? clocks[agent] : 0; }
  void learn(unsigned agent, uint32_t clock);
  void join(History &history, const Frontier &other);
  /// The same set, in a form that means something to other clusters.
  History::Event publish(History &history, uint32_t cluster) const;

  std::vector<uint32_t> clocks;
  History::Event event = 0;
  mutable History::Event publishedClocks = 0; ///< `clocks` as an event, until they change.
};

/// The ways in which an earlier access can be behind a thread.
enum View : unsigned {
  kOrdered,      ///< It happens before.
  kSharedFenced, ///< And so does a later fence.proxy.async for shared memory.
  kGlobalFenced, ///< Or one for global memory.
  kHandedBack, ///< Or a later barrier, then a plain arrival at an mbarrier, and the wait for that.
  kSpread,     ///< Or a later release to the whole cluster.
  kViews
};

/// Knowledge as a release leaves it at an address.
struct Published {
  void join(History &history, const Published &other);
  bool empty() const { return !events[kOrdered]; }

  std::array<History::Event, kViews> events{};
};

struct Knowledge {
  Frontier &operator[](View view) { return views[view]; }
  const Frontier &operator[](View view) const { return views[view]; }
  void join(History &history, const Knowledge &other);
  void join(History &history, const Published &other);
  Published publish(History &history, uint32_t cluster) const;
  /// Keeps only the clocks that `other` has reached too, and no events.
  void meet(const Knowledge &other);
  void clear();

  std::array<Frontier, kViews> views;
};

} // namespace tegula::sim
