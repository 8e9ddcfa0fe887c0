// TMA: bulk copies between global and shared memory, flat or through a tensor map, and flat ones to
// the shared memory of another program.
//
// Operands: the shared address (0, 1), the other address or the map (2, 3), the mbarrier of a copy
// to shared memory (4, 5), the ranks of a multicast or 0 (6), and then the size or the coordinates.
// `space` is that of the other address.

#include "Async.h"
#include "Reduction.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

enum Action : uint32_t { Load, Store, Reduce, ReduceInPeer };
constexpr unsigned kChunk = 16, kRanksOperand = 6, kFirstCoordinate = 7;

/// By CUtensorMapDataType.
constexpr Type kElementTypes[] = {U8,  U16,  U32, S32,  U64,  S64,    F16,  F32,
                                  F64, BF16, F32, TF32, TF32, E2M1x2, E2M1, E2M3};

/// How elements fill 16 bytes of shared memory. The padded types take fewer bytes of global memory.
struct Packing {
  explicit Packing(Type type)
      : elements(type == E2M1x2 ? 2 * kChunk : kChunk / bytesOf(type)),
        bytes(type == E2M1   ? 8
              : type == E2M3 ? 12
                             : kChunk) {}

  unsigned elements, bytes;
};

class Transfer {
public:
  /// `signal` is the address of the mbarrier, if there is one.
  Transfer(Warp &warp, unsigned lane, U shared, U signal)
      : warp(warp), in(*warp.current), lane(lane), type(in.type), sharedStart(shared) {
    if (in.mode == Load || in.mode == ReduceInPeer) {
      Place place = locateMbarrier(warp, lane, Space::Shared, signal);
      barrier = &mbarrierAt(warp, lane, place);
      if ((rankOf(shared) ^ rankOf(signal)) > unsigned(in.byPair))
        refuse("a copy's mbarrier must be in the program that it writes to, or with .cta_group::2 "
               "in the other of that pair");
      inGlobal = by = asyncAccessor(warp, lane, barrier->actor, barrier->clock);
      holdMbarrier(warp, by, place);
      return;
    }
    BulkStoreQueue &queue = warp.bulkStores[lane];
    if (!queue.actor)
      queue.actor = warp.cluster->newActors(warp, 2);
    queue.latest = &in;
    by = asyncAccessor(warp, lane, queue.actor, ++queue.issued);
    inGlobal = asyncAccessor(warp, lane, queue.actor + 1, queue.issued);
    inGlobal.stamp.scope = in.mode == Reduce ? Scope::Device : Scope::Thread;
    noteInFlight(warp, queue.issued - queue.completed);
  }

  void copyFlat() {
    U size = warp.get(in.operands[kFirstCoordinate], lane),
      global = warp.addressAt(&in.operands[2], lane);
    if (size % kChunk)
      refuse("the size of a bulk copy must be a multiple of 16");
    U shared = locateShared(size, kChunk);
    Place source = warp.locate(lane, in.space, global, size, kChunk);
    if (in.space == Space::Shared)
      return copyToPeer(source, size);
    for (U offset = 0; offset < size; offset += kChunk)
      copyChunk(shared + offset, global + offset, kChunk);
    finish(size);
  }

