#include "Hazards.h"

#include <utility>

namespace tegula::sim {
namespace {

Mask laneBit(const Stamp &stamp) { return 1u << stamp.actor % kLanes; }

/// The manual's "morally strong": each is atomic in a scope that holds the other.
bool areAtomicTogether(const Stamp &a, const Stamp &b) {
  Scope needed = a.sharesProgramWith(b)   ? Scope::Program
                 : a.cluster == b.cluster ? Scope::Cluster
                                          : Scope::Device;
  return a.scope >= needed && b.scope >= needed;
}

/// Whether two unordered stores of one value are meant: the threads that hold copies of a value all
/// store it by one instruction, and programs may overlap. Any other match is luck.
bool mayStoreAlike(const Stamp &a, const Stamp &b) {
  return a.writes && !a.isStrong() && (!a.sharesProgramWith(b) || a.instruction == b.instruction);
}

bool isPendingCopyOf(const Stamp &earlier, const Accessor &by) {
  return earlier.clock == Stamp::kPending && earlier.cluster == by.stamp.cluster &&
         agentOf(earlier.actor) == agentOf(by.thread);
}

} // namespace

bool Accessor::searchFor(const Stamp &earlier, View view) const {
  auto has = [&](const Knowledge *knowledge, unsigned actor) {
    const Frontier &frontier = (*knowledge)[view];
    return (earlier.cluster == stamp.cluster && earlier.clock <= frontier.of(agentOf(actor))) ||
           history->includes(frontier.event, earlier.cluster, actor, earlier.clock);
  };
  for (unsigned i = 0; i < (earlier.byGroup ? kGroupWarps : 1); ++i) {
    unsigned actor = earlier.actor + i;
    bool found = group ? std::all_of(group, group + kGroupWarps,
                                     [&](const Knowledge *each) { return has(each, actor); })
                       : has(common, actor) || (knows != common && has(knows, actor));
    if (!found)
      return false;
  }
  return true;
}

void Shadow::reset(uint64_t sharedBytes, unsigned rank) {
  shared = sharedBytes != 0;
  owner = rank;
  accesses.resize(1);
  unused = 0;
  sparse.clear();
  lastLine = nullptr;
  dense.resize(alignUp(sharedBytes, kLineBytes) / kLineBytes);
  for (Line &line : dense)
    line.cells.clear();
}

inline Shadow::Line &Shadow::lineFor(uint64_t address, uint64_t size) {
  uint64_t number = address / kLineBytes;
  if (!shared && (!lastLine || lastNumber != number)) {
    lastLine = &sparse[number];
    lastNumber = number;
  }
  Line &line = shared ? dense[number] : *lastLine;
  unsigned shift = std::countr_zero(address | size | 16);
  if (line.cells.empty()) {
    line.shift = shift;
    line.cells.resize(kLineBytes >> shift);
  } else if (shift < line.shift) {
    split(line, shift);
  }
  return line;
}

void Shadow::split(Line &line, unsigned shift) {
  size_t parts = 1u << (line.shift - shift);
  line.cells.resize(kLineBytes >> shift);
  for (size_t i = line.cells.size(); i--;) {
    Cell &cell = line.cells[i] = line.cells[i / parts];
    if (i % parts)
      for (List *list : {&cell.weak, &cell.atomic, &cell.watches})
        *list = copyOf(*list);
  }
  line.shift = shift;
}

template <typename Visit>
std::optional<Hazard> Shadow::forCells(uint64_t address, uint64_t size, Visit visit) {
  for (uint64_t end = address + size; address < end;) {
    uint64_t stop = std::min(end, (address | (kLineBytes - 1)) + 1);
    Line &line = lineFor(address, stop - address);
    Cell *cell = &line.cells[address % kLineBytes >> line.shift];
    for (; address < stop; address += 1u << line.shift)
      if (Finding found = visit(*cell++))
        return Hazard{found->kind, address, found->earlier};
  }
  return std::nullopt;
}

/// `list` must not lie within `accesses`, which may move.
inline void Shadow::push(List &list, const Stamp &stamp, Mask lanes) {
  Access access{stamp, lanes, list};
  if (unused) {
    list = std::exchange(unused, accesses[unused].next);
    accesses[list] = access;
  } else {
    list = accesses.size();
    accesses.push_back(access);
  }
}

inline void Shadow::pop(List &list) {
  List first = list;
  list = std::exchange(accesses[first].next, std::exchange(unused, first));
}

inline void Shadow::clear(List &list) {
  while (list)
    pop(list);
}

Shadow::List Shadow::copyOf(List list) {
  std::vector<Access> all;
  for (; list; list = accesses[list].next)
    all.push_back(accesses[list]);
  for (auto access = all.rbegin(); access != all.rend(); ++access)
    push(list, access->stamp, access->lanes);
  return list;
}

/// Adds an access, and drops those of its cluster that it makes redundant.
inline void Shadow::note(List &list, const Accessor &by) {
  const Stamp &now = by.stamp;
  bool weakRead = !now.writes && !now.isStrong();
  // After a cluster that nobody can follow, every write is a race, whoever else reads.
  if (!shared && weakRead && list && by.history->isIsolated(accesses[list].stamp.cluster))
    return;
  for (List *link = &list; *link && accesses[*link].stamp.cluster == now.cluster;) {
    Access &access = accesses[*link];
    const Stamp &then = access.stamp;
    if (then.writes == now.writes && then.proxy == now.proxy && then.scope == now.scope) {
      bool sameAgent = agentOf(then.actor) == agentOf(now.actor);
      if (sameAgent && then.clock == now.clock && then.instruction == now.instruction) {
        access.lanes |= laneBit(now);
        return;
      }
      if (weakRead && by.plainlyFollows(then))
        access.lanes = 0;
      else if (sameAgent && then.clock != Stamp::kPending)
        access.lanes &= ~laneBit(now);
    }
    if (access.lanes)
      link = &access.next;
    else
      pop(*link);
  }
  push(list, now, laneBit(now));
}

template <typename Skip, typename Test>
std::optional<Stamp> Shadow::findLane(List list, Skip skip, Test test) const {
  for (; list; list = accesses[list].next) {
    Stamp stamp = accesses[list].stamp;
    if (skip(stamp))
      continue;
    for (unsigned lane : Lanes{accesses[list].lanes}) {
      stamp.actor = stamp.actor / kLanes * kLanes + lane;
      if (test(stamp))
        return stamp;
    }
  }
  return std::nullopt;
}

/// An ordinary access may still be under way when the async proxy gets there, barrier or not.
inline bool Shadow::lacksFence(const Accessor &by, const Stamp &earlier) const {
  if (by.stamp.proxy != Proxy::Async || earlier.proxy != Proxy::Generic)
    return false;
  if (earlier.writes)
    return !by.follows(earlier, shared ? kSharedFenced : kGlobalFenced);
  return shared && !by.follows(earlier, kSharedFenced) && !by.follows(earlier, kHandedBack);
}

/// Triton and CUTLASS order other programs' accesses by mbarriers of .cta scope. That cannot wait
/// for a write that leaves its multiprocessor.
inline bool Shadow::lacksSpread(const Accessor &by, const Stamp &write) const {
  return write.rank != by.stamp.rank && write.cluster == by.stamp.cluster &&
         isThread(write.actor) && (!shared || write.rank != owner) && !by.follows(write, kSpread);
}

/// A write against every access in a list.
inline Shadow::Finding Shadow::checkAll(const Accessor &by, List list) const {
  Hazard::Kind kind{};
  auto isSettled = [&](const Stamp &earlier) {
    bool mayNeedFence = by.stamp.proxy == Proxy::Async && earlier.proxy == Proxy::Generic;
    return areAtomicTogether(by.stamp, earlier) ||
           (earlier.proxy != Proxy::ReadOnly && by.plainlyFollows(earlier) && !mayNeedFence);
  };
  auto found = findLane(list, isSettled, [&](const Stamp &earlier) {
    kind = earlier.proxy == Proxy::ReadOnly ? Hazard::NotReadOnly
           : !by.follows(earlier)           ? Hazard::Unordered
                                            : Hazard::NoProxyFence;
    return kind != Hazard::NoProxyFence || lacksFence(by, earlier);
  });
  return found ? Finding({kind, *found}) : std::nullopt;
}

/// Any access against the last strong write. To follow a read that observed it is enough.
Shadow::Finding Shadow::checkAtomic(const Accessor &by, const Cell &cell) const {
  const Stamp &write = accesses[cell.atomic].stamp;
  if (areAtomicTogether(by.stamp, write))
    return std::nullopt;
  auto isBlind = [&](const Stamp &read) { return !areAtomicTogether(read, write); };
  if (!by.follows(write) &&
      !findLane(cell.watches, isBlind, [&](const Stamp &read) { return by.follows(read); }))
    return Conflict{Hazard::Unordered, write};
  return lacksFence(by, write) ? Finding({Hazard::NoProxyFence, write}) : std::nullopt;
}

inline Shadow::Finding Shadow::readCell(const Accessor &by, Cell &cell) {
  bool written = cell.write.clock || cell.atomic;
  if (shared && !written)
    return Conflict{Hazard::Unwritten, cell.write};
  if (by.stamp.proxy == Proxy::ReadOnly && written)
    return Conflict{Hazard::NotReadOnly, cell.atomic ? accesses[cell.atomic].stamp : cell.write};
  if (cell.atomic)
    if (Finding found = checkAtomic(by, cell))
      return found;
  if (cell.write.clock) {
    // Of several stores of one value, it need follow only one.
    std::optional<Stamp> source = cell.write;
    if (!by.follows(cell.write))
      source = findLane(
          cell.weak, [](const Stamp &other) { return !other.writes; },
          [&](const Stamp &other) { return by.follows(other); });
    if (!source)
      return Conflict{Hazard::Unordered, cell.write};
    if (lacksFence(by, *source))
      return Conflict{Hazard::NoProxyFence, *source};
    if (lacksSpread(by, *source))
      return Conflict{Hazard::NotSpread, *source};
  }
  if (cell.write.proxy == Proxy::Neither && by.stamp.proxy == Proxy::Generic) {
    // Triton lets TMA overwrite the address that tcgen05.alloc gave, with no fence since it was
    // read.
    Accessor exempt = by;
    exempt.stamp.proxy = Proxy::Neither;
    return readCell(exempt, cell);
  }
  note(by.stamp.isStrong() ? cell.watches : cell.weak, by);
  return std::nullopt;
}

inline Shadow::Finding Shadow::writeCell(const Accessor &by, Cell &cell, bool unchanged) {
  auto isHarmless = [&](const Stamp &other) {
    return unchanged && !cell.atomic && !by.stamp.isStrong() && mayStoreAlike(other, by.stamp);
  };
  Finding found;
  // A store that changes nothing needs no search for the other program's.
  if (cell.write.clock && ((cell.write.cluster != by.stamp.cluster && isHarmless(cell.write)) ||
                           !by.follows(cell.write)))
    found = Conflict{Hazard::Unordered, cell.write};
  else if (cell.write.clock && lacksFence(by, cell.write))
    found = Conflict{Hazard::NoProxyFence, cell.write};
  else if (cell.write.clock && !isHarmless(cell.write) && lacksSpread(by, cell.write))
    found = Conflict{Hazard::NotSpread, cell.write};
  if (!found && cell.atomic)
    found = checkAtomic(by, cell);
  for (List list : {cell.weak, cell.watches})
    if (!found && list)
      found = checkAll(by, list);
  if (found) {
    if (found->kind != Hazard::Unordered || !isHarmless(found->earlier))
      return found;
    note(cell.weak, by);
    return std::nullopt;
  }
  clear(cell.atomic);
  clear(cell.watches);
  if (by.stamp.isStrong()) {
    push(cell.atomic, by.stamp, laneBit(by.stamp));
  } else {
    clear(cell.weak);
    cell.write = by.stamp;
  }
  return std::nullopt;
}

std::optional<Hazard> Shadow::read(const Accessor &by, uint64_t address, uint64_t size) {
  return forCells(address, size, [&](Cell &cell) { return readCell(by, cell); });
}

std::optional<Hazard> Shadow::write(const Accessor &by, uint64_t address, uint64_t size,
                                    bool unchanged) {
  Accessor writer = by;
  writer.stamp.writes = true;
  return forCells(address, size, [&](Cell &cell) { return writeCell(writer, cell, unchanged); });
}

std::optional<Hazard> Shadow::modify(const Accessor &by, uint64_t address, uint64_t size) {
  Accessor writer = by;
  writer.stamp.writes = true;
  return forCells(address, size, [&](Cell &cell) {
    return cell.write.clock ? writeCell(writer, cell, false) : readCell(by, cell);
  });
}

/// Takes the lane out of its pending access in `list`, and adds it again with its new clock.
void Shadow::completeIn(List &list, const Accessor &by, bool writes) {
  for (List *link = &list; *link; link = &accesses[*link].next) {
    Access &access = accesses[*link];
    if (!isPendingCopyOf(access.stamp, by) || access.stamp.writes != writes ||
        !(access.lanes & laneBit(by.stamp)))
      continue;
    if (!(access.lanes &= ~laneBit(by.stamp)))
      pop(*link);
    Accessor done = by;
    done.stamp.writes = writes;
    return note(list, done);
  }
}

void Shadow::completeWrite(const Accessor &by, uint64_t address, uint64_t size) {
  forCells(address, size, [&](Cell &cell) -> Finding {
    if (isPendingCopyOf(cell.write, by) && cell.write.actor == by.thread)
      cell.write.clock = by.stamp.clock;
    else
      completeIn(cell.weak, by, true);
    return std::nullopt;
  });
}

void Shadow::completeRead(const Accessor &by, uint64_t address, uint64_t size) {
  forCells(address, size, [&](Cell &cell) -> Finding {
    completeIn(cell.weak, by, false);
    return std::nullopt;
  });
}

} // namespace tegula::sim
