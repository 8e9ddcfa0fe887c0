// What threads do together: shuffles, votes and barriers.

#include "Lanewise.h"
#include "Reduction.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

void takeMembers(Decoder &d) {
  d.expect("sync");
  d.source(B32);
  d->flow = Flow::Members;
  d->kind = Class::Shuffle;
}

Mask membersOf(const Warp &warp, I in, unsigned lane) {
  return warp.get(in.operands.back(), lane) & warp.live;
}

void runShuffle(Warp &warp, I in, Mask mask) {
  enum { Up, Down, Butterfly, Index };
  const uint32_t *source = warp.row<uint32_t>(in.operands[2]);
  const uint32_t *steps = warp.row<uint32_t>(in.operands[3]);
  const uint32_t *limits = warp.row<uint32_t>(in.operands[4]);
  uint32_t values[kLanes], inside[kLanes];
  for (int lane = 0; lane < int(kLanes); ++lane) {
    int step = steps[lane] & 31, segment = limits[lane] >> 8 & 31;
    int bound = (lane & segment) | (limits[lane] & 31 & ~segment);
    int from = in.mode == Up          ? lane - step
               : in.mode == Down      ? lane + step
               : in.mode == Butterfly ? lane ^ step
                                      : (lane & segment) | (step & ~segment);
    inside[lane] = in.mode == Up ? from >= bound : from <= bound;
    from = inside[lane] ? from : lane;
    // What an absent lane gives is undefined.
    values[lane] = mask >> from & 1 ? source[from] : ~0u;
  }
  warp.setLanes(in.operands[0], values, mask);
  warp.setLanes(in.operands[1], inside, mask);
}

void decodeShuffle(Decoder &d) {
  d->mode = d.chooseOne({"up", "down", "bfly", "idx"});
  d.resultAndPredicate(d.takeType({B32}));
  for (unsigned i = 0; i < 3; ++i)
    d.source(B32);
  takeMembers(d);
  d->run = runShuffle;
}

void decodeVote(Decoder &d) {
  d->mode = d.chooseOne({"all", "any", "uni", "ballot"});
  d.result(d.takeType({d->mode == 3 ? B32 : Pred}));
  d.source(Pred);
  takeMembers(d);
  d->run = [](Warp &warp, I in, Mask mask) {
    Mask votes = warp.test(in.operands[1]);
    for (unsigned lane : Lanes{mask}) {
      Mask members = membersOf(warp, in, lane), yes = votes & members;
      uint32_t answers[] = {yes == members, yes != 0, yes == members || !yes, yes};
      warp.set(in.operands[0], lane, answers[in.mode]);
    }
  };
}

void decodeMatch(Decoder &d) {
  d->mode = d.chooseOne({"any", "all"});
  d.resultAndPredicate(B32);
  d.source(d.takeType({B32, B64}));
  takeMembers(d);
  d->run = [](Warp &warp, I in, Mask mask) {
    uint32_t values[kLanes] = {}, all[kLanes] = {};
    for (unsigned lane : Lanes{mask}) {
      Mask members = membersOf(warp, in, lane), same = 0;
      for (unsigned other : Lanes{members})
        same |= Mask(warp.get(in.operands[2], other) == warp.get(in.operands[2], lane)) << other;
      all[lane] = same == members;
      values[lane] = in.mode && !all[lane] ? 0 : same;
    }
    warp.setLanes(in.operands[0], values, mask);
    warp.setLanes(in.operands[1], all, mask);
  };
}

void decodeWarpReduce(Decoder &d) {
  d.require(80);
  d->mode = d.chooseOne({"add", "min", "max", "and", "or", "xor"});
  d.uniform(d->type = d.takeType({U32, S32, B32, F32}), 1);
  if (d->type == F32) {
    d.requireFamily({100});
    d.check(d->mode == 1 || d->mode == 2, "floats have only .min and .max");
    takeFoldModifiers(d);
  }
  takeMembers(d);
  d->run = [](Warp &warp, I in, Mask mask) {
    uint32_t values[kLanes] = {}, total = 0;
    Mask reduced = 0;
    for (unsigned lane : Lanes{mask}) {
      if (Mask members = membersOf(warp, in, lane); members != reduced) {
        total = startFold(in, warp.get(in.operands[1], firstLane(members)));
        for (unsigned other : Lanes{members & (members - 1)})
          total = fold(in, Reduction(in.mode), total, warp.get(in.operands[1], other));
        reduced = members;
      }
      values[lane] = total;
    }
    warp.setLanes(in.operands[0], values, mask);
  };
}

