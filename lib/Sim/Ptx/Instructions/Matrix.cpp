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

void takeAligned(Decoder &d) {
  d.expect("sync");
  d.expect("aligned");
  d->flow = Flow::Aligned;
}

void decodeMatrixMove(Decoder &d) {
  takeAligned(d);
  d.expect("m8n8");
  d.takeType({B16});
  d->mode = d.take("trans");
  if (d.name == "movmatrix") {
    d.check(d->mode, ".trans is missing");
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
  d->count = 1 << d.chooseOne({"x1", "x2", "x4"});
  if (loads)
    d.results(B32, d->count);
  d->space = d.address(d.takeSpace());
  if (!loads)
    d.sources(B32, d->count);
  d->kind = loads ? Class::Ldmatrix : Class::Stmatrix;
  d->run = loads ? runLoadMatrix : runStoreMatrix;
}

/// `table` holds m, k, and where the registers of a, b and c start among the operands.
void runMma(Warp &warp, I in, Mask mask) {
  needWholeWarp(warp, mask);
  Shape shape{in.table[0], 8, in.table[1]};
  const Operand *operands = in.operands.data();
  float a[16 * 32], columns[8 * 32], b[32 * 8];
  readOperand(warp, operands + in.table[2], in.sourceType, shape.m, shape.k, a);
  readOperand(warp, operands + in.table[3], in.otherType, 8, shape.k, columns);
  for (unsigned k = 0; k < shape.k; ++k)
    for (unsigned n = 0; n < 8; ++n)
      b[k * 8 + n] = columns[n * shape.k + k];
  accumulate(warp, in, operands, operands + in.table[4], a, b, shape);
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

void decodeMma(Decoder &d) {
  takeAligned(d);
  Shape shape = takeShape(d);
  d.check(d.chooseOne({"row", "col"}) == 0 && d.take("col"), "the layouts must be .row.col");
  Type result = d->type = d.takeType({F16, F32, F64, S32});
  Type a = d->sourceType = d.takeType({F16, BF16, TF32, F64, E4M3, E5M2, S8, U8});
  Type b = d->otherType = d.takeType({F16, BF16, TF32, F64, E4M3, E5M2, S8, U8});
  d.takeType({result});
  d->finite = result == S32 && d.take("satfinite");
  if (result == F64)
    d.takeRounding();
  int sm = firstWith(shape, result, a, b);
  d.check(sm, "there is no product of this shape and these types");
  d.require(sm);
  Type word = result == F64 ? B64 : B32;
  unsigned perRegister = kLanes * bytesOf(word) / bytesOf(a);
  unsigned accumulators = accumulatorRegisters(result, shape.m, 8);
  d.results(word, accumulators);
  d->table = {shape.m, shape.k};
  for (unsigned count :
       {shape.m * shape.k / perRegister, 8 * shape.k / perRegister, accumulators}) {
    d->table.push_back(d->operands.size());
    d.sources(word, count);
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
