#pragma once

// How mma and wgmma spread matrices over a warp's registers.
//
// Lanes go in groups of four, and group g holds row g of an 8-row block. In an operand, a register
// holds 16 bytes of that row across the group (32 for fp64). In an accumulator, each lane holds two
// neighbours. Later registers go down to rows 8 to 15 first, and then to the right.

#include "TensorCore.h"

namespace tegula::sim {

Shape takeShape(Decoder &decoder);

/// The elements in 16 bytes of an operand.
constexpr unsigned chunkWidth(Type type) { return type == Type::E2M1x2 ? 32 : 16 / bytesOf(type); }

/// Spreads 16 elements of 4 or 6 `bits` over a byte each, moved left by `shift`.
void expandChunk(const void *packed, unsigned bits, unsigned shift, uint8_t *out);

/// Converts `count` packed elements, which fill whole chunks of 16 bytes. Every type below fp64
/// fits a float, as do integer products. An e2m1 with a byte of its own is in the middle of it.
void decodeElements(const void *packed, unsigned count, Type type, float *out);

/// Reads an operand of `rows` (8 or 16) by `depth` into a row-major matrix.
void readOperand(const Warp &warp, const Operand *registers, Type type, unsigned rows,
                 unsigned depth, float *out);

/// d = a * b + c for a warp's `rows` by `columns` block. `c` is null to start from zero.
void accumulate(Warp &warp, const Instruction &instruction, const Operand *d, const Operand *c,
                const float *a, const float *b, Shape shape, const Scales *scales = nullptr);

/// The number of accumulator registers in each lane.
inline unsigned accumulatorRegisters(Type type, unsigned rows, unsigned columns) {
  return rows * columns / kLanes / (type == Type::F16 ? 2 : 1);
}

} // namespace tegula::sim
