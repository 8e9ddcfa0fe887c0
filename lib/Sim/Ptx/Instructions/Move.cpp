// Moves, selections and comparisons.

#include "Lanewise.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

void runUnpack(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    U whole = warp.get(in.operands[in.count], lane);
    for (unsigned i = 0; i < in.count; ++i)
      warp.set(in.operands[i], lane, whole >> i * in.mode & lowBits(in.mode));
  }
}

/// Time only ever goes forward; it measures nothing.
void runClock(Warp &warp, I in, Mask mask) {
  warp.grid->time += 1000;
  for (unsigned lane : Lanes{mask})
    warp.set(in.operands[0], lane, warp.grid->time >> in.mode);
}

/// Sets `count` and `mode` to the number and the width of the parts in a list, and gives their
/// type.
Type splitType(Decoder &d, const Argument &list) {
  d->count = list.items.size();
  d.check((d->count == 2 || d->count == 4) && bytesOf(d->type) >= d->count,
          "this list does not fit the type");
  d->mode = bitsOf(d->type) / d->count;
  return bitsType(d->mode / 8);
}

void decodeMove(Decoder &d) {
  auto isList = [](const Argument &a) { return a.kind == Argument::List && a.items.size() != 1; };
  d->kind = Class::Move;
  d->copies = true;
  Type type = d->type = d.takeType();
  if (isList(d.peek())) {
    Type part = splitType(d, d.peek());
    d.results(part, d->count);
    d.source(type);
    d->run = runUnpack;
    return;
  }
  d.result(type);
  const Argument &source = d.peek();
  if (isList(source)) {
    Type part = splitType(d, source);
    d.sources(part, d->count);
    if (d->count == 2 && part == B16)
      d->run = vectorised<uint32_t, uint32_t, uint32_t>(
          [](uint32_t low, uint32_t high) { return (low & 0xffff) | high << 16; });
    else if (part == B32)
      d->run = vectorised<U, uint32_t, uint32_t>([](U low, U high) { return low | high << 32; });
    else
      setPerLane(d, [](I in, U a, U b, U c, U e) {
        U bits = lowBits(in.mode);
        return (a & bits) | ((b & bits) | ((c & bits) | e << in.mode) << in.mode) << in.mode;
      });
  } else if (source.kind == Argument::Name &&
             (source.name.starts_with("%clock") || source.name.starts_with("%globaltimer"))) {
    d->mode = d.next().name.ends_with("_hi") ? 32 : 0;
    d->run = runClock;
  } else if (source.kind == Argument::Symbol) {
    d.addConstant(d.addBase(d.next(), type), type);
    setPerLane(d, [](I, U a, U b) { return a + b; });
  } else {
    d.source(type);
    auto same = [](auto a) { return a; };
    d->run = bytesOf(type) == 8 ? vectorised<U, U>(same) : vectorised<uint32_t, uint32_t>(same);
    if (d->operands[1].negated)
      setPerLane(d, [](I, U a) { return a; });
  }
}

void decodeSelect(Decoder &d) {
  Type type = d.takeType({B16, B32, B64, U16, U32, U64, S16, S32, S64, F32, F64});
  d.uniform(type, 2);
  d.source(Pred);
  if (d->operands[3].negated)
    std::swap(d->operands[1], d->operands[2]);
  auto select = [](auto a, auto b, uint32_t p) { return b ^ ((a ^ b) & -decltype(a)(p & 1)); };
  d->run = bytesOf(type) == 8 ? vectorised<U, U, U, uint32_t>(select)
                              : vectorised<uint32_t, uint32_t, uint32_t, uint32_t>(select);
}

void decodeSelectBySign(Decoder &d) {
  d.uniform(d.takeType({B16, B32, B64, U16, U32, U64, S16, S32, S64, F32, F64}), 2);
  d.source(d->sourceType = d.takeType({S32, F32}));
  d->flush = d.take("ftz");
  setPerLane(d, [](I in, U a, U b, U c) {
    if (in.sourceType == S32)
      return int32_t(c) >= 0 ? a : b;
    return asFloat(in.flush ? flushSubnormal(c, F32) : c) >= 0 ? a : b;
  });
}

/// A comparison is the set of outcomes for which it holds.
enum Outcome : uint32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <typename T> uint32_t outcomeOf(T a, T b) {
  uint32_t outcome = (a < b ? kLess : 0) | (a == b ? kEqual : 0) | (a > b ? kGreater : 0);
  return outcome ? outcome : kUnordered;
}

