// Tensor memory: its allocation, the loads, stores and copies, and how they are waited for.

#include "TensorMemory.h"
#include "Reduction.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

constexpr unsigned kBand = TensorMemory::kBand, kColumns = TensorMemory::kColumns;

uint32_t uniformValue(Warp &warp, Operand operand, Mask mask) {
  if (mask != kAllLanes)
    warp.fault(Fault::Kind::IllegalInstruction, firstLane(mask),
               "this tcgen05 instruction needs all 32 threads of the warp");
  for (unsigned lane = 1; lane < kLanes; ++lane)
    if (warp.get(operand, lane) != warp.get(operand, 0))
      warp.fault(Fault::Kind::IllegalInstruction, lane,
                 "an address or a size in tensor memory must be the same in the whole warp");
  return warp.get(operand, 0);
}

/// A pair allocates and frees together, and whichever warp comes first may have to wait.
void meetPair(Warp &warp) {
  if (!warp.current->byPair)
    return;
  Warp *&other = warp.reach(0, warp.program->rank ^ 1).tensorMemory.waiting;
  if (other && other->current->run == warp.current->run) {
    std::exchange(other, nullptr)->state = Warp::Running;
    return warp.grid->progress();
  }
  warp.program->tensorMemory.waiting = &warp;
  warp.state = Warp::AtPeer;
}

void runAllocate(Warp &warp, I in, Mask mask) {
  TensorMemory &memory = warp.program->tensorMemory;
  auto refuse = [&](const std::string &message) {
    warp.fault(Fault::Kind::IllegalInstruction, 0, message);
  };
  uint32_t width = uniformValue(warp, in.operands[2], mask);
  if (!std::has_single_bit(width) || width < 32 || width > kColumns)
    refuse(formatted("tensor memory comes in 32, 64, 128, 256 or 512 columns, not %u", width));
  if (width > memory.widest)
    refuse(memory.widest ? "an allocation of tensor memory cannot be wider than an earlier one"
                         : "tcgen05.alloc comes after tcgen05.relinquish_alloc_permit");
  // The last free columns, since nothing promises the first.
  int column = kColumns - width;
  auto isFree = [&] { return ((memory.taken >> column) << (kColumns - width)).none(); };
  while (column >= 0 && !isFree())
    column -= width;
  if (column < 0)
    warp.fault(
        Fault::Kind::Deadlock, 0,
        formatted(
            "deadlock: the program waits for %u columns of tensor memory, and holds %zu of the 512",
            width, memory.taken.count()));
  memory.words.resize(TensorMemory::kRows * kColumns);
  if (memory.taken.none())
    memory.shadow.reset(TensorMemory::kRows / kBand * kColumns * TensorMemory::kCellBytes,
                        warp.program->rank);
  for (unsigned lane = 0; lane < TensorMemory::kRows; ++lane)
    std::fill_n(memory.at(lane, column), width, ~0u);
  for (unsigned i = 0; i < width; ++i)
    memory.taken.set(column + i);
  memory.allocations[column] = memory.widest = width;
  memory.allocatedBy = &in;
  Place place = warp.locate(0, in.space, warp.addressAt(&in.operands[0], 0), 4, 4);
  if (place.space != Space::Shared)
    refuse("tcgen05.alloc writes its address to shared memory");
  warp.synchronise(mask);
  warp.store(0, place, &column, 4);
  warp.synchronise(mask);
  meetPair(warp);
}

void runFree(Warp &warp, I in, Mask mask) {
  TensorMemory &memory = warp.program->tensorMemory;
  uint32_t column = uniformValue(warp, in.operands[0], mask),
           width = uniformValue(warp, in.operands[1], mask);
  auto found = memory.allocations.find(column);
  if (found == memory.allocations.end() || found->second != width)
    warp.fault(Fault::Kind::IllegalAddress, 0,
               formatted("tcgen05.dealloc names %u columns at %#x, which is no allocation", width,
                         column));
  warp.synchronise(mask);
  for (unsigned lane = 0; lane < TensorMemory::kRows; lane += kBand)
    Band(warp, warp.accessor(0), *warp.program, lane, column, width).write();
  for (unsigned i = 0; i < width; ++i)
    memory.taken.reset(column + i);
  memory.allocations.erase(found);
  meetPair(warp);
}

