#include "Fragments.h"

#include <cstdio>

namespace tegula::sim {
namespace {

using enum Type;

constexpr unsigned kWidest = 256;

/// Calls `visit(register, lane, half, sum)` for each element of a row-major accumulator.
template <typename Visit> void forAccumulator(float *sums, Shape shape, bool packed, Visit visit) {
  unsigned block = 0;
  for (unsigned left = 0; left < shape.n; left += 8)
    for (unsigned top = 0; top < shape.m; top += 8, ++block)
      for (unsigned row = 0; row < 8; ++row)
#pragma GCC unroll 8
        for (unsigned column = 0; column < 8; ++column)
          visit(packed ? block : 2 * block + column % 2, 4 * row + column / 2, column % 2,
                sums[(top + row) * shape.n + left + column]);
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

void expandChunk(const void *packed, unsigned bits, unsigned shift, uint8_t *out) {
  unsigned __int128 all = 0;
  std::memcpy(&all, packed, 2 * bits);
  for (unsigned i = 0; i < 16; ++i, all >>= bits)
    out[i] = (all & lowBits(bits)) << shift;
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
  case E2M1:
    return decodeEach<uint8_t>(packed, count, out,
                               [](uint32_t x) { return tinyToFloat<2, 1>(x >> 2); });
  case E2M3:
    return decodeEach<uint8_t>(packed, count, out, [](uint32_t x) { return tinyToFloat<2, 3>(x); });
  case E3M2:
    return decodeEach<uint8_t>(packed, count, out, [](uint32_t x) { return tinyToFloat<3, 2>(x); });
  case E2M1x2: {
    static constexpr float kValues[] = {0,    0.5,  1,  1.5,  2,  3,  4,  6,
                                        -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    for (unsigned i = 0; i < count; ++i)
      out[i] = kValues[static_cast<const uint8_t *>(packed)[i / 2] >> i % 2 * 4 & 15];
    return;
  }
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
  unsigned width = chunkWidth(type);
  float block[8 * 32];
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
                const float *a, const float *b, Shape shape, const Scales *scales) {
  Product product{in.kind, in.type, in.sourceType, in.otherType};
  unsigned count = accumulatorRegisters(in.type, shape.m, shape.n);
  // Results are written last, since d and c may share registers in any order.
  Row results[kWidest / 2];
  for (unsigned i = 0; i < count; ++i)
    results[i] = c ? *warp.row<Row>(c[i]) : Row{};
  float sums[16 * kWidest];
  auto each = [&](bool packed, auto convert) {
    forAccumulator(sums, shape, packed, [&](unsigned i, unsigned lane, unsigned half, float &sum) {
      convert(results[i].lanes[lane], 16 * half, sum);
    });
  };
  using Word = uint32_t;
  if (in.type == S32) {
    multiplyIntegers(sums, a, b, shape);
    each(false, [&](Word &word, unsigned, float term) {
      int64_t sum = int32_t(word) + int64_t(term);
      word = in.finite ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum;
    });
  } else if (in.type == F16) {
    each(true, [](Word word, unsigned shift, float &sum) { sum = halfToFloat(word >> shift); });
    addFloatProducts(warp.grid->launch, product, sums, a, b, shape, scales);
    each(true, [](Word &word, unsigned shift, float sum) {
      word = (word & ~(0xffffu << shift)) | encodeFloat(sum, F16) << shift;
    });
  } else {
    each(false, [](Word word, unsigned, float &sum) { sum = asFloat(word); });
    addFloatProducts(warp.grid->launch, product, sums, a, b, shape, scales);
    each(false, [](Word &word, unsigned, float sum) { word = std::bit_cast<Word>(sum); });
  }
  for (unsigned i = 0; i < count; ++i)
    warp.setLanes(d[i], results[i].lanes, kAllLanes);
}

} // namespace tegula::sim
