// How knowledge moves between threads. A warp keeps what all its lanes know once, and a copy for
// each lane that has learnt more by itself.

#include "Machine.h"

namespace tegula::sim {
namespace {

constexpr Scope kScopes[] = {Scope::Program, Scope::Cluster, Scope::Device};

bool acquires(Order order) { return order == Order::Acquire || order == Order::AcquireRelease; }
bool releases(Order order) { return order == Order::Release || order == Order::AcquireRelease; }

} // namespace

void Warp::addOwnAccesses(Mask mask, Frontier &into) const {
  if (mask == launched)
    return into.learn(agentOf(firstActor), clock);
  for (unsigned lane : Lanes{mask})
    into.event = grid->history.addThread(into.event, cluster->number, actor(lane), clock);
}

void Warp::release(Mask mask, Knowledge &into) {
  into.join(grid->history, knows);
  for (unsigned lane : Lanes{mask & informed})
    into.join(grid->history, laneKnows[lane]);
  addOwnAccesses(mask, into[kOrdered]);
  ++clock;
}

Published Warp::publish(unsigned lane) {
  History &history = grid->history;
  Published published = knowledgeOf(lane).publish(history, cluster->number);
  History::Event &ordered = published.events[kOrdered];
  ordered = history.addThread(ordered, cluster->number, actor(lane), clock);
  return published;
}

void Warp::synchronise(Mask members) {
  if (isEveryLane(members)) {
    for (unsigned lane : Lanes{std::exchange(informed, 0)})
      knows.join(grid->history, laneKnows[lane]);
    return knows[kOrdered].learn(agentOf(firstActor), clock++);
  }
  Knowledge together;
  release(members, together);
  update(members, [&](Knowledge &each) { each = together; });
}

Warp::Fences &Warp::fencesOf(unsigned lane) {
  if (fences.empty())
    fences.resize(kLanes);
  return fences[lane];
}

void Warp::fence(Mask mask) {
  History &history = grid->history;
  for (unsigned lane : Lanes{mask}) {
    Fences &own = fencesOf(lane);
    Published observed;
    for (Scope scope : kScopes)
      if (scope <= current->scope)
        observed.join(history, own.observed(scope));
    if (acquires(current->order) && !observed.empty())
      update(1u << lane, [&](Knowledge &each) { each.join(history, observed); });
    if (!releases(current->order))
      continue;
    Published published = publish(lane);
    for (Scope scope : kScopes)
      if (scope <= current->scope)
        own.released(scope) = published;
  }
  ++clock;
}

void Warp::spread(Mask mask) {
  if (grid->ranks > 1 && current->scope >= Scope::Cluster && releases(current->order))
    fenceProxy(mask, kSpread);
}

void Warp::pass(Mask mask, Milestone milestone) {
  update(mask, [&](Knowledge &each) { each[kOrdered].learn(agentOf(milestone), 1); });
}

void Warp::fenceProxy(Mask mask, View view) {
  auto fenceLanes = [&](Mask lanes) {
    update(lanes, [&](Knowledge &each) {
      each[view].join(grid->history, each[kOrdered]);
      addOwnAccesses(lanes, each[view]);
    });
  };
  if (mask == launched)
    fenceLanes(mask);
  else
    for (unsigned lane : Lanes{mask})
      fenceLanes(1u << lane);
  ++clock;
}

/// Flags in global memory are followed only when its races are looked for.
bool Warp::followsFlagAt(const Place &place) const {
  return place.space == Space::Shared ||
         (place.space == Space::Global && grid->launch.checkGlobalRaces);
}

/// Where the current instruction meets the other threads of `scope`, if it does.
Flags *Warp::flagsOf(Scope scope, const Place &place) const {
  if (scope == Scope::Program)
    return &program->flags;
  if (scope > current->scope)
    return nullptr;
  if (scope == Scope::Cluster)
    return grid->ranks > 1 ? &cluster->flags : nullptr;
  return place.space == Space::Global ? &grid->flags : nullptr;
}

void Warp::readFlag(Mask mask, const Place &place) {
  if (!followsFlagAt(place))
    return;
  History &history = grid->history;
  for (Scope scope : kScopes) {
    const Flags *flags = flagsOf(scope, place);
    if (!flags)
      continue;
    auto found = flags->find(place.address);
    if (found == flags->end())
      continue;
    const Published &released = found->second.released;
    if (acquires(current->order))
      update(mask, [&](Knowledge &each) { each.join(history, released); });
    else
      for (unsigned lane : Lanes{mask})
        fencesOf(lane).observed(scope).join(history, released);
  }
}

void Warp::writeFlag(unsigned lane, const Place &place, bool continues) {
  if (!followsFlagAt(place))
    return;
  spread(1u << lane);
  Published own = releases(current->order) ? publish(lane) : Published();
  uint64_t writer = program->number * kMostThreads + thread(lane);
  for (Scope scope : kScopes) {
    // A write of too narrow a scope releases nothing, but still ends what others released.
    Flags &flags = scope == Scope::Program   ? program->flags
                   : scope == Scope::Cluster ? cluster->flags
                                             : grid->flags;
    Published published;
    if (flagsOf(scope, place))
      published = own.empty() && !fences.empty() ? fences[lane].released(scope) : own;
    cluster->releasedToDevice |= scope == Scope::Device && !published.empty();
    if (published.empty() && (continues || !flags.contains(place.address)))
      continue;
    Flag &flag = flags[place.address];
    if (std::exchange(flag.writer, writer) != writer && !continues)
      flag.released = {};
    flag.released.join(grid->history, published);
  }
}

} // namespace tegula::sim
