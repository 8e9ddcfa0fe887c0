// One program: its warps take turns, each running until it has to wait.

#include "Machine.h"

namespace tegula::sim {
namespace {

constexpr uint32_t kPatience = 16;

} // namespace

void Program::start(Grid &owner, uint64_t position) {
  grid = &owner;
  number = position;
  size_t bytes = owner.launch.dynamicSharedBytes
                     ? owner.kernel.dynamicSharedBase + owner.launch.dynamicSharedBytes
                     : kSharedBase + owner.info.staticSharedBytes;
  shared.assign(bytes, std::byte(0xff));
  shadow.reset(bytes);
  for (Barrier &barrier : barriers) {
    barrier.arrived = barrier.waiting = barrier.votes = barrier.voters = 0;
    barrier.knows.clear();
  }
  mbarriers.clear();
  flags.clear();
  agents.clear();
  changedMaps.clear();
  liveWarps = alignUp(owner.threads, kLanes) / kLanes;
  warps.resize(liveWarps);
  for (unsigned index = 0; index < liveWarps; ++index)
    warps[index].start(*this, index);
}

bool Program::run() {
  patience = kPatience;
  uint64_t idleBefore = grid->idlePolls;
  while (liveWarps) {
    bool ran = false;
    for (Warp &warp : warps) {
      if (warp.state == Warp::Running) {
        warp.run();
        ran = true;
      }
    }
    if (!ran)
      reportDeadlock("every warp waits, and nothing can wake it");
    idleBefore = std::min(idleBefore, grid->idlePolls);
    if (grid->idlePolls - idleBefore > kMostIdlePolls)
      reportDeadlock("the program spins on something that no thread changes");
    if (!patience && liveWarps)
      return false;
  }
  checkEnd();
  return true;
}

/// Shared memory goes to the next program, so nothing may still be reading it.
void Program::checkEnd() {
  for (Warp &warp : warps) {
    for (auto &[lane, queue] : warp.bulkStores) {
      if (queue.completed == queue.issued)
        continue;
      warp.current = queue.latest;
      warp.fault(Fault::Kind::Hazard, lane,
                 "the program ends before the wait (cp.async.bulk.wait_group) for a copy that "
                 "reads its shared memory");
    }
  }
}

void Program::releaseBarrier(Barrier &barrier) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : liveWarps))
    return;
  for (unsigned index : Lanes{barrier.waiting}) {
    Warp &warp = warps[index];
    warp.state = Warp::Running;
    warp.knows.join(barrier.knows);
    // bar.red's result, for .popc, .and and .or.
    const uint32_t answers[] = {barrier.votes, barrier.votes == barrier.voters, barrier.votes != 0};
    if (Operand result = warp.current->operands.back(); result.written)
      for (unsigned lane : Lanes{warp.live})
        warp.set(result, lane, answers[warp.current->mode]);
  }
  barrier.arrived = barrier.waiting = barrier.votes = barrier.voters = 0;
  barrier.knows.clear();
}

void Program::warpEnded() {
  --liveWarps;
  grid->progress();
  for (Barrier &barrier : barriers)
    releaseBarrier(barrier);
}

unsigned Program::newActor(const Warp &warp, Agent kind) {
  unsigned actor = kMostThreads + agents.size();
  if (actor >= kNoActor)
    warp.fault(Fault::Kind::IllegalInstruction, firstLane(warp.live),
               "the simulator follows at most 1023 mbarriers and copying threads in a program");
  agents.push_back(kind);
  return actor;
}

} // namespace tegula::sim