enum Fragment : uint32_t { k32x32, k16x64, k16x128, k16x256, k16x32Twice };

/// A warp's load or store. Operands: the address, the registers, and the result of ld.red. `mode`
/// is the Fragment, `target` the offset of a second half, and `sourceType` is B16 if columns hold
/// halves.
class Exchange {
public:
  Exchange(Warp &warp, TensorQueue &queue, Mask mask)
      : warp(warp), in(*warp.current), start(warp, &in.operands[0], 0),
        stretch(in.sourceType == B16 ? 2 : 1) {
    uniformValue(warp, in.operands[0], mask);
    unsigned own = warp.index % kGroupWarps * kLanes;
    if (start.lane != own && (start.lane != own + kBand || in.mode == k32x32))
      warp.fault(Fault::Kind::IllegalAddress, 0,
                 formatted("out-of-bounds access to tensor memory: warp %u has the lanes %u to %u, "
                           "and this access starts at lane %u",
                           warp.index, own, own + kLanes - 1, start.lane));
    if (!queue.actor)
      queue.actor = warp.cluster->newActors(warp, 1);
    // The last lane stands for those that did not do the waiting themselves.
    Accessor by = asyncAccessor(warp, kLanes - 1, queue.actor, ++queue.issued);
    unsigned width = stretch * in.count * (in.mode == k32x32 || in.mode == k16x32Twice ? 1 : 2);
    bool apart = in.target > width;
    bands.emplace_back(warp, by, *warp.program, start.lane, start.column,
                       apart ? width : width + in.target);
    if (in.mode == k32x32)
      bands.emplace_back(warp, by, *warp.program, start.lane + kBand, start.column, width);
    else if (apart)
      bands.emplace_back(warp, by, *warp.program, start.lane, start.column + in.target, width);
  }

  void load() {
    for (const Band &band : bands)
      band.read();
    forEach([&](uint32_t &held, const uint32_t *word) {
      held = stretch == 1 ? *word : (*word & 0xffff) | word[1] << 16;
    });
  }

  void store() {
    bool unchanged = true;
    forEach([&](uint32_t held, uint32_t *word) {
      for (unsigned i = 0; i < stretch; ++i) {
        uint32_t value = stretch == 1 ? held : uint16_t(held >> 16 * i);
        unchanged &= std::exchange(word[i], value) == value;
      }
    });
    for (const Band &band : bands)
      band.write(unchanged);
  }

private:
  /// The word of register `i` in thread `t`.
  uint32_t *wordOf(unsigned t, unsigned i) const {
    auto at = [&](unsigned lane, unsigned column) { return bands[0].row(lane) + stretch * column; };
    switch (in.mode) {
    case k32x32:
      return at(t, i);
    case k16x64:
      return at(t / 4 + t % 2 * 8, t / 2 % 2 + 2 * i);
    case k16x128:
      return at(t / 4 + i % 2 * 8, t % 4 + i / 2 * 4);
    case k16x256:
      return at(t / 4 + i / 2 % 2 * 8, t % 4 * 2 + i % 2 + i / 4 * 8);
    default:
      return at(t % kBand, i) + t / kBand * in.target;
    }
  }

  template <typename Visit> void forEach(Visit visit) const {
    for (unsigned i = 0; i < in.count; ++i) {
      uint32_t *held = warp.row<uint32_t>(in.operands[2 + i]);
      for (unsigned thread = 0; thread < kLanes; ++thread)
        visit(held[thread], wordOf(thread, i));
    }
  }

  Warp &warp;
  I in;
  TensorAddress start;
  unsigned stretch;
  std::vector<Band> bands;
};

