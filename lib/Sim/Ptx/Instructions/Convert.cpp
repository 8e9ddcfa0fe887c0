// cvt between numeric types, and cvta between address spaces.

#include "Lanewise.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

U clampInteger(__int128 value, Type type) {
  __int128 most = lowBits(bitsOf(type) - isSigned(type)), least = isSigned(type) ? -most - 1 : 0;
  return std::clamp(value, least, most);
}

double roundToIntegral(double value, Rounding rounding) {
  return rounding == Rounding::Zero   ? std::trunc(value)
         : rounding == Rounding::Down ? std::floor(value)
         : rounding == Rounding::Up   ? std::ceil(value)
                                      : std::nearbyint(value);
}

double readFloat(I in, U bits) {
  Type type = elementOf(in.sourceType);
  return decodeFloat(in.flush && type == F32 ? flushSubnormal(bits, F32) : bits, type);
}

U writeFloat(I in, double value) {
  Type type = elementOf(in.type);
  if (in.saturate)
    value = value > 0 ? std::min(value, 1.0) : 0;
  if (in.relu && value <= 0)
    value = 0;
  U bits = encodeFloat(value, type, in.rounding, in.finite);
  return in.flush && type == F32 ? flushSubnormal(bits, F32) : bits;
}

U integerToInteger(I in, U a) {
  a = extend(a, in.sourceType);
  if (in.saturate)
    return clampInteger(isSigned(in.sourceType) ? __int128(int64_t(a)) : __int128(a), in.type);
  return extend(a, in.type);
}

U integerToFloat(I in, U a) {
  a = extend(a, in.sourceType);
  bool negative = isSigned(in.sourceType) && int64_t(a) < 0;
  if (in.type == F64)
    return writeFloat(in, negative ? double(int64_t(a)) : double(a));
  U magnitude = negative ? -a : a;
  // Bits that a double would round away only matter for being there.
  if (magnitude >> 53)
    magnitude = (magnitude & ~lowBits(11)) | U((magnitude & lowBits(11)) != 0) << 11;
  return writeFloat(in, negative ? -double(magnitude) : double(magnitude));
}

U floatToInteger(I in, U a) {
  double value = readFloat(in, a);
  if (value != value)
    return in.sourceType == F64 || bytesOf(in.type) == 8
               ? extend(1ull << (bitsOf(in.type) - 1), in.type)
               : 0;
  value = std::clamp(roundToIntegral(value, in.rounding), -0x1p65, 0x1p65);
  return clampInteger(std::abs(value) < 0x1p62 ? int64_t(value) : __int128(value), in.type);
}

U floatToFloat(I in, U a) {
  double value = readFloat(in, a);
  return writeFloat(in, in.mode ? roundToIntegral(value, in.rounding) : value);
}

void decodeIntegerToInteger(Decoder &d) {
  Type to = d->type, from = d->sourceType;
  d->kind = Class::Integer;
  auto same = [](auto a) { return a; };
  unsigned resultBytes = d->operands[0].bytes, sourceBytes = d->operands[1].bytes;
  if (!d->saturate && bytesOf(to) == 8 && bytesOf(from) == 4 && sourceBytes == 4)
    d->run = from == S32 ? vectorised<U, int32_t>(same) : vectorised<U, uint32_t>(same);
  else if (!d->saturate && bytesOf(to) == 4 && bytesOf(from) == 8 && resultBytes == 4)
    d->run = vectorised<uint32_t, U>(same);
  else
    setPerLane(d, [](I in, U a) { return integerToInteger(in, a); });
}

void decodeFloatToFloat(Decoder &d, bool rounded) {
  Type to = elementOf(d->type), from = elementOf(d->sourceType);
  if (to >= E2M1 || from >= E2M1 || (bytesOf(to) == 1 && from == BF16) ||
      (bytesOf(from) == 1 && to == BF16))
    d.requireFamily({100, 120});
  else if (bytesOf(to) == 1 || bytesOf(from) == 1)
    d.require(89);
  else if ((to == BF16 && from != F32) || (from == BF16 && to != F32))
    d.require(90);
  d.check(rounded || (bytesOf(to) >= bytesOf(from) && to != TF32),
          "a rounding modifier is missing");
  d.check(bytesOf(to) > 1 || ((d->finite || to == UE8M0) && isPair(d->type)),
          "fp8 and narrower types need a pair and .satfinite");
  d.check(to != UE8M0 || d->rounding == Rounding::Zero || d->rounding == Rounding::Up,
          "ue8m0 needs .rz or .rp");
  d.check(d->type != F32x2 && d->sourceType != F32x2, "these types cannot be converted");
  if (isPair(d->sourceType)) {
    d.check(isPair(d->type), "a pair converts only to a pair");
    return setPerLane(d, [](I in, U a) {
      return floatToFloat(in, a) | floatToFloat(in, a >> bitsOf(in.sourceType) / 2)
                                       << bitsOf(in.type) / 2;
    });
  }
  if (isPair(d->type)) {
    d.check(from == F32, "a pair is made from two f32");
    d.source(F32);
    return setPerLane(d, [](I in, U high, U low) {
      return floatToFloat(in, low) | floatToFloat(in, high) << bitsOf(in.type) / 2;
    });
  }
  bool plain = !d->mode && !d->saturate && !d->relu && !d->finite && d->operands[0].bytes == 4 &&
               d->operands[1].bytes != 8;
  if (plain && to == F32 && from == F16)
    d->run = vectorised<float, uint32_t>(
        [](uint32_t a) { return (a & 0x7fff) > 0x7c00 ? asFloat(0x7fffffff) : halfToFloat(a); });
  else if (plain && to == F32 && from == BF16 && !d->flush)
    d->run = vectorised<uint32_t, uint32_t>([](uint32_t a) { return a << 16; });
  else
    setPerLane(d, [](I in, U a) { return floatToFloat(in, a); });
}

