// A warp's matrix instructions: ldmatrix, stmatrix, movmatrix and mma.sync.

#include "Fragments.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;

/// An 8 by 8 matrix of 16-bit elements, which is also how a register's row lies in memory.
using Block = std::array<uint16_t, 64>;

Block transposed(const Block &block) {
  Block result;
  for (unsigned i = 0; i < 64; ++i)
    result[i] = block[i % 8 * 8 + i / 8];
  return result;
}

void needWholeWarp(Warp &warp, Mask mask) {
  if (mask != kAllLanes)
    warp.fault(Fault::Kind::IllegalInstruction, firstLane(mask),
               "a matrix instruction needs all 32 threads of the warp");
}

void locateRows(Warp &warp, I in, const Operand *address, Mask mask, Place *rows) {
  needWholeWarp(warp, mask);
  warp.locateAll(in.space, address, lowBits(8 * in.count), 16, rows);
  for (unsigned lane = 0; lane < 8 * in.count; ++lane)
    if (rows[lane].space != Space::Shared)
      warp.fault(Fault::Kind::IllegalAddress, lane, "a matrix row must be in shared memory");
}

void runLoadMatrix(Warp &warp, I in, Mask mask) {
  Place rows[kLanes];
  locateRows(warp, in, &in.operands[in.count], mask, rows);
  for (unsigned i = 0; i < in.count; ++i) {
    Block block;
    for (unsigned row = 0; row < 8; ++row)
      warp.load(8 * i + row, rows[8 * i + row], &block[8 * row], 16);
    *warp.row<Block>(in.operands[i]) = in.mode ? transposed(block) : block;
  }
}

void runStoreMatrix(Warp &warp, I in, Mask mask) {
  Place rows[kLanes];
  locateRows(warp, in, &in.operands[0], mask, rows);
  for (unsigned i = 0; i < in.count; ++i) {
    const Block &held = *warp.row<Block>(in.operands[2 + i]);
    Block block = in.mode ? transposed(held) : held;
    for (unsigned row = 0; row < 8; ++row)
      warp.store(8 * i + row, rows[8 * i + row], &block[8 * row], 16);
  }
}

/// Rows of 16 elements that get a byte each. `target` is their width in memory, in bits.
void runLoadBytes(Warp &warp, I in, Mask mask) {
  Place rows[kLanes];
  locateRows(warp, in, &in.operands[in.count], mask, rows);
  uint8_t held[kLanes][16];
  for (unsigned row = 0; row < 8 * in.count; ++row) {
    warp.checkRead(warp.accessor(row), rows[row], 2 * in.target);
    expandChunk(rows[row].bytes, in.target, 0, held[row]);
  }
  for (unsigned i = 0; i < in.count; ++i)
    for (unsigned at = 0; at < 128; ++at)
      warp.row<uint8_t>(in.operands[i])[at] = in.mode
                                                  ? held[i / 2 * 16 + at % 16][i % 2 * 8 + at / 16]
                                                  : held[8 * i + at / 16][at % 16];
}

/// The transpose of a 16 by 8 accumulator of bytes.
void runStoreBytes(Warp &warp, I in, Mask mask) {
  Place rows[kLanes];
  locateRows(warp, in, &in.operands[0], mask, rows);
  for (unsigned row = 0; row < 8 * in.count; ++row) {
    const uint8_t *held = warp.row<uint8_t>(in.operands[2 + row / 8]);
    uint8_t bytes[16];
    for (unsigned at = 0; at < 16; ++at)
      bytes[at] = held[at % 8 * 16 + row % 8 / 2 * 4 + at / 8 * 2 + row % 2];
    warp.store(row, rows[row], bytes, 16);
  }
}

/// Takes the types of the shapes other than m8n8, and says how many registers a matrix fills.
unsigned takeByteShape(Decoder &d) {
  d.requireFamily({100, 120});
  bool loads = d.name == "ldmatrix", square = loads && d.chooseOne({"m8n16", "m16n16"});
  if (!loads)
    d.expect("m16n8");
  d.check(bool(d->mode) == (square || !loads), "this shape needs .trans, or cannot have it");
  if (loads && d.take("b8x16"))
    d->target = d.chooseOne({"b4x16_p64", "b6x16_p32"}) ? 6 : 4;
  else
    d->target = bitsOf(d.takeType({B8}));
  return square ? 2 : 1;
}

