// The lowering emits each value as late as it can, and ptxas keeps roughly to that order. That is
// best for a tree, but a value with two uses then waits for the second:
//
//     %m = fmul %dy, %w                 %m = fmul %dy, %w
//     ... a reduction of %m ...    ->   %next = fadd %sum, %dy     ; %dy and %sum end here
//     %next = fadd %sum, %dy            ... a reduction of %m ...
//
// Instructions with effects keep their order, and nothing comes between two loads in a row.

#include "LiveRanges.h"

#include "Widenings.h"

#include "llvm/ADT/PostOrderIterator.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/IR/CFG.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Instructions.h"
#include "llvm/IR/IntrinsicInst.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/Module.h"
#include "llvm/Transforms/Utils/Cloning.h"

using namespace llvm;

namespace tegula {
namespace {

/// Weights are in quarters of a register. Predicates have a few registers of their own.
constexpr int registerWeight = 4, predicateWeight = 1;
/// These bound the search for instructions to move, and so keep the time linear.
constexpr unsigned mostMoved = 48, mostUsers = 8;
/// What ptxas needs beside the live values.
constexpr int spareRegisters = 4;
/// A step of occupancy is worth one more instruction in so many. No GPU has timed it.
constexpr unsigned instructionsPerAdded = 8;
/// Rather than spill, a value is made again by up to so many operations after its widening.
constexpr unsigned deepestRecomputation = 3;

bool hasAssembly(const Instruction &instruction, StringRef part) {
  auto *call = dyn_cast<CallInst>(&instruction);
  auto *assembly = call ? dyn_cast<InlineAsm>(call->getCalledOperand()) : nullptr;
  return assembly && StringRef(assembly->getAsmString()).contains(part);
}

bool isMovable(const Instruction &instruction) {
  if (isa<PHINode, AllocaInst>(instruction) || instruction.isTerminator())
    return false;
  if (auto *call = dyn_cast<CallInst>(&instruction)) {
    if (auto *assembly = dyn_cast<InlineAsm>(call->getCalledOperand()))
      return !assembly->hasSideEffects();
    if (call->isConvergent())
      return false;
  }
  return !instruction.mayReadOrWriteMemory() && !instruction.mayHaveSideEffects();
}

/// The value whose register it shares, as a cast or half of a word does, or else itself.
Value *holderOf(Value *value) {
  while (isa<BitCastInst, TruncInst, FreezeInst, ExtractElementInst>(value)) {
    Value *source = cast<Instruction>(value)->getOperand(0);
    if (!isa<BitCastInst, FreezeInst>(value) && source->getType()->getPrimitiveSizeInBits() > 32)
      break;
    value = source;
  }
  return value;
}

class Liveness {
public:
  explicit Liveness(Function &function) : layout(function.getDataLayout()) {
    for (BasicBlock *block : ReversePostOrderTraversal<Function *>(&function))
      for (Instruction &instruction : *block) {
        if (isFromUniforms(instruction))
          uniform.insert(&instruction);
        for (Use &use : instruction.operands())
          if (auto *held = dyn_cast<Instruction>(holderOf(use)); held && weightOf(held))
            extend(held, use);
      }
  }

  int weightOf(Value *value) const {
    Type *type = value->getType();
    if (!isa<Instruction>(value) || uniform.contains(value) || holderOf(value) != value ||
        !type->isSized() || type->isStructTy())
      return 0;
    if (type->isIntegerTy(1))
      return predicateWeight;
    return registerWeight * divideCeil(layout.getTypeSizeInBits(type).getFixedValue(), 32);
  }

  DenseMap<BasicBlock *, DenseSet<Value *>> entering, leaving;

private:
  /// Parameters are operands in constant memory, and integers of the whole block have registers
  /// of their own.
  bool isFromUniforms(Instruction &instruction) const {
    if (auto *intrinsic = dyn_cast<IntrinsicInst>(&instruction))
      if (intrinsic->getIntrinsicID() == Intrinsic::nvvm_read_ptx_sreg_tid_x)
        return false;
    return isMovable(instruction) && !instruction.getType()->isFPOrFPVectorTy() &&
           all_of(instruction.operands(), [&](Value *operand) {
             return !isa<Instruction>(operand) || uniform.contains(operand);
           });
  }

