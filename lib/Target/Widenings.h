#pragma once

#include "llvm/IR/Function.h"

namespace tegula {

/// Whether it is one half of a word, as an fp32.
bool isWidening(llvm::Value *value);

/// Where floats that were widened from a packed word wait while threads exchange values, keeps the
/// word instead, and widens it again afterwards. So too for what `depth` further float operations
/// made of them. Returns how many instructions it has added.
unsigned widenAgain(llvm::Function &function, unsigned depth);

} // namespace tegula
