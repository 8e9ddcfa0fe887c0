#pragma once

#include "tegula/Dialect/Tile/Tile.h"

#include "tegula/Dialect/TileGPU/TileGPUOps.dialect-decls.inc"
#define GET_ATTRDEF_CLASSES
#include "tegula/Dialect/TileGPU/TileGPUOps.attrdef-decls.inc"
#define GET_TYPEDEF_CLASSES
#include "tegula/Dialect/TileGPU/TileGPUOps.typedef-decls.inc"
#define GET_OP_CLASSES
#include "tegula/Dialect/TileGPU/TileGPUOps.op-decls.inc"