void decodeElect(Decoder &d) {
  d.require(90);
  d.resultAndPredicate(B32);
  takeMembers(d);
  d->run = [](Warp &warp, I in, Mask mask) {
    for (unsigned lane : Lanes{mask}) {
      unsigned leader = firstLane(membersOf(warp, in, lane));
      warp.set(in.operands[0], lane, leader);
      warp.set(in.operands[1], lane, lane == leader);
    }
  };
}

void decodeActiveMask(Decoder &d) {
  d.result(d.takeType({B32}));
  d->kind = Class::Shuffle;
  d->run = [](Warp &warp, I in, Mask mask) {
    for (unsigned lane : Lanes{mask})
      warp.set(in.operands[0], lane, mask);
  };
}

void runWarpBarrier(Warp &warp, I in, Mask mask) {
  while (mask) {
    Mask members = membersOf(warp, in, firstLane(mask));
    warp.synchronise(members);
    mask &= ~members;
  }
}

/// Operands: the barrier, the thread count (0 for all), then for bar.red its input and result.
void runBarrier(Warp &warp, I in, Mask mask) {
  unsigned lane = firstLane(mask);
  U id = warp.get(in.operands[0], lane), threads = warp.get(in.operands[1], lane);
  Program &program = *warp.program;
  if (id >= program.barriers.size() || threads % kLanes)
    warp.fault(Fault::Kind::IllegalInstruction, lane,
               "a barrier has a number below 16, and a thread count that is a multiple of 32");
  Barrier &barrier = program.barriers[id];
  uint32_t expected = threads / kLanes, all = program.warps.size();
  if (!barrier.arrived) {
    barrier.first = &in;
    barrier.expected = expected;
  } else if ((expected ? expected : all) != (barrier.expected ? barrier.expected : all) ||
             (!expected && barrier.first != &in && !in.meetsAnywhere)) {
    warp.fault(
        Fault::Kind::Deadlock, lane,
        "divergent barrier: warps of one program wait at different barriers\nthe other is\n" +
            warp.grid->describe(*barrier.first));
  }
  ++barrier.arrived;
  warp.release(warp.launched, barrier.knows);
  if (in.operands.size() > 2) {
    barrier.votes += std::popcount(warp.test(in.operands[2]) & mask);
    barrier.voters += std::popcount(mask);
  }
  if (in.count) {
    barrier.waiting |= 1u << warp.index;
    warp.state = Warp::AtBarrier;
  }
  program.releaseBarrier(barrier);
}

void decodeBarrier(Decoder &d) {
  d->kind = Class::Barrier;
  d->meetsAnywhere = d.name == "barrier" && !d.take("aligned");
  if (d.take("warp")) {
    takeMembers(d);
    d->meetsAnywhere = true;
    d->run = runWarpBarrier;
    return;
  }
  d->flow = Flow::Aligned;
  d->run = runBarrier;
  if (d.take("cluster"))
    return decodeClusterBarrier(d);
  d.take("cta");
  enum { Arrive, Sync, Reduce };
  unsigned action = d.chooseOne({"arrive", "sync", "red"});
  d->count = action != Arrive;
  const Argument *result = action == Reduce ? &d.next() : nullptr;
  d.source(U32);
  if (action == Arrive || d.arguments.size() == (result ? 4 : 2))
    d.source(U32);
  else
    d.addConstant(0, U32);
  if (!result)
    return;
  d->meetsAnywhere = false;
  d->mode = d.chooseOne({"popc", "and", "or"});
  d.source(Pred);
  d.addResult(*result, d.takeType({d->mode ? Pred : U32}));
}

} // namespace

void addCollectiveOpcodes(Opcodes &opcodes) {
  opcodes.insert({{"shfl", decodeShuffle},
                  {"vote", decodeVote},
                  {"match", decodeMatch},
                  {"redux", decodeWarpReduce},
                  {"elect", decodeElect},
                  {"activemask", decodeActiveMask},
                  {"bar", decodeBarrier},
                  {"barrier", decodeBarrier}});
}

} // namespace tegula::sim
