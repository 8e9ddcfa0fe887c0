// tcgen05.mma: one thread starts a product whose accumulator is in tensor memory.
//
// `mode` is the Kind, `count` the scales in a row, and `target` the halvings of the accumulator.
// `space` is where A is.

#include "Fragments.h"
#include "TensorMemory.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;

enum Kind : uint32_t { kF16, kTf32, kF8, kI8, kMx8, kMx4, kNv4 };
/// Where each operand starts. An address takes two.
enum Position : unsigned {
  kD = 0,
  kA = 2,
  kB = 4,
  kDescriptor,
  kScaleA,
  kScaleB = 8,
  kAdds = 10,
  kDisabled
};

constexpr unsigned kBand = TensorMemory::kBand, kDeepest = 64, kWidest = 256;

/// The instruction descriptor.
struct Description {
  Description(const PipedOperation &operation, uint32_t bits) {
    I in = *operation.warp.current;
    auto field = [&](unsigned first, unsigned width) -> unsigned {
      return bits >> first & lowBits(width);
    };
    auto check = [&](bool condition, const char *rule) {
      if (!condition)
        operation.refuse(formatted(
            "the instruction descriptor %#x does not fit this tcgen05.mma: %s", bits, rule));
    };
    Kind kind{in.mode};
    bool scaled = kind >= kMx8;
    constexpr Type kNone = Pred;
    constexpr Type kInputs[][8] = {{F16, BF16},
                                   {kNone, kNone, TF32},
                                   {E4M3, E5M2, kNone, E2M3, E3M2, E2M1},
                                   {U8, S8},
                                   {E4M3, E5M2, kNone, E2M3, E3M2, E2M1},
                                   {kNone, E2M1x2},
                                   {kNone, E2M1x2}};
    constexpr Type kResults[] = {F16, F32, S32, kNone};
    product = {Class::Tcgen05, scaled ? F32 : kResults[field(4, 2)], kInputs[kind][field(7, 3)],
               kInputs[kind][field(10, 3)]};
    check(product.a != kNone && product.b != kNone && (kind != kF16 || product.a == product.b),
          "the kind has no such input types");
    check(kind == kI8 ? product.result == S32
                      : product.result == F32 ||
                            (product.result == F16 && (kind == kF8 || product.a == F16)),
          "the kind has no such accumulator");
    check(!field(2, 1) && !(kind >= kMx4 && field(31, 1)),
          "the simulator lacks sparse products and K = 96");
    check(!(bits & (scaled        ? 0x8700004b
                    : kind == kI8 ? 0x20806040
                                  : 0x20800048)),
          "a reserved bit is set");
    saturates = field(3, 1);
    negates = field(13, 1) != field(14, 1);
    flipsA = field(15, 1);
    flipsB = field(16, 1);
    unsigned programs = in.byPair ? 2 : 1;
    shape = {field(24, 5) * 16 / programs, field(17, 6) * 8, 2 * chunkWidth(product.a)};
    unsigned step = 8 * programs;
    if ((kind == kI8 && (in.byPair || shape.n > 32)) || (flipsB && bytesOf(product.b) == 1))
      step *= 2;
    check((shape.m == 128 || (shape.m == 64 && (in.byPair || !scaled))) && shape.n &&
              shape.n <= kWidest && shape.n % step == 0,
          "there is no product of this shape");
    check(!(kind >= kMx4 && (flipsA || flipsB)) && !(flipsA && in.space == Space::Tensor),
          "this operand cannot be transposed");
    if (!scaled)
      return;
    scaleType = field(23, 1) ? UE8M0 : UE4M3;
    firstScaleA = field(29, 2);
    firstScaleB = field(4, 2);
    check((scaleType == UE8M0 || in.count == 4) && (firstScaleA | firstScaleB) % in.count == 0,
          "the scales' type or first byte does not fit their number");
  }

  Product product;
  Shape shape; ///< M counts the rows of one program.
  bool saturates, negates, flipsA, flipsB;
  Type scaleType = UE8M0;
  unsigned firstScaleA = 0, firstScaleB = 0;
};

