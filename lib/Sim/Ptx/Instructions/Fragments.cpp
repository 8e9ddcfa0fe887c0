#include "Fragments.h"

#include <cstdio>

namespace tegula::sim {
namespace {

using enum Type;

constexpr unsigned kWidest = 256;

/// Rows go eight at a time and columns are a multiple of eight, so a block stays in registers.
TEGULA_WITH_FMA void multiply(float *__restrict out, const float *a, const float *b, Shape shape) {
  using Eight = float __attribute__((vector_size(32), aligned(4)));
  for (unsigned top = 0; top < shape.m; top += 8) {
    for (unsigned left = 0; left < shape.n; left += 8) {
      Eight sums[8] = {};
      for (unsigned k = 0; k < shape.k; ++k) {
        Eight right = *reinterpret_cast<const Eight *>(b + k * shape.n + left);
#pragma GCC unroll 8
        for (unsigned row = 0; row < 8; ++row)
          sums[row] += a[(top + row) * shape.k + k] * right;
      }
      // The order of an accumulator's registers: each 8 by 8 block is contiguous.
      std::memcpy(out + (left / 8 * (shape.m / 8) + top / 8) * 64, sums, sizeof(sums));
    }
  }
}

template <typename T, typename Decode>
void decodeEach(const void *packed, unsigned count, float *__restrict out, Decode decode) {
  const T *elements = static_cast<const T *>(packed);
  constexpr unsigned kStep = 16 / sizeof(T);
  for (size_t start = 0; start < count; start += kStep)
    for (size_t i = 0; i < kStep; ++i)
      out[start + i] = decode(elements[start + i]);
}

} // namespace

Shape takeShape(Decoder &d) {
  Shape shape;
  std::string text(d.takePrefixed("m"));
  std::sscanf(text.c_str(), "m%3un%3uk%3u", &shape.m, &shape.n, &shape.k);
  d.check(text == formatted("m%un%uk%u", shape.m, shape.n, shape.k), "the shape is missing");
  return shape;
}

void decodeElements(const void *packed, unsigned count, Type type, float *out) {
  switch (type) {
  case F16:
    return decodeEach<uint16_t>(packed, count, out, [](uint32_t x) { return halfToFloat(x); });
  case BF16:
    return decodeEach<uint16_t>(packed, count, out, [](uint32_t x) { return asFloat(x << 16); });
  case E4M3:
    return decodeEach<uint8_t>(packed, count, out, [](uint32_t x) { return e4m3ToFloat(x); });
  case E5M2:
    return decodeEach<uint8_t>(packed, count, out, [](uint32_t x) { return halfToFloat(x << 8); });
  case S8:
    return decodeEach<int8_t>(packed, count, out, [](int x) { return x; });
  case U8:
    return decodeEach<uint8_t>(packed, count, out, [](int x) { return x; });
  default:
    // Tensor cores ignore the low 13 bits of a tf32; they do not round them.
    return decodeEach<uint32_t>(packed, count, out,
                                [](uint32_t x) { return asFloat(x >> 13 << 13); });
  }
}

void readOperand(const Warp &warp, const Operand *registers, Type type, unsigned rows,
                 unsigned depth, float *out) {
  unsigned width = 16 / bytesOf(type);
  float block[8 * 16];
  for (unsigned left = 0; left < depth; left += width) {
    for (unsigned top = 0; top < rows; top += 8) {
      decodeElements(warp.row<uint32_t>(*registers++), 8 * width, type, block);
      for (unsigned i = 0; i < 8 * width; i += 4)
        std::memcpy(out + (top + (i >> std::countr_zero(width))) * depth + left + (i & (width - 1)),
                    block + i, 4 * sizeof(float));
    }
  }
}

void accumulate(Warp &warp, const Instruction &in, const Operand *d, const Operand *c,
                const float *a, const float *b, Shape shape) {
  float products[16 * kWidest];
  multiply(products, a, b, shape);
  unsigned count = accumulatorRegisters(in.type, shape.m, shape.n);
  static const Row zeros{};
  // Results are written last, since d and c may share registers in any order.
  Row results[kWidest / 2];
  for (unsigned i = 0; i < count; ++i) {
    const uint32_t *before = c ? warp.row<uint32_t>(c[i]) : zeros.lanes;
    const float *product = in.type == F16 ? products + 64 * i : products + 64 * (i / 2) + i % 2;
    uint32_t *after = results[i].lanes;
    if (in.type == F32) {
      for (unsigned lane = 0; lane < kLanes; ++lane)
        after[lane] = std::bit_cast<uint32_t>(asFloat(before[lane]) + product[2 * lane]);
      continue;
    }
    for (unsigned lane = 0; lane < kLanes; ++lane, product += 2) {
      if (in.type == F16) {
        after[lane] = encodeFloat(halfToFloat(before[lane]) + product[0], F16) |
                      encodeFloat(halfToFloat(before[lane] >> 16) + product[1], F16) << 16;
      } else {
        int64_t sum = int32_t(before[lane]) + int64_t(product[0]);
        after[lane] = in.finite ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum;
      }
    }
  }
  for (unsigned i = 0; i < count; ++i)
    warp.setLanes(d[i], results[i].lanes, kAllLanes);
}

} // namespace tegula::sim