  void copyTile() {
    TensorMap map = readMap();
    type = kElementTypes[map.dataType];
    fill = map.oobFill ? 0x7ff7 : 0;
    if (in.mode == Reduce && bytesOf(type) < 4 && type != F16 && type != BF16)
      refuse("TMA cannot reduce integers of 8 or 16 bits, or packed types");
    Packing packing(type);
    if (in.mode != Load && packing.bytes != kChunk)
      refuse("TMA cannot store a padded type");
    // tile::gather4 and tile::scatter4 name each of four rows.
    bool byRows = in.operands.size() - kFirstCoordinate > in.count;
    if (byRows && map.box[1] != 1)
      refuse("a gather or scatter needs a tensor map whose box has one row");
    auto coordinate = [&](unsigned i) {
      return int32_t(warp.get(in.operands[kFirstCoordinate + i], lane));
    };
    unsigned rowBytes = map.box[0] / packing.elements * kChunk, span = kChunk << map.swizzle;
    if (map.swizzle && rowBytes != span)
      refuse("the simulator needs the rows of a swizzled box to be as wide as the swizzle");
    for (unsigned i = 0; in.mode != Load && kFirstCoordinate + i < in.operands.size(); ++i)
      if (coordinate(i) < 0)
        refuse("a TMA store cannot start at a negative coordinate");
    U counts[5], rows = byRows ? 4 : 1;
    for (unsigned axis = 1; axis < map.rank; ++axis)
      rows *= counts[axis] =
          alignUp(map.box[axis], map.elementStrides[axis]) / map.elementStrides[axis];
    if (coordinate(0) % (packing.bytes == kChunk ? packing.elements : 128))
      warp.fault(Fault::Kind::Misaligned, lane,
                 "misaligned access: a TMA box must start a multiple of 16 bytes into its rows, or "
                 "of 128 elements that are padded");
    U shared = locateShared(rows * rowBytes, 128);
    for (U row = 0; row < rows; ++row) {
      U global = map.address, rest = row;
      int64_t rowEnd = (map.lastIndices[0] + int64_t(1)) * packing.bytes / packing.elements;
      // A store writes the whole chunk that a row ends in (Triton issue 11583).
      if (in.mode != Load)
        rowEnd = alignUp(rowEnd, kChunk);
      for (unsigned axis = 1; axis < map.rank; rest /= counts[axis++]) {
        U index =
            coordinate(byRows ? 1 + row : axis) + rest % counts[axis] * map.elementStrides[axis];
        global += index * map.strides[axis - 1];
        rowEnd = index <= map.lastIndices[axis] ? rowEnd : 0;
      }
      int64_t at = int64_t(coordinate(0)) / packing.elements * packing.bytes;
      for (U to = shared + row * rowBytes, end = to + rowBytes; to < end;
           to += kChunk, at += packing.bytes)
        copyChunk(map.atomicity ? swizzleInPairs(to) : swizzle(to, span), global + at,
                  at < 0 ? 0 : std::clamp<int64_t>(rowEnd - at, 0, packing.bytes));
    }
    finish(rows * rowBytes / kChunk * packing.bytes);
  }

private:
  [[noreturn]] void refuse(const std::string &message) const {
    warp.fault(Fault::Kind::IllegalInstruction, lane, message);
  }

  U locateShared(U size, unsigned alignment) const {
    return warp.locate(lane, Space::Shared, sharedStart, size, alignment).address;
  }

  Accessor inNoProxy() const {
    Accessor plain = by;
    plain.stamp.proxy = Proxy::Neither;
    return plain;
  }

  /// Not even the start of a kernel acquires a map in global memory. Constants need no fence.
  void checkAcquired(U address) const {
    auto found = warp.program->tensorMaps.find(address);
    auto holdsMap = [&](auto &variable) {
      return address - variable.second.address < variable.second.size;
    };
    bool acquired = found == warp.program->tensorMaps.end()
                        ? std::ranges::any_of(warp.grid->code.variables, holdsMap)
                        : std::ranges::any_of(found->second.acquires, [&](const Stamp &fence) {
                            return by.follows(fence);
                          });
    if (!acquired)
      warp.fault(
          Fault::Kind::Hazard, lane,
          "missing proxy fence: the tensor map is in global memory, and has not been released "
          "and acquired with fence.proxy.tensormap since it was written");
  }

  TensorMap readMap() const {
    Place place = warp.locate(lane, Space::Generic, warp.addressAt(&in.operands[2], lane), 128, 64);
    if (place.space == Space::Shared || place.space == Space::Local)
      refuse("a tensor map must be a parameter, or in constant or global memory");
    if (place.space == Space::Global)
      checkAcquired(place.address);
    warp.checkRead(inNoProxy(), place, 128);
    TensorMap map;
    std::memcpy(&map, place.bytes, sizeof(map));
    if (map.magic != TensorMap::kMagic || map.dataType >= std::size(kElementTypes) ||
        map.swizzle > 3 || (map.atomicity && map.swizzle != 3))
      refuse("the address holds no valid tensor map");
    if (map.rank != in.count)
      refuse(formatted("the tensor map has rank %u, and the copy has %u", map.rank, in.count));
    if (map.interleave)
      refuse("the simulator lacks interleaved tensor maps");
    if (map.atomicity > 1)
      refuse("the simulator lacks swizzles of 64-byte pieces, and the 8-byte flip");
    if ((map.atomicity || map.dataType > 12) && warp.grid->launch.sm < 100)
      refuse("this tensor map needs sm_100");
    Packing packing(kElementTypes[map.dataType]);
    bool valid = map.address % kChunk == 0 && map.box[0] % packing.elements == 0 &&
                 (packing.bytes == kChunk || map.box[0] == 128);
    for (unsigned axis = 0; axis < map.rank; ++axis)
      valid &= map.box[axis] - 1u < 256 && map.elementStrides[axis] - 1u < 8 &&
               (!axis || (map.strides[axis - 1] % kChunk == 0 && map.strides[axis - 1] >> 40 == 0));
    if (!valid)
      refuse("the tensor map breaks TMA's rules: the address, the strides and a box's rows must "
             "be multiples of 16 bytes, strides are under 2^40, and a box has 1 to 256 elements "
             "along each axis");
    return map;
  }

