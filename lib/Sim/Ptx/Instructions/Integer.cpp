// Integer arithmetic, logic and bit fields. The bits above a 16-bit value in its row mean nothing.

#include "Lanewise.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

Type takeInteger(Decoder &d) { return d->type = d.takeType({U16, U32, U64, S16, S32, S64}); }

/// For operations whose low bits depend on neither the sign nor higher bits.
template <typename Op> Handler bySize(Type type, Op op) {
  return bytesOf(type) == 8 ? vectorised<U, U, U>(op)
                            : vectorised<uint32_t, uint32_t, uint32_t>(op);
}

__int128 valueOf(U bits, Type type) {
  return isSigned(type) ? __int128(int64_t(extend(bits, type))) : __int128(extend(bits, type));
}

U highProduct(Type type, U a, U b) {
  return (unsigned __int128)(valueOf(a, type)) * valueOf(b, type) >> bitsOf(type);
}

U clampToInt32(int64_t value) { return std::clamp<int64_t>(value, INT32_MIN, INT32_MAX); }

enum CarryMode : uint32_t { kCarryIn = 1, kCarryOut = 2, kSubtract = 4, kLow = 8, kHigh = 16 };

void runWithCarry(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    U a = warp.get(in.operands[1], lane), b = warp.get(in.operands[2], lane);
    if (in.mode & (kLow | kHigh)) {
      a = in.mode & kLow ? a * b : highProduct(in.type, a, b);
      b = warp.get(in.operands[3], lane);
    }
    U bits = lowBits(bitsOf(in.type));
    __int128 other = __int128(b & bits) + (in.mode & kCarryIn ? warp.carry >> lane & 1 : 0);
    __int128 total = in.mode & kSubtract ? (a & bits) - other : (a & bits) + other;
    warp.set(in.operands[0], lane, total);
    if (in.mode & kCarryOut)
      warp.carry = (warp.carry & ~(1u << lane)) | Mask(total >> bitsOf(in.type) & 1) << lane;
  }
}

bool decodeCarry(Decoder &d, uint32_t mode) {
  mode |= (d.name.size() == 4 ? kCarryIn : 0) | (d.take("cc") ? kCarryOut : 0);
  if (!(mode & (kCarryIn | kCarryOut)))
    return false;
  d->mode = mode;
  d->run = runWithCarry;
  return true;
}

/// add, min and max on two 16-bit integers at once.
bool decodePacked(Decoder &d) {
  int sign = d.name.starts_with("sub") || d.name == "addc" ? -1 : d.choose({"u16x2", "s16x2"});
  if (sign < 0)
    return false;
  d.require(90);
  d.uniform(B32, 2);
  d->type = sign ? S16 : U16;
  d->mode = d.name == "add" ? 0 : d.name == "min" ? 1 : 2;
  d->relu = sign && d->mode && d.take("relu");
  setPerLane(d, [](I in, U a, U b) {
    auto half = [&](U first, U second) -> U {
      int64_t x = extend(first, in.type), y = extend(second, in.type);
      int64_t value = in.mode == 0 ? x + y : in.mode == 1 ? std::min(x, y) : std::max(x, y);
      return in.relu && value < 0 ? 0 : value & 0xffff;
    };
    return half(a, b) | half(a >> 16, b >> 16) << 16;
  });
  return true;
}

void decodeAdd(Decoder &d) {
  if (decodePacked(d))
    return;
  if (isFloat(d.peekType()))
    return decodeFloatArithmetic(d);
  Type type = takeInteger(d);
  bool subtract = d.name.starts_with("sub");
  d.uniform(type, 2);
  if (decodeCarry(d, subtract ? kSubtract : 0))
    return;
  d->mode = subtract;
  if (type == S32 && d.take("sat"))
    setPerLane(d, [](I in, U a, U b) {
      return clampToInt32(int64_t(int32_t(a)) + (in.mode ? -1ll : 1ll) * int32_t(b));
    });
  else
    d->run = subtract ? bySize(type, [](auto a, auto b) { return a - b; })
                      : bySize(type, [](auto a, auto b) { return a + b; });
}

