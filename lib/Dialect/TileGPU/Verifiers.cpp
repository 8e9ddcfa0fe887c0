#include "tegula/Dialect/TileGPU/TileGPU.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace tegula::tilegpu {
namespace {

using Complain = function_ref<InFlightDiagnostic()>;
using Basis = SmallVector<int64_t>;

/// The bases of all `groups`, if each is a list of coordinates and all have one length.
std::optional<SmallVector<Basis>> readBases(ArrayRef<ArrayAttr> groups) {
  SmallVector<Basis> bases;
  for (ArrayAttr group : groups) {
    for (Attribute entry : group) {
      auto coordinates = dyn_cast<ArrayAttr>(entry);
      if (!coordinates || (!bases.empty() && coordinates.size() != bases.front().size()))
        return std::nullopt;
      Basis &basis = bases.emplace_back();
      for (Attribute coordinate : coordinates) {
        auto number = dyn_cast<IntegerAttr>(coordinate);
        if (!number || !number.getType().isSignlessInteger(64) || number.getInt() < 0)
          return std::nullopt;
        basis.push_back(number.getInt());
      }
    }
  }
  return bases;
}

LogicalResult verifyBases(Complain complain, ArrayRef<ArrayAttr> groups) {
  if (!readBases(groups))
    return complain() << "expects each basis to be a list of coordinates, all of one length";
  return success();
}

/// Whether the bases stay inside the padded `shape` and reach all of it.
bool spans(ArrayRef<Basis> bases, ArrayRef<int64_t> shape) {
  SmallVector<uint64_t> independent;
  for (const Basis &basis : bases) {
    if (basis.size() != shape.size())
      return false;
    uint64_t flat = 0;
    for (auto [coordinate, size] : llvm::zip(basis, shape)) {
      if (uint64_t(coordinate) >= llvm::PowerOf2Ceil(size))
        return false;
      flat = flat * llvm::PowerOf2Ceil(size) + coordinate;
    }
    for (uint64_t earlier : independent)
      flat = std::min(flat, flat ^ earlier);
    if (flat)
      independent.push_back(flat);
  }
  size_t bits = 0;
  for (int64_t size : shape)
    bits += llvm::Log2_64_Ceil(size);
  return independent.size() == bits;
}

RankedTensorType tileOf(Value value) {
  if (auto matrix = dyn_cast<TMemType>(value.getType()))
    return matrix.getTile();
  auto buffer = dyn_cast<BufferType>(value.getType());
  return buffer ? buffer.getTile() : cast<RankedTensorType>(value.getType());
}

LogicalResult expectSameTile(Operation *op, RankedTensorType a, RankedTensorType b) {
  if (a.getShape() == b.getShape() && a.getElementType() == b.getElementType())
    return success();
  return op->emitOpError("expects one shape and element type on both sides");
}

LogicalResult expectOffsetPerAxis(Operation *op, Value buffer, size_t offsets) {
  if (int64_t(offsets) == tileOf(buffer).getRank())
    return success();
  return op->emitOpError("expects one offset for each axis of the buffer");
}

template <typename Op> LogicalResult verifyBlock(Op op) {
  if (failed(expectOffsetPerAxis(op, op.getBuffer(), op.getOffsets().size())))
    return failure();
  return tile::verifyOffsets(op, op.getOffsets().getTypes(), tileOf(op.getBuffer()).getShape());
}

template <typename Op> LogicalResult verifyScaledDot(Op op, int64_t parts = 1) {
  RankedTensorType a = tileOf(op.getA()), b = tileOf(op.getB());
  RankedTensorType left = tileOf(op.getAScale()), right = tileOf(op.getBScale());
  ArrayRef<int64_t> result = tileOf(op->getOperand(2)).getShape();
  int64_t rank = result.size();
  auto depth = [](RankedTensorType operand, int64_t axis) {
    return operand.getDimSize(axis) * (operand.getElementType().isInteger() ? 2 : 1);
  };
  if (rank < 2 || a.getRank() != rank || b.getRank() != rank || left.getRank() != rank ||
      right.getRank() != rank || a.getShape().drop_back() != result.drop_back() ||
      b.getShape().back() * parts != result.back() || depth(a, rank - 1) != depth(b, rank - 2))
    return op.emitOpError("expects shapes [m, k], [k, n] and [m, n] after the same batch axes");
  if (left.getElementType() != right.getElementType() ||
      left.getShape().back() != right.getShape().back())
    return op.emitOpError("expects scales of one type, and as many groups on both sides");
  return success();
}

/// `b` holds one of `parts` of the columns.
LogicalResult verifyDot(Operation *op, int64_t parts = 1) {
  RankedTensorType a = tileOf(op->getOperand(0)), b = tileOf(op->getOperand(1));
  ArrayRef<int64_t> result = tileOf(op->getOperand(2)).getShape();
  int64_t rank = result.size();
  if (rank < 2 || a.getRank() != rank || b.getRank() != rank ||
      a.getShape().drop_back() != result.drop_back() ||
      b.getShape().drop_back(2) != result.drop_back(2) ||
      b.getShape().back() * parts != result.back() || a.getShape().back() != b.getShape()[rank - 2])
    return op->emitOpError("expects shapes [m, k], [k, n] and [m, n] after the same batch axes");
  if (a.getElementType() != b.getElementType())
    return op->emitOpError("expects operands of one element type");
  return success();
}

template <typename Op> LogicalResult verifyTensorCoreDot(Op op) {
  if (int64_t(op.getWarps().size()) != op.getType().getRank() ||
      !llvm::all_of(op.getWarps(), [](int64_t n) { return n > 0 && llvm::isPowerOf2_64(n); }))
    return op.emitOpError("expects a power of two of warps along each axis");
  return verifyDot(op);
}

template <typename Op> LogicalResult verifyRound(Op op, Type value) {
  size_t bits = 0;
  if (auto tile = dyn_cast<RankedTensorType>(value))
    for (int64_t size : tile.getShape())
      bits += llvm::Log2_64_Ceil(size);
  if (op.getOffsets().size() != bits)
    return op.emitOpError("expects an offset for each bit of a position");
  if (op.getRound() & ~op.getRounds())
    return op.emitOpError("expects a round that lies within the mask of rounds");
  return success();
}

LogicalResult expectStridePerAxis(Operation *op, Value tile, size_t strides) {
  if (int64_t(strides) == tileOf(tile).getRank())
    return success();
  return op->emitOpError("expects one stride for each axis of the tile");
}

/// `copies` is how many sources there are for each result.
template <typename Op> LogicalResult verifyCombining(Op op, size_t copies) {
  size_t count = op->getNumResults();
  if (!count || op.getSources().size() != copies * count)
    return op.emitOpError("expects ") << copies << " source(s) for each result, and a result";
  if (op.getAxis() >= uint64_t(tileOf(op.getSources().front()).getRank()))
    return op.emitOpError("expects an axis of its sources");
  SmallVector<Type> elements;
  for (Value result : op.getCombined())
    elements.push_back(getElementTypeOrSelf(result));
  Block &body = op.getCombiner().front();
  auto yield = body.empty() ? YieldOp() : dyn_cast<YieldOp>(body.back());
  if (!yield || !llvm::equal(yield.getOperandTypes(), elements) ||
      !llvm::equal(body.getArgumentTypes(), llvm::concat<Type>(elements, elements)))
    return op.emitOpError("expects a combiner from each element type twice to each once");
  return success();
}

bool makesTile(Operation &op) {
  auto visit = [](Operation *inner) {
    bool found = llvm::any_of(inner->getResultTypes(), llvm::IsaPred<RankedTensorType>);
    return found ? WalkResult::interrupt() : WalkResult::advance();
  };
  return op.walk(visit).wasInterrupted();
}

} // namespace

