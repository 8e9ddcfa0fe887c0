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
  if (auto translated =
          mlir::translateModuleToLLVMIR(static_cast<mlir::Operation *>(module), context, "tegula"))
    llvm::raw_string_ostream(text) << *translated;
  return text;
}

} // namespace tegula