  void extend(Instruction *value, Use &use) {
    BasicBlock *last = cast<Instruction>(use.getUser())->getParent();
    if (auto *phi = dyn_cast<PHINode>(use.getUser()))
      leaving[last = phi->getIncomingBlock(use)].insert(value);
    for (SmallVector<BasicBlock *> pending{last}; !pending.empty();) {
      BasicBlock *block = pending.pop_back_val();
      if (block == value->getParent() || !entering[block].insert(value).second)
        continue;
      for (BasicBlock *before : predecessors(block)) {
        leaving[before].insert(value);
        pending.push_back(before);
      }
    }
  }

  const DataLayout &layout;
  DenseSet<Value *> uniform;
};

class BlockScheduler {
public:
  BlockScheduler(BasicBlock &block, Liveness &liveness)
      : block(block), liveness(liveness), leaving(liveness.leaving[&block]) {
    for (Instruction &instruction : make_range(block.getFirstNonPHIIt(), block.end())) {
      unplaced.insert(&instruction);
      order.push_back(&instruction);
      for (Value *held : heldOperands(&instruction))
        waiting[held].push_back(&instruction);
      // The lowering orders the work around tensor cores, so that it overlaps with theirs.
      mayMove &= !hasAssembly(instruction, "mma");
    }
    for (Value *value : liveness.entering[&block])
      live += liveness.weightOf(value);
    for (PHINode &phi : block.phis())
      live += liveness.weightOf(&phi);
  }

  /// Returns the most registers that are live at once.
  int run() {
    auto isLoad = [](Instruction *each) { return hasAssembly(*each, "ld.global"); };
    SmallVector<Instruction *> effects(
        make_filter_range(order, [](auto *x) { return !isMovable(*x); }));
    unsigned nextEffect = 0;
    for (Instruction *instruction : order) {
      if (unplaced.contains(instruction))
        place(instruction);
      nextEffect += instruction == effects[nextEffect];
      if (instruction->isTerminator())
        break;
      bool isAmongLoads =
          nextEffect && isLoad(effects[nextEffect - 1]) && isLoad(effects[nextEffect]);
      for (unsigned i = 0; mayMove && !isAmongLoads && i < touched.size(); ++i)
        tryToEnd(touched[i]);
      if (!mayMove || !isAmongLoads)
        touched.clear();
    }
    return divideCeil(peak, registerWeight);
  }

private:
  using Group = SmallSetVector<Instruction *, 32>;

  SmallVector<Value *, 4> heldOperands(Instruction *instruction) const {
    SmallVector<Value *, 4> held;
    for (Value *operand : instruction->operands())
      if (Value *holder = holderOf(operand); liveness.weightOf(holder))
        held.push_back(holder);
    return held;
  }

  void place(Instruction *instruction) {
    instruction->moveBefore(block, block.end());
    unplaced.erase(instruction);
    for (Value *held : heldOperands(instruction)) {
      auto &users = waiting[held];
      users.erase(find(users, instruction));
      if (!users.empty())
        touched.push_back(held);
      else if (!leaving.contains(held))
        live -= liveness.weightOf(held);
    }
    if (int weight = instruction->use_empty() ? 0 : liveness.weightOf(instruction)) {
      peak = std::max(peak, live += weight);
      touched.push_back(instruction);
    }
    if (instruction->getType()->isStructTy())
      for (User *user : instruction->users())
        if (auto *part = dyn_cast<ExtractValueInst>(user); part && unplaced.contains(part))
          place(part);
  }

  /// Adds an instruction after all that it needs, if those may move.
  bool gather(Instruction *instruction, Group &group, unsigned depth = 0) const {
    if (!unplaced.contains(instruction) || group.contains(instruction))
      return true;
    if (!isMovable(*instruction) || group.size() + depth >= mostMoved)
      return false;
    for (Value *operand : instruction->operands())
      if (auto *needed = dyn_cast<Instruction>(operand);
          needed && !gather(needed, group, depth + 1))
        return false;
    return group.insert(instruction);
  }