void decodeMultiply(Decoder &d) {
  if (isFloat(d.peekType()))
    return decodeFloatArithmetic(d);
  enum { Low, High, Wide };
  unsigned part = d.chooseOne({"lo", "hi", "wide"});
  Type type = takeInteger(d), result = part == Wide ? bitsType(2 * bytesOf(type)) : type;
  d.check(part != Wide || bytesOf(type) < 8, ".wide needs a 16- or 32-bit type");
  d.result(result);
  d.source(type);
  d.source(type);
  if (d.name == "mul")
    d.addConstant(0, result);
  else
    d.source(result);
  if (d.name != "mul" && part != Wide && decodeCarry(d, part == Low ? kLow : kHigh))
    return;
  auto fused = [](auto a, auto b, auto c) { return decltype(c)(a) * decltype(c)(b) + c; };
  if (part == High)
    setPerLane(d, [](I in, U a, U b, U c) { return highProduct(in.type, a, b) + c; });
  else if (part == Low)
    d->run = bytesOf(type) == 8 ? vectorised<U, U, U, U>(fused)
                                : vectorised<uint32_t, uint32_t, uint32_t, uint32_t>(fused);
  else if (bytesOf(type) == 4)
    d->run = type == S32 ? vectorised<U, int32_t, int32_t, U>(fused)
                         : vectorised<U, uint32_t, uint32_t, U>(fused);
  else
    setPerLane(d, [](I in, U a, U b, U c) { return extend(a, in.type) * extend(b, in.type) + c; });
}

void decodeMultiply24(Decoder &d) {
  d->mode = 16 * d.chooseOne({"lo", "hi"});
  d.uniform(d->type = d.takeType({U32, S32}), d.name == "mul24" ? 2 : 3);
  setPerLane(d, [](I in, U a, U b, U c) {
    auto low = [&](U x) { return int64_t(extend(x << 8, in.type)) >> 8; };
    return (low(a) * low(b) >> in.mode) + c;
  });
}

void decodeDivide(Decoder &d) {
  if (isFloat(d.peekType()))
    return decodeFloatArithmetic(d);
  d.uniform(takeInteger(d), 2);
  d->mode = d.name == "rem";
  setPerLane(d, [](I in, U a, U b) -> U {
    a = extend(a, in.type);
    b = extend(b, in.type);
    // The manual leaves division by zero unspecified, but it does not trap.
    if (!b)
      return ~0ull;
    if (!isSigned(in.type))
      return in.mode ? a % b : a / b;
    if (b == ~0ull)
      return in.mode ? 0 : -a;
    return in.mode ? int64_t(a) % int64_t(b) : int64_t(a) / int64_t(b);
  });
}

void decodeSign(Decoder &d) {
  if (isFloat(d.peekType()))
    return decodeFloatArithmetic(d);
  d.uniform(d->type = d.takeType({S16, S32, S64}), 1);
  d->mode = d.name == "neg";
  setPerLane(d, [](I in, U a) { return in.mode || valueOf(a, in.type) < 0 ? -a : a; });
}

void decodeExtreme(Decoder &d) {
  if (decodePacked(d))
    return;
  if (isFloat(d.peekType()))
    return decodeFloatArithmetic(d);
  d.uniform(takeInteger(d), 2);
  d->mode = d.name == "max";
  d->relu = d->type == S32 && d.take("relu");
  setPerLane(d, [](I in, U a, U b) {
    U picked = (valueOf(a, in.type) < valueOf(b, in.type)) == bool(in.mode) ? b : a;
    return in.relu && int32_t(picked) < 0 ? 0 : picked;
  });
}

void decodeLogic(Decoder &d) {
  Type type = d->type = d.takeType({Pred, B16, B32, B64});
  d.uniform(type, d.name == "not" ? 1 : 2);
  if (d.name == "not")
    d.addConstant(type == Pred ? 1 : ~0ull, type);
  d->mode = d.name == "and" ? 0 : d.name == "or" ? 1 : 2;
  if (d->operands[1].negated || d->operands[2].negated)
    setPerLane(d, [](I in, U a, U b) {
      return in.mode == 0 ? a & b : in.mode == 1 ? a | b : a ^ b;
    });
  else
    d->run = d->mode == 0   ? bySize(type, [](auto a, auto b) { return a & b; })
             : d->mode == 1 ? bySize(type, [](auto a, auto b) { return a | b; })
                            : bySize(type, [](auto a, auto b) { return a ^ b; });
}

void decodeLookUp(Decoder &d) {
  d.uniform(d.takeType({B32}), 3);
  d->mode = d.immediate();
  setPerLane(d, [](I in, U a, U b, U c) {
    U result = 0;
    for (unsigned row : Lanes{in.mode & 0xff})
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
  });
}

