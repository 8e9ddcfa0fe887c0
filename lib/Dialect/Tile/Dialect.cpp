#include "tegula/Dialect/Tile/Tile.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

#include "tegula/Dialect/Tile/TileOps.dialect-defs.inc"
#define GET_TYPEDEF_CLASSES
#include "tegula/Dialect/Tile/TileOps.typedef-defs.inc"
#define GET_OP_CLASSES
#include "tegula/Dialect/Tile/TileOps.op-defs.inc"

namespace tegula::tile {

void TileDialect::initialize() {
  addTypes<
#define GET_TYPEDEF_LIST
#include "tegula/Dialect/Tile/TileOps.typedef-defs.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "tegula/Dialect/Tile/TileOps.op-defs.inc"
      >();
}

Operation *TileDialect::materializeConstant(OpBuilder &builder, Attribute value, Type type,
                                            Location location) {
  return arith::ConstantOp::materialize(builder, value, type, location);
}

static Type withElement(Type type, Type element) {
  if (auto tile = dyn_cast<RankedTensorType>(type))
    return RankedTensorType::get(tile.getShape(), element, tile.getEncoding());
  return element;
}

Type pointeesOf(Type pointers) {
  // The parser asks before the operand's type is verified.
  auto pointer = dyn_cast<PointerType>(getElementTypeOrSelf(pointers));
  return pointer ? withElement(pointers, pointer.getPointee()) : pointers;
}

Type maskFor(Type values) { return withElement(values, IntegerType::get(values.getContext(), 1)); }

ParseResult parseRows(OpAsmParser &parser, ArrayRef<OpAsmParser::UnresolvedOperand> offsets,
                      SmallVectorImpl<Type> &types) {
  types.assign(offsets.size(), parser.getBuilder().getI32Type());
  if (types.empty() || failed(parser.parseOptionalColon()))
    return success();
  return parser.parseType(types.front());
}

void printRows(OpAsmPrinter &printer, Operation *, OperandRange, TypeRange types) {
  if (!types.empty() && isa<RankedTensorType>(types.front()))
    printer << " : " << types.front();
}

LogicalResult verifyOffsets(Operation *op, TypeRange offsets, ArrayRef<int64_t> block) {
  for (auto [axis, type] : llvm::enumerate(offsets)) {
    auto rows = dyn_cast<RankedTensorType>(type);
    if (rows && (axis || block.size() != 2 || rows.getShape() != block.take_front()))
      return op->emitOpError("expects scalar offsets, or a first with an entry for each row");
  }
  return success();
}

using Effects = SmallVectorImpl<SideEffects::EffectInstance<MemoryEffects::Effect>>;

void LoadOp::getEffects(Effects &effects) {
  effects.emplace_back(MemoryEffects::Read::get());
  if (getIsVolatile())
    effects.emplace_back(MemoryEffects::Write::get());
}

void InlineAsmOp::getEffects(Effects &effects) {
  if (getIsPure())
    return;
  effects.emplace_back(MemoryEffects::Read::get());
  effects.emplace_back(MemoryEffects::Write::get());
}

} // namespace tegula::tile