void takeAligned(Decoder &d) {
  d.expect("sync");
  d.expect("aligned");
  d->flow = Flow::Aligned;
}

void decodeMatrixMove(Decoder &d) {
  takeAligned(d);
  d->mode = d.take("trans");
  bool bytes = !d.take("m8n8");
  unsigned registers = 1;
  if (bytes)
    registers = takeByteShape(d);
  else
    d.takeType({B16});
  if (d.name == "movmatrix") {
    d.check(d->mode && !bytes, "movmatrix needs .m8n8 and .trans");
    d.uniform(B32, 1);
    d->kind = Class::Shuffle;
    d->run = [](Warp &warp, I in, Mask mask) {
      needWholeWarp(warp, mask);
      *warp.row<Block>(in.operands[0]) = transposed(*warp.row<Block>(in.operands[1]));
    };
    return;
  }
  bool loads = d.name == "ldmatrix";
  d.require(loads ? 75 : 90);
  d->count = registers << d.chooseOne({"x1", "x2", "x4"});
  d.check(d->count <= 4, "there are too many matrices");
  if (loads)
    d.results(B32, d->count);
  d->space = d.address(d.takeSpace());
  if (!loads)
    d.sources(B32, d->count);
  d->kind = loads ? Class::Ldmatrix : Class::Stmatrix;
  d->run = bytes ? (loads ? runLoadBytes : runStoreBytes) : loads ? runLoadMatrix : runStoreMatrix;
}

/// `operands` are the scales' register, the first byte of it, and which lanes of each four give it.
void readScales(Warp &warp, I in, const Operand *operands, unsigned rows, float *out) {
  unsigned lanes = rows / 8;
  for (unsigned row = 0; row < rows; ++row) {
    unsigned first = row % 8 * 4;
    uint16_t byte = warp.get(operands[1], first), giver = warp.get(operands[2], first);
    if (byte > 3 || byte % in.count || giver >= 4 / lanes)
      warp.fault(Fault::Kind::IllegalInstruction, first,
                 "a selector of mma's scales is out of range");
    uint32_t word = warp.get(operands[0], first + giver * lanes + row / 8);
    for (unsigned i = 0; i < in.count; ++i)
      *out++ = decodeFloat(uint8_t(word >> 8 * (byte + i)), Type(in.mode));
  }
}

/// `table` holds m, k, and where the registers of a, b and c start among the operands. With block
/// scales, `count` says how many a row has, `mode` is their type, and they are the last six
/// operands.
void runMma(Warp &warp, I in, Mask mask) {
  needWholeWarp(warp, mask);
  Shape shape{in.table[0], 8, in.table[1]};
  const Operand *operands = in.operands.data();
  float a[16 * 64], columns[8 * 64], b[64 * 8], aScales[16 * 4], bScales[8 * 4];
  readOperand(warp, operands + in.table[2], in.sourceType, shape.m, shape.k, a);
  readOperand(warp, operands + in.table[3], in.otherType, 8, shape.k, columns);
  for (unsigned k = 0; k < shape.k; ++k)
    for (unsigned n = 0; n < 8; ++n)
      b[k * 8 + n] = columns[n * shape.k + k];
  Scales scales{Type(in.mode), in.count, aScales, bScales};
  if (in.count) {
    readScales(warp, in, &in.operands.end()[-6], shape.m, aScales);
    readScales(warp, in, &in.operands.end()[-3], shape.n, bScales);
  }
  accumulate(warp, in, operands, operands + in.table[4], a, b, shape, in.count ? &scales : nullptr);
}

void runDoubleMma(Warp &warp, I in, Mask mask) {
  needWholeWarp(warp, mask);
  unsigned halves = in.table[0] / 8;
  auto at = [&](unsigned operand, unsigned lane) {
    return warp.row<double>(in.operands[operand])[lane];
  };
  double results[4][kLanes];
  for (unsigned i = 0; i < 2 * halves; ++i) {
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      unsigned row = lane / 4, column = lane % 4 * 2 + i % 2;
      double sum = at(in.table[4] + i, lane);
      for (unsigned k = 0; k < in.table[1]; ++k)
        sum = std::fma(at(in.table[2] + k / 4 * halves + i / 2, 4 * row + k % 4),
                       at(in.table[3] + k / 4, 4 * column + k % 4), sum);
      results[i][lane] = sum;
    }
  }
  for (unsigned i = 0; i < 2 * halves; ++i)
    warp.setLanes(in.operands[i], results[i], kAllLanes);
}