/// Shifts by more than the width act as shifts by the width.
template <typename T> T shifted(T value, uint32_t amount, bool left) {
  constexpr uint32_t kBits = 8 * sizeof(T);
  if (amount >= kBits)
    return std::is_signed_v<T> && !left ? value >> (kBits - 1) : 0;
  return left ? value << amount : value >> amount;
}

template <typename T, bool Left> void runConstantShift(Warp &warp, I in, Mask mask) {
  const T *source = warp.row<T>(in.operands[1]);
  T values[kLanes];
  unsigned amount = in.mode;
  for (unsigned lane = 0; lane < kLanes; ++lane)
    values[lane] = Left ? source[lane] << amount : source[lane] >> amount;
  warp.setLanes(in.operands[0], values, mask);
}

template <typename T, bool Left> Handler shiftHandler(bool constant) {
  return constant ? runConstantShift<T, Left>
                  : vectorised<T, T, uint32_t>([](T a, uint32_t b) { return shifted(a, b, Left); });
}

void decodeShift(Decoder &d) {
  bool left = d.name == "shl";
  Type type = d->type = left ? d.takeType({B16, B32, B64})
                             : d.takeType({B16, B32, B64, U16, U32, U64, S16, S32, S64});
  d.uniform(type, 1);
  bool constant = d.peek().kind == Argument::Number && d.peek().literal.bits < bitsOf(type);
  d->mode = d.peek().literal.bits;
  d.source(U32);
  if (left)
    d->run = type == B64 ? shiftHandler<U, true>(constant) : shiftHandler<uint32_t, true>(constant);
  else if (bytesOf(type) == 8)
    d->run =
        type == S64 ? shiftHandler<int64_t, false>(constant) : shiftHandler<U, false>(constant);
  else if (bytesOf(type) == 4)
    d->run = type == S32 ? shiftHandler<int32_t, false>(constant)
                         : shiftHandler<uint32_t, false>(constant);
  else
    setPerLane(d, [](I in, U a, U b) { return shifted<int64_t>(extend(a, in.type), b, false); });
}

void decodeFunnelShift(Decoder &d) {
  d->mode = d.chooseOne({"r", "l"});
  d->saturate = d.chooseOne({"wrap", "clamp"});
  d.uniform(d.takeType({B32}), 3);
  setPerLane(d, [](I in, U a, U b, U c) {
    unsigned amount = in.saturate ? std::min<U>(c, 32) : c & 31;
    return in.mode ? (b << 32 | a) << amount >> 32 : (b << 32 | a) >> amount;
  });
}

void decodeBitCount(Decoder &d) {
  d->type = d.name == "bfind" ? d.takeType({U32, U64, S32, S64}) : d.takeType({B32, B64});
  d.result(U32);
  d.source(d->type);
  if (d.name == "popc")
    return setPerLane(d, [](I, U a) { return std::popcount(a); });
  if (d.name == "clz")
    return setPerLane(d, [](I in, U a) { return bitsOf(in.type) - std::bit_width(a); });
  d->mode = d.take("shiftamt");
  setPerLane(d, [](I in, U a) -> U {
    U width = std::bit_width(valueOf(a, in.type) < 0 ? ~extend(a, in.type) : a);
    return width && in.mode ? bitsOf(in.type) - width : width - 1;
  });
}

void decodeReverse(Decoder &d) {
  d.uniform(d->type = d.takeType({B32, B64}), 1);
  setPerLane(d, [](I in, U a) {
    U result = 0;
    for (unsigned bit = bitsOf(in.type); bit--; a >>= 1)
      result = result << 1 | (a & 1);
    return result;
  });
}

void decodeExtract(Decoder &d) {
  d.uniform(d->type = d.takeType({U32, U64, S32, S64}), 1);
  d.source(U32);
  d.source(U32);
  setPerLane(d, [](I in, U a, U start, U length) -> U {
    start &= 0xff;
    length &= 0xff;
    if (!isSigned(in.type))
      return shifted(a, start, false) & lowBits(length);
    unsigned spare = 64 - std::min<U>(length, 64);
    return length ? shifted<int64_t>(extend(a, in.type), start, false) << spare >> spare : 0;
  });
}

void decodeInsert(Decoder &d) {
  d.uniform(d.takeType({B32, B64}), 2);
  d.source(U32);
  d.source(U32);
  setPerLane(d, [](I, U field, U base, U start, U length) {
    U bits = shifted(lowBits(length & 0xff), start & 0xff, true);
    return (base & ~bits) | (shifted(field, start & 0xff, true) & bits);
  });
}

