#include "TensorCore.h"

#if defined(__x86_64__) && defined(__ELF__)
#define TEGULA_WITH_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define TEGULA_WITH_AVX2
#endif

namespace tegula::sim {
namespace {

using enum Type;
using Floats = float __attribute__((vector_size(32), aligned(4)));
using Words = int32_t __attribute__((vector_size(32), aligned(4)));

constexpr uint32_t kExponent = 0x7f800000, kCanonicalNan = 0x7fffffff;
constexpr unsigned kDeepest = 32, kWidest = 256;

struct Adder {
  unsigned depth; ///< The products in one step.
  int fractionBits;
  Type result;

  int resultFractionBits() const { return std::min(fractionBits, 23); }
};

Adder adderOf(const Launch &launch, const Product &product, Shape shape) {
  unsigned bytes = bytesOf(product.a);
  if (launch.sm < 90)
    return {16 / bytes, bytes == 1 ? 13 : 24, product.result};
  if (product.unit == Class::Wgmma)
    return {shape.k, bytes == 1 ? 13 : 25, product.result};
  if (product.unit == Class::Tcgen05 || launch.sm >= 120)
    return {shape.k, 25, product.result};
  // sm_90 and sm_100 have no fp8 mma.sync, and ptxas widens the operands to fp16.
  return {std::min(shape.k, 16u), 25, product.result};
}

float leastNormal(Type type) {
  if (type == E2M1 || type == E2M3 || type == E3M2)
    return type == E3M2 ? 0.25f : 1;
  return type == E4M3 ? 0x1p-6f : type == F16 || type == E5M2 ? 0x1p-14f : 0x1p-126f;
}

/// Two to the exponent that the format stores for `value`, or zero for zero.
float powerOf(float value, float least) {
  return value == 0 ? 0 : std::max(asFloat(std::bit_cast<uint32_t>(value) & kExponent), least);
}

/// One operand, and the `powerOf` each element.
struct Factors {
  const float *values, *powers;
};

/// Says whether all are zero or of a size whose products need no care in a float.
TEGULA_WITH_AVX2 bool findPowers(const float *values, unsigned count, Type type, float *powers) {
  Floats least = Floats{} + leastNormal(type);
  Words extreme{};
  for (unsigned i = 0; i < count; i += 8) {
    Floats value = *reinterpret_cast<const Floats *>(values + i);
    Floats power = Floats(Words(value) & int32_t(kExponent));
    power = power < least ? least : power;
    extreme |= (value != 0) & ((power < 0x1p-40f) | (power > 0x1p40f));
    *reinterpret_cast<Floats *>(powers + i) = value != 0 ? power : Floats{};
  }
  int32_t any = 0;
  for (unsigned i = 0; i < 8; ++i)
    any |= extreme[i];
  return !any;
}

float roundResult(double sum, const Adder &adder) {
  if (adder.result == F16)
    return halfToFloat(encodeFloat(sum, F16));
  if (std::abs(sum) >= 0x1p128)
    return sum;
  return asFloat(encodeFloat(sum, F32, Rounding::Zero) &
                 ~lowBits(sum == sum ? 23 - adder.resultFractionBits() : 0));
}

/// One step for one element, with any values. B's elements lie `stride` apart.
float addOne(float before, Factors a, Factors b, unsigned stride, const Adder &adder,
             double factor) {
  double largest = powerOf(before, leastNormal(adder.result)), plain = before;
  for (unsigned k = 0; k < adder.depth; ++k) {
    largest = std::max(largest, factor * a.powers[k] * b.powers[k * stride]);
    plain += factor * a.values[k] * b.values[k * stride];
  }
  if (!std::isfinite(plain) || largest == 0)
    return plain == plain ? plain : asFloat(kCanonicalNan);
  double scale = (1 << adder.fractionBits) / largest;
  int64_t units = before * scale;
  for (unsigned k = 0; k < adder.depth; ++k)
    units += int64_t(factor * a.values[k] * b.values[k * stride] * scale);
  return roundResult(units / scale, adder);
}

/// The same for eight neighbours in each of four rows, with moderate values and fp32 sums.
TEGULA_WITH_AVX2 void addBlock(float *sums, Factors a, Factors b, Shape shape, const Adder &adder) {
  constexpr unsigned kRows = 4;
  auto at = [&](const float *matrix, unsigned row) -> const Floats & {
    return *reinterpret_cast<const Floats *>(matrix + row * shape.n);
  };
  Floats scales[kRows];
#pragma GCC unroll 4
  for (unsigned row = 0; row < kRows; ++row) {
    Floats power = Floats(Words(at(sums, row)) & int32_t(kExponent));
    scales[row] = power > 0x1p-80f ? power : Floats{} + 0x1p-80f;
  }
  for (unsigned k = 0; k < adder.depth; ++k) {
#pragma GCC unroll 4
    for (unsigned row = 0; row < kRows; ++row) {
      // Positive floats are in the order of their bits.
      Words power = Words(a.powers[row * shape.k + k] * at(b.powers, k)), most = Words(scales[row]);
      scales[row] = Floats(power > most ? power : most);
    }
  }
#pragma GCC unroll 4
  for (unsigned row = 0; row < kRows; ++row)
    scales[row] = float(1 << adder.fractionBits) / scales[row];
  // With the accumulator the sum has 33 bits: a sign, which a rough sum shows, and a magnitude.
  using Unsigned = uint32_t __attribute__((vector_size(32)));
  Unsigned totals[kRows];
  Floats roughs[kRows];
#pragma GCC unroll 4
  for (unsigned row = 0; row < kRows; ++row) {
    Words before = __builtin_convertvector(at(sums, row) * scales[row], Words);
    totals[row] = Unsigned(before);
    roughs[row] = __builtin_convertvector(before, Floats);
  }
  // A product is under 2^27 units, so sixteen fit a word.
  for (unsigned first = 0; first < adder.depth; first += 16) {
    Words units[kRows] = {};
    for (unsigned k = first; k < std::min(first + 16, adder.depth); ++k) {
#pragma GCC unroll 4
      for (unsigned row = 0; row < kRows; ++row)
        units[row] += __builtin_convertvector(
            a.values[row * shape.k + k] * at(b.values, k) * scales[row], Words);
    }
#pragma GCC unroll 4
    for (unsigned row = 0; row < kRows; ++row) {
      totals[row] += Unsigned(units[row]);
      roughs[row] += __builtin_convertvector(units[row], Floats);
    }
  }
  int32_t kept = ~lowBits(23 - adder.resultFractionBits());
#pragma GCC unroll 4
  for (unsigned row = 0; row < kRows; ++row) {
    Unsigned wrapped = totals[row];
    Floats rough = roughs[row];
    Words negative = (rough < -0x1p30f) | ((rough < 0x1p30f) & (Words(wrapped) < 0));
    Unsigned magnitude = negative ? -wrapped : wrapped;
    // The two parts convert exactly, and so does the error of their sum, which shows a rounding up.
    Floats high = __builtin_convertvector(Words(magnitude >> 12), Floats) * 0x1p12f;
    Floats low = __builtin_convertvector(Words(magnitude & 0xfff), Floats), nearest = high + low;
    Words truncated = (Words(nearest) + (nearest - high > low)) & kept;
    *reinterpret_cast<Floats *>(sums + row * shape.n) =
        Floats(truncated | (negative & INT32_MIN)) / scales[row];
  }
}

/// Unpadded 4-bit elements are added exactly in groups of 16. Then the scaled groups and the
/// accumulator are aligned as products are, by the exponents of the scales.
void addGroups(float *sums, const float *a, const float *b, Shape shape, const Scales &scales) {
  constexpr unsigned kGroups = 4, kGroup = 16;
  const Adder adder{kGroups, 35, F32};
  auto powerOfScale = [&](float scale) {
    return scales.type == UE8M0 ? scale : powerOf(scale, leastNormal(E4M3));
  };
  for (unsigned row = 0; row < shape.m; ++row) {
    for (unsigned left = 0; left < shape.n; left += 8) {
      Floats groups[kGroups] = {};
      for (unsigned k = 0; k < kGroup; ++k)
#pragma GCC unroll 4
        for (unsigned group = 0; group < kGroups; ++group) {
          unsigned at = group * kGroup + k;
          groups[group] +=
              a[row * shape.k + at] * *reinterpret_cast<const Floats *>(b + at * shape.n + left);
        }
      for (unsigned i = 0; i < 8; ++i) {
        float &sum = sums[row * shape.n + left + i];
        double terms[kGroups], largest = powerOf(sum, leastNormal(F32)), plain = sum;
        for (unsigned group = 0; group < kGroups; ++group) {
          unsigned block = group * scales.count / kGroups;
          float x = scales.a[row * scales.count + block],
                y = scales.b[(left + i) * scales.count + block];
          plain += terms[group] = double(x) * y * groups[group][i];
          largest = std::max(largest, double(powerOfScale(x)) * powerOfScale(y));
        }
        if (!std::isfinite(plain) || largest == 0) {
          sum = plain == plain ? plain : asFloat(kCanonicalNan);
          continue;
        }
        double scale = (1ull << adder.fractionBits) / largest;
        int64_t units = sum * scale;
        for (double term : terms)
          units += int64_t(term * scale);
        sum = roundResult(units / scale, adder);
      }
    }
  }
}

} // namespace

void addFloatProducts(const Launch &launch, const Product &product, float *sums, const float *a,
                      const float *b, Shape shape, const Scales *scales) {
  if (product.a == E2M1x2)
    return addGroups(sums, a, b, shape, *scales);
  Adder adder = adderOf(launch, product, shape);
  float aPowers[16 * kDeepest], bPowers[kDeepest * kWidest], sumPowers[16 * kWidest];
  bool moderate = findPowers(a, shape.m * shape.k, product.a, aPowers) &
                  findPowers(b, shape.k * shape.n, product.b, bPowers) &
                  findPowers(sums, shape.m * shape.n, F32, sumPowers) & (adder.result == F32);
  auto isModerate = [](float scale) { return scale >= 0x1p-24f && scale <= 0x1p24f; };
  moderate &= !scales || (std::all_of(scales->a, scales->a + shape.m, isModerate) &&
                          std::all_of(scales->b, scales->b + shape.n, isModerate));
  float aScaled[16 * kDeepest], bScaled[kDeepest * kWidest];
  if (scales && moderate) {
    for (unsigned k = 0; k < shape.k; ++k) {
      for (unsigned row = 0, at = k; row < shape.m; ++row, at += shape.k) {
        aScaled[at] = a[at] * scales->a[row];
        aPowers[at] *= scales->a[row];
      }
      for (unsigned column = 0, at = k * shape.n; column < shape.n; ++column, ++at) {
        bScaled[at] = b[at] * scales->b[column];
        bPowers[at] *= scales->b[column];
      }
    }
    a = aScaled;
    b = bScaled;
  }
  for (unsigned k = 0; k < shape.k; k += adder.depth) {
    for (unsigned row = 0; row < shape.m; row += moderate ? 4 : 1) {
      for (unsigned column = 0; column < shape.n; column += moderate ? 8 : 1) {
        unsigned inA = row * shape.k + k, inB = k * shape.n + column;
        Factors left{a + inA, aPowers + inA}, right{b + inB, bPowers + inB};
        float *sum = sums + row * shape.n + column;
        if (moderate)
          addBlock(sum, left, right, shape, adder);
        else
          *sum = addOne(*sum, left, right, shape.n, adder,
                        scales ? double(scales->a[row]) * scales->b[column] : 1);
      }
    }
  }
}

TEGULA_WITH_FMA void multiplyIntegers(float *sums, const float *a, const float *b, Shape shape) {
  for (unsigned top = 0; top < shape.m; top += 8) {
    for (unsigned left = 0; left < shape.n; left += 8) {
      Floats block[8] = {};
      for (unsigned k = 0; k < shape.k; ++k) {
        Floats right = *reinterpret_cast<const Floats *>(b + k * shape.n + left);
#pragma GCC unroll 8
        for (unsigned row = 0; row < 8; ++row)
          block[row] += a[(top + row) * shape.k + k] * right;
      }
      for (unsigned row = 0; row < 8; ++row)
        *reinterpret_cast<Floats *>(sums + (top + row) * shape.n + left) = block[row];
    }
  }
}

} // namespace tegula::sim
