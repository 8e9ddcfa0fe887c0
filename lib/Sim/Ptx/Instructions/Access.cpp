// Loads, stores and atomics. Operands are results, then the address, then values.

#include "Lanewise.h"
#include "Reduction.h"

#include <span>

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

constexpr unsigned kWidestAccess = 32;

void locateAll(Warp &warp, I in, const Operand *address, Mask mask, Place *places) {
  warp.locateAll(in.space, address, mask, in.count * bytesOf(in.type), places);
}

bool needsChecks(const Warp &warp, I in) {
  return in.space != Space::Global || warp.grid->checksGlobal;
}

/// Lanes that watch one flag learn the same from it.
void readFlags(Warp &warp, Mask mask, const Place *places) {
  const Place &first = places[firstLane(mask)];
  Mask together = 0;
  for (unsigned lane : Lanes{mask})
    together |= Mask(places[lane].bytes == first.bytes) << lane;
  warp.readFlag(together, first);
  for (unsigned lane : Lanes{mask & ~together})
    warp.readFlag(1u << lane, places[lane]);
}

/// The lanes of one atomic instruction take effect in no promised order.
unsigned orderLanes(Warp &warp, Mask mask, unsigned *lanes) {
  unsigned count = 0;
  for (unsigned lane : Lanes{mask})
    lanes[count++] = lane;
  if (Schedule::Kind kind = warp.grid->launch.schedule.kind; kind == Schedule::Reverse)
    std::reverse(lanes, lanes + count);
  else if (kind == Schedule::Random)
    std::rotate(lanes, lanes + warp.grid->draw(count), lanes + count);
  return count;
}

U mix(U hash, U value) { return (hash ^ value) * 0x100000001b3 + (hash >> 29); }

/// T is the element as memory holds it; it widens into a register by its sign.
template <typename T> void runLoad(Warp &warp, I in, Mask mask) {
  Place places[kLanes];
  locateAll(warp, in, &in.operands[in.count], mask, places);
  bool checked = needsChecks(warp, in);
  U observed = 0;
  if (in.order != Order::Weak)
    readFlags(warp, mask, places);
  for (unsigned lane : Lanes{mask}) {
    const Place &place = places[lane];
    if (checked)
      warp.checkRead(warp.accessor(lane), place, in.count * sizeof(T));
    for (unsigned i = 0; i < in.count; ++i) {
      T value;
      std::memcpy(&value, place.bytes + i * sizeof(T), sizeof(T));
      warp.set(in.operands[i], lane, value);
    }
    if (in.order != Order::Weak)
      observed = mix(mix(observed, place.address), warp.get(in.operands[0], lane));
  }
  if (in.order != Order::Weak)
    warp.poll(observed, places[firstLane(mask)].space == Space::Global);
}

/// A kernel parameter named directly is the same for every lane.
void runLoadParameter(Warp &warp, I in, Mask mask) {
  unsigned first = firstLane(mask), bytes = bytesOf(in.type), size = in.count * bytes;
  Place place =
      warp.locate(first, Space::Param, warp.addressAt(&in.operands[in.count], first), size, size);
  for (unsigned i = 0; i < in.count; ++i) {
    U value = 0;
    std::memcpy(&value, place.bytes + i * bytes, bytes);
    value = extend(value, in.type);
    Operand result = in.operands[i];
    for (unsigned lane : Lanes{mask})
      warp.set(result, lane, value);
  }
}

template <typename T> void runStore(Warp &warp, I in, Mask mask) {
  Place places[kLanes];
  locateAll(warp, in, &in.operands[0], mask, places);
  bool checked = needsChecks(warp, in);
  for (unsigned lane : Lanes{mask}) {
    T values[kWidestAccess / sizeof(T)];
    bool unchanged = true;
    for (unsigned i = 0; i < in.count; ++i) {
      values[i] = warp.get(in.operands[2 + i], lane);
      unchanged &= !std::memcmp(places[lane].bytes + i * sizeof(T), &values[i], sizeof(T));
    }
    if (checked)
      warp.checkWrite(warp.accessor(lane), places[lane], in.count * sizeof(T), unchanged);
    else if (!unchanged)
      warp.grid->progress();
    for (unsigned i = 0; i < in.count; ++i)
      std::memcpy(places[lane].bytes + i * sizeof(T), &values[i], sizeof(T));
    if (in.order != Order::Weak)
      warp.writeFlag(lane, places[lane], false);
  }
  warp.clock += in.order != Order::Weak;
}

