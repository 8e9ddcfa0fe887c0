#pragma once

// How tensor cores add. A step aligns its products and the accumulator to the largest exponent
// among them, cuts off what lies more than `fractionBits` below it, adds the rest exactly, and
// truncates the sum. The widths are those that Microsoft's MMA-Sim measured bit for bit; the fp8
// one is the "about 14 bits" of arXiv 2412.19437.

#include "Lanewise.h"

namespace tegula::sim {

struct Shape {
  unsigned m = 0, n = 0, k = 0;
};

/// What is multiplied, and by which class of instruction. E2M1x2 stands for unpadded 4-bit
/// elements.
struct Product {
  Class unit;
  Type result, a, b;
};

/// The factors of a block-scaled product: `count` for each row of A, and for each column of B.
struct Scales {
  Type type;
  unsigned count;
  const float *a, *b;
};

/// sums += a * b for row-major matrices of at most 16 rows, as the launch's chip does it.
void addFloatProducts(const Launch &launch, const Product &product, float *sums, const float *a,
                      const float *b, Shape shape, const Scales *scales);

/// sums = a * b, for 8-bit integers, whose sums a float holds exactly.
void multiplyIntegers(float *sums, const float *a, const float *b, Shape shape);

} // namespace tegula::sim