void runLoad(Warp &warp, I, Mask mask) { Exchange(warp, warp.tensorLoads, mask).load(); }
void runStore(Warp &warp, I, Mask mask) { Exchange(warp, warp.tensorStores, mask).store(); }

template <Reduction Operation> void runLoadAndReduce(Warp &warp, I in, Mask mask) {
  runLoad(warp, in, mask);
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    uint32_t total = startFold(in, warp.get(in.operands[2], lane));
    for (unsigned i = 1; i < in.count; ++i)
      total = fold(in, Operation, total, warp.get(in.operands[2 + i], lane));
    warp.set(in.operands.back(), lane, total);
  }
}

template <TensorQueue Warp::*Queue> void runWait(Warp &warp, I, Mask mask) {
  if (const TensorQueue &queue = warp.*Queue; queue.actor)
    warp.update(mask,
                [&](Knowledge &each) { each[kOrdered].learn(agentOf(queue.actor), queue.issued); });
}

/// Operands: the mbarrier, and the ranks of a multicast.
void runCommit(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    PipedOperation commit(warp, lane);
    Place named = locateMbarrier(warp, lane, in.space, warp.addressAt(&in.operands[0], lane));
    Mask ranks = in.operands.size() > 2 ? uint16_t(warp.get(in.operands[2], lane))
                                        : 1u << rankOf(named.address);
    for (unsigned rank : Lanes{ranks}) {
      warp.reach(lane, rank);
      Place place = locateMbarrier(warp, lane, Space::Shared, inRank(named.address, rank));
      Mbarrier &barrier = mbarrierAt(warp, lane, place);
      holdMbarrier(warp, commit.by, place);
      warp.release(1u << lane, barrier.arriving);
      barrier.arriving[kOrdered].learn(agentOf(commit.by.stamp.actor), commit.by.stamp.clock);
      advance(warp, lane, barrier, 1, 0);
    }
  }
}

/// Operands: the address and the descriptor. `count` is the chunks in a row, and `table` has the
/// first row that each quarter of the lanes gets.
void runCopy(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    PipedOperation copy(warp, lane);
    TensorAddress to(warp, &in.operands[0], lane);
    if (to.lane)
      copy.refuse("tcgen05.cp writes all lanes, so its address must be in lane 0");
    for (unsigned rank : copy.ranks()) {
      SharedMatrix source = copy.matrix(in.operands[2], rank);
      for (unsigned first = 0; first < TensorMemory::kRows; first += kBand) {
        Band band(warp, copy.by, warp.reach(lane, rank), first, to.column, 4 * in.count);
        band.write();
        for (unsigned row = 0; row < kBand; ++row)
          for (unsigned chunk = 0; chunk < in.count; ++chunk)
            readChunk(warp, copy.by,
                      source.alongK(in.table[first / kLanes] + first % kLanes + row, chunk),
                      in.sourceType, reinterpret_cast<uint8_t *>(band.row(row) + 4 * chunk));
      }
    }
  }
}

void takeWholeWarp(Decoder &d) {
  d.expect("sync");
  d.expect("aligned");
  d->flow = Flow::Aligned;
}

