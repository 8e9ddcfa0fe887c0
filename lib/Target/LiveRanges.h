#pragma once

#include "llvm/IR/PassManager.h"

namespace tegula {

/// `shorten-live-ranges<32;40;255>`, for the code of one GPU thread. It moves pure instructions up
/// wherever that frees registers, and notes the registers that the thread then needs in the
/// function's attribute "tegula.registers".
struct ShortenLiveRanges : llvm::PassInfoMixin<ShortenLiveRanges> {
  /// The most registers for each number of resident blocks, in ascending order. A few more
  /// instructions are worth it if they reach a lower step, and many if the last is exceeded.
  std::vector<int> steps;

  llvm::PreservedAnalyses run(llvm::Function &function, llvm::FunctionAnalysisManager &);
};

} // namespace tegula
