#include "tegula/Dialect/Tile/Tile.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace tegula::tile {
namespace {

using Shape = SmallVector<int64_t>;

Shape shapeOf(Value value) {
  auto tile = dyn_cast<RankedTensorType>(value.getType());
  return tile ? Shape(tile.getShape()) : Shape();
}

LogicalResult expectShape(Operation *op, StringRef role, Value value, ArrayRef<int64_t> expected) {
  if (ArrayRef(shapeOf(value)) == expected)
    return success();
  return op->emitOpError() << "expects " << role << " of shape [" << expected << "], but has "
                           << value.getType();
}

LogicalResult expectAxis(Operation *op, int64_t axis, int64_t count) {
  if (axis >= 0 && axis < count)
    return success();
  return op->emitOpError() << "has axis " << axis << ", outside [0, " << count << ")";
}

LogicalResult expectOnePerAxis(Operation *op, StringRef role, size_t found, size_t rank) {
  if (found == rank)
    return success();
  return op->emitOpError() << "expects " << rank << " " << role << ", but has " << found;
}

LogicalResult verifyViewAccess(Operation *op, ViewType view, Value block, ValueRange offsets,
                               ArrayRef<int64_t> checked) {
  RankedTensorType expected = view.getBlock();
  if (getElementTypeOrSelf(block) != expected.getElementType())
    return op->emitOpError("expects a block of the view's element type");
  for (int64_t axis : checked)
    if (failed(expectAxis(op, axis, expected.getRank())))
      return failure();
  return success(succeeded(expectShape(op, "a block", block, expected.getShape())) &&
                 succeeded(expectOnePerAxis(op, "offsets", offsets.size(), expected.getRank())) &&
                 succeeded(verifyOffsets(op, offsets.getTypes(), expected.getShape())));
}

/// A signed i1 would make true the lesser value, which nothing in the language means.
LogicalResult verifySign(Operation *op, Value tile, bool isUnsigned) {
  Type element = getElementTypeOrSelf(tile);
  if (isUnsigned ? element.isInteger() : !element.isInteger(1))
    return success();
  return op->emitOpError() << "cannot read " << element << " as "
                           << (isUnsigned ? "unsigned" : "signed");
}

template <typename Op> LogicalResult verifySorting(Op op, bool mayShorten) {
  Shape shape = shapeOf(op.getSource()), result = shapeOf(op.getResult());
  if (failed(expectAxis(op, op.getAxis(), shape.size())) ||
      failed(verifySign(op, op.getSource(), op.getIsUnsigned())))
    return failure();
  if (mayShorten && result.size() == shape.size()) {
    int64_t &size = shape[op.getAxis()], kept = result[op.getAxis()];
    if (kept < 1 || kept > size)
      return op.emitOpError() << "cannot keep " << kept << " of " << size << " elements";
    size = kept;
  }
  return expectShape(op, "a result", op.getResult(), shape);
}

/// Takes the shapes of a dot's operands as matrices, whatever their packing.
LogicalResult verifyDotShapes(Operation *op, const Shape &a, const Shape &b) {
  size_t rank = a.size();
  if ((rank != 2 && rank != 3) || b.size() != rank)
    return op->emitOpError("expects two tiles of rank 2, or two of rank 3");
  Shape expectedB = a, expectedResult = a;
  expectedB[rank - 2] = a.back();
  expectedB.back() = expectedResult.back() = b.back();
  if (b != expectedB)
    return op->emitOpError() << "expects b of shape [" << ArrayRef(expectedB) << "], but has ["
                             << ArrayRef(b) << "]";
  return expectShape(op, "a result", op->getResult(0), expectedResult);
}

/// Doubles `shape`, which is that of `matrix`, along its packed axis.
LogicalResult unpack(Operation *op, Value matrix, IntegerAttr packedAxis, Shape &shape) {
  if (getElementTypeOrSelf(matrix).isInteger() != bool(packedAxis))
    return op->emitOpError("expects a packed axis for each operand of i8, and for no other");
  if (!packedAxis)
    return success();
  int64_t axis = packedAxis.getInt(), rank = shape.size();
  if (axis < 0 || axis < rank - 2 || axis >= rank)
    return op->emitOpError("can only be packed along one of the last two axes");
  shape[axis] *= 2;
  return success();
}

/// `shape` is that of the matrix, with K last.
LogicalResult verifyScales(Operation *op, Value scales, Shape shape) {
  Shape found = shapeOf(scales);
  if (found.empty() || found.back() < 1 || shape.back() % found.back())
    return op->emitOpError() << "expects a number of groups that divides " << shape.back();
  shape.back() = found.back();
  return expectShape(op, "scales", scales, shape);
}

template <typename Op> LogicalResult verifyCombining(Op op, bool dropsAxis) {
  if (op.getSources().empty() || op.getSources().size() != op->getNumResults())
    return op.emitOpError("expects one result for each source, and at least one");
  Shape source = shapeOf(op.getSources().front()), combined = source;
  if (failed(expectAxis(op, op.getAxis(), source.size())))
    return failure();
  if (dropsAxis)
    combined.erase(combined.begin() + op.getAxis());

  SmallVector<Type> elements;
  for (auto [input, output] : llvm::zip(op.getSources(), op.getCombined())) {
    if (failed(expectShape(op, "sources", input, source)) ||
        failed(expectShape(op, "results", output, combined)))
      return failure();
    elements.push_back(getElementTypeOrSelf(input));
    if (getElementTypeOrSelf(output) != elements.back())
      return op.emitOpError("expects each result to keep its source's element type");
  }

  Block &body = op.getCombiner().front();
  if (!llvm::equal(body.getArgumentTypes(), llvm::concat<Type>(elements, elements)))
    return op.emitOpError("expects a combiner that takes each element type twice");
  auto yield = body.empty() ? YieldOp() : dyn_cast<YieldOp>(body.back());
  if (!yield || !llvm::equal(yield.getOperandTypes(), elements))
    return op.emitOpError("expects a combiner that yields each element type");
  return success();
}

} // namespace