/// Two integers, saturated, go below what the third operand holds.
void decodePack(Decoder &d) {
  d.expect("sat");
  d->type = d.takeType({U8, S8, U16, S16});
  d.uniform(d.takeType({S32}), 2);
  if (bytesOf(d->type) == 1)
    d.source(d.takeType({B32}));
  setPerLane(d, [](I in, U a, U b, U c) {
    unsigned bits = bitsOf(in.type);
    auto narrow = [&](U value) { return clampInteger(int32_t(value), in.type) & lowBits(bits); };
    return (c << bits | narrow(a)) << bits | narrow(b);
  });
}

void decodeConvert(Decoder &d) {
  d->kind = Class::Convert;
  if (d.take("pack"))
    return decodePack(d);
  Type to = d->type = d.takeType(), from = d->sourceType = d.takeType();
  d.check((isInteger(to) || isFloat(to)) && (isInteger(from) || isFloat(from)) && from != TF32,
          "these types cannot be converted");
  d->saturate = d.take("sat");
  d.addResult(d.next(), to, true);
  d.addSource(d.next(), from, true);
  if (isInteger(to) && isInteger(from))
    return decodeIntegerToInteger(d);
  d->flush = d.take("ftz");
  int integral = isFloat(from) ? d.choose({"rni", "rzi", "rmi", "rpi"}) : -1;
  bool rounded = integral >= 0 || d.takeRounding();
  if (integral >= 0)
    d->rounding = Rounding(integral);
  d->mode = integral >= 0;
  if (isFloat(to) && isFloat(from)) {
    if (to == TF32 && d.take("rna")) {
      d->rounding = Rounding::NearestAway;
      rounded = true;
    } else if (to == TF32) {
      d.require(90);
    }
    d->relu = d.take("relu");
    d->finite = d.take("satfinite");
    return decodeFloatToFloat(d, rounded);
  }
  Type real = isFloat(to) ? to : from;
  d.check(real == F16 || real == BF16 || real == F32 || real == F64,
          "these types cannot be converted");
  if (real == BF16)
    d.require(90);
  d.check(isInteger(to) ? integral >= 0 : rounded, "a rounding modifier is missing");
  if (isInteger(to))
    return setPerLane(d, [](I in, U a) { return floatToInteger(in, a); });
  setPerLane(d, [](I in, U a) { return integerToFloat(in, a); });
  if (to == F64)
    useHostRounding(d);
}

void decodeConvertAddress(Decoder &d) {
  d->kind = Class::Move;
  bool fromGeneric = d.take("to");
  Space space = d.takeSpace();
  d.check(space != Space::Generic, "a state space is missing");
  d.result(d.takeType({U64}));
  if (d.peek().kind == Argument::Symbol)
    space = d.peek().variable.space;
  U offset = d.addBase(d.next(), U64);
  d.addConstant(offset + (fromGeneric ? -windowOf(space) : windowOf(space)), U64);
  d->run = vectorised<U, U, U>([](U address, U window) { return address + window; });
}

void decodeIsSpace(Decoder &d) {
  d->space = d.takeSpace();
  d.check(d->space != Space::Generic && d->space != Space::Const, "the simulator lacks this space");
  d.result(Pred);
  d.source(U64);
  d->operands.push_back({kRank, Bank::Special});
  setPerLane(d, [](I in, U address, U rank) {
    return address >> 48 == windowOf(in.space) >> 48 &&
           (in.space != Space::Shared || in.reachesPeers || rankOf(address) == rank);
  });
}

} // namespace

void addConvertOpcodes(Opcodes &opcodes) {
  opcodes.insert(
      {{"cvt", decodeConvert}, {"cvta", decodeConvertAddress}, {"isspacep", decodeIsSpace}});
}

} // namespace tegula::sim
