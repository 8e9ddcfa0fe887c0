// One cluster: the warps of its programs take turns, each running until it has to wait.

#include "Machine.h"

namespace tegula::sim {
namespace {

constexpr uint32_t kPatience = 16;

/// From one instruction to a thousand, and as often short as long.
uint64_t drawSlice(Grid &grid) { return 1 + grid.draw(2u << grid.draw(10)); }

} // namespace

void Cluster::start(Grid &owner, uint64_t position) {
  grid = &owner;
  number = position;
  flags.clear();
  tensorPipes.clear();
  turns.clear();
  nextActor = kFirstFreeActor;
  releasedToDevice = paused = false;
  missing = liveWarps = owner.ranks * owner.warps;
  phase = 1;
  arriving.clear();
  waiting.clear();
  programs.resize(owner.ranks);
  for (unsigned rank = 0; rank < owner.ranks; ++rank)
    programs[rank].start(*this, rank);
}

/// In a round, each warp that can run gets a turn. They are taken from the back.
void Cluster::beginRound() {
  for (Program &program : programs)
    for (Warp &warp : program.warps)
      if (warp.state == Warp::Running)
        turns.push_back(&warp);
  if (turns.empty())
    reportDeadlock("every warp waits, and nothing can wake it");
  if (grid->launch.schedule.kind == Schedule::Forward)
    std::reverse(turns.begin(), turns.end());
}

Cluster::Outcome Cluster::run() {
  if (!std::exchange(paused, false)) {
    patience = kPatience;
    idleBefore = grid->idlePolls;
  }
  bool random = grid->launch.schedule.kind == Schedule::Random;
  while (liveWarps) {
    if (interruptRequested.load(std::memory_order_relaxed))
      throw Fault{Fault::Kind::Trap, "the launch was interrupted"};
    if (turns.empty())
      beginRound();
    while (!turns.empty()) {
      if (random && (paused = !grid->draw(8)))
        return Outcome::Paused;
      if (random)
        std::swap(turns[grid->draw(turns.size())], turns.back());
      if (turns.back()->run(random ? drawSlice(*grid) : UINT64_MAX))
        turns.pop_back();
    }
    idleBefore = std::min(idleBefore, grid->idlePolls);
    if (grid->idlePolls - idleBefore > kMostIdlePolls)
      reportDeadlock("the program spins on something that no thread changes");
    if (!patience && liveWarps)
      return Outcome::Stalled;
  }
  if (grid->launch.checkGlobalRaces && !releasedToDevice)
    grid->history.isolate(number);
  return Outcome::Ended;
}

void Cluster::arrive(Warp &warp) {
  if (std::exchange(warp.clusterPhase, phase))
    warp.fault(Fault::Kind::Hazard, firstLane(warp.live),
               "a second barrier.cluster.arrive comes before the wait for the first");
  warp.spread(warp.launched);
  if (warp.current->order != Order::Relaxed)
    warp.release(warp.launched, arriving);
  else
    for (Warp::Fences &lane : warp.fences)
      arriving.join(grid->history, lane.released(Scope::Cluster));
  countArrival();
}

void Cluster::wait(Warp &warp) {
  if (!warp.clusterPhase)
    warp.fault(Fault::Kind::Deadlock, firstLane(warp.live),
               "deadlock: barrier.cluster.wait comes with no arrival before it");
  if (warp.clusterPhase == phase) {
    warp.state = Warp::AtBarrier;
    return waiting.push_back(&warp);
  }
  warp.state = Warp::Running;
  warp.clusterPhase = 0;
  warp.update(warp.live, [&](Knowledge &each) { each.join(grid->history, completed); });
  warp.pass(warp.live, kPeersStarted);
}

void Cluster::countArrival() {
  if (--missing || !liveWarps)
    return;
  ++phase;
  missing = liveWarps;
  completed = arriving;
  grid->progress();
  for (Warp *warp : std::exchange(waiting, {}))
    wait(*warp);
}

void Cluster::warpEnded(const Warp &warp) {
  --liveWarps;
  if (warp.clusterPhase != phase)
    countArrival();
}

unsigned Cluster::newActors(const Warp &warp, unsigned count) {
  unsigned actor = std::exchange(nextActor, nextActor + count);
  if (nextActor - kFirstFreeActor > 1023 * grid->ranks)
    warp.fault(Fault::Kind::IllegalInstruction, firstLane(warp.live),
               "the simulator follows at most 1023 mbarriers and queues of copies in a program");
  return actor;
}

} // namespace tegula::sim
