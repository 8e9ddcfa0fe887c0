#pragma once

namespace llvm {
class Module;
class TargetMachine;
} // namespace llvm

namespace tegula {

/// Rewrites what LLVM's code generator is known to get wrong. It must follow the last IR pass,
/// which would undo it.
void avoidMiscompiles(llvm::Module &module, const llvm::TargetMachine &target);

/// Marks the inline PTX at which threads meet. LLVM would otherwise copy it into both sides of a
/// branch, and they would then wait at different instructions.
void markMeetings(llvm::Module &module);

} // namespace tegula
