// mbarrier objects. Their state is kept beside shared memory, which only holds a mark.

#include "Async.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

constexpr U kMark = 0x726569727261626d, kMostCount = (1 << 20) - 1;

void runInitialise(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    Place place = locateMbarrier(warp, lane, in.space, warp.addressAt(&in.operands[0], lane));
    U count = warp.get(in.operands[2], lane);
    if (!count || count > kMostCount)
      warp.fault(Fault::Kind::IllegalInstruction, lane, "an mbarrier's count is 1 to 2^20 - 1");
    warp.store(lane, place, &kMark, 8);
    Mbarrier &barrier = warp.reach(lane, rankOf(place.address)).mbarriers[offsetOf(place.address)];
    if (!barrier.actor)
      barrier.actor = warp.cluster->newActors(warp, 1);
    barrier.expected = barrier.pending = count;
    barrier.phase = barrier.bytes = 0;
    barrier.arriving.clear();
    barrier.completed.clear();
  }
}

void runInvalidate(Warp &warp, I in, Mask mask) {
  // Several threads may invalidate one barrier, so it need not still be valid.
  for (unsigned lane : Lanes{mask}) {
    U nothing = ~0ull;
    warp.store(lane, locateMbarrier(warp, lane, in.space, warp.addressAt(&in.operands[0], lane)),
               &nothing, 8);
  }
}

enum ArriveMode : uint32_t { kDrops = 1, kExpectsBytes = 2 };

/// The lanes of `mask` whose address is that of the first.
Mask lanesTogether(const Warp &warp, const Operand *address, Mask mask) {
  U first = warp.addressAt(address, firstLane(mask));
  Mask together = 0;
  for (unsigned lane : Lanes{mask})
    together |= Mask(warp.addressAt(address, lane) == first) << lane;
  return together;
}

void runArrive(Warp &warp, I in, Mask mask) {
  // The arrivals' own reads of the barrier come before what they release.
  Mbarrier *barriers[kLanes];
  for (unsigned lane : Lanes{mask}) {
    Place place = locateMbarrier(warp, lane, in.space, warp.addressAt(&in.operands[1], lane));
    barriers[lane] = &mbarrierAt(warp, lane, place);
    // A relaxed one releases nothing, so the program that waits for it could never learn of its
    // read.
    if (in.order != Order::Relaxed || rankOf(place.address) == warp.program->rank)
      holdMbarrier(warp, warp.accessor(lane), place);
  }
  warp.spread(mask);
  Mask unreleased = mask;
  for (unsigned lane : Lanes{mask}) {
    Mbarrier &barrier = *barriers[lane];
    U amount = warp.get(in.operands[3], lane), arrivals = in.mode & kExpectsBytes ? 1 : amount;
    if (in.order == Order::Relaxed) {
      barrier.arriving.join(warp.grid->history, warp.fencesOf(lane).released(Scope::Program));
    } else if (unreleased >> lane & 1) {
      Mask together = lanesTogether(warp, &in.operands[1], unreleased);
      warp.release(together, barrier.arriving);
      unreleased &= ~together;
    }
    // Triton hands a buffer back to its producer this way, with no proxy fence.
    if (!(in.mode & kExpectsBytes))
      barrier.arriving[kHandedBack].join(warp.grid->history, warp.behindBarrier);
    warp.set(in.operands[0], lane, barrier.phase);
    barrier.expected -= in.mode & kDrops ? arrivals : 0;
    advance(warp, lane, barrier, arrivals, in.mode & kExpectsBytes ? -int64_t(amount) : 0);
  }
}

void runTransaction(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    int64_t bytes = warp.get(in.operands[2], lane);
    advance(warp, lane, findMbarrier(warp, lane, in.space, &in.operands[0]), 0,
            in.mode ? bytes : -bytes);
  }
}

void runTest(Warp &warp, I in, Mask mask) {
  History &history = warp.grid->history;
  U failed = 0;
  while (mask) {
    // Lanes nearly always wait together, and checking the first and the last stands for them all.
    Mask together = lanesTogether(warp, &in.operands[1], mask), passed = 0;
    findMbarrier(warp, firstLane(together), in.space, &in.operands[1]);
    if (rankOf(warp.addressAt(&in.operands[1], firstLane(together))) != warp.program->rank)
      warp.fault(Fault::Kind::IllegalAddress, firstLane(together),
                 "a thread can wait only at an mbarrier of its own program");
    const Mbarrier &barrier =
        findMbarrier(warp, std::bit_width(together) - 1, in.space, &in.operands[1]);
    for (unsigned lane : Lanes{together}) {
      // Hardware keeps one bit of the phase, whether it is given a parity or a state.
      bool done = (barrier.phase ^ warp.get(in.operands[3], lane)) & 1;
      passed |= Mask(done) << lane;
      warp.set(in.operands[0], lane, done);
    }
    if (passed != together)
      failed = U(barrier.actor) << 32 | barrier.clock;
    if (in.order == Order::Relaxed)
      for (unsigned lane : Lanes{passed})
        warp.fencesOf(lane)
            .observed(Scope::Program)
            .join(history, barrier.completed.publish(history, warp.cluster->number));
    else if (passed)
      warp.update(passed, [&](Knowledge &each) { each.join(history, barrier.completed); });
    mask &= ~together;
  }
  if (failed)
    warp.poll(failed, false);
}

