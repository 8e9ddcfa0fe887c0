#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/ControlFlowInterfaces.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace tegula::tile {

/// The type that a load through `pointers` gives. Shape and layout carry over.
mlir::Type pointeesOf(mlir::Type pointers);

/// The type of a mask for `values`. Shape and layout carry over.
mlir::Type maskFor(mlir::Type values);

/// The types of a block's offsets. Only a first that is a tile of rows has its type spelt out.
mlir::ParseResult parseRows(mlir::OpAsmParser &parser,
                            mlir::ArrayRef<mlir::OpAsmParser::UnresolvedOperand> offsets,
                            mlir::SmallVectorImpl<mlir::Type> &types);
void printRows(mlir::OpAsmPrinter &printer, mlir::Operation *, mlir::OperandRange,
               mlir::TypeRange types);

/// Each axis of `block` has a scalar, except that a matrix may have a tile with an entry for each
/// row.
mlir::LogicalResult verifyOffsets(mlir::Operation *op, mlir::TypeRange offsets,
                                  mlir::ArrayRef<int64_t> block);

} // namespace tegula::tile

#include "tegula/Dialect/Tile/TileOps.dialect-decls.inc"
#define GET_TYPEDEF_CLASSES
#include "tegula/Dialect/Tile/TileOps.typedef-decls.inc"
#define GET_OP_CLASSES
#include "tegula/Dialect/Tile/TileOps.op-decls.inc"
