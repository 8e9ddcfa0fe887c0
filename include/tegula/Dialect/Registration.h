#pragma once

#include <string>

// MLIR is built without RTTI and nanobind needs it, so this boundary names no MLIR type.
namespace tegula {

/// Loads our dialects, and the translations to LLVM IR, into an `mlir::MLIRContext`.
void registerDialects(void *context);

/// The LLVM IR of an `mlir::Operation` in the LLVM and NVVM dialects; empty after a diagnostic.
std::string translateToLLVM(void *module);

} // namespace tegula