class Multiplication : PipedOperation, Description {
public:
  Multiplication(Warp &warp, unsigned lane)
      : PipedOperation(warp, lane),
        Description(*this, warp.get(warp.current->operands[kDescriptor], lane)), in(*warp.current),
        d(warp, &in.operands[kD], lane), split(in.byPair && shape.m == 64),
        width(split ? shape.n / 2 : shape.n) {}

  void run() {
    // With 64 rows in one program, each warp has 16 of them, in either half of its lanes.
    bool sparse = shape.m == 64 && !split;
    if (d.lane && !(sparse && d.lane == kBand))
      refuse(formatted("this accumulator cannot start at lane %u of tensor memory", d.lane));
    readB();
    for (unsigned rank : ranks()) {
      Program &owner = warp.reach(lane, rank);
      if (in.space == Space::Shared)
        operand(kA, rank, flipsA).read(warp, by, product.a, flipsA, shape.m, left, shape.k, 1);
      for (unsigned first = d.lane; first < TensorMemory::kRows;
           first += sparse ? 2 * kBand : kBand)
        multiplyBand(owner, first, sparse ? first / kLanes * kBand : first % shape.m);
    }
  }

private:
  SharedMatrix operand(Position position, unsigned rank, bool transposed) const {
    SharedMatrix found = matrix(in.operands[position], rank);
    if (found.inPairs != (transposed && product.a == TF32))
      refuse(
          "transposed tf32 operands, and no others, have the 128-byte swizzle of 32-byte pieces");
    return found;
  }

  /// Each program of a pair holds half of B's columns. If the accumulator is split, the halves stay
  /// apart.
  void readB() {
    unsigned columns = in.byPair ? shape.n / 2 : shape.n;
    float *half = right;
    for (unsigned rank : ranks()) {
      operand(kB, rank, flipsB).read(warp, by, product.b, flipsB, columns, half, 1, width);
      half += split ? shape.k * width : columns;
    }
    for (unsigned i = 0; negates && i < shape.k * shape.n; ++i)
      right[i] = -right[i];
  }

  void readHeldA(Program &owner, unsigned first, float *rows) {
    TensorAddress a(warp, &in.operands[kA], lane);
    if (a.lane != d.lane)
      refuse("A must start in the same lane of tensor memory as the accumulator");
    Band band(warp, by, owner, first, a.column, 8);
    band.read();
    for (unsigned row = 0; row < kBand; ++row)
      decodeElements(band.row(row), shape.k, product.a, rows + row * shape.k);
  }

  /// Each quarter of the lanes has its own copy of the scales, with 32 rows to a column.
  void readScales(Program &owner, Position position, unsigned first, unsigned row, unsigned rows,
                  float *out) {
    TensorAddress start(warp, &in.operands[position], lane);
    if (start.lane)
      refuse("scales must start in lane 0 of tensor memory");
    unsigned firstByte = position == kScaleA ? firstScaleA : firstScaleB;
    for (unsigned end = row + rows; row < end; row += kBand) {
      Band band(warp, by, owner, first / kLanes * kLanes + row % kLanes,
                start.column + row / kLanes, 1);
      band.read();
      for (unsigned i = 0; i < std::min(kBand, end - row); ++i)
        for (unsigned byte = firstByte; byte < firstByte + in.count; ++byte)
          *out++ = decodeFloat(uint8_t(*band.row(i) >> 8 * byte), scaleType);
    }
  }

  /// The 16 lanes from `first`, which hold the rows from `row`.
  void multiplyBand(Program &owner, unsigned first, unsigned row) {
    float *a = left + row * shape.k, *b = right + (split ? first / 64 * shape.k * width : 0);
    if (in.space == Space::Tensor)
      readHeldA(owner, first, a);
    float aScales[kBand * 4], bScales[kWidest * 4], sums[kBand * kWidest];
    if (in.count) {
      readScales(owner, kScaleA, first, row, kBand, aScales);
      readScales(owner, kScaleB, first, 0, width, bScales);
    }
    Band band(warp, by, owner, first, d.column, width);
    bool adds = warp.get(in.operands[kAdds], lane) & 1;
    adds ? band.modify() : band.write();
    Shape part{kBand, width, shape.k};
    Scales scales{scaleType, in.count, aScales, bScales};
    if (product.result == S32) {
      multiplyIntegers(sums, a, b, part);
    } else {
      for (unsigned i = 0; i < kBand; ++i)
        readSums(adds ? band.row(i) : nullptr, sums + i * width);
      addFloatProducts(warp.grid->launch, product, sums, a, b, part, in.count ? &scales : nullptr);
    }
    unsigned word = kDisabled + first / kLanes + (in.byPair ? owner.rank % 2 * 4 : 0);
    uint32_t disabled =
        word < in.operands.size() ? warp.get(in.operands[word], lane) >> first % kLanes : 0;
    for (unsigned i = 0; i < kBand; ++i)
      if (!(disabled >> i & 1))
        writeSums(sums + i * width, adds, band.row(i));
  }

