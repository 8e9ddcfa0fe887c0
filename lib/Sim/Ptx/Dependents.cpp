// Programmatic dependent launch. Launches run one after the other all the same, so the first notes
// what it touches, and the second is checked as if it had started as early as it may.

#include "Machine.h"

#include <cinttypes>

namespace tegula::sim {

void Warp::checkOverlap(const Accessor &by, uint64_t address, uint64_t size, bool writes) {
  const Launch &launch = grid->launch;
  // The cache of ld.global.nc may hold what it saw before the wait, and ptxas moves such loads up.
  bool readOnly = by.stamp.proxy == Proxy::ReadOnly;
  bool early = launch.predecessor && (readOnly || !by.follows(kPredecessorEnded));
  auto check = [&](const Traffic::Touch &earlier, uint64_t bytes, const char *verb) {
    if (earlier.bytes & bytes)
      fault(Fault::Kind::Hazard, by.thread % kLanes,
            formatted("dependent-launch race: a %s at address %#" PRIx64
                      " %s, and the launch ahead %s it\n",
                      writes ? "write" : "read", address,
                      readOnly ? "is by ld.global.nc" : "comes before griddepcontrol.wait", verb) +
                *earlier.last);
  };
  constexpr unsigned kLine = Traffic::kLineBytes;
  for (uint64_t end = address + size, stop; address < end; address = stop) {
    stop = std::min(end, (address / kLine + 1) * kLine);
    uint64_t bytes = lowBits(stop - address) << address % kLine;
    if (early) {
      const auto &lines = launch.predecessor->lines;
      if (auto found = lines.find(address / kLine); found != lines.end()) {
        check(found->second.written, bytes, "writes");
        check(found->second.read, writes ? bytes : 0, "reads");
      }
    }
    if (!launch.traffic->wanted)
      continue;
    auto &origin = grid->origins[by.stamp.instruction];
    if (!origin)
      origin = std::make_shared<std::string>("the earlier access was in kernel " + grid->info.name +
                                             "\n" + grid->describe(*current));
    Traffic::Line &line = launch.traffic->lines[address / kLine];
    Traffic::Touch &touch = writes ? line.written : line.read;
    touch.bytes |= bytes;
    touch.last = origin;
  }
}

void Warp::launchDependents(unsigned lane) {
  if (!std::exchange(program->launchedDependents, true))
    grid->holdsDependents |= accessor(lane).follows(kPredecessorEnded);
}

void Grid::passOnTraffic() const {
  if (!launch.predecessor || !launch.traffic->wanted || holdsDependents)
    return;
  for (const auto &[number, earlier] : launch.predecessor->lines) {
    Traffic::Line &line = launch.traffic->lines[number];
    for (auto kind : {&Traffic::Line::read, &Traffic::Line::written}) {
      Traffic::Touch &touch = line.*kind;
      touch.last = touch.bytes ? touch.last : (earlier.*kind).last;
      touch.bytes |= (earlier.*kind).bytes;
    }
  }
}

} // namespace tegula::sim
