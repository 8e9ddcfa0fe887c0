// Floating-point arithmetic. fp32 and fp64 use the host's, which is IEEE's; 16-bit types are
// computed in double and rounded once.

#include "Approximations.h"
#include "Lanewise.h"
#include "Reduction.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

// clang-format off
enum Operation : uint32_t {
  Add, Subtract, Multiply, Fma, Divide, Reciprocal, SquareRoot, Minimum, Maximum, FullDivide,
  FastDivide, ReciprocalRoot, Sine, Cosine, Log2, Exp2, Tanh, CoarseReciprocal, CoarseRoot
};
// clang-format on
enum Extra : uint32_t {
  kKeepNan = 1,
  kXorSign = 2,
  kApproximate = 4,
  kNegateProduct = 8,
  kNegateAddend = 16
};

float canonical(float value) { return value != value ? asFloat(0x7fffffff) : value; }

template <typename T>
[[gnu::always_inline]] inline T compute(I in, Operation operation, T a, T b, T c) {
  switch (operation) {
  case Add:
    return a + b;
  case Subtract:
    return a - b;
  case Multiply:
    return a * b;
  case Fma:
    a = in.count & kNegateProduct ? -a : a;
    c = in.count & kNegateAddend ? -c : c;
    return bytesOf(elementOf(in.type)) == 2 ? stickySum(double(a) * b, c) : std::fma(a, b, c);
  case Divide:
    return a / b;
  case Reciprocal:
    return in.count & kApproximate ? approximate::reciprocal(a) : 1 / a;
  case SquareRoot:
    return in.count & kApproximate ? approximate::squareRoot(a) : std::sqrt(a);
  case Minimum:
  case Maximum:
    if (in.count & kKeepNan && (a != a || b != b))
      return NAN;
    if (in.count & kXorSign)
      return std::copysign(pickExtreme(std::abs(a), std::abs(b), operation == Maximum),
                           std::signbit(a) != std::signbit(b) ? -1 : 1);
    return pickExtreme(a, b, operation == Maximum);
  case FastDivide:
    if (std::abs(b) > 0x1p126)
      return a * std::copysign(T(0), b);
    [[fallthrough]];
  case FullDivide:
    return approximate::divide(a, b);
  case ReciprocalRoot:
    return in.count & kApproximate ? approximate::reciprocalRoot(a) : 1 / std::sqrt(a);
  case Sine:
    return approximate::sine(a);
  case Cosine:
    return approximate::cosine(a);
  case Log2:
    return approximate::log2(a);
  case Exp2:
    return approximate::exp2(a);
  case Tanh:
    return approximate::tanh(a);
  case CoarseReciprocal:
  case CoarseRoot:
    // These read and write only the high word.
    auto high = [](double x) { return asDouble(std::bit_cast<U>(x) >> 32 << 32); };
    return a != a ? a : high(1 / (operation == CoarseRoot ? std::sqrt(high(a)) : high(a)));
  }
  return NAN;
}

template <typename T> T clamped(I in, T value) {
  if (in.saturate)
    return value > 0 ? std::min<T>(value, 1) : 0;
  return in.relu && value <= 0 ? 0 : value;
}

[[gnu::always_inline]] inline U computeSingle(I in, Operation operation, U a, U b, U c) {
  auto flushed = [&](U bits) { return in.flush ? flushSubnormal(bits, F32) : bits; };
  float value =
      compute(in, operation, asFloat(flushed(a)), asFloat(flushed(b)), asFloat(flushed(c)));
  return flushed(std::bit_cast<uint32_t>(canonical(clamped(in, value))));
}

U computeElement(I in, Type type, U a, U b, U c) {
  if (type == F32)
    return computeSingle(in, Operation(in.mode), a, b, c);
  auto flushed = [&](U bits) { return in.flush ? flushSubnormal(bits, type) : bits; };
  auto read = [&](U bits) { return decodeFloat(flushed(bits), type); };
  return flushed(
      encodeFloat(clamped(in, compute(in, Operation(in.mode), read(a), read(b), read(c))), type));
}

U computeLane(I in, U a, U b, U c) {
  Type element = elementOf(in.type);
  U low = computeElement(in, element, a, b, c);
  unsigned half = bitsOf(element);
  return isPair(in.type)
             ? low | computeElement(in, element, a >> half, b >> half, c >> half) << half
             : low;
}

/// Gives the fp32 operations that kernels spend their time in a loop each.
template <Operation... Common> void specialise(Decoder &d) {
  auto one = [&]<Operation Op>() {
    if (d->mode == Op)
      setPerLane(d, [](I in, U a, U b, U c) { return computeSingle(in, Op, a, b, c); });
  };
  (one.template operator()<Common>(), ...);
}

TEGULA_WITH_FMA void fuseRows(float *__restrict out, const float *a, const float *b,
                              const float *c) {
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    float value = __builtin_fmaf(a[lane], b[lane], c[lane]);
    out[lane] = value != value ? std::bit_cast<float>(0x7fffffff) : value;
  }
}

