// Hardware admits programs in order, as many as fit, and promises nothing about which of those runs
// first. So they are admitted in batches, and the schedule orders each batch. When a program spins,
// others start beside it, so locks and grid-wide barriers work where they would on hardware.
// The programs of a cluster are admitted and run as one.

#include "Machine.h"

namespace tegula::sim {
namespace {

/// How many programs a random schedule interleaves.
constexpr size_t kInterleaved = 3;

class Scheduler {
public:
  explicit Scheduler(Grid &grid)
      : grid(grid), launch(grid.launch),
        total(uint64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2] / grid.ranks) {
    for (auto &cluster : spares)
      for (Program &program : cluster->programs)
        program.hasRunBefore = false;
  }
  ~Scheduler() { spares.resize(std::min(spares.size(), kInterleaved)); }

  void run() {
    while (admitted < total || !batch.empty() || !waiting.empty()) {
      if (batch.empty())
        admit();
      // A spinning program gets its turn back as soon as another ends, so that few are alive at
      // once.
      if (!batch.empty() && (waiting.empty() || stalled))
        startSome();
      else
        resumeOne();
      uint64_t idleBefore = grid.idlePolls;
      if (const Cluster *spinner = runActive()) {
        idleTurns = grid.idlePolls > idleBefore && idleBefore ? idleTurns + 1 : 0;
        checkForDeadlock(*spinner);
      }
    }
  }

private:
  void admit() {
    // Only the check for global races looks back at programs that have ended.
    if (admitted && waiting.empty() && !launch.checkGlobalRaces)
      grid.history = {};
    while (admitted < total && batch.size() + waiting.size() < launch.residentClusters)
      batch.push_back(admitted++);
  }

  /// What a program spins for is most often an earlier one, so after a stall the first is next.
  uint64_t takeFromBatch() {
    bool first = launch.schedule.kind == Schedule::Forward || stalled;
    size_t at = first                                       ? 0
                : launch.schedule.kind == Schedule::Reverse ? batch.size() - 1
                                                            : grid.draw(batch.size());
    uint64_t number = batch[at];
    batch.erase(batch.begin() + at);
    return number;
  }

  void startSome() {
    size_t count = launch.schedule.kind == Schedule::Random ? kInterleaved : 1;
    while (active.size() < count && !batch.empty()) {
      if (spares.empty())
        spares.push_back(std::make_unique<Cluster>());
      active.push_back(std::move(spares.back()));
      spares.pop_back();
      active.back()->start(grid, takeFromBatch());
    }
    grid.progress();
  }

  void resumeOne() {
    auto next = waiting.upper_bound(lastResumed);
    auto entry = waiting.extract(next == waiting.end() ? waiting.begin() : next);
    lastResumed = entry.key();
    active.push_back(std::move(entry.mapped()));
  }

  /// Runs them until each has ended or stalled, and gives one that stalled, if any did.
  const Cluster *runActive() {
    const Cluster *spinner = nullptr;
    while (!active.empty()) {
      if (active.size() > 1)
        std::swap(active[grid.draw(active.size())], active.back());
      Cluster &cluster = *active.back();
      Cluster::Outcome outcome = cluster.run();
      if (outcome == Cluster::Outcome::Paused)
        continue;
      if (outcome == Cluster::Outcome::Stalled) {
        spinner = &cluster;
        waiting[cluster.number] = std::move(active.back());
      } else {
        spares.push_back(std::move(active.back()));
      }
      active.pop_back();
    }
    stalled = spinner;
    return spinner;
  }

  void checkForDeadlock(const Cluster &spinner) const {
    if (grid.idlePolls > kMostIdlePolls && idleTurns >= waiting.size())
      spinner.reportDeadlock(
          admitted == total
              ? "every running program spins on memory that none of them changes"
              : formatted("all %zu programs that fit on the device spin, so no other can start",
                          waiting.size() * grid.ranks));
  }

  /// Kept from launch to launch: fresh pages for registers cost more than a small kernel does.
  static inline thread_local std::vector<std::unique_ptr<Cluster>> spares;

  Grid &grid;
  const Launch &launch;
  uint64_t total, admitted = 0, lastResumed = UINT64_MAX, idleTurns = 0;
  bool stalled = false;
  std::deque<uint64_t> batch; ///< Admitted and not yet started, in order.
  std::vector<std::unique_ptr<Cluster>> active;
  std::map<uint64_t, std::unique_ptr<Cluster>> waiting;
};

} // namespace

Grid::Grid(const Code &code, size_t kernel, const Launch &launch, const DeviceMemory &memory)
    : code(code), kernel(code.kernels.at(kernel)), info(code.infos.at(kernel)), launch(launch),
      memory(memory), threads(launch.block[0] * launch.block[1] * launch.block[2]),
      warps(alignUp(threads, kLanes) / kLanes),
      ranks(launch.cluster[0] * launch.cluster[1] * launch.cluster[2]),
      overlaps(launch.predecessor || launch.traffic->wanted),
      checksGlobal(overlaps || launch.checkGlobalRaces), tallies(this->kernel.end),
      random(launch.schedule.seed) {}

uint64_t Grid::programAt(uint64_t cluster, unsigned rank) const {
  uint64_t number = 0, stride = 1;
  for (unsigned axis = 0; axis < 3; stride *= launch.grid[axis++]) {
    uint32_t size = launch.cluster[axis], count = launch.grid[axis] / size;
    number += (cluster % count * size + rank % size) * stride;
    cluster /= count;
    rank /= size;
  }
  return number;
}

void Grid::run() {
  if (!threads || threads > kMostThreads)
    throw Fault{Fault::Kind::IllegalInstruction, "a program has from 1 to 1024 threads"};
  std::fill_n(code.workspace.host, code.workspace.size, std::byte(0));
  launch.traffic->lines.clear();
  Scheduler(*this).run();
  passOnTraffic();
}

LaunchResult execute(const Code &code, size_t kernel, const Launch &launch,
                     const DeviceMemory &memory) {
  Grid grid(code, kernel, launch, memory);
  LaunchResult result;
  try {
    grid.run();
  } catch (Fault &fault) {
    result.fault = std::move(fault);
  }
  result.printed = std::move(grid.printed);
  result.counters = grid.counters();
  return result;
}

} // namespace tegula::sim