  bool gatherUsers(Value *value, Group &group) {
    auto &users = waiting[value];
    unsigned size = group.size();
    if (!leaving.contains(value) && users.size() <= mostUsers &&
        all_of(users, [&](Instruction *user) { return gather(user, group); }))
      return true;
    while (group.size() > size)
      group.pop_back();
    return false;
  }

  bool endsIn(Value *value, const Group &group) {
    return !leaving.contains(value) &&
           all_of(waiting[value], [&](Instruction *user) { return group.contains(user); });
  }

  /// By how much the live registers would grow.
  int changeBy(const Group &group) {
    int change = 0;
    SmallPtrSet<Value *, 32> ended;
    for (Instruction *instruction : group) {
      change += liveness.weightOf(instruction);
      for (Value *held : heldOperands(instruction))
        if (endsIn(held, group) && ended.insert(held).second)
          change -= liveness.weightOf(held);
    }
    return change;
  }

  /// Places all the users of a value, and perhaps theirs, if fewer registers are live afterwards.
  void tryToEnd(Value *value) {
    Group group;
    if (!gatherUsers(value, group))
      return;
    for (unsigned next = 0; changeBy(group) > -registerWeight;) {
      for (unsigned size = group.size(); group.size() == size; ++next) {
        if (next == size)
          return;
        if (liveness.weightOf(group[next]))
          gatherUsers(group[next], group);
      }
    }
    for (Instruction *instruction : group)
      if (unplaced.contains(instruction))
        place(instruction);
  }

  BasicBlock &block;
  Liveness &liveness;
  const DenseSet<Value *> &leaving;
  std::vector<Instruction *> order;
  DenseSet<Instruction *> unplaced;
  /// For each value, its uses among those.
  DenseMap<Value *, SmallVector<Instruction *, 2>> waiting;
  /// The values that have been made or used since the last search.
  std::vector<Value *> touched;
  bool mayMove = true;
  int live = 0, peak = 0;
};

/// Returns the registers that it then needs.
int schedule(Function &function) {
  Liveness liveness(function);
  int most = 0;
  for (BasicBlock &block : function)
    most = std::max(most, BlockScheduler(block, liveness).run());
  return most + spareRegisters;
}

struct Trial {
  unsigned added;
  int needed;
};

/// What `widenAgain` would do, on a copy.
Trial tryWideningAgain(Function &function, unsigned depth) {
  ValueToValueMapTy copies;
  Function *copy = CloneFunction(&function, copies);
  unsigned added = widenAgain(*copy, depth);
  Trial trial{added, added ? schedule(*copy) : INT_MAX};
  copy->eraseFromParent();
  return trial;
}

/// The depth at which `widenAgain` is worth its instructions, if there is one.
std::optional<unsigned> chooseDepth(Function &function, ArrayRef<int> steps, int needed) {
  unsigned size = 0;
  bool widens = false;
  for (Instruction &instruction : instructions(function)) {
    if (hasAssembly(instruction, "mma"))
      return std::nullopt;
    size += holderOf(&instruction) == &instruction && !isa<ExtractValueInst>(instruction);
    widens |= isWidening(&instruction);
  }
  if (!widens || needed <= steps.front())
    return std::nullopt;
  Trial trial = tryWideningAgain(function, 0);
  int gained = lower_bound(steps, needed) - lower_bound(steps, trial.needed);
  if (gained > 0 && (needed > steps.back() || trial.added * instructionsPerAdded <= gained * size))
    return 0;
  if (needed > steps.back() &&
      tryWideningAgain(function, deepestRecomputation).needed <= needed - needed / 8)
    return deepestRecomputation;
  return std::nullopt;
}

} // namespace

PreservedAnalyses ShortenLiveRanges::run(Function &function, FunctionAnalysisManager &) {
  int needed = schedule(function);
  if (auto depth = chooseDepth(function, steps, needed)) {
    widenAgain(function, *depth);
    needed = schedule(function);
  }
  function.addFnAttr("tegula.registers", std::to_string(needed));
  return PreservedAnalyses::allInSet<CFGAnalyses>();
}

} // namespace tegula
