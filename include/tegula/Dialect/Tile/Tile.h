#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/Interfaces/ControlFlowInterfaces.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace tegula::tile {

/// The type that a load through `pointers` gives. Shape and layout carry over.
mlir::Type pointeesOf(mlir::Type pointers);

/// The type of a mask for `values`. Shape and layout carry over.
mlir::Type maskFor(mlir::Type values);

} // namespace tegula::tile

#include "tegula/Dialect/Tile/TileOps.dialect-decls.inc"
#define GET_TYPEDEF_CLASSES
#include "tegula/Dialect/Tile/TileOps.typedef-decls.inc"
#define GET_OP_CLASSES
#include "tegula/Dialect/Tile/TileOps.op-decls.inc"