LogicalResult PointerType::verify(function_ref<InFlightDiagnostic()> emitError, Type pointee) {
  if (pointee.isIntOrFloat() && pointee.getIntOrFloatBitWidth() % 8 == 0)
    return success();
  return emitError() << "a pointer must point to numbers of whole bytes, not to " << pointee;
}

LogicalResult ArangeOp::verify() {
  if (getType().getRank() != 1)
    return emitOpError("expects a result of rank 1");
  int64_t start = getStartAttr().getInt();
  if (!llvm::isInt<32>(start) || !llvm::isInt<32>(start + getType().getNumElements() - 1))
    return emitOpError("has values that do not fit in i32");
  return success();
}

LogicalResult ItemOp::verify() {
  if (getSource().getType().getNumElements() != 1)
    return emitOpError("expects a tile of one element");
  return success();
}

LogicalResult BroadcastOp::verify() {
  Shape from = shapeOf(getSource()), to = shapeOf(getResult());
  if (from.size() != to.size())
    return emitOpError("cannot change the rank");
  for (auto [before, after] : llvm::zip(from, to))
    if (before != 1 && before != after)
      return emitOpError() << "cannot stretch an axis of size " << before << " to " << after;
  return success();
}

LogicalResult ExpandDimsOp::verify() {
  Shape shape = shapeOf(getSource());
  if (failed(expectAxis(*this, getAxis(), shape.size() + 1)))
    return failure();
  shape.insert(shape.begin() + getAxis(), 1);
  return expectShape(*this, "a result", getResult(), shape);
}

LogicalResult ReshapeOp::verify() {
  if (getSource().getType().getNumElements() != getType().getNumElements())
    return emitOpError("cannot change the number of elements");
  return success();
}

LogicalResult PermuteOp::verify() {
  Shape source = shapeOf(getSource()), sorted(getOrder());
  llvm::sort(sorted);
  if (!llvm::equal(sorted, llvm::seq<int64_t>(source.size())))
    return emitOpError("expects an order that names each axis once");
  auto shape = llvm::map_to_vector(getOrder(), [&](int64_t axis) { return source[axis]; });
  return expectShape(*this, "a result", getResult(), shape);
}

LogicalResult SliceOp::verify() {
  Shape source = shapeOf(getSource()), result = shapeOf(getResult());
  if (failed(expectOnePerAxis(*this, "starts", getStarts().size(), source.size())) ||
      failed(expectOnePerAxis(*this, "steps", getSteps().size(), source.size())) ||
      failed(expectOnePerAxis(*this, "result axes", result.size(), source.size())))
    return failure();
  for (auto [start, step, count, size] : llvm::zip(getStarts(), getSteps(), result, source)) {
    int64_t last = start + (count - 1) * step;
    if (step == 0 || std::min(start, last) < 0 || std::max(start, last) >= size)
      return emitOpError() << "steps from " << start << " to " << last << " in an axis of size "
                           << size;
  }
  return success();
}

LogicalResult ConcatOp::verify() {
  Shape shape = shapeOf(getFirst()), second = shapeOf(getSecond());
  if (failed(expectOnePerAxis(*this, "axes in each tile", second.size(), shape.size())) ||
      failed(expectAxis(*this, getAxis(), shape.size())))
    return failure();
  int64_t total = shape[getAxis()] + second[getAxis()];
  shape[getAxis()] = second[getAxis()];
  if (failed(expectShape(*this, "a second tile", getSecond(), shape)))
    return failure();
  shape[getAxis()] = total;
  return expectShape(*this, "a result", getResult(), shape);
}

