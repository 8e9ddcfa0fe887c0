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

} // namespace tegula::sim