void decodeBitMask(Decoder &d) {
  d->saturate = d.chooseOne({"wrap", "clamp"});
  d.uniform(d.takeType({B32}), 2);
  setPerLane(d, [](I in, U start, U length) {
    return in.saturate ? shifted(lowBits(length), start, true)
                       : lowBits(length & 31) << (start & 31);
  });
}

void decodeExtend(Decoder &d) {
  d->saturate = d.chooseOne({"wrap", "clamp"});
  d.uniform(d->type = d.takeType({U32, S32}), 2);
  setPerLane(d, [](I in, U a, U width) -> U {
    width = in.saturate ? std::min<U>(width, 32) : width & 31;
    return width ? int64_t(extend(a << (32 - width), in.type)) >> (32 - width) : 0;
  });
}

void decodePermute(Decoder &d) {
  d->mode = 1 + d.choose({"f4e", "b4e", "rc8", "ecl", "ecr", "rc16"});
  d.uniform(d.takeType({B32}), 3);
  setPerLane(d, [](I in, U a, U b, U selectors) {
    constexpr uint16_t kModes[][4] = {
        {0x3210, 0x4321, 0x5432, 0x6543}, {0x5670, 0x6701, 0x7012, 0x0123},
        {0x0000, 0x1111, 0x2222, 0x3333}, {0x3210, 0x3211, 0x3222, 0x3333},
        {0x0000, 0x1110, 0x2210, 0x3210}, {0x1010, 0x3232, 0x1010, 0x3232}};
    if (in.mode)
      selectors = kModes[in.mode - 1][selectors & 3];
    U result = 0;
    for (unsigned i = 0; i < 4; ++i, selectors >>= 4) {
      uint8_t byte = (b << 32 | a) >> 8 * (selectors & 7);
      result |= U(selectors & 8 ? uint8_t(int8_t(byte) >> 7) : byte) << 8 * i;
    }
    return result;
  });
}

void decodeDotProduct(Decoder &d) {
  bool bytes = d.name == "dp4a";
  d->mode = bytes ? 0 : 16 * d.chooseOne({"lo", "hi"});
  bool signedFirst = d.takeType({U32, S32}) == S32;
  d->sourceType = bytes ? (signedFirst ? S8 : U8) : (signedFirst ? S16 : U16);
  d->otherType = d.takeType({U32, S32}) == S32 ? S8 : U8;
  d.uniform(B32, 3);
  setPerLane(d, [](I in, U a, U b, U sum) {
    b >>= in.mode;
    for (unsigned at = 0; at < 32; at += bitsOf(in.sourceType), b >>= 8)
      sum += extend(a >> at, in.sourceType) * extend(b, in.otherType);
    return sum;
  });
}

void decodeAbsoluteDifference(Decoder &d) {
  d.uniform(takeInteger(d), 3);
  setPerLane(d, [](I in, U a, U b, U c) {
    return c + (valueOf(a, in.type) < valueOf(b, in.type) ? b - a : a - b);
  });
}

void decodeLogicalNot(Decoder &d) {
  d.uniform(d->type = d.takeType({B16, B32, B64}), 1);
  setPerLane(d, [](I in, U a) { return !extend(a, in.type); });
}

} // namespace

void addIntegerOpcodes(Opcodes &opcodes) {
  opcodes.insert(
      {{"add", decodeAdd},         {"addc", decodeAdd},         {"sub", decodeAdd},
       {"subc", decodeAdd},        {"mul", decodeMultiply},     {"mad", decodeMultiply},
       {"madc", decodeMultiply},   {"mul24", decodeMultiply24}, {"mad24", decodeMultiply24},
       {"div", decodeDivide},      {"rem", decodeDivide},       {"abs", decodeSign},
       {"neg", decodeSign},        {"min", decodeExtreme},      {"max", decodeExtreme},
       {"and", decodeLogic},       {"or", decodeLogic},         {"xor", decodeLogic},
       {"not", decodeLogic},       {"cnot", decodeLogicalNot},  {"lop3", decodeLookUp},
       {"shl", decodeShift},       {"shr", decodeShift},        {"shf", decodeFunnelShift},
       {"popc", decodeBitCount},   {"clz", decodeBitCount},     {"bfind", decodeBitCount},
       {"brev", decodeReverse},    {"bfe", decodeExtract},      {"bfi", decodeInsert},
       {"bmsk", decodeBitMask},    {"szext", decodeExtend},     {"prmt", decodePermute},
       {"dp4a", decodeDotProduct}, {"dp2a", decodeDotProduct},  {"sad", decodeAbsoluteDifference}});
}

} // namespace tegula::sim
