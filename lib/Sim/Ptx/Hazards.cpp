#include "Hazards.h"

namespace tegula::sim {

void Knowledge::learn(unsigned agent, uint32_t clock) {
  if (seen.size() <= agent)
    seen.resize(agent + 1);
  seen[agent] = std::max(seen[agent], clock);
}

void Knowledge::join(const Knowledge &other) {
  if (seen.size() < other.seen.size())
    seen.resize(other.seen.size());
  for (size_t agent = 0; agent < other.seen.size(); ++agent)
    seen[agent] = std::max(seen[agent], other.seen[agent]);
  for (unsigned warp = 0; warp < kMostWarps; ++warp)
    fenced[warp] = std::max(fenced[warp], other.fenced[warp]);
  joinForeign(other.foreign);
}

void Knowledge::joinForeign(const std::shared_ptr<const Foreign> &other) {
  if (!other || other == foreign)
    return;
  if (!foreign) {
    foreign = other;
    return;
  }
  Foreign both(foreign->size() + other->size());
  std::merge(foreign->begin(), foreign->end(), other->begin(), other->end(), both.begin());
  size_t kept = 0;
  for (size_t i = 0; i < both.size(); ++i)
    if (i + 1 == both.size() || both[i + 1].first != both[i].first)
      both[kept++] = both[i];
  both.resize(kept);
  if (both == *other)
    foreign = other;
  else if (both != *foreign)
    foreign = std::make_shared<const Foreign>(std::move(both));
}

void Knowledge::meet(const Knowledge &other) {
  for (size_t agent = 0; agent < seen.size(); ++agent)
    seen[agent] = std::min(seen[agent], other.of(agent));
  for (unsigned warp = 0; warp < kMostWarps; ++warp)
    fenced[warp] = std::min(fenced[warp], other.fenced[warp]);
}

void Knowledge::clear() {
  seen.clear();
  fenced = {};
  foreign.reset();
}

[[gnu::always_inline]] inline bool Accessor::follows(const Stamp &earlier) const {
  if (!earlier.clock)
    return true;
  if (earlier.program == stamp.program)
    return earlier.clock <= knows->of(agentOf(earlier.actor)) ||
           (earlier.actor == thread && earlier.clock != Stamp::kPending);
  return knows->foreign && followsForeign(earlier);
}

bool Accessor::followsForeign(const Stamp &earlier) const {
  uint64_t key = uint64_t(earlier.program) * kMostWarps + agentOf(earlier.actor);
  auto found = std::lower_bound(knows->foreign->begin(), knows->foreign->end(),
                                std::pair(key, earlier.clock));
  return found != knows->foreign->end() && found->first == key;
}

void Shadow::reset(uint64_t sharedBytes) {
  shared = sharedBytes != 0;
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
    line.cells.resize(kLineBytes >> shift);
    for (size_t i = line.cells.size(); i--;)
      line.cells[i] = line.cells[i >> (line.shift - shift)];
    line.shift = shift;
  }
  return line;
}

template <typename Visit>
std::optional<Hazard> Shadow::forCells(uint64_t address, uint64_t size, Visit visit) {
  for (uint64_t end = address + size; address < end;) {
    uint64_t stop = std::min(end, (address | (kLineBytes - 1)) + 1);
    Line &line = lineFor(address, stop - address);
    Cell *cell = &line.cells[address % kLineBytes >> line.shift];
    for (; address < stop; address += 1u << line.shift)
      if (std::optional<Hazard> hazard = visit(*cell++, address))
        return hazard;
  }
  return std::nullopt;
}

/// Three readers are remembered: asynchronous ones first, then those of different warps.
inline void Shadow::noteRead(Cell &cell, const Accessor &by) {
  for (Stamp &read : cell.reads) {
    bool same = read.actor == by.stamp.actor && read.program == by.stamp.program;
    if (same || by.follows(read)) {
      read = by.stamp;
      return;
    }
  }
  auto warpOf = [](const Stamp &stamp) { return std::pair(stamp.program, agentOf(stamp.actor)); };
  Stamp *victim = nullptr;
  for (unsigned i = 0; i < 3; ++i) {
    Stamp &read = cell.reads[i];
    if (warpOf(read) == warpOf(by.stamp))
      return;
    if (warpOf(read) == warpOf(cell.reads[(i + 1) % 3]) || (!victim && read.actor < kMostThreads))
      victim = &read;
  }
  *(victim ? victim : cell.reads) = by.stamp;
}

std::optional<Hazard> Shadow::read(const Accessor &by, uint64_t address, uint64_t size) {
  return forCells(address, size, [&](Cell &cell, uint64_t at) -> std::optional<Hazard> {
    const Stamp &write = cell.write;
    if (shared && !write.clock)
      return Hazard{Hazard::Unwritten, at, write};
    if (!by.follows(write) && !(write.strong && by.stamp.strong)) {
      bool wroteToo = !by.isAsync() && write.clock != Stamp::kPending &&
                      cell.writers >> agentOf(by.stamp.actor) & 1;
      if (!wroteToo)
        return Hazard{Hazard::AfterWrite, at, write};
    }
    if (by.isAsync() && cell.needsFence && write.clock > by.knows->fenced[agentOf(write.actor)])
      return Hazard{Hazard::NoProxyFence, at, write};
    noteRead(cell, by);
    return std::nullopt;
  });
}

std::optional<Hazard> Shadow::write(const Accessor &by, uint64_t address, uint64_t size,
                                    bool unchanged) {
  return forCells(address, size, [&](Cell &cell, uint64_t at) -> std::optional<Hazard> {
    const Stamp &write = cell.write;
    if (!by.follows(write) && !(write.strong && by.stamp.strong)) {
      if (!unchanged || by.isAsync() || write.actor >= kMostThreads)
        return Hazard{Hazard::AfterWrite, at, write};
      // Threads that hold copies of a value all store it. The order cannot matter.
      cell.writers |= 1u << agentOf(write.actor) | 1u << agentOf(by.stamp.actor);
      if (by.stamp.clock != Stamp::kPending)
        noteRead(cell, by);
      return std::nullopt;
    }
    for (Stamp &read : cell.reads) {
      if (by.follows(read))
        read.clock = 0;
      else if (!(read.strong && by.stamp.strong))
        return Hazard{Hazard::AfterRead, at, read};
    }
    cell.write = by.stamp;
    cell.writers = 0;
    cell.needsFence = !by.isAsync();
    return std::nullopt;
  });
}

void Shadow::complete(unsigned thread, uint32_t clock, uint64_t address, uint64_t size) {
  forCells(address, size, [&](Cell &cell, uint64_t) -> std::optional<Hazard> {
    if (cell.write.clock == Stamp::kPending && cell.write.actor == thread)
      cell.write.clock = clock;
    return std::nullopt;
  });
}

} // namespace tegula::sim
