#pragma once

// What copies, mbarriers and the asynchronous products share.

#include "Lanewise.h"

namespace tegula::sim {

/// The swizzle of TMA and wgmma: within `span` bytes (16 for none), 16-byte chunks change places
/// by the number of the 128-byte row. It acts on the shared address, not on an offset in the tile.
inline uint32_t swizzle(uint32_t address, unsigned span, unsigned firstRow = 0) {
  return address ^ (((address >> 7) - firstRow) << 4 & (span - 1));
}

/// Blackwell's other 128-byte swizzle, in which pieces of 32 bytes change places.
inline uint32_t swizzleInPairs(uint32_t address) { return address ^ (address >> 2 & 0x60); }

Place locateMbarrier(Warp &warp, unsigned lane, Space space, uint64_t address);

/// The initialised mbarrier at `place`. The caller must check its own access to it.
Mbarrier &mbarrierAt(Warp &warp, unsigned lane, const Place &place);

/// For an operation that signals the mbarrier at `place`, and so uses it until it ends.
void holdMbarrier(Warp &warp, Accessor by, const Place &place);

/// The initialised mbarrier at the address in the two operands at `address`.
Mbarrier &findMbarrier(Warp &warp, unsigned lane, Space space, const Operand *address);

/// Takes arrivals and bytes off what the current phase expects, and ends it if none are left.
void advance(Warp &warp, unsigned lane, Mbarrier &barrier, uint64_t arrivals, int64_t bytes);

/// An access that `lane` starts and that `actor` carries out.
inline Accessor asyncAccessor(const Warp &warp, unsigned lane, unsigned actor, uint32_t clock) {
  Accessor by = warp.accessor(lane);
  by.stamp.actor = actor;
  by.stamp.clock = clock;
  by.stamp.scope = Scope::Thread;
  by.stamp.proxy = Proxy::Async;
  return by;
}

inline void noteInFlight(const Warp &warp, size_t count) {
  warp.tally().inFlight = std::max<uint32_t>(warp.tally().inFlight, count);
}

/// Decodes cp.async.bulk and cp.reduce.async.bulk, once .async and .bulk are taken.
void decodeBulkCopy(Decoder &decoder, bool reduces);

} // namespace tegula::sim
