#include "tegula/Dialect/Registration.h"

#include "tegula/Dialect/TileGPU/TileGPU.h"

#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/LLVMContext.h"
#include "llvm/IR/Module.h"

namespace tegula {

void registerDialects(void *opaqueContext) {
  auto &context = *static_cast<mlir::MLIRContext *>(opaqueContext);
  mlir::registerBuiltinDialectTranslation(context);
  mlir::registerLLVMDialectTranslation(context);
  mlir::registerNVVMDialectTranslation(context);
  context.loadDialect<tile::TileDialect, tilegpu::TileGPUDialect>();
}

std::string translateToLLVM(void *module) {
  llvm::LLVMContext context;
  std::string text;
  // Whoever reads the text verifies it.
  if (auto translated =
          mlir::translateModuleToLLVMIR(static_cast<mlir::Operation *>(module), context, "tegula",
                                        /*disableVerification=*/true))
    llvm::raw_string_ostream(text) << *translated;
  return text;
}

Bases basesOf(const void *opaqueAttribute) {
  auto attribute = mlir::Attribute::getFromOpaquePointer(opaqueAttribute);
  Bases found;
  auto read = [&](const char *input, mlir::ArrayAttr bases) {
    auto &rows = found[input];
    for (auto basis : bases.getAsRange<mlir::ArrayAttr>()) {
      auto &row = rows.emplace_back();
      for (auto coordinate : basis.getAsRange<mlir::IntegerAttr>())
        row.push_back(coordinate.getInt());
    }
  };
  if (auto linear = llvm::dyn_cast<tilegpu::LinearAttr>(attribute)) {
    read("register", linear.getRegisters());
    read("lane", linear.getLanes());
    read("warp", linear.getWarps());
  } else if (auto shared = llvm::dyn_cast<tilegpu::SharedAttr>(attribute)) {
    read("offset", shared.getOffsets());
  }
  return found;
}

const void *tileIn(const void *opaqueType) {
  auto type = mlir::Type::getFromOpaquePointer(opaqueType);
  if (auto buffer = llvm::dyn_cast<tilegpu::BufferType>(type))
    return buffer.getTile().getAsOpaquePointer();
  if (auto matrix = llvm::dyn_cast<tilegpu::TMemType>(type))
    return matrix.getTile().getAsOpaquePointer();
  auto view = llvm::dyn_cast<tile::ViewType>(type);
  return view ? view.getBlock().getAsOpaquePointer() : nullptr;
}

} // namespace tegula
