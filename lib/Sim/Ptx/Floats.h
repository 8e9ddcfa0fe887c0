#pragma once

// Exact conversions between double and every narrower floating-point format.

#include "Types.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace tegula::sim {

enum class Rounding : uint8_t { NearestEven, Zero, Down, Up, NearestAway };

inline float asFloat(uint64_t bits) { return std::bit_cast<float>(uint32_t(bits)); }
inline double asDouble(uint64_t bits) { return std::bit_cast<double>(bits); }

inline float halfToFloat(uint32_t bits) {
  uint32_t magnitude = (bits & 0x7fff) << 13;
  uint32_t scaled = std::bit_cast<uint32_t>(asFloat(magnitude) * 0x1p112f);
  return asFloat(scaled | (-uint32_t(int32_t(magnitude) >= 0x0f800000) & 0x7f800000) |
                 (bits & 0x8000) << 16);
}

inline float e4m3ToFloat(uint32_t bits) {
  return (bits & 0x7f) == 0x7f ? NAN : 256 * halfToFloat((bits & 0x80) << 8 | (bits & 0x7f) << 7);
}

/// The 4- and 6-bit formats, which have no infinity and no NaN.
template <int Exponent, int Fraction> float tinyToFloat(uint32_t bits) {
  constexpr float kScale = 0x1p127f / (1 << ((1 << (Exponent - 1)) - 1));
  constexpr int kMagnitude = Exponent + Fraction;
  return kScale *
         asFloat((bits & lowBits(kMagnitude)) << (23 - Fraction) | bits >> kMagnitude << 31);
}

inline double decodeFloat(uint64_t bits, Type type) {
  switch (type) {
  case Type::F16:
    return halfToFloat(bits);
  case Type::BF16:
    return asFloat(bits << 16);
  case Type::E4M3:
    return e4m3ToFloat(bits);
  case Type::E5M2:
    return halfToFloat(bits << 8);
  case Type::E2M1:
    return tinyToFloat<2, 1>(bits);
  case Type::E2M3:
    return tinyToFloat<2, 3>(bits);
  case Type::E3M2:
    return tinyToFloat<3, 2>(bits);
  case Type::UE4M3:
    return e4m3ToFloat(bits & 0x7f);
  case Type::UE8M0:
    return uint8_t(bits) == 0xff ? NAN : asDouble((uint8_t(bits) + uint64_t(1023 - 127)) << 52);
  case Type::F64:
    return asDouble(bits);
  default:
    return asFloat(bits);
  }
}

/// Rounds to a format with `Exponent` and `Fraction` bits. NaN becomes the GPU's canonical one.
template <int Exponent, int Fraction>
uint32_t roundToFormat(double value, Rounding rounding, bool saturate) {
  constexpr uint32_t kNan = lowBits(Exponent + Fraction);
  // e4m3 has no infinity: its last exponent holds numbers, and one NaN. Narrower formats have
  // neither, and NaN becomes their largest number.
  constexpr uint32_t kOverflow = Exponent < 4    ? kNan + 1
                                 : Exponent == 4 ? kNan
                                                 : lowBits(Exponent) << Fraction;
  constexpr int kLeast = 2 - (1 << (Exponent - 1));
  if (value != value)
    return kNan;
  uint64_t bits = std::bit_cast<uint64_t>(value);
  bool negative = bits >> 63;
  int biased = bits >> 52 & 0x7ff, exponent = biased - 1023;
  uint64_t digits = (bits & lowBits(52)) | uint64_t(biased != 0) << 52;
  int dropped = std::min(63, 52 - Fraction + std::max(0, kLeast - exponent));
  uint64_t kept = digits >> dropped, rest = digits & lowBits(dropped), half = 1ull << (dropped - 1);
  bool nearest = rounding == Rounding::NearestEven || rounding == Rounding::NearestAway;
  bool outward = rounding == (negative ? Rounding::Down : Rounding::Up);
  kept += nearest ? rest + ((kept & 1) | (rounding == Rounding::NearestAway)) > half
                  : outward && rest != 0;
  uint64_t result = (uint64_t(std::max(exponent - kLeast, 0)) << Fraction) + kept;
  if (result >= kOverflow)
    result = !saturate && (nearest || outward || biased == 0x7ff) ? kOverflow : kOverflow - 1;
  return result | uint32_t(negative) << (Exponent + Fraction);
}

/// ue8m0 holds the powers of two from 2^-127, with no sign, and a NaN.
inline uint32_t roundToPower(double value, Rounding rounding, bool saturate) {
  uint64_t bits = std::bit_cast<uint64_t>(std::abs(value));
  int biased = int(bits >> 52) - 1023 + 127 + (rounding == Rounding::Up && bits & lowBits(52));
  return std::clamp(biased, 0, saturate && value == value ? 0xfe : 0xff);
}

inline uint64_t encodeFloat(double value, Type type, Rounding rounding = Rounding::NearestEven,
                            bool saturate = false) {
  switch (type) {
  case Type::F16:
    return roundToFormat<5, 10>(value, rounding, saturate);
  case Type::BF16:
    return roundToFormat<8, 7>(value, rounding, saturate);
  case Type::TF32:
    return roundToFormat<8, 10>(value, rounding, saturate) << 13;
  case Type::E4M3:
    return roundToFormat<4, 3>(value, rounding, saturate);
  case Type::E5M2:
    return roundToFormat<5, 2>(value, rounding, saturate);
  case Type::E2M1:
    return roundToFormat<2, 1>(value, rounding, true);
  case Type::E2M3:
    return roundToFormat<2, 3>(value, rounding, true);
  case Type::E3M2:
    return roundToFormat<3, 2>(value, rounding, true);
  case Type::UE8M0:
    return roundToPower(value, rounding, saturate);
  case Type::F64:
    return std::bit_cast<uint64_t>(value);
  default:
    return roundToFormat<8, 23>(value, rounding, saturate);
  }
}

/// Turns a subnormal into a zero of the same sign.
inline uint64_t flushSubnormal(uint64_t bits, Type type) {
  uint64_t exponent = type == Type::F16    ? 0x7c00
                      : type == Type::BF16 ? 0x7f80
                      : type == Type::F64  ? 0x7ffull << 52
                                           : 0x7f800000;
  return bits & exponent ? bits : bits & 1ull << (bitsOf(type) - 1);
}

/// a + b with the last bit set if inexact, so that rounding it again to a narrow type is exact.
inline double stickySum(double a, double b) {
  double sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
  uint64_t bits = std::bit_cast<uint64_t>(sum);
  if (!std::isfinite(sum) || error == 0 || bits & 1)
    return sum;
  return asDouble((error > 0) == (sum > 0) ? bits + 1 : bits - 1);
}

/// PTX's min and max: a number beats NaN, and -0 is below +0.
inline double pickExtreme(double a, double b, bool greatest) {
  if (a != a || b != b)
    return a != a ? b : a;
  return (a == b ? std::signbit(a) : a < b) == greatest ? b : a;
}

} // namespace tegula::sim
