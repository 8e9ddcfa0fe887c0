// One program: its barriers, and what must be true when it ends.

#include "Machine.h"

namespace tegula::sim {

void Program::start(Cluster &together, unsigned position) {
  cluster = &together;
  Grid &owner = *(grid = together.grid);
  rank = position;
  number = owner.programAt(together.number, rank);
  size_t bytes = owner.launch.dynamicSharedBytes
                     ? owner.kernel.dynamicSharedBase + owner.launch.dynamicSharedBytes
                     : kSharedBase + owner.info.staticSharedBytes;
  shared.assign(bytes, std::byte(0xff));
  shadow.reset(bytes, rank);
  for (Barrier &barrier : barriers) {
    barrier.arrived = barrier.waiting = barrier.votes = barrier.voters = 0;
    barrier.knows.clear();
  }
  mbarriers.clear();
  flags.clear();
  tensorMaps.clear();
  visits.clear();
  tensorMemory.taken.reset();
  tensorMemory.allocations.clear();
  tensorMemory.widest = TensorMemory::kColumns;
  tensorMemory.waiting = nullptr;
  waitedForPredecessor = launchedDependents = false;
  liveWarps = owner.warps;
  warps.resize(liveWarps);
  for (unsigned index = 0; index < liveWarps; ++index)
    warps[index].start(*this, index);
  hasRunBefore = true;
}

bool Program::hasSeen(const Stamp &stamp) const {
  for (const Warp &warp : warps)
    for (unsigned lane : Lanes{warp.informed | 1})
      if (warp.accessor(lane).follows(stamp))
        return true;
  return false;
}

/// Its memory goes to the next program, so nothing may still be using it.
void Program::end() {
  grid->holdsDependents |= waitedForPredecessor && !launchedDependents;
  for (Warp &warp : warps) {
    for (auto &[lane, queue] : warp.bulkStores) {
      if (queue.completed == queue.issued)
        continue;
      warp.current = queue.latest;
      warp.fault(Fault::Kind::Hazard, lane,
                 "the program ends before the wait (cp.async.bulk.wait_group) for a copy that "
                 "reads its shared memory");
    }
    for (const Stamp &load : warp.bulkLoads) {
      if (hasSeen(load))
        continue;
      warp.current = &grid->code.instructions[load.instruction];
      warp.fault(Fault::Kind::Hazard, 0,
                 "the program ends before the wait (mbarrier.try_wait) for a copy that writes its "
                 "shared memory");
    }
  }
  for (const auto &[actor, visit] : visits)
    if (!hasSeen(visit))
      warps[0].fault(
          Fault::Kind::Hazard, 0,
          "the program ends while another of its cluster may still use its shared memory\n"
          "that access was by " +
              grid->describeActor(visit) + "\n" +
              grid->describe(grid->code.instructions[visit.instruction]));
  if (tensorMemory.taken.any()) {
    warps[0].current = tensorMemory.allocatedBy;
    warps[0].fault(Fault::Kind::Hazard, 0,
                   formatted("the program ends with %zu columns of tensor memory allocated",
                             tensorMemory.taken.count()));
  }
}

void Program::releaseBarrier(Barrier &barrier) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : liveWarps))
    return;
  for (unsigned index : Lanes{barrier.waiting}) {
    Warp &warp = warps[index];
    warp.state = Warp::Running;
    warp.knows = barrier.knows;
    if (!mbarriers.empty())
      warp.behindBarrier = barrier.knows[kOrdered];
    warp.informed = 0;
    // bar.red's result, for .popc, .and and .or.
    const uint32_t answers[] = {barrier.votes, barrier.votes == barrier.voters, barrier.votes != 0};
    if (Operand result = warp.current->operands.back(); result.written)
      for (unsigned lane : Lanes{warp.live})
        warp.set(result, lane, answers[warp.current->mode]);
  }
  barrier.arrived = barrier.waiting = barrier.votes = barrier.voters = 0;
  barrier.knows.clear();
}

void Program::warpEnded(const Warp &warp) {
  --liveWarps;
  grid->progress();
  for (Barrier &barrier : barriers)
    releaseBarrier(barrier);
  cluster->warpEnded(warp);
  if (!liveWarps)
    end();
}

} // namespace tegula::sim
