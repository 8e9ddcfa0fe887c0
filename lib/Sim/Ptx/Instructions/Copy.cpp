// cp.async: each thread's own small copies from global to shared memory.

#include "Async.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

/// Operands: the destination, the source, and how much to read (or a predicate to read nothing).
void runCopy(Warp &warp, I in, Mask mask) {
  Place targets[kLanes], sources[kLanes];
  Mask reading = 0;
  PendingCopy &copy = warp.copies.emplace_back();
  copy.mask = mask;
  copy.size = in.count;
  copy.instruction = &in - warp.grid->code.instructions.data();
  for (unsigned lane : Lanes{mask}) {
    U size = warp.get(in.operands[4], lane);
    if (!in.operands[4].bytes)
      size = size & 1 ? 0 : in.count;
    if (size > in.count)
      warp.fault(Fault::Kind::IllegalInstruction, lane, "cp.async reads more than it writes");
    std::byte data[16] = {};
    Accessor by = warp.accessor(lane);
    by.stamp.clock = Stamp::kPending;
    copy.sourceSize[lane] = size;
    // With nothing to read, the address is never used, and compilers leave a wild one there.
    if (size) {
      sources[lane] =
          warp.locate(lane, Space::Global, warp.addressAt(&in.operands[2], lane), size, in.count);
      warp.checkRead(by, sources[lane], size);
      std::memcpy(data, sources[lane].bytes, size);
      copy.source[lane] = sources[lane].address;
      reading |= 1u << lane;
    }
    const Place &target = targets[lane] =
        warp.locate(lane, Space::Shared, warp.addressAt(&in.operands[0], lane), in.count, in.count);
    warp.checkWrite(by, target, in.count, !std::memcmp(target.bytes, data, in.count));
    std::memcpy(target.bytes, data, in.count);
    copy.address[lane] = offsetOf(target.address);
    copy.group[lane] = warp.copyGroups[lane];
  }
  warp.countTraffic(sources, reading, in.count);
  warp.countTraffic(targets, mask, in.count);
}

void runCommit(Warp &warp, I, Mask mask) {
  for (unsigned lane : Lanes{mask})
    noteInFlight(warp, ++warp.copyGroups[lane] - warp.copyGroupsDone[lane]);
}

/// Ends the copies of `mask` that are in finished groups, or all of them.
void completeCopies(Warp &warp, Mask mask, bool all) {
  for (PendingCopy &copy : warp.copies) {
    for (unsigned lane : Lanes{copy.mask & mask}) {
      if (!all && copy.group[lane] >= warp.copyGroupsDone[lane])
        continue;
      Accessor by = warp.accessor(lane);
      by.stamp.instruction = copy.instruction;
      warp.program->shadow.completeWrite(by, copy.address[lane], copy.size);
      if (warp.grid->launch.checkGlobalRaces && copy.sourceSize[lane])
        warp.grid->shadow.completeRead(by, copy.source[lane], copy.sourceSize[lane]);
      copy.mask &= ~(1u << lane);
    }
  }
  std::erase_if(warp.copies, [](const PendingCopy &copy) { return !copy.mask; });
}

void runWait(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask})
    if (warp.copyGroups[lane] - warp.copyGroupsDone[lane] > in.count)
      warp.copyGroupsDone[lane] = warp.copyGroups[lane] - in.count;
  completeCopies(warp, mask, in.mode);
}

void runArriveWhenDone(Warp &warp, I in, Mask mask) {
  completeCopies(warp, mask, true);
  for (unsigned lane : Lanes{mask}) {
    Mbarrier &barrier = findMbarrier(warp, lane, in.space, &in.operands[0]);
    warp.release(1u << lane, barrier.arriving);
    advance(warp, lane, barrier, in.count, 0);
  }
}

void decodeCopy(Decoder &d) {
  d.expect("async");
  bool reduces = d.take("reduce");
  if (reduces)
    d.expect("bulk");
  if (reduces || d.take("bulk"))
    return decodeBulkCopy(d, reduces);
  d.require(80);
  d->kind = Class::Wait;
  if (d.take("commit_group")) {
    d->run = runCommit;
  } else if (int all = d.choose({"wait_group", "wait_all"}); all >= 0) {
    d->mode = all;
    d->count = all ? 0 : d.immediate();
    d->run = runWait;
  } else if (d.take("mbarrier")) {
    d.expect("arrive");
    d.takeType({B64});
    d->count = d.take("noinc");
    d->space = d.address(d.takeSpace());
    d->run = runArriveWhenDone;
  } else {
    bool bypass = d.chooseOne({"ca", "cg"}), policy = d.takeCacheHints();
    d.check(d.takeSpace() == Space::Shared && d.takeSpace() == Space::Global,
            "cp.async goes to shared memory from global memory");
    d.address(Space::Shared);
    d.address(Space::Global);
    U size = d.immediate();
    d.check(size == 16 || (!bypass && (size == 4 || size == 8)), "this size cannot be copied");
    d->count = size;
    if (d.arguments.size() > 3u + policy)
      d.source(d.peek().kind == Argument::Register && !d.peek().operand.bytes ? Pred : U32);
    else
      d.addConstant(size, U32);
    if (policy)
      d.source(B64);
    d->kind = Class::AsyncCopy;
    d->run = runCopy;
  }
}

} // namespace

void addCopyOpcodes(Opcodes &opcodes) { opcodes.insert({"cp", decodeCopy}); }

} // namespace tegula::sim