LogicalResult LinearAttr::verify(Complain complain, ArrayAttr registers, ArrayAttr lanes,
                                 ArrayAttr warps) {
  return verifyBases(complain, {registers, lanes, warps});
}

LogicalResult SharedAttr::verify(Complain complain, ArrayAttr offsets) {
  return verifyBases(complain, {offsets});
}

LogicalResult BufferType::verify(Complain complain, RankedTensorType tile) {
  auto layout = dyn_cast_if_present<SharedAttr>(tile.getEncoding());
  if (!layout || !tile.hasStaticShape() ||
      !spans(*readBases({layout.getOffsets()}), tile.getShape()))
    return complain() << "a buffer needs a shared layout that spans its tile";
  return success();
}

LogicalResult TMemType::verify(Complain complain, RankedTensorType tile) {
  if (tile.getRank() != 2 || !tile.hasStaticShape() || tile.getDimSize(0) <= 32)
    return complain() << "tensor memory holds matrices of more than 32 rows";
  return success();
}

LogicalResult ConvertOp::verify() {
  for (RankedTensorType tile : {getSource().getType(), getType()}) {
    auto layout = dyn_cast_if_present<LinearAttr>(tile.getEncoding());
    if (!layout || !spans(*readBases({layout.getRegisters(), layout.getLanes(), layout.getWarps()}),
                          tile.getShape()))
      return emitOpError("expects linear layouts that span the tile");
  }
  return expectSameTile(*this, getSource().getType(), getType());
}

