// A row of bf16 that is needed before and after a reduction then takes half the registers:
//
//     %x = shl %word, 16                %x = shl %word, 16
//     ... a reduction of %x ...    ->   ... a reduction of %x ...
//     %y = fmul %x, %scale              %again = prmt %word, 0, 0x1044
//                                       %y = fmul %again, %scale
//
// The second widening is spelt differently, or ptxas would merge the two.

#include "Widenings.h"

#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/PatternMatch.h"
#include "llvm/Transforms/Utils/Local.h"

using namespace llvm;
using namespace llvm::PatternMatch;

namespace tegula {
namespace {

/// An operand with this many uses serves a whole row or column, and costs little to keep.
constexpr unsigned sharedUses = 4;

struct Widening {
  Value *word;
  std::string assembly;
};

std::optional<Widening> asWidening(Value *value) {
  Value *word;
  uint64_t index = 0;
  if (!value->getType()->isFloatTy())
    return std::nullopt;
  if (match(value, m_BitCast(m_Shl(m_Value(word), m_SpecificInt(16)))))
    return Widening{word, "prmt.b32 $0, $1, 0, 0x1044;"};
  if (match(value, m_BitCast(m_And(m_Value(word), m_SpecificInt(0xffff0000)))))
    return Widening{word, "prmt.b32 $0, $1, 0, 0x3244;"};
  auto half = m_CombineOr(m_ExtractElt(m_BitCast(m_Value(word)), m_ConstantInt(index)),
                          m_BitCast(m_Trunc(m_Value(word))));
  if (!match(value, m_FPExt(half)) || !word->getType()->isIntegerTy(32) ||
      !cast<Instruction>(value)->getOperand(0)->getType()->isHalfTy())
    return std::nullopt;
  return Widening{word, "{ .reg .b32 swapped; .reg .b16 half1, half0; "
                        "prmt.b32 swapped, $1, 0, 0x1032; mov.b32 {half1, half0}, swapped; "
                        "cvt.f32.f16 $0, half" +
                            std::to_string(index) + "; }"};
}

bool isCheap(Value *value, unsigned depth) {
  if (asWidening(value))
    return true;
  auto *operation = dyn_cast<BinaryOperator>(value);
  if (!depth || !operation || !value->getType()->isFloatTy())
    return false;
  auto isMade = [&](Value *operand) { return isCheap(operand, depth - 1); };
  auto isKept = [](Value *x) { return isa<Constant>(x) || x->hasNUsesOrMore(sharedUses); };
  return any_of(operation->operands(), isMade) &&
         all_of(operation->operands(), [&](Value *x) { return isMade(x) || isKept(x); });
}

class Recomputation {
public:
  Recomputation(BasicBlock &block, unsigned depth) : block(block) {
    unsigned exchanges = 0;
    for (Instruction &instruction : block) {
      auto *call = dyn_cast<CallInst>(&instruction);
      places[&instruction] = {order.size(), exchanges += call && call->isConvergent()};
      order.push_back(&instruction);
      if (isCheap(&instruction, depth))
        cheap.insert(&instruction);
    }
  }

  unsigned run() {
    DenseMap<Value *, unsigned> resumes;
    for (Value *value : cheap)
      if (unsigned index = endOfLongestWait(cast<Instruction>(value)))
        resumes[value] = index;
    for (auto [index, user] : enumerate(order))
      for (Use &use : user->operands())
        if (unsigned first = resumes.lookup(use); first && first <= index)
          use.set(again(use, user));
    unsigned added = copies.size();
    for (Instruction *instruction : reverse(order))
      if (isInstructionTriviallyDead(instruction)) {
        added -= copies.contains(instruction);
        instruction->eraseFromParent();
      }
    return added;
  }

private:
  struct Place {
    size_t index;
    /// How many shuffles and barriers have come by then.
    unsigned exchanges;
  };

  /// The place of the use that ends it, or 0 if it waits for no exchange or outlives its block.
  unsigned endOfLongestWait(Instruction *value) const {
    SmallVector<Place> uses{places.at(value)};
    for (User *user : value->users()) {
      if (isa<PHINode>(user) || cast<Instruction>(user)->getParent() != &block)
        return 0;
      uses.push_back(places.at(user));
    }
    llvm::sort(uses, [](Place a, Place b) { return a.index < b.index; });
    size_t longest = 0, end = 0;
    for (auto [before, after] : zip(uses, drop_begin(uses)))
      if (after.exchanges > before.exchanges && after.index - before.index > longest)
        longest = after.index - before.index, end = after.index;
    return end;
  }

  Value *again(Value *value, Instruction *before) {
    if (!cheap.contains(value))
      return value;
    if (Value *known = copies.lookup(value))
      return known;
    Instruction *copy;
    if (auto widening = asWidening(value)) {
      auto *type = FunctionType::get(value->getType(), {widening->word->getType()}, false);
      auto *call = CallInst::Create(InlineAsm::get(type, widening->assembly, "=f,r", false),
                                    {widening->word});
      call->setDoesNotAccessMemory();
      copy = call;
    } else {
      copy = cast<Instruction>(value)->clone();
      for (Use &operand : copy->operands())
        operand.set(again(operand, before));
    }
    copy->insertBefore(before->getIterator());
    copy->setDebugLoc(before->getDebugLoc());
    return copies[value] = copy;
  }

  BasicBlock &block;
  std::vector<Instruction *> order;
  DenseMap<Value *, Place> places;
  DenseSet<Value *> cheap;
  DenseMap<Value *, Value *> copies;
};

} // namespace

bool isWidening(Value *value) { return asWidening(value).has_value(); }

unsigned widenAgain(Function &function, unsigned depth) {
  unsigned added = 0;
  for (BasicBlock &block : function)
    added += Recomputation(block, depth).run();
  return added;
}

} // namespace tegula
