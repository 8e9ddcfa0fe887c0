#pragma once

// The two ways to run an instruction whose lanes are independent: a loop that the host compiler
// vectorises, for the common ones, and a call for each lane, which is quick to compile.

#include "Decoder.h"
#include "Machine.h"

#include <type_traits>
#include <utility>

/// Compiles a function twice, so that x86 hosts with FMA use it.
#if defined(__x86_64__) && defined(__ELF__)
#define TEGULA_WITH_FMA __attribute__((target_clones("fma", "default")))
#else
#define TEGULA_WITH_FMA
#endif

namespace tegula::sim {

template <typename Op, typename Result, typename... Sources>
void runVectorised(Warp &warp, const Instruction &instruction, Mask mask) {
  const Operand *operands = instruction.operands.data();
  Result values[kLanes];
  [&]<size_t... I>(std::index_sequence<I...>) {
    [&](const Sources *...rows) {
      for (unsigned lane = 0; lane < kLanes; ++lane)
        values[lane] = Op()(rows[lane]...);
    }(warp.row<Sources>(operands[I + 1])...);
  }(std::index_sequence_for<Sources...>());
  warp.setLanes(operands[0], values, mask);
}

/// The handler that applies the lambda `op` to rows of the given 32- or 64-bit types.
template <typename Result, typename... Sources, typename Op> Handler vectorised(Op) {
  return runVectorised<Op, Result, Sources...>;
}

/// Calls `perLane` with up to four sources.
inline void runPerLane(Warp &warp, const Instruction &instruction, Mask mask) {
  const std::vector<Operand> &operands = instruction.operands;
  for (unsigned lane : Lanes{mask}) {
    uint64_t sources[4] = {};
    for (size_t i = 1; i < operands.size(); ++i)
      sources[i - 1] = warp.get(operands[i], lane);
    warp.set(operands[0], lane,
             instruction.perLane(instruction, sources[0], sources[1], sources[2], sources[3]));
  }
}

/// Makes the instruction call `op(instruction, a)`, or with up to `a, b, c, d`, in each lane.
template <typename Op> void setPerLane(Decoder &decoder, Op) {
  using I = const Instruction &;
  using U = uint64_t;
  decoder->run = runPerLane;
  decoder->perLane = [](I instruction, U a, U b, U c, U d) -> U {
    if constexpr (std::is_invocable_v<Op, I, U>)
      return Op()(instruction, a);
    else if constexpr (std::is_invocable_v<Op, I, U, U>)
      return Op()(instruction, a, b);
    else if constexpr (std::is_invocable_v<Op, I, U, U, U>)
      return Op()(instruction, a, b, c);
    else
      return Op()(instruction, a, b, c, d);
  };
}

inline void doNothing(Warp &, const Instruction &, Mask) {}

/// Runs `inner` with the host in the instruction's rounding mode.
void runWithHostRounding(Warp &warp, const Instruction &instruction, Mask mask);

inline void useHostRounding(Decoder &decoder) {
  if (decoder->rounding != Rounding::NearestEven)
    decoder->inner = std::exchange(decoder->run, runWithHostRounding);
}

} // namespace tegula::sim