void runFma(Warp &warp, I in, Mask mask) {
  float values[kLanes];
  fuseRows(values, warp.row<float>(in.operands[1]), warp.row<float>(in.operands[2]),
           warp.row<float>(in.operands[3]));
  warp.setLanes(in.operands[0], values, mask);
}

/// A 64-bit register is two rows of floats, whichever lanes they belong to.
void runPairs(Warp &warp, I in, Mask mask) {
  const float *a = warp.row<float>(in.operands[1]), *b = warp.row<float>(in.operands[2]);
  float values[2 * kLanes];
  auto each = [&](auto op) {
    for (unsigned i = 0; i < 2 * kLanes; ++i)
      values[i] = canonical(op(a[i], b[i]));
  };
  if (in.mode == Fma)
    for (unsigned at : {0u, kLanes})
      fuseRows(values + at, a + at, b + at, warp.row<float>(in.operands[3]) + at);
  else
    in.mode == Add        ? each(std::plus())
    : in.mode == Subtract ? each(std::minus())
                          : each(std::multiplies());
  warp.setLanes(in.operands[0], reinterpret_cast<U *>(values), mask);
}

Handler plainSingleHandler(Operation operation) {
  auto binary = [](auto op) { return vectorised<float, float, float>(op); };
  switch (operation) {
  case Add:
    return binary([](float a, float b) { return canonical(a + b); });
  case Subtract:
    return binary([](float a, float b) { return canonical(a - b); });
  case Multiply:
    return binary([](float a, float b) { return canonical(a * b); });
  case Divide:
    return binary([](float a, float b) { return canonical(a / b); });
  case Fma:
    return runFma;
  default:
    return runPerLane;
  }
}

Type takeFloat(Decoder &d) {
  d->kind = Class::Float;
  d->type = d.takeType({F16, F16x2, BF16, BF16x2, F32, F32x2, F64});
  d->flush = d.take("ftz");
  if (d->type == F32x2) {
    d.require(100);
    d.check(d.name == "add" || d.name == "sub" || d.name == "mul" || d.name == "fma",
            "the type is not allowed");
  }
  return d->type;
}

void finish(Decoder &d, Operation operation, unsigned sources) {
  d.uniform(d->type, sources);
  d->mode = operation;
  setPerLane(d, [](I in, U a, U b, U c) { return computeLane(in, a, b, c); });
  if (d->type == F32)
    specialise<Minimum, Maximum, FullDivide, Exp2>(d);
  d->run = d->type == F32 && !d->flush && !d->saturate ? plainSingleHandler(operation) : runPerLane;
  if (d->type == F32x2 && !d->flush)
    d->run = runPairs;
  d.check(bytesOf(elementOf(d->type)) > 2 || d->rounding == Rounding::NearestEven,
          "16-bit arithmetic only rounds to nearest");
  useHostRounding(d);
}

/// An fp32 sum whose other operands have 16 bits.
void decodeMixed(Decoder &d, Type narrow) {
  d.require(100);
  d->sourceType = narrow;
  d->mode = d.name == "add" ? Add : d.name == "sub" ? Subtract : Fma;
  d.result(F32);
  d.source(narrow);
  if (d->mode == Fma)
    d.source(narrow);
  d.source(F32);
  setPerLane(d, [](I in, U a, U b, U c) {
    auto widened = [&](U bits) {
      return std::bit_cast<uint32_t>(float(decodeFloat(bits, in.sourceType)));
    };
    return computeSingle(in, Operation(in.mode), widened(a), in.mode == Fma ? widened(b) : b, c);
  });
  useHostRounding(d);
}

void decodeExtremeOfThree(Decoder &d) {
  d.require(100);
  takeFoldModifiers(d);
  d.uniform(F32, 3);
  d->mode = uint32_t(d.name == "min" ? Reduction::Min : Reduction::Max);
  setPerLane(d, [](I in, U a, U b, U c) {
    auto read = [&](U bits) { return in.flush ? flushSubnormal(bits, F32) : bits; };
    Reduction operation{in.mode};
    return fold(in, operation, fold(in, operation, startFold(in, read(a)), read(b)), read(c));
  });
}

void decodeSign(Decoder &d) {
  d.uniform(d->type, 1);
  d->mode = d.name == "neg";
  setPerLane(d, [](I in, U a) {
    Type element = elementOf(in.type);
    U signs = isPair(in.type) ? 0x80008000 : 1ull << (bitsOf(element) - 1);
    if (in.flush)
      a = isPair(in.type)
              ? flushSubnormal(a & 0xffff, element) | flushSubnormal(a >> 16, element) << 16
              : flushSubnormal(a, element);
    return in.mode ? a ^ signs : a & ~signs;
  });
}

void decodeDivide(Decoder &d) {
  d->kind = Class::Special;
  d.check(d->type == F32 || d->type == F64, "division needs f32 or f64");
  int approximate = d->type == F32 ? d.choose({"full", "approx"}) : -1;
  d.check(approximate >= 0 || d.takeRounding(), "a rounding modifier is missing");
  finish(d, approximate < 0 ? Divide : approximate ? FastDivide : FullDivide, 2);
}