/// The first architecture with this product, or 0 if there is none.
int firstWith(Shape shape, Type result, Type a, Type b) {
  unsigned depthBytes = shape.k * bytesOf(a);
  bool usual = shape.m == 16 && (depthBytes == 16 || depthBytes == 32);
  if (shape.n != 8 || (a != b && (bytesOf(a) != 1 || bytesOf(b) != 1 || isFloat(a) != isFloat(b))))
    return 0;
  if (a == F64 && result == F64 && shape.m == 16)
    return shape.k == 4 || shape.k == 8 || shape.k == 16 ? 90 : 0;
  if (a == F64)
    return result == F64 && shape.m == 8 && shape.k == 4 ? 80 : 0;
  if (isInteger(a))
    return result == S32 && (usual || (shape.m == 8 && shape.k == 16)) ? 80 : 0;
  bool fits = result == F32 || (result == F16 && a != BF16 && a != TF32);
  return !usual || !fits ? 0 : bytesOf(a) == 1 ? 89 : 80;
}

/// The products of sm_120 that name a .kind, once the other types are taken.
void decodeKind(Decoder &d, unsigned kind, Shape shape) {
  enum { Plain, Mx, Mx4, Nv4 };
  d.requireFamily({120});
  bool packed = kind >= Mx4;
  auto fits = [&](Type type) {
    return packed ? type == E2M1 : isFloat(type) && bytesOf(type) == 1;
  };
  d.check(shape.m == 16 && shape.n == 8 && shape.k == (packed ? 64 : 32) && fits(d->sourceType) &&
              fits(d->otherType) && (d->type == F32 || (d->type == F16 && kind == Plain)),
          "there is no product of this shape and these types");
  if (packed)
    d->sourceType = d->otherType = E2M1x2;
  if (kind == Plain)
    return;
  d.expect("block_scale");
  int size = d.choose({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X"});
  d->count = size >= 0 ? 1 << size : kind;
  Type scale = d.takeType({UE8M0, UE4M3});
  d->mode = uint32_t(scale);
  d.check((kind == Nv4 ? size > 0 : d->count == kind) && (scale == UE8M0 || d->count == 4),
          "these scales do not fit the kind");
}

void decodeMma(Decoder &d) {
  takeAligned(d);
  Shape shape = takeShape(d);
  d.check(d.chooseOne({"row", "col"}) == 0 && d.take("col"), "the layouts must be .row.col");
  Type result = d->type = d.takeType({F16, F32, F64, S32});
  Type a = d->sourceType = d.takeType({F16, BF16, TF32, F64, E4M3, E5M2, E2M1, E2M3, E3M2, S8, U8});
  Type b = d->otherType = d.takeType({F16, BF16, TF32, F64, E4M3, E5M2, E2M1, E2M3, E3M2, S8, U8});
  d.takeType({result});
  d->finite = result == S32 && d.take("satfinite");
  if (result == F64)
    d.takeRounding();
  if (int kind = d.choose({"kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"});
      kind >= 0) {
    decodeKind(d, kind, shape);
  } else {
    int sm = firstWith(shape, result, a, b);
    d.check(sm && a < E2M1 && b < E2M1, "there is no product of this shape and these types");
    d.require(sm);
  }
  Type word = result == F64 ? B64 : B32;
  unsigned perRegister = kLanes * bytesOf(word) * chunkWidth(d->sourceType) / 16;
  unsigned accumulators = accumulatorRegisters(result, shape.m, 8);
  d.results(word, accumulators);
  d->table = {shape.m, shape.k};
  for (unsigned count :
       {shape.m * shape.k / perRegister, 8 * shape.k / perRegister, accumulators}) {
    d->table.push_back(d->operands.size());
    d.sources(word, count);
  }
  for (unsigned side = 0; d->count && side < 2; ++side) {
    d.source(B32);
    d.sources(U16, 2);
  }
  d->kind = Class::Mma;
  d->run = result == F64 ? runDoubleMma : runMma;
  useHostRounding(d);
}

} // namespace

void addMatrixOpcodes(Opcodes &opcodes) {
  opcodes.insert({{"ldmatrix", decodeMatrixMove},
                  {"stmatrix", decodeMatrixMove},
                  {"movmatrix", decodeMatrixMove},
                  {"mma", decodeMma}});
}

} // namespace tegula::sim
