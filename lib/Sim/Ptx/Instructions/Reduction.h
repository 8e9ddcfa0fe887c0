#pragma once

// The operations of atom, red, redux and reducing bulk copies.

#include "Decoder.h"

namespace tegula::sim {

enum class Reduction : uint32_t { Add, Min, Max, And, Or, Xor, Inc, Dec, Exchange, CompareAndSwap };

inline Reduction takeReduction(Decoder &decoder) {
  return Reduction(
      decoder.chooseOne({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"}));
}

/// The new value in memory. `swapped` is what a successful compare-and-swap stores.
uint64_t reduce(Reduction operation, Type type, uint64_t old, uint64_t value, uint64_t swapped = 0);

/// A float minimum or maximum of several values may be of their magnitudes, and may keep NaN.
inline void takeFoldModifiers(Decoder &decoder) {
  decoder->ofMagnitudes = decoder.take("abs");
  decoder->keepsNan = decoder.take("NaN");
}

inline uint32_t startFold(const Instruction &in, uint32_t value) {
  return in.ofMagnitudes ? value & INT32_MAX : value;
}

inline uint32_t fold(const Instruction &in, Reduction operation, uint32_t total, uint32_t value) {
  if (in.keepsNan && std::isunordered(asFloat(total), asFloat(value)))
    return INT32_MAX;
  return reduce(operation, in.type, total, startFold(in, value));
}

} // namespace tegula::sim
