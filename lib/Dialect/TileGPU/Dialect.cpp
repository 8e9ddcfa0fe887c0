#include "tegula/Dialect/TileGPU/TileGPU.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/FoldInterfaces.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using tegula::tile::parseRows, tegula::tile::printRows;

#include "tegula/Dialect/TileGPU/TileGPUOps.dialect-defs.inc"
#define GET_ATTRDEF_CLASSES
#include "tegula/Dialect/TileGPU/TileGPUOps.attrdef-defs.inc"
#define GET_TYPEDEF_CLASSES
#include "tegula/Dialect/TileGPU/TileGPUOps.typedef-defs.inc"
#define GET_OP_CLASSES
#include "tegula/Dialect/TileGPU/TileGPUOps.op-defs.inc"

namespace tegula::tilegpu {
namespace {

/// Layouts are long, so listings name them once at the top.
struct Aliases : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(Attribute attribute, raw_ostream &name) const override {
    if (!isa<LinearAttr, SharedAttr>(attribute))
      return AliasResult::NoAlias;
    name << (isa<LinearAttr>(attribute) ? "linear" : "shared");
    return AliasResult::FinalAlias;
  }
};

/// No tile may stand outside the partitions, so constants gather at the start of each.
struct Constants : DialectFoldInterface {
  using DialectFoldInterface::DialectFoldInterface;

  bool shouldMaterializeInto(Region *region) const override {
    return isa<PartitionOp>(region->getParentOp());
  }
};

} // namespace

void TileGPUDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "tegula/Dialect/TileGPU/TileGPUOps.attrdef-defs.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "tegula/Dialect/TileGPU/TileGPUOps.typedef-defs.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "tegula/Dialect/TileGPU/TileGPUOps.op-defs.inc"
      >();
  addInterfaces<Aliases, Constants>();
}

} // namespace tegula::tilegpu
