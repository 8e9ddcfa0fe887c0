// Fences: for the order of accesses, for the async proxy, and for tensor maps.

#include "Lanewise.h"

namespace tegula::sim {
namespace {

using I = const Instruction &;

void runProxyFence(Warp &warp, I in, Mask mask) {
  if (in.space != Space::Global)
    warp.fenceProxy(mask, kSharedFenced);
  if (in.space != Space::Shared)
    warp.fenceProxy(mask, kGlobalFenced);
}

void runReleaseTensorMaps(Warp &warp, I, Mask mask) {
  for (auto &[address, map] : warp.program->tensorMaps)
    for (unsigned lane : Lanes{mask})
      if (map.unreleased && warp.accessor(lane).follows(*map.unreleased))
        map.unreleased.reset();
}

void runAcquireTensorMap(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    TensorMapState &map = warp.program->tensorMaps[warp.addressAt(&in.operands[0], lane)];
    Accessor by = warp.accessor(lane);
    if (map.unreleased || (map.changed.clock && !by.follows(map.changed)))
      continue;
    std::erase_if(map.acquires, [&](const Stamp &earlier) { return by.isOwn(earlier); });
    map.acquires.push_back(by.stamp);
  }
}

void decodeFence(Decoder &d) {
  d->kind = Class::Fence;
  d->run = [](Warp &warp, I, Mask mask) {
    warp.spread(mask);
    warp.fence(mask);
  };
  d.choose({"sc", "gl"});
  d.takeOrder(Order::AcquireRelease);
  if (d.choose({"mbarrier_init", "sync_restrict::shared::cta", "sync_restrict::shared::cluster"}) >=
      0) {
    d.require(90);
    // These say nothing of writes that leave the program.
    d->run = [](Warp &warp, I, Mask mask) { warp.fence(mask); };
  }
  if (!d.take("proxy") || d.take("alias"))
    return;
  d.require(90);
  if (unsigned proxy = d.chooseOne({"async", "async::generic", "tensormap::generic"}); proxy < 2) {
    d->space = proxy ? Space::Shared : d.takeSpace();
    d->run = runProxyFence;
  } else if (d->order == Order::Acquire) {
    d.address(Space::Generic);
    d.check(d.immediate() == 128, "a tensor map has 128 bytes");
    d->run = runAcquireTensorMap;
  } else {
    d->run = runReleaseTensorMaps;
  }
}

} // namespace

void addFenceOpcodes(Opcodes &opcodes) {
  opcodes.insert({{"fence", decodeFence}, {"membar", decodeFence}});
}

} // namespace tegula::sim
