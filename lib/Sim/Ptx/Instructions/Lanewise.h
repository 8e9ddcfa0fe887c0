#pragma once

// The two ways to run an instruction whose lanes are independent: a loop that the host compiler
// vectorises, for the common ones, and one over operands widened to 64 bits, which suits any type.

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

/// Gives up to four sources to `perLane`.
void runPerLane(Warp &warp, const Instruction &instruction, Mask mask);

/// Makes the instruction call `op(instruction, a)`, or with up to `a, b, c, d`, in each lane.
template <typename Op> void setPerLane(Decoder &decoder, Op) {
  using I = const Instruction &;
  using U = uint64_t;
  decoder->run = runPerLane;
  decoder->perLane = [](I instruction, Wide &__restrict values, Mask mask) {
    auto &[a, b, c, d] = values;
    for (unsigned lane : Lanes{mask}) {
      if constexpr (std::is_invocable_v<Op, I, U>)
        a[lane] = Op()(instruction, a[lane]);
      else if constexpr (std::is_invocable_v<Op, I, U, U>)
        a[lane] = Op()(instruction, a[lane], b[lane]);
      else if constexpr (std::is_invocable_v<Op, I, U, U, U>)
        a[lane] = Op()(instruction, a[lane], b[lane], c[lane]);
      else
        a[lane] = Op()(instruction, a[lane], b[lane], c[lane], d[lane]);
    }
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
