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

/// Whether the bases stay inside the cover of `shape` and reach all of it.
bool covers(ArrayRef<Basis> bases, ArrayRef<int64_t> shape) {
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

LogicalResult verifyProduct(Operation *op) {
  RankedTensorType a = tileOf(op->getOperand(0)), b = tileOf(op->getOperand(1));
  ArrayRef<int64_t> result = tileOf(op->getResult(0)).getShape();
  int64_t rank = result.size();
  if (rank < 2 || a.getRank() != rank || b.getRank() != rank ||
      a.getShape().drop_back() != result.drop_back() ||
      b.getShape().drop_back(2) != result.drop_back(2) || b.getShape().back() != result.back() ||
      a.getShape().back() != b.getShape()[rank - 2])
    return op->emitOpError("expects shapes [m, k], [k, n] and [m, n] after the same batch axes");
  if (a.getElementType() != b.getElementType())
    return op->emitOpError("expects operands of one element type");
  return success();
}

template <typename Op> LogicalResult verifyTensorProduct(Op op) {
  if (int64_t(op.getWarps().size()) != op.getType().getRank() ||
      !llvm::all_of(op.getWarps(), [](int64_t n) { return n > 0 && llvm::isPowerOf2_64(n); }))
    return op.emitOpError("expects a power of two of warps along each axis");
  return verifyProduct(op);
}

} // namespace

LogicalResult LinearAttr::verify(Complain complain, ArrayAttr registers, ArrayAttr lanes,
                                 ArrayAttr warps) {
  if (lanes.size() != 5)
    return complain() << "expects five lane bases, for the 32 lanes of a warp";
  return verifyBases(complain, {registers, lanes, warps});
}

LogicalResult SharedAttr::verify(Complain complain, ArrayAttr offsets) {
  return verifyBases(complain, {offsets});
}

LogicalResult BufferType::verify(Complain complain, RankedTensorType tile) {
  auto layout = dyn_cast_if_present<SharedAttr>(tile.getEncoding());
  if (!layout || !tile.hasStaticShape() ||
      !covers(*readBases({layout.getOffsets()}), tile.getShape()))
    return complain() << "a buffer needs a shared layout that covers its tile";
  return success();
}

LogicalResult ConvertOp::verify() {
  for (RankedTensorType tile : {getSource().getType(), getType()}) {
    auto layout = dyn_cast_if_present<LinearAttr>(tile.getEncoding());
    if (!layout ||
        !covers(*readBases({layout.getRegisters(), layout.getLanes(), layout.getWarps()}),
                tile.getShape()))
      return emitOpError("expects linear layouts that cover the tile");
  }
  return expectSameTile(*this, getSource().getType(), getType());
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

LogicalResult CopyOp::verify() {
  return expectSameTile(*this, cast<RankedTensorType>(tile::pointeesOf(getPointer().getType())),
                        tileOf(getBuffer()));
}

LogicalResult TensorMapOp::verify() {
  if (!llvm::is_contained({16u, 32u, 64u, 128u}, getWidth()))
    return emitOpError("expects a width of 16, 32, 64 or 128 bytes");
  return success();
}

LogicalResult TMALoadOp::verify() {
  return expectOffsetPerAxis(*this, getBuffer(), getOffsets().size());
}

LogicalResult TMAStoreOp::verify() {
  return expectOffsetPerAxis(*this, getBuffer(), getOffsets().size());
}

LogicalResult FMAOp::verify() { return verifyProduct(*this); }

LogicalResult MMAOp::verify() { return verifyTensorProduct(*this); }

LogicalResult WGMMAOp::verify() {
  if (getWarps().size() != 2 || getWarps().front() < 4)
    return emitOpError("expects matrices, with at least four warps along their rows");
  return verifyTensorProduct(*this);
}

} // namespace tegula::tilegpu
