// wgmma: four warps multiply together, reading shared memory through matrix descriptors.
//
// Operands: the accumulator, A (a descriptor or four registers), B's descriptor, and whether to add
// to the accumulator. `count` is N.

#include "Fragments.h"
#include "SharedMatrix.h"

#include <span>

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

constexpr unsigned kRows = 64, kWarpRows = 16, kDepthBytes = 32;
enum Mode : uint32_t { kInRegisters = 1, kNegate = 2, kTransposeA = 4, kTransposeB = 8 };

U uniformValue(std::span<Warp> group, Operand operand) {
  U value = group[0].get(operand, 0);
  for (Warp &warp : group)
    for (unsigned lane = 0; lane < kLanes; ++lane)
      if (warp.get(operand, lane) != value)
        warp.fault(Fault::Kind::IllegalInstruction, lane,
                   "wgmma's descriptors and scale must be the same in the whole warpgroup");
  return value;
}

void markRegisters(Warp &warp, I in, unsigned accumulators) {
  for (unsigned i = 0; i < accumulators + (in.mode & kInRegisters ? 4 : 0); ++i) {
    if (in.operands[i].bank != Bank::Registers)
      continue;
    uint32_t &use = warp.wgmmaUses[in.operands[i].row];
    if (i >= accumulators && use & 1 && use / 2 > warp.wgmma.completed)
      warp.fault(Fault::Kind::Hazard, 0,
                 "use of a wgmma accumulator before the wait (wgmma.wait_group)");
    use = 2 * warp.wgmma.issued + (i < accumulators);
  }
}

void multiplyTogether(std::span<Warp> group, I in) {
  Warp &leader = group[0];
  if (!leader.wgmma.actor)
    leader.wgmma.actor = leader.cluster->newActors(leader, kGroupWarps);
  // Any warp may read any of the data, so every one of them must have synchronised with it.
  Knowledge known = leader.knows;
  const Knowledge *eachKnows[kGroupWarps];
  for (Warp &warp : group)
    known.meet(*(eachKnows[warp.index % kGroupWarps] = &warp.knows));
  Accessor by = asyncAccessor(leader, 0, leader.wgmma.actor, leader.wgmma.issued + 1);
  by.thread = kNoActor;
  by.knows = &known;
  by.group = eachKnows;
  by.stamp.byGroup = true;

  Shape shape{kWarpRows, in.count, kDepthBytes / bytesOf(in.sourceType)};
  unsigned accumulators = accumulatorRegisters(in.type, kWarpRows, shape.n);
  const Operand *d = in.operands.data(), *a = d + accumulators, *b = &in.operands.end()[-2];
  float left[kRows * kDepthBytes], right[kDepthBytes * 256];
  auto matrix = [&](Operand descriptor) {
    return SharedMatrix(uniformValue(group, descriptor) & ~(1ull << 61), leader.program->rank);
  };
  if (!(in.mode & kInRegisters))
    matrix(*a).read(leader, by, in.sourceType, in.mode & kTransposeA, kRows, left, shape.k, 1);
  matrix(*b).read(leader, by, in.otherType, in.mode & kTransposeB, shape.n, right, 1, shape.n);
  for (unsigned i = 0; in.mode & kNegate && i < shape.k * shape.n; ++i)
    right[i] = -right[i];
  bool adds = uniformValue(group, in.operands.back()) & 1;
  float *rows = left;
  for (Warp &warp : group) {
    if (in.mode & kInRegisters)
      readOperand(warp, a, in.sourceType, kWarpRows, shape.k, rows);
    accumulate(warp, in, d, adds ? d : nullptr, rows, right, shape);
    rows += kWarpRows * shape.k;
    warp.wgmma.actor = leader.wgmma.actor + warp.index % kGroupWarps;
    warp.wgmma.latest = &in;
    ++warp.wgmma.issued;
    markRegisters(warp, in, accumulators);
    warp.state = Warp::Running;
  }
}

