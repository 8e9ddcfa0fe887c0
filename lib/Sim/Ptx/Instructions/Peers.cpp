// What the programs of a cluster do with each other: their barrier, their addresses, and stores
// that signal an mbarrier.

#include "Async.h"
#include "Reduction.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

/// Takes the type and the result. The address becomes operands 1 and 2.
void takeAddress(Decoder &d, std::optional<Type> result) {
  d.require(90);
  d->kind = Class::Move;
  d->space = d.takeSpace();
  d.check(d->space == Space::Generic || d->reachesPeers,
          "the state space must be .shared::cluster");
  Type type = d.takeType({U32, U64});
  d.result(result.value_or(type));
  d.addConstant(d.addBase(d.next(), type), U64);
}

void decodeMapAddress(Decoder &d) {
  takeAddress(d, std::nullopt);
  d.source(U32);
  d->run = [](Warp &warp, I in, Mask mask) {
    for (unsigned lane : Lanes{mask}) {
      U address = warp.addressAt(&in.operands[1], lane);
      uint32_t rank = warp.get(in.operands[3], lane);
      // A rank that is not there is a fault only if the address is used.
      warp.set(in.operands[0], lane, address >> 32 << 32 | inRank(address, std::min(rank, 255u)));
    }
  };
}

void decodeGetRank(Decoder &d) {
  takeAddress(d, U32);
  setPerLane(d, [](I, U base, U offset) { return rankOf(base + offset); });
}

/// Operands: the address, the mbarrier's, and the values. `mode` is a Reduction.
void runAsyncStore(Warp &warp, I in, Mask mask) {
  unsigned bytes = bytesOf(in.type), size = in.count * bytes;
  Place places[kLanes];
  warp.locateAll(in.space, &in.operands[0], mask, size, places);
  for (unsigned lane : Lanes{mask}) {
    const Place &place = places[lane];
    Place signal = locateMbarrier(warp, lane, in.space, warp.addressAt(&in.operands[2], lane));
    if (place.space != Space::Shared || rankOf(place.address) != rankOf(signal.address) ||
        warp.grid->ranks == 1)
      warp.fault(Fault::Kind::IllegalAddress, lane,
                 "an asynchronous store needs a cluster, and an mbarrier in the shared memory that "
                 "it writes");
    Mbarrier &barrier = mbarrierAt(warp, lane, signal);
    Accessor by = warp.accessor(lane);
    by.stamp.actor = barrier.actor;
    by.stamp.clock = barrier.clock;
    holdMbarrier(warp, by, signal);
    if (Reduction(in.mode) != Reduction::Exchange)
      warp.checkRead(by, place, size);
    warp.checkWrite(by, place, size, false);
    for (unsigned i = 0; i < in.count; ++i) {
      U value = 0;
      std::memcpy(&value, place.bytes + i * bytes, bytes);
      value = reduce(Reduction(in.mode), in.type, value, warp.get(in.operands[4 + i], lane));
      std::memcpy(place.bytes + i * bytes, &value, bytes);
    }
    advance(warp, lane, barrier, 0, size);
  }
}

} // namespace

void decodeAsyncStore(Decoder &d) {
  d.require(90);
  d.expect("mbarrier::complete_tx::bytes");
  bool reduces = d.name == "red";
  d.takeOrder(reduces ? Order::Relaxed : Order::Weak);
  d->mode = uint32_t(reduces ? takeReduction(d) : Reduction::Exchange);
  d->space = d.takeSpace();
  d->count = reduces ? 1 : 1 << (1 + d.choose({"v2", "v4"}));
  Type type = reduces ? d.takeType({B32, U32, S32, U64})
                      : d.takeType({B32, B64, U32, U64, S32, S64, F32, F64});
  d->type = reduces ? type : bitsType(bytesOf(type));
  d.check(d->count * bytesOf(type) <= 16 && d.arguments.size() == 3, "the operands do not fit");
  std::swap(d.arguments[1], d.arguments[2]);
  d.address(d->space);
  d.address(d->space);
  d.sources(type, d->count);
  d->kind = reduces ? Class::Atomic : Class::SharedStore;
  d->run = runAsyncStore;
}

void decodeClusterBarrier(Decoder &d) {
  d.require(90);
  d.takeOrder(Order::AcquireRelease);
  // Lanes that meet at different instructions compare this.
  d.addConstant(0, U32);
  if (d.chooseOne({"arrive", "wait"}))
    d->run = [](Warp &warp, I, Mask) { warp.cluster->wait(warp); };
  else
    d->run = [](Warp &warp, I, Mask) { warp.cluster->arrive(warp); };
}

void addClusterOpcodes(Opcodes &opcodes) {
  opcodes.insert({{"mapa", decodeMapAddress}, {"getctarank", decodeGetRank}});
}

} // namespace tegula::sim