void decodeExchange(Decoder &d, bool loads) {
  takeWholeWarp(d);
  d->mode = d.chooseOne({"32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"});
  d->count = (d->mode == k16x128   ? 2
              : d->mode == k16x256 ? 4
                                   : 1)
             << d.chooseOne({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"});
  d.check(d->count <= 128, "a thread moves at most 128 registers");
  bool reduces = loads && d.take("red");
  d->type = reduces ? d.takeType({F32, U32, S32}) : d.takeType({B32});
  d->sourceType = !reduces && d.take(loads ? "pack::16b" : "unpack::16b") ? B16 : B32;
  d->run = loads ? runLoad : runStore;
  // The address is the first operand, though a load names it later.
  if (loads && d.arguments.size() > 1u + reduces)
    std::rotate(d.arguments.begin(), d.arguments.begin() + 1 + reduces, d.arguments.end());
  addTensorAddress(d);
  if (d->mode == k16x32Twice)
    d->target = std::min<U>(d.immediate(), kColumns);
  loads ? d.results(B32, d->count) : d.sources(B32, d->count);
  if (!reduces)
    return;
  d.require(103);
  d.check(d->count > 1 && (d->mode == k32x32 || d->mode == k16x32Twice),
          "this shape cannot be reduced");
  d->run = d.chooseOne({"min", "max"}) ? runLoadAndReduce<Reduction::Max>
                                       : runLoadAndReduce<Reduction::Min>;
  if (d->type == F32)
    takeFoldModifiers(d);
  d.result(B32);
}

void decodeCopy(Decoder &d) {
  enum { Wide, Narrow, Half, Quarter };
  unsigned shape = d.chooseOne({"128x256b", "128x128b", "64x128b", "32x128b"});
  d->count = shape == Wide ? 2 : 1;
  d->table = {0, 32, 64, 96};
  if (shape == Half && d.chooseOne({"warpx2::02_13", "warpx2::01_23"}))
    d->table = {0, 0, 32, 32};
  else if (shape == Half)
    d->table = {0, 32, 0, 32};
  if (shape == Quarter) {
    d.expect("warpx4");
    d->table = {0, 0, 0, 0};
  }
  d->sourceType = !d.take("b8x16") ? B8 : d.chooseOne({"b4x16_p64", "b6x16_p32"}) ? E2M3 : E2M1;
  addTensorAddress(d);
  d.source(B64);
  d->run = runCopy;
}

void decodeCommit(Decoder &d) {
  d.expect("mbarrier::arrive::one");
  d.takeType({B64});
  d->space = d.address(d.takeSpace());
  if (d.take("multicast::cluster"))
    d.source(B16);
  d->reachesPeers = true;
  d->kind = Class::Wait;
  d->run = runCommit;
}

void decodeTcgen05(Decoder &d) {
  d.requireFamily({100});
  enum { Load, Store, WaitLoad, WaitStore, Before, After, Mma, Copy, Commit, Allocate, Free };
  unsigned action = d.chooseOne({"ld", "st", "wait::ld", "wait::st", "fence::before_thread_sync",
                                 "fence::after_thread_sync", "mma", "cp", "commit", "alloc",
                                 "dealloc", "relinquish_alloc_permit"});
  d->kind = Class::TensorMemory;
  if (action >= Mma) {
    d->reachesPeers = d->byPair = d.chooseOne({"cta_group::1", "cta_group::2"});
    d.check(std::exchange(d.function.byPair, d->byPair).value_or(d->byPair) == d->byPair,
            "a kernel's tcgen05 instructions must all have the same .cta_group");
  }
  switch (action) {
  case Load:
  case Store:
    return decodeExchange(d, action == Load);
  case WaitLoad:
  case WaitStore:
    d->kind = Class::Wait;
    d->run = action == WaitLoad ? runWait<&Warp::tensorLoads> : runWait<&Warp::tensorStores>;
    break;
  case Before:
  case After:
    // They make a relaxed mbarrier order tcgen05 operations. Other synchronisation does so alone.
    d->kind = Class::Fence;
    d->order = action == Before ? Order::Release : Order::Acquire;
    d->scope = Scope::Cluster;
    d->run = [](Warp &warp, I, Mask mask) { warp.fence(mask); };
    return;
  case Mma:
    return decodeTensorProduct(d);
  case Copy:
    return decodeCopy(d);
  case Commit:
    return decodeCommit(d);
  case Allocate:
    d->space = d.address(d.takeSpace());
    d.source(d.takeType({B32}));
    d->proxy = Proxy::Neither;
    d->run = runAllocate;
    break;
  case Free:
    d.source(d.takeType({B32}));
    d.source(B32);
    d->run = runFree;
    break;
  default:
    d->run = [](Warp &warp, I, Mask) { warp.program->tensorMemory.widest = 0; };
  }
  takeWholeWarp(d);
}

} // namespace

Band::Band(Warp &warp, const Accessor &accessor, Program &owner, unsigned lane, unsigned column,
           unsigned width)
    : warp(warp), by(accessor), memory(owner.tensorMemory), firstLane(lane), column(column),
      width(width) {
  by.stamp.proxy = Proxy::Neither;
  if (column + width > kColumns ||
      ((memory.taken >> column) << (kColumns - width)).count() != width)
    warp.fault(
        Fault::Kind::IllegalAddress, by.thread % kLanes,
        formatted(
            "out-of-bounds access to tensor memory: the columns %u to %u are not all allocated",
            column, column + width - 1));
}

uint64_t Band::shadowAddress() const {
  return (firstLane / kBand * kColumns + column) * TensorMemory::kCellBytes;
}

void Band::read() const {
  if (auto hazard = memory.shadow.read(by, shadowAddress(), width * TensorMemory::kCellBytes))
    warp.report(*hazard, by, Space::Tensor, false);
}

void Band::modify() const {
  if (auto hazard = memory.shadow.modify(by, shadowAddress(), width * TensorMemory::kCellBytes))
    warp.report(*hazard, by, Space::Tensor, true);
}

void Band::write(bool unchanged) const {
  if (auto hazard =
          memory.shadow.write(by, shadowAddress(), width * TensorMemory::kCellBytes, unchanged))
    warp.report(*hazard, by, Space::Tensor, true);
}

PipedOperation::PipedOperation(Warp &warp, unsigned lane)
    : warp(warp), lane(lane), known(warp.knowledgeOf(lane)) {
  auto &pipes = warp.cluster->tensorPipes;
  TensorQueue &own = pipes[warp.actor(lane)];
  if (!own.actor)
    own.actor = warp.cluster->newActors(warp, 2);
  by = asyncAccessor(warp, lane, own.actor, own.issued + 1);
  by.knows = by.common = &known;
  // What is known to have been issued will have finished when this starts.
  Frontier &ordered = known[kOrdered];
  for (const auto &[thread, pipe] : pipes) {
    Stamp latest{pipe.issued, by.stamp.cluster, 0, uint16_t(pipe.actor + 1)};
    ordered.learn(agentOf(pipe.actor),
                  by.follows(latest) ? pipe.issued : ordered.of(agentOf(latest.actor)));
  }
  ordered.learn(agentOf(own.actor), ++own.issued);
  warp.update(1u << lane,
              [&](Knowledge &each) { each[kOrdered].learn(agentOf(own.actor + 1), own.issued); });
}

Lanes PipedOperation::ranks() const {
  unsigned rank = warp.program->rank;
  return {warp.current->byPair ? 3u << (rank & ~1) : 1u << rank};
}

SharedMatrix PipedOperation::matrix(Operand descriptor, unsigned rank) const {
  U bits = warp.get(descriptor, lane), swizzle = bits >> 61;
  if ((bits & 0x1ff1c000c000c000) != 1ull << 46 || (swizzle > 1 && swizzle % 2))
    refuse(formatted("%#llx is no matrix descriptor for tcgen05: bit 46 must be set, the reserved "
                     "bits and bit 52 clear, and the swizzle 0, 1, 2, 4 or 6",
                     static_cast<unsigned long long>(bits)));
  warp.reach(lane, rank);
  return SharedMatrix(bits, rank);
}

void PipedOperation::refuse(const std::string &message) const {
  warp.fault(Fault::Kind::IllegalInstruction, lane, message);
}

void addTensorAddress(Decoder &d) {
  const Argument &address = d.next();
  d.check(address.kind == Argument::Address, "expected an address in brackets");
  d.addSource(address.items[0], U32);
  d.addConstant(address.literal.bits, U64);
}

void addTensorMemoryOpcodes(Opcodes &opcodes) { opcodes.insert({"tcgen05", decodeTcgen05}); }

} // namespace tegula::sim
