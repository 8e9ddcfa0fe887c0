// The wording of faults.

#include "Machine.h"

#include <cinttypes>
#include <cstdarg>
#include <cstdio>

namespace tegula::sim {
namespace {

std::string coordinates(uint64_t index, const std::array<uint32_t, 3> &extents) {
  return formatted("(%u, %u, %u)", unsigned(index % extents[0]),
                   unsigned(index / extents[0] % extents[1]),
                   unsigned(index / extents[0] / extents[1]));
}

/// The instruction that ends the asynchronous access `stamp`, or null if it is an ordinary one.
const char *waitFor(const Code &code, const Stamp &stamp) {
  if (stamp.clock == Stamp::kPending)
    return "cp.async.wait_group";
  if (isThread(stamp.actor))
    return nullptr;
  const Instruction &instruction = code.instructions[stamp.instruction];
  std::string_view opcode = instruction.opcode;
  if (opcode.starts_with("tcgen05"))
    return opcode.starts_with("tcgen05.ld")   ? "tcgen05.wait::ld"
           : opcode.starts_with("tcgen05.st") ? "tcgen05.wait::st"
                                              : "tcgen05.commit and mbarrier.try_wait";
  return stamp.byGroup                            ? "wgmma.wait_group"
         : opcode.find("mbarrier") != opcode.npos ? "mbarrier.try_wait"
                                                  : "cp.async.bulk.wait_group";
}

std::string describePlace(Space space, uint64_t address) {
  if (space == Space::Shared)
    return formatted("offset %" PRIu64, address - kSharedBase);
  if (space == Space::Global)
    return formatted("address %#" PRIx64, address);
  unsigned cell = address / TensorMemory::kCellBytes;
  return formatted("lane %u, column %u", cell / TensorMemory::kColumns * TensorMemory::kBand,
                   cell % TensorMemory::kColumns);
}

std::string describeSchedule(const Schedule &schedule) {
  return schedule.kind == Schedule::Forward ? ""
         : schedule.kind == Schedule::Reverse
             ? ", in the order reverse"
             : formatted(", in the order random:%u", schedule.seed);
}

} // namespace

std::string formatted(const char *format, ...) {
  va_list arguments, again;
  va_start(arguments, format);
  va_copy(again, arguments);
  std::string text(std::max(0, std::vsnprintf(nullptr, 0, format, arguments)), '\0');
  std::vsnprintf(text.data(), text.size() + 1, format, again);
  va_end(again);
  va_end(arguments);
  return text;
}

std::string Code::fileOf(const Location &location) const {
  auto found = files.find({location.source, location.file});
  return found == files.end() ? "" : found->second;
}

std::string Grid::describeThread(uint64_t program, unsigned thread) const {
  return "program " + coordinates(program, launch.grid) + ", thread " +
         coordinates(thread, launch.block);
}

std::string Grid::describeActor(const Stamp &stamp) const {
  uint64_t program = programAt(stamp.cluster, stamp.rank);
  return isThread(stamp.actor) ? describeThread(program, stamp.actor % (warps * kLanes))
                               : "program " + coordinates(program, launch.grid);
}

std::string Grid::describe(const Instruction &instruction) const {
  std::string text;
  for (uint32_t at = instruction.location; at; at = code.locations[at].caller)
    text += (text.empty() ? "  at " : "  called from ") + code.fileOf(code.locations[at]) + ":" +
            std::to_string(code.locations[at].line) + "\n";
  return text + formatted("  PTX line %u: ", instruction.ptxLine) + std::string(instruction.opcode);
}

Fault Warp::describeFault(Fault::Kind kind, unsigned lane, const std::string &message) const {
  size_t headline = std::min(message.find('\n'), message.size());
  return Fault{kind, message.substr(0, headline) + "\n  in kernel " + grid->info.name + ", " +
                         grid->describeThread(program->number, thread(lane)) +
                         describeSchedule(grid->launch.schedule) + "\n" + grid->describe(*current) +
                         message.substr(headline)};
}

void Warp::fault(Fault::Kind kind, unsigned lane, const std::string &message) const {
  throw describeFault(kind, lane, message);
}

void Warp::report(const Hazard &hazard, const Accessor &by, Space space, bool writes) const {
  unsigned lane = by.thread == kNoActor ? 0 : by.thread % kLanes;
  bool wrote = hazard.earlier.writes;
  const char *memory = space == Space::Shared   ? "shared"
                       : space == Space::Global ? "global"
                                                : "tensor";
  std::string where = describePlace(space, hazard.address);
  if (hazard.kind == Hazard::Unwritten)
    fault(Fault::Kind::Hazard, lane, formatted("read of unwritten %s memory at ", memory) + where);
  const Stamp &earlier = hazard.earlier;
  std::string message;
  const char *wait = waitFor(grid->code, earlier);
  bool sameCluster = earlier.cluster == by.stamp.cluster;
  if (hazard.kind == Hazard::NoProxyFence)
    message =
        formatted("missing proxy fence: an asynchronous operation %s %s memory at %s with no "
                  "fence.proxy.async since it was %s",
                  writes ? "writes" : "reads", memory, where.c_str(), wrote ? "written" : "read");
  else if (hazard.kind == Hazard::NotReadOnly)
    message =
        "global-memory race: the launch both writes " + where + " and reads it by ld.global.nc";
  else if (hazard.kind == Hazard::NotSpread)
    message = formatted("%s-memory race: a %s at %s follows another program's write with no "
                        "release of .cluster scope between",
                        memory, writes ? "write" : "read", where.c_str());
  else if (wait && sameCluster)
    message = std::string(writes ? "reuse of an asynchronous operation's buffer"
                                 : "use of an asynchronous result") +
              " before the wait (" + wait + ", and a barrier if another thread waits), at " +
              where + " of " + memory + " memory";
  else
    message = formatted("%s-memory race: a %s at %s follows another thread's %s with %s between",
                        memory, writes ? "write" : "read", where.c_str(), wrote ? "write" : "read",
                        earlier.sharesProgramWith(by.stamp) ? "no barrier"
                        : sameCluster                       ? "no barrier of the cluster"
                        : wait                              ? "no wait, release and acquire"
                                                            : "no release and acquire");
  message += wrote ? "\nthe earlier write was" : "\nthe earlier read was";
  if (isThread(earlier.actor) || !earlier.sharesProgramWith(by.stamp))
    message += " by " + grid->describeActor(earlier);
  fault(Fault::Kind::Hazard, lane,
        message + "\n" + grid->describe(grid->code.instructions[earlier.instruction]));
}

void Cluster::reportDeadlock(const std::string &cause) const {
  // A warp that spins says more than those that wait for it at a barrier.
  const Warp *first = nullptr;
  for (const Program &program : programs)
    for (const Warp &warp : program.warps)
      if (warp.state != Warp::Done &&
          (!first || (warp.state == Warp::Running && first->state != Warp::Running)))
        first = &warp;
  std::string message = "deadlock: " + cause;
  std::vector<const Instruction *> shown{first->current};
  for (const Program &program : programs) {
    std::string of = programs.size() > 1 ? formatted(" of rank %u", program.rank) : "";
    for (const Warp &warp : program.warps) {
      if (warp.state == Warp::Done || std::count(shown.begin(), shown.end(), warp.current))
        continue;
      shown.push_back(warp.current);
      message +=
          formatted("\nwarp %u%s is\n", warp.index, of.c_str()) + grid->describe(*warp.current);
    }
    for (const auto &[offset, barrier] : program.mbarriers)
      if (barrier.bytes || barrier.pending != barrier.expected)
        message += formatted("\nthe mbarrier at offset %u%s still expects %u arrivals and %" PRId64
                             " bytes",
                             offset - kSharedBase, of.c_str(), barrier.pending, barrier.bytes);
  }
  first->fault(Fault::Kind::Deadlock, firstLane(first->live), message);
}

} // namespace tegula::sim
