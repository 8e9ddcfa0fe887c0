#include "tegula/Dialect/Tile/Tile.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace tegula::tile {

/// Any rearrangement of a constant with one value is that constant in the new shape.
static OpFoldResult foldUniform(Attribute source, Type result) {
  if (auto uniform = dyn_cast_if_present<SplatElementsAttr>(source))
    return uniform.resizeSplat(cast<ShapedType>(result));
  return {};
}

template <typename Op> static OpFoldResult foldUnlessTypeChanges(Op op, Attribute source) {
  if (op.getSource().getType() == op.getType())
    return op.getSource();
  return foldUniform(source, op.getType());
}

OpFoldResult SplatOp::fold(FoldAdaptor adaptor) {
  if (!isa_and_present<IntegerAttr, FloatAttr>(adaptor.getSource()))
    return {};
  return SplatElementsAttr::get(getType(), adaptor.getSource());
}

OpFoldResult ItemOp::fold(FoldAdaptor adaptor) {
  if (auto splat = getSource().getDefiningOp<SplatOp>())
    return splat.getSource();
  if (auto uniform = dyn_cast_if_present<SplatElementsAttr>(adaptor.getSource()))
    return uniform.getSplatValue<Attribute>();
  return {};
}

OpFoldResult BroadcastOp::fold(FoldAdaptor adaptor) {
  return foldUnlessTypeChanges(*this, adaptor.getSource());
}

OpFoldResult ExpandDimsOp::fold(FoldAdaptor adaptor) {
  return foldUniform(adaptor.getSource(), getType());
}

OpFoldResult ReshapeOp::fold(FoldAdaptor adaptor) {
  if (auto inner = getSource().getDefiningOp<ReshapeOp>()) {
    getSourceMutable().assign(inner.getSource());
    return getResult();
  }
  return foldUnlessTypeChanges(*this, adaptor.getSource());
}

OpFoldResult PermuteOp::fold(FoldAdaptor adaptor) {
  if (llvm::is_sorted(getOrder()))
    return foldUnlessTypeChanges(*this, adaptor.getSource());
  if (auto inner = getSource().getDefiningOp<PermuteOp>()) {
    auto order = llvm::map_to_vector(getOrder(), [&](int64_t i) { return inner.getOrder()[i]; });
    setOrder(order);
    getSourceMutable().assign(inner.getSource());
    return getResult();
  }
  return foldUniform(adaptor.getSource(), getType());
}

OpFoldResult SliceOp::fold(FoldAdaptor adaptor) {
  if (llvm::all_of(getSteps(), [](int64_t step) { return step == 1; }))
    return foldUnlessTypeChanges(*this, adaptor.getSource());
  return foldUniform(adaptor.getSource(), getType());
}

OpFoldResult AddPtrOp::fold(FoldAdaptor) {
  if (matchPattern(getOffset(), m_Zero()))
    return getPointer();
  return {};
}

} // namespace tegula::tile
