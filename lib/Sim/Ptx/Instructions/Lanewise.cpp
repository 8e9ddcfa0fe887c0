#include "Lanewise.h"

#include <cfenv>

namespace tegula::sim {

void runPerLane(Warp &warp, const Instruction &instruction, Mask mask) {
  const std::vector<Operand> &operands = instruction.operands;
  Wide values;
  for (size_t i = 0; i < std::size(values); ++i) {
    if (i + 1 < operands.size())
      warp.widen(operands[i + 1], values[i]);
    else
      std::fill_n(values[i], kLanes, 0);
  }
  instruction.perLane(instruction, values, mask);
  if (operands[0].bytes == 8)
    return warp.setLanes(operands[0], values[0], mask);
  uint32_t narrow[kLanes];
  std::copy_n(values[0], kLanes, narrow);
  warp.setLanes(operands[0], narrow, mask);
}

void runWithHostRounding(Warp &warp, const Instruction &instruction, Mask mask) {
  constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  std::fesetround(kModes[int(instruction.rounding)]);
  instruction.inner(warp, instruction, mask);
  std::fesetround(FE_TONEAREST);
}

} // namespace tegula::sim
