// Every access passes through here: bounds, alignment, hazards and traffic counts.

#include "Machine.h"

#include <cinttypes>

namespace tegula::sim {
namespace {

constexpr unsigned kSectorBytes = 32, kBankRowBytes = 128;

bool holds(const Allocation &allocation, uint64_t address, uint64_t size) {
  uint64_t offset = address - allocation.address;
  return offset < allocation.size && size <= allocation.size - offset;
}

[[noreturn]] void reportBadGlobal(const Warp &warp, unsigned lane, uint64_t address,
                                  uint64_t size) {
  const DeviceMemory &memory = warp.grid->memory;
  std::string access = formatted("%" PRIu64 " bytes at %#" PRIx64, size, address);
  auto fail = [&](const std::string &message) {
    warp.fault(Fault::Kind::IllegalAddress, lane, message);
  };
  if (auto found = memory.find(address); found && !found->host)
    fail("use after free: " + access +
         formatted(" lie in a freed allocation of %" PRIu64 " bytes", found->size));
  for (uint64_t distance = 0; distance <= 4096; distance = std::max<uint64_t>(1, 2 * distance))
    for (uint64_t probe : {address - distance, address + distance})
      if (auto near = memory.find(probe); near && near->host)
        fail("out-of-bounds access to global memory: " + access +
             formatted(", at offset %" PRId64 " of an allocation of %" PRIu64 " bytes",
                       int64_t(address - near->address), near->size));
  warp.fault(Fault::Kind::IllegalAddress, lane,
             "out-of-bounds access to global memory: " + access +
                 " lie in no device allocation (is it a host pointer?)");
}

std::byte *findGlobal(const Warp &warp, unsigned lane, uint64_t address, uint64_t size) {
  Grid &grid = *warp.grid;
  for (const Allocation &allocation : grid.recent)
    if (holds(allocation, address, size))
      return allocation.host + (address - allocation.address);
  auto found = grid.memory.find(address);
  if (!found || !found->host || !holds(*found, address, size))
    reportBadGlobal(warp, lane, address, size);
  grid.recent[grid.nextRecent++ % grid.recent.size()] = *found;
  return found->host + (address - found->address);
}

unsigned countDistinct(uint64_t *values, unsigned count) {
  if (!std::is_sorted(values, values + count))
    std::sort(values, values + count);
  return std::unique(values, values + count) - values;
}

/// The extra passes that shared memory needs. One pass serves 128 bytes, so wide accesses are taken
/// half or a quarter of a warp at a time; lanes that want the same word share it.
unsigned countConflicts(const Place *places, Mask mask, unsigned size) {
  unsigned shift = std::countr_zero(std::clamp(size, 4u, 16u)), slots = kBankRowBytes >> shift;
  unsigned conflicts = 0;
  for (unsigned first = 0; first < kLanes; first += slots) {
    uint64_t units[kLanes];
    unsigned count = 0;
    Mask taken = 0;
    for (unsigned lane : Lanes{mask & Mask(lowBits(slots) << first)}) {
      units[count] = places[lane].address >> shift;
      taken |= 1u << (units[count++] & (slots - 1));
    }
    if (unsigned(std::popcount(taken)) == count)
      continue;
    uint8_t depth[kLanes] = {}, deepest = 0;
    for (unsigned i = countDistinct(units, count); i--;)
      deepest = std::max(deepest, ++depth[units[i] & (slots - 1)]);
    conflicts += deepest - 1;
  }
  return conflicts;
}

} // namespace

Program &Warp::reach(unsigned lane, unsigned rank) const {
  if (rank == program->rank)
    return *program;
  if (rank >= grid->ranks)
    fault(Fault::Kind::IllegalAddress, lane,
          formatted("a cluster of %u programs has no rank %u", grid->ranks, rank));
  if (!accessor(lane).follows(kPeersStarted))
    fault(Fault::Kind::Hazard, lane,
          formatted("access to a program that may not have started: no barrier.cluster comes "
                    "before this use of rank %u",
                    rank));
  if (!cluster->programs[rank].liveWarps)
    fault(
        Fault::Kind::Hazard, lane,
        formatted("access to a program that has ended: rank %u of the cluster did not wait for it",
                  rank));
  return cluster->programs[rank];
}

Place Warp::locate(unsigned lane, Space space, uint64_t address, uint64_t size,
                   unsigned alignment) {
  bool generic = space == Space::Generic;
  if (generic) {
    space = Space::Global;
    for (Space windowed : {Space::Shared, Space::Local, Space::Param})
      if (address >> 48 == windowOf(windowed) >> 48)
        space = windowed;
    address -= windowOf(space);
  }
  if (address & (alignment - 1))
    fault(Fault::Kind::Misaligned, lane,
          formatted("misaligned access: the address %#" PRIx64 " is not a multiple of %u", address,
                    alignment));
  auto within = [&](const char *name, const std::byte *bytes, uint64_t start, uint64_t end) {
    if (address < start || address > end || size > end - address)
      fault(Fault::Kind::IllegalAddress, lane,
            formatted("out-of-bounds access to %s memory: %" PRIu64 " bytes at offset %" PRId64
                      " of %" PRIu64,
                      name, size, int64_t(address - start), end - start));
    return Place{const_cast<std::byte *>(bytes) + (address - start), address, space};
  };
  switch (space) {
  case Space::Shared: {
    // Shared addresses have 32 bits, whatever register holds them.
    address = uint32_t(address);
    unsigned rank = rankOf(address) < grid->ranks ? rankOf(address) : program->rank;
    if (rank != program->rank && !generic && !current->reachesPeers)
      fault(Fault::Kind::IllegalAddress, lane,
            formatted("out-of-bounds access to shared memory: the address is of rank %u in the "
                      "cluster, and the instruction lacks .shared::cluster",
                      rank));
    Program &owner = rank == program->rank ? *program : reach(lane, rank);
    return within("shared", owner.shared.data() + kSharedBase, inRank(kSharedBase, rank),
                  inRank(owner.shared.size(), rank));
  }
  case Space::Local:
    return within("local", local.data() + lane * size_t(grid->info.localBytes), 0,
                  grid->info.localBytes);
  case Space::Param:
    return within("parameter", grid->launch.parameters.data(), 0, grid->launch.parameters.size());
  default:
    return {findGlobal(*this, lane, address, size), address, space};
  }
}

void Warp::locateAll(Space space, const Operand *operands, Mask mask, unsigned size,
                     Place *places) {
  uint64_t addresses[kLanes], offset = *row<uint64_t>(operands[1]);
  uint64_t bits = space == Space::Shared || operands[0].bytes < 8 ? UINT32_MAX : UINT64_MAX;
  widen(operands[0], addresses);
  // Most lanes are in the same memory as the one before.
  Allocation near;
  if (space == Space::Shared)
    near = {inRank(kSharedBase, program->rank), program->shared.size() - kSharedBase,
            program->shared.data() + kSharedBase};
  for (unsigned lane : Lanes{mask}) {
    uint64_t address = (addresses[lane] + offset) & bits;
    if (holds(near, address, size) && !(address & (size - 1))) {
      places[lane] = {near.host + (address - near.address), address, space};
      continue;
    }
    places[lane] = locate(lane, space, address, size, size);
    for (const Allocation &allocation : grid->recent)
      if (space == Space::Global && holds(allocation, address, size))
        near = allocation;
  }
  countTraffic(places, mask, size);
}

inline Shadow &Warp::shadowOf(const Accessor &by, uint64_t shared) {
  if (rankOf(shared) == program->rank)
    return program->shadow;
  Program &owner = cluster->programs[rankOf(shared)];
  owner.visits[by.stamp.actor] = by.stamp;
  return owner.shadow;
}

void Warp::checkRead(const Accessor &by, const Place &place, uint64_t size) {
  if (place.space == Space::Shared) {
    if (auto hazard = shadowOf(by, place.address).read(by, offsetOf(place.address), size))
      report(*hazard, by, place.space, false);
  } else if (place.space == Space::Global) {
    if (grid->overlaps)
      checkOverlap(by, place.address, size, false);
    if (grid->launch.checkGlobalRaces)
      if (auto hazard = grid->shadow.read(by, place.address, size))
        report(*hazard, by, place.space, false);
  }
}

void Warp::checkWrite(const Accessor &by, const Place &place, uint64_t size, bool unchanged) {
  if (place.space == Space::Param || place.space == Space::Const)
    fault(Fault::Kind::IllegalAddress, by.thread % kLanes, "a write to read-only memory");
  if (!unchanged && (place.space == Space::Global || by.stamp.isStrong()))
    grid->progress();
  if (place.space == Space::Shared) {
    if (auto hazard =
            shadowOf(by, place.address).write(by, offsetOf(place.address), size, unchanged))
      report(*hazard, by, place.space, true);
  } else if (place.space == Space::Global) {
    if (grid->overlaps)
      checkOverlap(by, place.address, size, true);
    if (grid->launch.checkGlobalRaces)
      if (auto hazard = grid->shadow.write(by, place.address, size, unchanged))
        report(*hazard, by, place.space, true);
  }
}

void Warp::load(unsigned lane, const Place &place, void *data, uint64_t size) {
  checkRead(accessor(lane), place, size);
  std::memcpy(data, place.bytes, size);
}

void Warp::store(unsigned lane, const Place &place, const void *data, uint64_t size) {
  checkWrite(accessor(lane), place, size, !std::memcmp(place.bytes, data, size));
  std::memcpy(place.bytes, data, size);
}

void Warp::countTraffic(const Place *places, Mask mask, unsigned size) {
  uint64_t sectors[kLanes];
  unsigned count = 0;
  Mask shared = 0;
  for (unsigned lane : Lanes{mask}) {
    if (places[lane].space == Space::Global)
      sectors[count++] = places[lane].address / kSectorBytes;
    shared |= Mask(places[lane].space == Space::Shared) << lane;
  }
  if (count)
    tally().sectors += countDistinct(sectors, count);
  if (shared)
    tally().conflicts += countConflicts(places, shared, size);
}

} // namespace tegula::sim