void decodeRoot(Decoder &d) {
  takeFloat(d);
  d->kind = Class::Special;
  d.check(d->type == F32 || d->type == F64, "this instruction needs f32 or f64");
  bool approximate = d.take("approx"), coarse = approximate && d->type == F64 && d->flush;
  d.check(approximate || (d.name != "rsqrt" && d.takeRounding()), "a rounding modifier is missing");
  d->count = approximate && d->type == F32 ? kApproximate : 0;
  if (d.name == "sqrt")
    finish(d, SquareRoot, 1);
  else if (d.name == "rcp")
    finish(d, coarse ? CoarseReciprocal : Reciprocal, 1);
  else
    finish(d, coarse ? CoarseRoot : ReciprocalRoot, 1);
}

template <Operation Op> void decodeApproximation(Decoder &d) {
  Type type = takeFloat(d);
  d->kind = Class::Special;
  d.expect("approx");
  d.check(type == F32 || (type != F64 && (Op == Exp2 || Op == Tanh)), "the type is not allowed");
  if (elementOf(type) == BF16)
    d.require(90);
  finish(d, Op, 1);
}

void decodeCopySign(Decoder &d) {
  d->kind = Class::Float;
  d.uniform(d->type = d.takeType({F32, F64}), 2);
  setPerLane(d, [](I in, U sign, U magnitude) {
    U rest = lowBits(bitsOf(in.type) - 1);
    return (sign & ~rest) | (magnitude & rest);
  });
}

void decodeTest(Decoder &d) {
  d->kind = Class::Float;
  d->mode = d.chooseOne({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  d.result(Pred);
  d.source(d->type = d.takeType({F32, F64}));
  setPerLane(d, [](I in, U a) {
    double value = decodeFloat(a, in.type);
    bool subnormal = flushSubnormal(a, in.type) != a, finite = std::isfinite(value);
    // As a special case, the manual counts zero as normal.
    bool answers[] = {finite,         std::isinf(value),    value == value,
                      value != value, finite && !subnormal, subnormal};
    return answers[in.mode];
  });
}

} // namespace

void decodeFloatArithmetic(Decoder &d) {
  Type element = elementOf(takeFloat(d));
  std::string_view name = d.name;
  if (element == BF16)
    d.require(name == "add" || name == "sub" || name == "mul" ? 90 : 80);
  if (name == "abs" || name == "neg")
    return decodeSign(d);
  if (name == "div")
    return decodeDivide(d);
  if (name == "min" || name == "max") {
    if (d->type == F32 && d.arguments.size() == 4)
      return decodeExtremeOfThree(d);
    d->count = element != F64 && d.take("NaN") ? kKeepNan : 0;
    if (d.take("xorsign")) {
      d.require(86);
      d.expect("abs");
      d->count |= kXorSign;
    }
    return finish(d, name == "min" ? Minimum : Maximum, 2);
  }
  bool rounded = d.takeRounding();
  d->saturate = (element == F32 || element == F16) && d.take("sat");
  if (d->type == F32 && (name == "add" || name == "sub" || name == "fma"))
    if (int narrow = d.choose({"f16", "bf16"}); narrow >= 0)
      return decodeMixed(d, narrow ? BF16 : F16);
  if (name == "fma" || name == "mad") {
    d.check(rounded, "a rounding modifier is missing");
    d->relu = bytesOf(element) == 2 && d.take("relu");
    return finish(d, Fma, 3);
  }
  d.check(name == "add" || name == "sub" || name == "mul", "this instruction needs integers");
  finish(d, name == "add" ? Add : name == "sub" ? Subtract : Multiply, 2);
  if (!rounded && !d->saturate)
    d->contraction = name == "mul" ? Contraction::Product : Contraction::Sum;
}

void fuseIntoSum(Instruction &sum, unsigned side, const Instruction &product) {
  sum.count = sum.mode == Add ? 0 : side == 1 ? kNegateAddend : kNegateProduct;
  sum.operands = {sum.operands[0], product.operands[1], product.operands[2],
                  sum.operands[3 - side]};
  sum.mode = Fma;
  sum.contraction = Contraction::None;
  sum.run = sum.flush || sum.count ? runPerLane
            : sum.type == F32      ? runFma
            : sum.type == F32x2    ? runPairs
                                   : runPerLane;
}

void addFloatOpcodes(Opcodes &opcodes) {
  opcodes.insert({{"fma", decodeFloatArithmetic},
                  {"rcp", decodeRoot},
                  {"sqrt", decodeRoot},
                  {"rsqrt", decodeRoot},
                  {"sin", decodeApproximation<Sine>},
                  {"cos", decodeApproximation<Cosine>},
                  {"lg2", decodeApproximation<Log2>},
                  {"ex2", decodeApproximation<Exp2>},
                  {"tanh", decodeApproximation<Tanh>},
                  {"copysign", decodeCopySign},
                  {"testp", decodeTest}});
}

} // namespace tegula::sim