  /// Copies 16 bytes of shared memory, of which the first `inside` are within the tensor.
  void copyChunk(U sharedAddress, U globalAddress, unsigned inside) {
    Place shared = warp.locate(lane, Space::Shared, sharedAddress, kChunk, kChunk), global{};
    if (inside) {
      global = warp.locate(lane, Space::Global, globalAddress, inside, 4);
      warp.tally().sectors += std::exchange(lastSector, globalAddress / 32) != globalAddress / 32;
    }
    if (in.mode == Load) {
      warp.checkWrite(by, shared, kChunk, false);
      std::fill_n(reinterpret_cast<uint16_t *>(shared.bytes), kChunk / 2, fill);
      if (inside) {
        warp.checkRead(inGlobal, global, inside);
        std::memcpy(shared.bytes, global.bytes, inside);
      }
      for (auto *word = reinterpret_cast<uint32_t *>(shared.bytes); type == TF32 && inside;
           inside -= 4, ++word)
        *word = encodeFloat(asFloat(*word), TF32);
      return;
    }
    warp.checkRead(by, shared, kChunk);
    if (!inside)
      return;
    std::byte data[kChunk];
    std::memcpy(data, shared.bytes, kChunk);
    if (in.mode == Reduce)
      combine(data, global.bytes, inside);
    warp.checkWrite(inGlobal, global, inside, !std::memcmp(global.bytes, data, inside));
    std::memcpy(global.bytes, data, inside);
  }

  void combine(std::byte *data, const std::byte *before, U bytes) const {
    for (U at = 0, size = bytesOf(type); at < bytes; at += size) {
      U old = 0, value = 0;
      std::memcpy(&old, before + at, size);
      std::memcpy(&value, data + at, size);
      value = reduce(Reduction(in.target), type == TF32 ? F32 : type, old, value);
      std::memcpy(data + at, &value, size);
    }
  }

  void copyToPeer(const Place &source, U size) {
    Place target = warp.locate(lane, Space::Shared, sharedStart, size, kChunk);
    if (rankOf(source.address) != warp.program->rank ||
        rankOf(target.address) == warp.program->rank)
      refuse("a copy within shared memory goes from the program's own to another's");
    warp.checkRead(by, source, size);
    std::vector<std::byte> data(source.bytes, source.bytes + size);
    Accessor writer = by;
    if (in.mode == ReduceInPeer) {
      writer.stamp.scope = Scope::Cluster;
      warp.checkRead(writer, target, size);
      combine(data.data(), target.bytes, size);
    }
    warp.checkWrite(writer, target, size, false);
    std::ranges::copy(data, target.bytes);
    finish(size);
  }

  void finish(U bytes) {
    if (!barrier)
      return;
    if (in.space == Space::Shared || rankOf(sharedStart) == warp.program->rank) {
      std::erase_if(warp.bulkLoads, [&](const Stamp &load) { return by.plainlyFollows(load); });
      warp.bulkLoads.push_back(by.stamp);
      noteInFlight(warp, warp.bulkLoads.size());
    }
    advance(warp, lane, *barrier, 0, bytes);
  }

  Warp &warp;
  I in;
  unsigned lane;
  Type type;
  U sharedStart;
  uint16_t fill = 0;
  Mbarrier *barrier = nullptr;
  Accessor by, inGlobal; ///< For its accesses to shared and to global memory.
  U lastSector = 0;
};

void transfer(Warp &warp, unsigned lane, U shared, U signal) {
  Transfer transfer(warp, lane, shared, signal);
  warp.current->count ? transfer.copyTile() : transfer.copyFlat();
}

void runBulkCopy(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask})
    transfer(warp, lane, uint32_t(warp.addressAt(&in.operands[0], lane)),
             uint32_t(warp.addressAt(&in.operands[4], lane)));
}

void runMulticast(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    U shared = warp.addressAt(&in.operands[0], lane),
      signal = warp.addressAt(&in.operands[4], lane);
    U sectors = warp.tally().sectors;
    for (unsigned rank : Lanes{uint16_t(warp.get(in.operands[kRanksOperand], lane))}) {
      // Global memory is read once for them all.
      warp.tally().sectors = sectors;
      warp.reach(lane, rank);
      transfer(warp, lane, inRank(shared, rank),
               inRank(signal, in.byPair ? (rank & ~1) | (rankOf(signal) & 1) : rank));
    }
  }
}