LogicalResult FlipOp::verify() {
  uint64_t whole = 0;
  for (int64_t size : getType().getShape())
    whole = whole << llvm::Log2_64_Ceil(size) | (llvm::isPowerOf2_64(size) ? size - 1 : 0);
  if (getBits() & ~whole)
    return emitOpError("expects bits of axes whose sizes are powers of two");
  return success();
}

LogicalResult TransposeOp::verify() {
  RankedTensorType source = tileOf(getSource());
  Basis shape(source.getShape());
  if (shape.size() < 2)
    return emitOpError("expects at least two axes");
  std::swap(shape.back(), shape[shape.size() - 2]);
  return expectSameTile(*this, RankedTensorType::get(shape, source.getElementType()),
                        tileOf(getResult()));
}

LogicalResult SqueezeOp::verify() {
  auto squeezed = [](Value buffer) {
    Basis shape(tileOf(buffer).getShape());
    llvm::erase(shape, 1);
    return RankedTensorType::get(shape, tileOf(buffer).getElementType());
  };
  return expectSameTile(*this, squeezed(getSource()), squeezed(getResult()));
}

LogicalResult RearrangeOp::verify() {
  RankedTensorType source = tileOf(getSource()), result = tileOf(getResult());
  if (source.getNumElements() != result.getNumElements() ||
      source.getElementType() != result.getElementType())
    return emitOpError("expects as many elements of one type on both sides");
  return success();
}

LogicalResult ReadLineOp::verify() {
  RankedTensorType whole = tileOf(getBuffer());
  Basis shape(whole.getShape());
  if (!shape.empty())
    shape.back() = 1;
  return expectSameTile(*this, RankedTensorType::get(shape, whole.getElementType()), getType());
}

LogicalResult WriteOp::verify() {
  return expectSameTile(*this, tileOf(getBuffer()), tileOf(getValue()));
}

LogicalResult ReadOp::verify() {
  RankedTensorType whole = tileOf(getBuffer()), part = getType();
  if (part.getRank() != whole.getRank() || part.getElementType() != whole.getElementType())
    return emitOpError("expects the buffer's rank and element type");
  if (failed(expectOffsetPerAxis(*this, getBuffer(), getOrigin().size())))
    return failure();
  for (auto [start, size, limit] : llvm::zip(getOrigin(), part.getShape(), whole.getShape()))
    if (size < 1 || start < 0 || start % llvm::PowerOf2Ceil(size) ||
        uint64_t(start + size) > llvm::PowerOf2Ceil(limit))
      return emitOpError("expects an aligned part inside the buffer");
  return success();
}