bool compare(I in, U a, U b) {
  Type type = elementOf(in.sourceType);
  if (isFloat(type)) {
    auto read = [&](U x) { return decodeFloat(in.flush ? flushSubnormal(x, type) : x, type); };
    return in.mode & outcomeOf(read(a), read(b));
  }
  a = extend(a, type);
  b = extend(b, type);
  return in.mode & (isSigned(type) ? outcomeOf<int64_t>(a, b) : outcomeOf(a, b));
}

bool combine(I in, bool a, bool b) {
  return in.count == 0 ? a && b : in.count == 1 ? a || b : a != b;
}

template <typename T> void runPlainCompare(Warp &warp, I in, Mask mask) {
  const T *a = warp.row<T>(in.operands[2]), *b = warp.row<T>(in.operands[3]);
  uint32_t values[kLanes], wanted = in.mode;
  for (unsigned lane = 0; lane < kLanes; ++lane)
    values[lane] = (outcomeOf(a[lane], b[lane]) & wanted) != 0;
  warp.setLanes(in.operands[0], values, mask);
}

void runCompare(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    U a = warp.get(in.operands[2], lane), b = warp.get(in.operands[3], lane);
    bool first = compare(in, a, b), other = warp.get(in.operands[4], lane) & 1;
    bool second = isPair(in.sourceType) ? compare(in, a >> 16, b >> 16) : !first;
    warp.set(in.operands[0], lane, combine(in, first, other));
    warp.set(in.operands[1], lane, combine(in, second, other));
  }
}

/// Decodes what setp and set share, and says if another predicate is combined with the result.
bool decodeComparison(Decoder &d) {
  constexpr uint32_t kOutcomes[] = {2, 5, 1, 3, 4, 6, 1, 3, 4, 6, 10, 13, 9, 11, 12, 14, 7, 8};
  unsigned index = d.chooseOne({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "equ",
                                "neu", "ltu", "leu", "gtu", "geu", "num", "nan"});
  Type type = d->sourceType =
      d.takeType({B16, B32, B64, U16, U32, U64, S16, S32, S64, F16, F16x2, BF16, BF16x2, F32, F64});
  d.check(index < 2 || (index < 6    ? !isBits(type)
                        : index < 10 ? isInteger(type) && !isSigned(type)
                                     : isFloat(type)),
          "this comparison does not fit the type");
  if (elementOf(type) == BF16)
    d.require(90);
  d->kind = isFloat(type) ? Class::Float : Class::Integer;
  d->mode = kOutcomes[index];
  d->flush = d.take("ftz");
  int logic = d.choose({"and", "or", "xor"});
  d->count = std::max(logic, 0);
  d.source(type);
  d.source(type);
  if (logic >= 0)
    d.source(Pred);
  else
    d.addConstant(1, Pred);
  return logic >= 0;
}

void decodeSetPredicate(Decoder &d) {
  d.resultAndPredicate(Pred);
  bool plain = !decodeComparison(d) && !d->flush && d->operands[1].bank == Bank::Special;
  Type type = d->sourceType;
  d->run = !plain                       ? runCompare
           : type == F32                ? runPlainCompare<float>
           : type == S32                ? runPlainCompare<int32_t>
           : type == U32 || type == B32 ? runPlainCompare<uint32_t>
           : type == S64                ? runPlainCompare<int64_t>
           : type == U64 || type == B64 ? runPlainCompare<U>
                                        : runCompare;
}

void decodeSet(Decoder &d) {
  d.result(d->type = d.takeType({U16, S16, U32, S32, F16, F16x2, BF16, BF16x2, F32}));
  decodeComparison(d);
  setPerLane(d, [](I in, U a, U b, U other) {
    U truth = isFloat(in.type) ? encodeFloat(1, elementOf(in.type)) : ~0ull;
    U low = combine(in, compare(in, a, b), other & 1) ? truth : 0;
    if (!isPair(in.sourceType))
      return low;
    return (low & 0xffff) |
           (combine(in, compare(in, a >> 16, b >> 16), other & 1) ? truth << 16 : 0);
  });
}

} // namespace

void addMoveOpcodes(Opcodes &opcodes) {
  opcodes.insert({{"mov", decodeMove},
                  {"selp", decodeSelect},
                  {"slct", decodeSelectBySign},
                  {"setp", decodeSetPredicate},
                  {"set", decodeSet}});
}

} // namespace tegula::sim