void decodeMbarrier(Decoder &d) {
  enum { Init, Inval, Arrive, ArriveDrop, TestWait, TryWait, ExpectTx, CompleteTx };
  unsigned action = d.chooseOne({"init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait",
                                 "expect_tx", "complete_tx"});
  d.require(action >= TryWait ? 90 : 80);
  d.takeOrder(action <= Inval ? Order::Weak : Order::AcquireRelease);
  // The scope is .cta unless it is named.
  if (d->scope == Scope::Device)
    d->scope = Scope::Program;
  d.takeType({B64});
  d->kind = Class::Mbarrier;
  d->proxy = Proxy::Neither;
  bool arrives = action == Arrive || action == ArriveDrop;
  bool waits = action == TestWait || action == TryWait;
  if (arrives || waits)
    d.result(waits ? Pred : B64);
  d->space = d.address(d.takeSpace());
  if (arrives) {
    d->mode = (action == ArriveDrop ? kDrops : 0) | (d.take("expect_tx") ? kExpectsBytes : 0);
    bool counted = d.take("noComplete");
    if (d->mode & kExpectsBytes || (d.more() && !counted))
      d.require(90);
    if (d.more() || d->mode & kExpectsBytes)
      d.source(U32);
    else
      d.addConstant(1, U32);
    d->run = runArrive;
  } else if (waits) {
    d.source(d.take("parity") ? U32 : B64);
    if (action == TryWait && d.more())
      d.source(U32);
    d->flow = Flow::Poll;
    d->run = runTest;
  } else {
    if (action != Inval)
      d.source(U32);
    d->mode = action == CompleteTx;
    d->run = action == Init ? runInitialise : action == Inval ? runInvalidate : runTransaction;
  }
}

} // namespace

Place locateMbarrier(Warp &warp, unsigned lane, Space space, U address) {
  Place place = warp.locate(lane, space, address, 8, 8);
  if (place.space != Space::Shared)
    warp.fault(Fault::Kind::IllegalAddress, lane, "an mbarrier must be in shared memory");
  return place;
}

Mbarrier &mbarrierAt(Warp &warp, unsigned lane, const Place &place) {
  auto &mbarriers = warp.cluster->programs[rankOf(place.address)].mbarriers;
  auto found = mbarriers.find(offsetOf(place.address));
  if (found == mbarriers.end() || std::memcmp(place.bytes, &kMark, 8))
    warp.fault(Fault::Kind::Hazard, lane,
               "use of an mbarrier that is not initialised, or was invalidated or overwritten");
  return found->second;
}

void holdMbarrier(Warp &warp, Accessor by, const Place &place) {
  by.stamp.proxy = Proxy::Neither;
  warp.checkRead(by, place, 8);
}

Mbarrier &findMbarrier(Warp &warp, unsigned lane, Space space, const Operand *address) {
  Place place = locateMbarrier(warp, lane, space, warp.addressAt(address, lane));
  Mbarrier &barrier = mbarrierAt(warp, lane, place);
  holdMbarrier(warp, warp.accessor(lane), place);
  return barrier;
}

void advance(Warp &warp, unsigned lane, Mbarrier &barrier, uint64_t arrivals, int64_t bytes) {
  if (arrivals > barrier.pending)
    warp.fault(Fault::Kind::Hazard, lane, "more arrivals at an mbarrier than its phase expects");
  barrier.pending -= arrivals;
  barrier.bytes -= bytes;
  if (U(std::abs(barrier.bytes)) > kMostCount)
    warp.fault(Fault::Kind::Hazard, lane, "an mbarrier counts at most 2^20 - 1 bytes");
  warp.grid->progress();
  if (barrier.pending || barrier.bytes)
    return;
  ++barrier.phase;
  barrier.pending = barrier.expected;
  barrier.completed.join(warp.grid->history, barrier.arriving);
  barrier.completed[kOrdered].learn(agentOf(barrier.actor), barrier.clock++);
}

void addMbarrierOpcodes(Opcodes &opcodes) { opcodes.insert({"mbarrier", decodeMbarrier}); }

} // namespace tegula::sim