LogicalResult PartitionOp::verifyRegions() {
  Operation *next = (*this)->getNextNode();
  if (!next || !(isa<PartitionOp>(next) || next->getName().getStringRef() == "func.return"))
    return emitOpError("expects to be among the last ops of a kernel");
  if (!llvm::isPowerOf2_64(getNumWarps()))
    return emitOpError("expects a power of two of warps");
  Block &body = getRegion().front();
  if (body.getNumArguments() || body.empty() || !isa<YieldOp>(body.back()) ||
      body.back().getNumOperands())
    return emitOpError("expects a region that takes and yields nothing");
  for (Operation &op : *(*this)->getBlock())
    if (!isa<PartitionOp>(op) && makesTile(op))
      return emitOpError("expects no tile outside the partitions");
  return success();
}

LogicalResult CollectOp::verify() {
  size_t count = getSources().size();
  if (!count || !getNumResults() || getNumResults() % count)
    return emitOpError("expects sources, and a result for each from each block");
  for (auto [position, type] : llvm::enumerate(getResultTypes()))
    if (type != getSources()[position % count].getType())
      return emitOpError("expects each result to have its source's type");
  return success();
}

LogicalResult PutOp::verify() { return verifyRound(*this, getValue().getType()); }

LogicalResult GetOp::verify() { return verifyRound(*this, getType()); }

LogicalResult SpillOp::verify() {
  return expectStridePerAxis(*this, getValue(), getStrides().size());
}

LogicalResult FetchOp::verify() {
  if (getIndices() && (!getAxis() || !getLast() || *getAxis() >= getStrides().size()))
    return emitOpError("expects an axis and a last index with its indices");
  return expectStridePerAxis(*this, getResult(), getStrides().size());
}

LogicalResult FoldOp::verifyRegions() { return verifyCombining(*this, 1); }

LogicalResult ScanAcrossOp::verifyRegions() { return verifyCombining(*this, 2); }

LogicalResult CopyOp::verify() {
  return expectSameTile(*this, cast<RankedTensorType>(tile::pointeesOf(getPointer().getType())),
                        tileOf(getBuffer()));
}

LogicalResult TensorMapOp::verify() {
  if (!llvm::is_contained({16u, 32u, 64u, 128u, 256u}, getWidth()))
    return emitOpError("expects a width of 16, 32, 64, 128 or 256 bytes");
  return success();
}

LogicalResult TMALoadOp::verify() { return verifyBlock(*this); }

LogicalResult TMAStoreOp::verify() { return verifyBlock(*this); }

LogicalResult SuitsTMAOp::verify() { return verifyBlock(*this); }

LogicalResult LoadBlockOp::verify() { return verifyBlock(*this); }

LogicalResult FMAOp::verify() { return verifyDot(*this); }

LogicalResult MMAOp::verify() { return verifyTensorCoreDot(*this); }

LogicalResult ScaledMMAOp::verify() { return verifyScaledDot(*this); }

LogicalResult WGMMAOp::verify() {
  if (getWarps().size() != 2 || getWarps().front() < 4)
    return emitOpError("expects matrices, with at least four warps along their rows");
  return verifyTensorCoreDot(*this);
}

LogicalResult TMemStoreOp::verify() {
  return expectSameTile(*this, tileOf(getBuffer()), tileOf(getValue()));
}

LogicalResult TMemLoadOp::verify() { return expectSameTile(*this, tileOf(getBuffer()), getType()); }

LogicalResult TCMMAOp::verify() { return verifyDot(*this, getPaired() ? 2 : 1); }

LogicalResult TCScaledMMAOp::verify() { return verifyScaledDot(*this, getPaired() ? 2 : 1); }

} // namespace tegula::tilegpu
