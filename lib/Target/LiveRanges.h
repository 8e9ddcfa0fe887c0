#pragma once

#include "llvm/IR/PassManager.h"

namespace tegula {

/// `shorten-live-ranges`, for the code of one GPU thread. It moves pure instructions up wherever
/// that frees registers, and notes the most that are then live in the function's attribute
/// "tegula.live-registers".
struct ShortenLiveRanges : llvm::PassInfoMixin<ShortenLiveRanges> {
  llvm::PreservedAnalyses run(llvm::Function &function, llvm::FunctionAnalysisManager &);
};

} // namespace tegula