void runWgmma(Warp &warp, I in, Mask mask) {
  std::vector<Warp> &warps = warp.program->warps;
  unsigned first = warp.index / kGroupWarps * kGroupWarps;
  if (mask != kAllLanes || first + kGroupWarps > warps.size())
    warp.fault(Fault::Kind::IllegalInstruction, firstLane(mask),
               "wgmma needs all 128 threads of a warpgroup");
  if (warp.wgmmaTouched)
    warp.fault(Fault::Kind::Hazard, 0,
               "missing wgmma.fence: one must come before the first wgmma, and after other "
               "instructions use its registers");
  warp.state = Warp::AtWgmma;
  std::span<Warp> group(&warps[first], kGroupWarps);
  for (const Warp &other : group)
    if (other.state != Warp::AtWgmma || other.current != &in)
      return;
  multiplyTogether(group, in);
}

void runFence(Warp &warp, I, Mask) {
  warp.wgmmaUses.resize(warp.grid->kernel.rows);
  warp.wgmmaTouched = false;
}

void runCommit(Warp &warp, I, Mask) {
  warp.wgmma.commit();
  noteInFlight(warp, warp.wgmma.groups.size());
}

void runWait(Warp &warp, I in, Mask mask) {
  warp.wgmma.waitUntilAtMost(in.count);
  if (warp.wgmma.actor)
    warp.update(mask, [&](Knowledge &each) {
      each[kOrdered].learn(agentOf(warp.wgmma.actor), warp.wgmma.completed);
    });
}

void checkProduct(Decoder &d, Shape shape) {
  Type a = d->sourceType, b = d->otherType, result = d->type;
  bool types = a == b || (bytesOf(a) == 1 && bytesOf(b) == 1 && isFloat(a) == isFloat(b));
  types &=
      isInteger(a) ? result == S32 : result == F32 || (result == F16 && a != BF16 && a != TF32);
  unsigned step = isInteger(a) && shape.n > 32 ? 16 : 8;
  d.check(types && shape.m == kRows && shape.k * bytesOf(a) == kDepthBytes && shape.n &&
              shape.n <= 256 && shape.n % step == 0,
          "there is no product of this shape and these types");
}

void decodeProduct(Decoder &d) {
  Shape shape = takeShape(d);
  d->type = d.takeType({F16, F32, S32});
  d->sourceType = d.takeType({F16, BF16, TF32, E4M3, E5M2, S8, U8});
  d->otherType = d.takeType({F16, BF16, TF32, E4M3, E5M2, S8, U8});
  d->finite = d->type == S32 && d.take("satfinite");
  checkProduct(d, shape);
  d->count = shape.n;
  d.results(B32, accumulatorRegisters(d->type, kWarpRows, shape.n));
  bool inRegisters = d.peek().kind == Argument::List;
  d.sources(inRegisters ? B32 : B64, inRegisters ? 4 : 1);
  d.source(B64);
  d.source(Pred);
  d->mode = inRegisters ? kInRegisters : 0;
  for (unsigned i = 0; i < 2 && d->type != S32; ++i) {
    int64_t scale = d.immediate();
    d.check(scale == 1 || scale == -1, "a scale is 1 or -1");
    d->mode ^= scale < 0 ? kNegate : 0;
  }
  if (bytesOf(d->sourceType) == 2) {
    d->mode |= !inRegisters && d.immediate() ? kTransposeA : 0;
    d->mode |= d.immediate() ? kTransposeB : 0;
  }
  d->kind = Class::Wgmma;
  d->run = runWgmma;
}

void decodeWgmma(Decoder &d) {
  d.requireFamily({90});
  d.expect("sync");
  d.expect("aligned");
  d->flow = Flow::Aligned;
  enum { Product, Fence, Commit, Wait };
  unsigned action = d.chooseOne({"mma_async", "fence", "commit_group", "wait_group"});
  if (action == Product)
    return decodeProduct(d);
  d->kind = action == Fence ? Class::Fence : Class::Wait;
  d->count = action == Wait ? d.immediate() : 0;
  d->run = action == Fence ? runFence : action == Commit ? runCommit : runWait;
}

} // namespace

void addWgmmaOpcodes(Opcodes &opcodes) { opcodes.insert({"wgmma", decodeWgmma}); }

} // namespace tegula::sim