LogicalResult GatherOp::verify() {
  Shape shape = shapeOf(getSource()), indices = shapeOf(getIndices());
  if (failed(expectOnePerAxis(*this, "axes of indices", indices.size(), shape.size())) ||
      failed(expectAxis(*this, getAxis(), shape.size())))
    return failure();
  if (getElementTypeOrSelf(getSource()) != getType().getElementType())
    return emitOpError("expects the result to keep the source's element type");
  shape[getAxis()] = indices[getAxis()];
  return success(succeeded(expectShape(*this, "indices", getIndices(), shape)) &&
                 succeeded(expectShape(*this, "a result", getResult(), shape)));
}

LogicalResult HintOp::verify() {
  if (llvm::any_of(getValues(), [](int64_t value) { return value < 1; }))
    return emitOpError("expects positive values");
  return expectOnePerAxis(*this, "values", getValues().size(),
                          std::max<size_t>(1, shapeOf(getSource()).size()));
}

LogicalResult LoadOp::verify() {
  if (getNumOperands() == 2)
    return emitOpError("expects mask and other together");
  return success();
}

LogicalResult AtomicRMWOp::verify() {
  bool onFloats = isa<FloatType>(getElementTypeOrSelf(getType()));
  if (getKind() != "xchg" && getKind().starts_with("f") != onFloats)
    return emitOpError() << "cannot apply " << getKind() << " to " << getType();
  return success();
}

LogicalResult MakeViewOp::verify() {
  RankedTensorType block = getType().getBlock();
  if (block.getElementType() != getBase().getType().getPointee())
    return emitOpError("expects a block of what the base points to");
  return success(succeeded(expectOnePerAxis(*this, "sizes", getSizes().size(), block.getRank())) &&
                 succeeded(expectOnePerAxis(*this, "sizes and strides", getNumOperands() - 1,
                                            2 * block.getRank())));
}

LogicalResult ViewLoadOp::verify() {
  return verifyViewAccess(*this, getView().getType(), getResult(), getOffsets(), getChecked());
}

LogicalResult ViewStoreOp::verify() {
  return verifyViewAccess(*this, getView().getType(), getValue(), getOffsets(), getChecked());
}

LogicalResult DotOp::verify() {
  Type operand = getElementTypeOrSelf(getA()), sum = getType().getElementType();
  if (operand != getElementTypeOrSelf(getB()))
    return emitOpError("expects operands of one element type");
  if (isa<FloatType>(operand) != isa<FloatType>(sum) ||
      operand.getIntOrFloatBitWidth() > sum.getIntOrFloatBitWidth())
    return emitOpError() << "cannot accumulate " << operand << " in " << sum;
  return success(succeeded(verifySign(*this, getA(), getAUnsigned())) &&
                 succeeded(verifySign(*this, getB(), getBUnsigned())) &&
                 succeeded(verifyDotShapes(*this, shapeOf(getA()), shapeOf(getB()))));
}

LogicalResult DotScaledOp::verify() {
  Shape a = shapeOf(getA()), b = shapeOf(getB());
  if (failed(unpack(*this, getA(), getAPackedAxisAttr(), a)) ||
      failed(unpack(*this, getB(), getBPackedAxisAttr(), b)) ||
      failed(verifyDotShapes(*this, a, b)))
    return failure();
  std::swap(b[b.size() - 2], b.back());
  return success(succeeded(verifyScales(*this, getAScale(), a)) &&
                 succeeded(verifyScales(*this, getBScale(), b)));
}

LogicalResult SortOp::verify() { return verifySorting(*this, /*mayShorten=*/false); }

LogicalResult TopKOp::verify() { return verifySorting(*this, /*mayShorten=*/true); }

LogicalResult BitonicMergeOp::verify() {
  if (failed(verifySorting(*this, /*mayShorten=*/false)))
    return failure();
  if (!llvm::isPowerOf2_64(getType().getDimSize(getAxis())))
    return emitOpError("expects an axis whose size is a power of two");
  return success();
}

LogicalResult ReduceOp::verifyRegions() { return verifyCombining(*this, /*dropsAxis=*/true); }

LogicalResult ScanOp::verifyRegions() { return verifyCombining(*this, /*dropsAxis=*/false); }

LogicalResult HistogramOp::verify() {
  if (getSource().getType().getRank() != 1 || getType().getRank() != 1)
    return emitOpError("expects a source and a result of rank 1");
  return success();
}

LogicalResult PrintOp::verify() {
  for (Value value : getValues())
    if (failed(expectShape(*this, "values", value, shapeOf(getValues().front()))))
      return failure();
  return expectOnePerAxis(*this, "signs", getIsSigned().size(), getValues().size());
}

LogicalResult AssertOp::verify() {
  if (!getDetail())
    return success();
  return expectShape(*this, "a detail", getDetail(), shapeOf(getCondition()));
}

} // namespace tegula::tile