  void readSums(const uint32_t *words, float *sums) const {
    if (!words)
      std::fill_n(sums, width, 0);
    else if (product.result == F16)
      std::transform(words, words + width, sums, halfToFloat);
    else
      std::memcpy(sums, words, 4 * width);
    for (unsigned i = 0; in.target && i < width; ++i)
      sums[i] /= 1 << in.target;
  }

  void writeSums(const float *sums, bool adds, uint32_t *words) const {
    if (product.result == F32) {
      std::memcpy(words, sums, 4 * width);
      return;
    }
    for (unsigned i = 0; i < width; ++i) {
      if (product.result == F16) {
        words[i] = encodeFloat(sums[i], F16);
        continue;
      }
      int64_t sum = (adds ? int32_t(words[i]) : 0) + int64_t(sums[i]);
      words[i] = saturates ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum;
    }
  }

  I in;
  TensorAddress d;
  /// A pair with 64 rows each keeps the right half of the accumulator in lanes 64 to 127.
  bool split;
  unsigned width;
  float left[TensorMemory::kRows * kDeepest], right[kDeepest * kWidest];
};

void runProduct(Warp &warp, I, Mask mask) {
  for (unsigned lane : Lanes{mask})
    Multiplication(warp, lane).run();
}

void takeScales(Decoder &d) {
  d.expect("block_scale");
  unsigned usual = d->mode == kMx8 ? 1 : 2;
  int size = d.choose({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X", "block16", "block32"});
  d->count = size < 0 || size == 4 ? usual : size == 3 ? 4 : 1 << size;
  d.check(d->mode == kNv4 ? size > 0 : d->count == usual, "these scales do not fit the kind");
  addTensorAddress(d);
  addTensorAddress(d);
}

} // namespace

void decodeTensorProduct(Decoder &d) {
  d->mode = d.chooseOne({"kind::f16", "kind::tf32", "kind::f8f6f4", "kind::i8", "kind::mxf8f6f4",
                         "kind::mxf4", "kind::mxf4nvf4"});
  d.check(d->mode != kI8 || (d.origin().target == 100 && d.origin().suffix == 'a'),
          "this kind needs sm_100a");
  d.check(!d.take("sp") && !d.take("ws"),
          "the simulator lacks sparse and weight-stationary products");
  d.takePrefixed("collector::a::");
  auto padTo = [&](Position position) {
    while (d->operands.size() < position)
      d.addConstant(0, U64);
  };
  addTensorAddress(d);
  d->space = d.peek().kind == Argument::Address ? Space::Tensor : Space::Shared;
  d->space == Space::Tensor ? addTensorAddress(d) : d.source(B64);
  padTo(kB);
  d.source(B64);
  d.source(B32);
  if (d->mode >= kMx8)
    takeScales(d);
  padTo(kAdds);
  const Argument *disabled =
      d->mode < kMx8 && d.peek().kind == Argument::List ? &d.next() : nullptr;
  d.source(Pred);
  if (disabled) {
    d.check(disabled->items.size() == (d->byPair ? 8 : 4), "the mask needs a bit for each lane");
    for (const Argument &word : disabled->items)
      d.addSource(word, B32);
  }
  if (d->mode <= kTf32 && d.more()) {
    uint64_t halvings = d.immediate();
    d.check(halvings < 16, "the accumulator's scale is 0 to 15");
    d->target = halvings;
  }
  d->kind = Class::Tcgen05;
  d->run = runProduct;
}

} // namespace tegula::sim