void runAtomic(Warp &warp, I in, Mask mask) {
  Place places[kLanes];
  locateAll(warp, in, &in.operands[in.count], mask, places);
  const Operand *values = &in.operands[in.count + 2];
  unsigned bytes = bytesOf(in.type);
  bool changed = false;
  U observed = 0;
  unsigned lanes[kLanes];
  for (unsigned lane : std::span(lanes, orderLanes(warp, mask, lanes))) {
    Place place = places[lane];
    if (place.space != Space::Global && place.space != Space::Shared)
      warp.fault(Fault::Kind::IllegalAddress, lane, "an atomic needs global or shared memory");
    // The read of a `red` acquires nothing, even with a fence.
    if (in.opcode.starts_with("atom"))
      warp.readFlag(1u << lane, place);
    // In global memory, and only there, fp32 addition flushes subnormals.
    bool flush = in.type == F32 && place.space == Space::Global;
    auto flushed = [&](U bits) { return flush ? flushSubnormal(bits, F32) : bits; };
    U olds[8] = {};
    for (unsigned i = 0; i < in.count; ++i, place.bytes += bytes, place.address += bytes) {
      if (Reduction(in.mode) == Reduction::Exchange)
        std::memcpy(&olds[i], place.bytes, bytes);
      else
        warp.load(lane, place, &olds[i], bytes);
      U updated =
          flushed(reduce(Reduction(in.mode), in.type, flushed(olds[i]),
                         flushed(warp.get(values[i], lane)), warp.get(in.operands.back(), lane)));
      changed |= (updated & lowBits(8 * bytes)) != olds[i];
      observed += mix(mix(lane, place.address), olds[i]);
      warp.store(lane, place, &updated, bytes);
    }
    for (unsigned i = 0; i < in.count; ++i)
      warp.set(in.operands[i], lane, olds[i]);
    warp.writeFlag(lane, places[lane], true);
  }
  ++warp.clock;
  if (!changed && in.operands[0].bank == Bank::Registers)
    warp.poll(observed, places[firstLane(mask)].space == Space::Global);
}

/// No atomic is narrower than 16 bits, so one on a byte is a swap that takes its neighbour along as
/// it is. Only the bytes that the swap would change count for bounds and races.
void runNarrowSwap(Warp &warp, I in, Mask mask) {
  Place places[kLanes];
  bool changed = false;
  U observed = 0;
  unsigned lanes[kLanes];
  for (unsigned lane : std::span(lanes, orderLanes(warp, mask, lanes))) {
    U address = warp.addressAt(&in.operands[1], lane);
    uint16_t expected = warp.get(in.operands[3], lane), desired = warp.get(in.operands[4], lane);
    bool changesLow = uint8_t(expected ^ desired), changesHigh = (expected ^ desired) >> 8;
    auto home = warp.grid->memory.find(address);
    unsigned size = !changesHigh && home && address + 1 == home->address + home->size ? 1 : 2;
    Place place = places[lane] = warp.locate(lane, in.space, address, size, 2);
    warp.readFlag(1u << lane, place);
    uint16_t old = 0xffff;
    std::memcpy(&old, place.bytes, size);
    uint16_t updated = old == expected ? desired : old;
    if (unsigned count = changesLow + changesHigh) {
      Place meant{place.bytes + !changesLow, address + !changesLow, place.space};
      warp.checkRead(warp.accessor(lane), meant, count);
      warp.store(lane, meant, reinterpret_cast<std::byte *>(&updated) + !changesLow, count);
    }
    changed |= updated != old;
    observed += mix(mix(lane, address), old);
    warp.set(in.operands[0], lane, old);
    warp.writeFlag(lane, place, true);
  }
  warp.countTraffic(places, mask, 2);
  ++warp.clock;
  if (!changed)
    warp.poll(observed, true);
}

void takeAccess(Decoder &d) {
  d->space = d.takeSpace();
  d->count = 1 << (1 + d.choose({"v2", "v4", "v8"}));
  d->type = d.takeType();
  d.check(d->type != Pred && d->count * bytesOf(d->type) <= kWidestAccess,
          "an access is 1 to 32 bytes wide");
  if (d->count * bytesOf(d->type) == kWidestAccess) {
    d.require(100);
    d.check((d.name == "ld" || d.name == "st") && !windowOf(d->space) && d->space != Space::Const,
            "only loads and stores of global memory are 32 bytes wide");
  }
}

Class classOf(Space written, Space actual, bool stores) {
  if (written == Space::Param || actual == Space::Const)
    return Class::Parameter;
  if (actual == Space::Global)
    return stores ? Class::GlobalStore : Class::GlobalLoad;
  if (actual == Space::Shared)
    return stores ? Class::SharedStore : Class::SharedLoad;
  return actual == Space::Local ? Class::Local : Class::Generic;
}

void decodeLoad(Decoder &d) {
  takeAccess(d);
  d.takeOrder(Order::Weak);
  if (d.take("nc") || d.name == "ldu")
    d->proxy = Proxy::ReadOnly;
  if (d.choose({"cv", "ca", "cg", "cs", "lu"}) == 0 && d->order == Order::Weak) {
    d->order = Order::Volatile;
    d->scope = Scope::Device;
  }
  bool policy = d.takeCacheHints();
  d.results(d->type, d->count, true);
  Space written = std::exchange(d->space, d.address(d->space));
  if (policy)
    d.source(B64);
  d->kind = classOf(written, d->space, false);
  d->flow = d->order == Order::Weak ? Flow::Next : Flow::Poll;
  bool sign = isSigned(d->type);
  unsigned bytes = bytesOf(d->type);
  if (d->space == Space::Param && d->operands[d->count].bank == Bank::Constants)
    d->run = runLoadParameter;
  else
    d->run = bytes == 8   ? runLoad<U>
             : bytes == 4 ? (sign ? runLoad<int32_t> : runLoad<uint32_t>)
             : bytes == 2 ? (sign ? runLoad<int16_t> : runLoad<uint16_t>)
                          : (sign ? runLoad<int8_t> : runLoad<uint8_t>);
}