void runCommit(Warp &warp, I, Mask mask) {
  for (auto &[lane, queue] : warp.bulkStores)
    if (mask >> lane & 1)
      queue.commit();
}

/// `mode` is set for .read, which does not wait for the writes.
void runWait(Warp &warp, I in, Mask mask) {
  for (auto &entry : warp.bulkStores) {
    BulkStoreQueue &queue = entry.second;
    Mask lane = mask & 1u << entry.first;
    if (!lane)
      continue;
    queue.waitUntilAtMost(in.count);
    if (!in.mode)
      queue.writes.waitUntilAtMost(in.count);
    warp.update(lane, [&](Knowledge &each) {
      each[kOrdered].learn(agentOf(queue.actor), queue.completed);
      each[kOrdered].learn(agentOf(queue.actor + 1), queue.writes.completed);
    });
  }
}

/// The size of a flat copy, or the coordinates beside the tensor map `global`.
void addExtent(Decoder &d, const Argument &global, const Argument *size, unsigned coordinates) {
  if (size)
    return d.addSource(*size, U32);
  d.check(global.items.size() == 2 && global.items[1].items.size() == coordinates,
          "the coordinates do not fit the rank");
  for (const Argument &coordinate : global.items[1].items)
    d.addSource(coordinate, S32);
}

} // namespace

void decodeBulkCopy(Decoder &d, bool reduces) {
  d.require(90);
  d->kind = Class::Wait;
  if (int waits = d.choose({"commit_group", "wait_group"}); waits >= 0) {
    d->mode = d.take("read");
    d->count = waits ? d.immediate() : 0;
    d->run = waits ? runWait : runCommit;
    return;
  }
  d->kind = Class::Tma;
  bool tensor = d.take("tensor"), policy = d.take("L2::cache_hint");
  if (tensor) {
    d->count = 1 + d.chooseOne({"1d", "2d", "3d", "4d", "5d"});
  }
  enum { Tile, Gather, Scatter };
  int shape = tensor ? d.choose({"tile", "tile::gather4", "tile::scatter4"}) : Tile;
  if (shape > Tile) {
    d.require(100);
    d.check(d->count == 2 && !reduces, "a gather or scatter is a copy of rank 2");
  }
  if (d.take("prefetch")) {
    d.expect("L2");
    d.expect("global");
    while (d.more())
      d.next();
    d->run = doNothing;
    return;
  }
  Space to = d.takeSpace(), from = d.takeSpace();
  bool loads = to == Space::Shared, multicast = d.take("multicast::cluster");
  d->space = loads ? from : to;
  d.check(d->space == Space::Global ? (loads ? !reduces : from == Space::Shared)
                                    : loads && from == Space::Shared && d->reachesPeers && !tensor,
          "there is no such copy between these state spaces");
  d.check(!multicast || (d->reachesPeers && from == Space::Global),
          "a multicast goes from global memory to .shared::cluster");
  d.check(shape != (loads ? Scatter : Gather), "a gather loads, and a scatter stores");
  int group = tensor && loads ? d.choose({"cta_group::1", "cta_group::2"}) : -1;
  d->byPair = group == 1;
  if (group >= 0 || shape == Scatter || (shape == Gather && d->reachesPeers))
    d.requireFamily({100});
  d.expect(loads ? "mbarrier::complete_tx::bytes" : "bulk_group");
  d->mode = reduces ? (loads ? ReduceInPeer : Reduce) : loads ? Load : Store;
  if (reduces) {
    d->target = d.chooseOne({"add", "min", "max", "and", "or", "xor", "inc", "dec"});
    d->order = Order::Relaxed;
    d.take("noftz");
    if (!tensor)
      d->type = d.takeType({F16, BF16, B32, U32, S32, B64, U64, S64, F32, F64});
  }
  const Argument &first = d.next(), &second = d.next(), &global = loads ? second : first;
  const Argument *size = tensor ? nullptr : &d.next();
  d.addAddress(loads ? first : second, Space::Shared);
  d.check(d.addAddress(global, tensor ? Space::Generic : d->space) != Space::Param,
          "a tensor map needs a generic address");
  if (loads)
    d.address(Space::Shared);
  while (d->operands.size() < kRanksOperand)
    d.addConstant(0, U64);
  multicast ? d.source(B16) : d.addConstant(0, B16);
  addExtent(d, global, size, shape > Tile ? 5 : d->count);
  if (policy)
    d.next();
  d->run = multicast ? runMulticast : runBulkCopy;
}

} // namespace tegula::sim
