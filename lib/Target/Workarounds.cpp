#include "Workarounds.h"

#include "llvm/Analysis/VectorUtils.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicsX86.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/Target/TargetMachine.h"

using namespace llvm;

namespace tegula {
namespace {

/// LLVM 22's x86 back end turns a masked store of one constant lane into a scalar store. If it has
/// folded a truncation into the store by then, it writes the wide element over the lanes beside it.
void scalarizeSingleLaneStores(Module &module) {
  for (Function &intrinsic : module) {
    if (intrinsic.getIntrinsicID() != Intrinsic::masked_store)
      continue;
    for (User *user : make_early_inc_range(intrinsic.users())) {
      auto *store = cast<CallInst>(user);
      auto *mask = dyn_cast<Constant>(store->getArgOperand(store->arg_size() - 1));
      auto *type = dyn_cast<FixedVectorType>(store->getArgOperand(0)->getType());
      if (!mask || !type)
        continue;
      SmallVector<unsigned> lanes;
      for (unsigned lane = 0; lane < type->getNumElements(); ++lane)
        if (Constant *bit = mask->getAggregateElement(lane); !bit || bit->isOneValue())
          lanes.push_back(lane);
      if (lanes.size() != 1)
        continue;
      IRBuilder<> builder(store);
      builder.CreateAlignedStore(
          builder.CreateExtractElement(store->getArgOperand(0), lanes[0]),
          builder.CreateConstGEP1_32(type->getElementType(), store->getArgOperand(1), lanes[0]),
          Align(1));
      store->eraseFromParent();
    }
  }
}

/// The lanes that `mask` selects, by one `vmaskmov` for each 256 bits. The others are zero.
Value *loadByAvx(IRBuilder<> &builder, Value *address, Value *mask, FixedVectorType *type) {
  unsigned bits = type->getScalarSizeInBits(), count = type->getNumElements(), lanes = 256 / bits;
  auto instruction =
      bits == 32 ? Intrinsic::x86_avx_maskload_ps_256 : Intrinsic::x86_avx_maskload_pd_256;
  SmallVector<Value *> parts;
  for (unsigned first = 0; first < count; first += lanes) {
    SmallVector<int> picks;
    for (unsigned lane = first; lane < first + lanes; ++lane)
      picks.push_back(std::min(lane, count));
    Value *part = builder.CreateShuffleVector(mask, Constant::getNullValue(mask->getType()), picks);
    Value *signs = builder.CreateSExt(part, FixedVectorType::get(builder.getIntNTy(bits), lanes));
    Value *start = builder.CreateConstGEP1_32(type->getElementType(), address, first);
    parts.push_back(builder.CreateIntrinsic(instruction, {start, signs}));
  }
  Value *all = parts.size() == 1 ? parts[0] : concatenateVectors(builder, parts);
  return builder.CreateBitCast(builder.CreateShuffleVector(all, createSequentialMask(0, count, 0)),
                               type);
}

/// AVX reads only the sign of each lane of a mask, so LLVM 22 may fold a false lane to the
/// number 1. If a whole register's mask folds so, another rule takes it for true and drops the
/// mask. The instruction's own intrinsic is not subject to that rule.
void pinMaskedLoads(Module &module) {
  for (Function &intrinsic : module) {
    if (intrinsic.getIntrinsicID() != Intrinsic::masked_load)
      continue;
    for (User *user : make_early_inc_range(intrinsic.users())) {
      auto *load = cast<CallInst>(user);
      auto *type = cast<FixedVectorType>(load->getType());
      Value *mask = load->getArgOperand(load->arg_size() - 2);
      Value *other = load->getArgOperand(load->arg_size() - 1);
      if (isa<Constant>(mask) || type->getScalarSizeInBits() < 32)
        continue;
      IRBuilder<> builder(load);
      Value *loaded = loadByAvx(builder, load->getArgOperand(0), mask, type);
      bool isZero = isa<Constant>(other) && cast<Constant>(other)->isNullValue();
      load->replaceAllUsesWith(isZero ? loaded : builder.CreateSelect(mask, loaded, other));
      load->eraseFromParent();
    }
  }
}

} // namespace

void markMeetings(Module &module) {
  for (Function &function : module)
    for (Instruction &instruction : instructions(function))
      if (auto *call = dyn_cast<CallInst>(&instruction); call && call->isInlineAsm()) {
        StringRef text = cast<InlineAsm>(call->getCalledOperand())->getAsmString();
        if (text.contains(".sync") || text.contains("bar.") || text.contains("barrier.c"))
          call->setConvergent();
      }
}

void avoidMiscompiles(Module &module, const TargetMachine &target) {
  scalarizeSingleLaneStores(module);
  if (target.getTargetTriple().isX86() && target.getMCSubtargetInfo()->checkFeatures("+avx") &&
      !target.getMCSubtargetInfo()->checkFeatures("+avx512f"))
    pinMaskedLoads(module);
}

} // namespace tegula
