// Programs run one after another, in order. When one spins, as many others are started beside it as
// the device could hold, so locks and grid-wide barriers work where they would on hardware.

#include "Machine.h"

namespace tegula::sim {
namespace {

uint64_t residentLimit(const Grid &grid) {
  uint64_t sharedPerMultiprocessor = (grid.code.sm >= 90 ? 228 : 164) << 10;
  uint64_t shared = kSharedBase + grid.info.staticSharedBytes + grid.launch.dynamicSharedBytes;
  uint64_t each = std::min<uint64_t>(
      {32, 2048 / alignUp(grid.threads, kLanes), sharedPerMultiprocessor / shared});
  return grid.multiprocessors() * std::max<uint64_t>(each, 1);
}

} // namespace

Grid::Grid(const Code &code, size_t kernel, const Launch &launch, const DeviceMemory &memory)
    : code(code), kernel(code.kernels.at(kernel)), info(code.infos.at(kernel)), launch(launch),
      memory(memory), threads(launch.block[0] * launch.block[1] * launch.block[2]),
      tallies(this->kernel.end) {}

void Grid::run() {
  if (!threads || threads > kMostThreads)
    throw Fault{Fault::Kind::IllegalInstruction, "a program has from 1 to 1024 threads"};
  std::fill_n(code.workspace.host, code.workspace.size, std::byte(0));
  // Kept from launch to launch: fresh pages for registers cost more than a small kernel does.
  thread_local std::unique_ptr<Program> spare;
  uint64_t total = uint64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2], started = 0;
  uint64_t limit = launch.cooperative ? total : residentLimit(*this), idleTurns = 0;
  std::deque<std::unique_ptr<Program>> waiting;
  bool stalled = false;
  while (started < total || !waiting.empty()) {
    std::unique_ptr<Program> program;
    if (started < total && (waiting.empty() || (stalled && waiting.size() < limit))) {
      program = spare ? std::move(spare) : std::make_unique<Program>();
      program->start(*this, started++);
      progress();
    } else {
      program = std::move(waiting.front());
      waiting.pop_front();
    }
    uint64_t idleBefore = idlePolls;
    stalled = !program->run();
    if (!stalled) {
      spare = std::move(program);
      continue;
    }
    idleTurns = idlePolls > idleBefore && idleBefore ? idleTurns + 1 : 0;
    if (idlePolls > kMostIdlePolls && idleTurns > waiting.size())
      program->reportDeadlock(
          started == total
              ? "every running program spins on memory that none of them changes"
              : formatted("all %zu programs that fit on the device spin, so no other can start",
                          waiting.size() + 1));
    waiting.push_back(std::move(program));
  }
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