void decodeStore(Decoder &d) {
  if (d.take("async"))
    return decodeAsyncStore(d);
  takeAccess(d);
  d.takeOrder(Order::Weak);
  d.choose({"wb", "cg", "cs", "wt"});
  bool policy = d.takeCacheHints();
  Space written = std::exchange(d->space, d.address(d->space));
  d.sources(d->type, d->count, true);
  if (policy)
    d.source(B64);
  d->kind = classOf(written, d->space, true);
  unsigned bytes = bytesOf(d->type);
  d->run = bytes == 8   ? runStore<U>
           : bytes == 4 ? runStore<uint32_t>
           : bytes == 2 ? runStore<uint16_t>
                        : runStore<uint8_t>;
}

bool allows(Reduction operation, Type type, bool vector) {
  bool half = isFloat(type) && bytesOf(elementOf(type)) == 2;
  switch (operation) {
  case Reduction::Add:
    return half || type == F32 ||
           (!vector && (type == F64 || type == U32 || type == S32 || type == U64));
  case Reduction::Min:
  case Reduction::Max:
    return vector ? half : isInteger(type) && bytesOf(type) >= 4;
  case Reduction::Inc:
  case Reduction::Dec:
    return !vector && type == U32;
  default:
    return !vector &&
           (type == B32 || type == B64 || (type == B16 && operation == Reduction::CompareAndSwap));
  }
}

void decodeAtomic(Decoder &d) {
  if (d.name == "red" && d.take("async"))
    return decodeAsyncStore(d);
  takeAccess(d);
  d.takeOrder(Order::Relaxed);
  d.take("noftz");
  bool policy = d.takeCacheHints();
  Reduction operation = takeReduction(d);
  d.check(allows(operation, d->type, d->count > 1), "this operation does not take this type");
  if (d->count > 1 || elementOf(d->type) == BF16)
    d.require(90);
  if (d.name == "atom")
    d.results(d->type, d->count);
  else
    for (unsigned i = 0; i < d->count; ++i)
      d.addSink();
  d->space = d.address(d->space);
  d.sources(d->type, d->count);
  if (operation == Reduction::CompareAndSwap)
    d.source(d->type);
  else if (policy)
    d.source(B64);
  d->mode = uint32_t(operation);
  d->kind = Class::Atomic;
  d->flow = Flow::Poll;
  d->run = d->type == B16 && d->space == Space::Global ? runNarrowSwap : runAtomic;
}

void decodePrefetch(Decoder &d) {
  Space space = d.takeSpace();
  d.chooseOne({"L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"});
  d.address(space);
  d->kind = Class::Generic;
  d->run = doNothing;
}

void decodeCreatePolicy(Decoder &d) {
  d.expect("fractional");
  while (!d.takePrefixed("L2::evict_").empty())
    ;
  d.result(d.takeType({B64}));
  if (d.more())
    d.source(F32);
  setPerLane(d, [](I, U) { return 0; });
}

} // namespace

U reduce(Reduction operation, Type type, U old, U value, U swapped) {
  if (isPair(type))
    return reduce(operation, elementOf(type), old & 0xffff, value & 0xffff) |
           reduce(operation, elementOf(type), old >> 16, value >> 16) << 16;
  if (isFloat(type)) {
    double a = decodeFloat(old, type), b = decodeFloat(value, type);
    return encodeFloat(
        operation == Reduction::Add ? a + b : pickExtreme(a, b, operation == Reduction::Max), type);
  }
  old = extend(old, type);
  value = extend(value, type);
  bool less = isSigned(type) ? int64_t(old) < int64_t(value) : old < value;
  switch (operation) {
  case Reduction::Add:
    return old + value;
  case Reduction::Min:
    return less ? old : value;
  case Reduction::Max:
    return less ? value : old;
  case Reduction::And:
    return old & value;
  case Reduction::Or:
    return old | value;
  case Reduction::Xor:
    return old ^ value;
  case Reduction::Inc:
    return less ? old + 1 : 0;
  case Reduction::Dec:
    return old == 0 || old > value ? value : old - 1;
  case Reduction::Exchange:
    return value;
  default:
    return old == value ? swapped : old;
  }
}

void addAccessOpcodes(Opcodes &opcodes) {
  opcodes.insert({{"ld", decodeLoad},
                  {"ldu", decodeLoad},
                  {"st", decodeStore},
                  {"atom", decodeAtomic},
                  {"red", decodeAtomic},
                  {"prefetch", decodePrefetch},
                  {"prefetchu", decodePrefetch},
                  {"createpolicy", decodeCreatePolicy}});
}

} // namespace tegula::sim
