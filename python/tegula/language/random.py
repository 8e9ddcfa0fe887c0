"""Philox-4 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), and distributions from it."""

from __future__ import annotations

import struct
from math import tau
from typing import Any

from tegula.errors import CompilationError
from tegula.language import math
from tegula.language.casts import cast, filled, to_integers, to_numbers, to_tensor
from tegula.language.dtypes import float32, integer_type, uint32, uint64
from tegula.language.operators import where
from tegula.language.shapes import broadcast_all
from tegula.language.tiles import MaybeScalar, constant_int, tensor
from tegula.language.tracing import builtin

N_ROUNDS_DEFAULT = 10
_MAX_ROUNDS = 64

# bits: (the multipliers of counters 0 and 2, what each round adds to the two keys)
_CONSTANTS = {
    32: ((0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)),
    64: ((0xD2E7470EE14C6C93, 0xCA5A826395121157), (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)),
}
# Just under 2**-31 and 2**-63, so that no product rounds up to 1. Triton's streams depend on these bits.
_TO_UNIT = {32: 0x2FFFFFFF, 64: 0x1FFFFFFE}
_SMALLEST_UNIFORM = 1e-7

_Four = tuple[tensor, tensor, tensor, tensor]


def _width(x: Any, role: str) -> int:
    dtype = to_numbers(x, role).dtype
    if dtype.primitive_bitwidth not in _CONSTANTS:
        raise CompilationError(f"{role} needs values of 32 or 64 bits, but found {dtype}")
    return dtype.primitive_bitwidth


@builtin
def philox_impl(
    c0: Any, c1: Any, c2: Any, c3: Any, k0: Any, k1: Any, n_rounds: int = N_ROUNDS_DEFAULT
) -> _Four:
    """The Philox rounds on four counters and two keys, all of 32 or of 64 bits."""
    bits, rounds = _width(c0, "philox"), constant_int(n_rounds, "n_rounds")
    if not 0 <= rounds <= _MAX_ROUNDS:
        raise CompilationError(f"n_rounds is {rounds}, and the limit is {_MAX_ROUNDS}")
    word = integer_type(bits, signed=False)
    c0, c1, c2, c3, k0, k1 = (cast(to_numbers(each, "philox"), word) for each in (c0, c1, c2, c3, k0, k1))
    (first, second), steps = _CONSTANTS[bits]
    for _ in range(rounds):
        c0, c1, c2, c3 = (
            math.umulhi(c2, second) ^ c1 ^ k0,
            c2 * second,
            math.umulhi(c0, first) ^ c3 ^ k1,
            c0 * first,
        )
        k0, k1 = k0 + steps[0], k1 + steps[1]
    c0, c1, c2, c3 = broadcast_all(c0, c1, c2, c3)
    return c0, c1, c2, c3


@builtin
def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> _Four:
    """Four random words from a 64-bit seed and four counters, of the width of `c0`."""
    key, bits = cast(to_integers(seed, "the seed"), uint64), _width(c0, "philox")
    word = integer_type(bits, signed=False)
    counters = [to_numbers(each, "philox") for each in (c0, c1, c2, c3)]
    c0, c1, c2, c3 = (cast(c, word, bitcast=c.dtype.is_floating()) for c in counters)
    return philox_impl(c0, c1, c2, c3, key, key >> 32 if bits == 32 else 0, n_rounds)


@builtin
def randint4x(seed: Any, offset: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> _Four:
    """Four random uint32 values for each offset, at the cost of one."""
    offset, zero = to_numbers(offset, "an offset"), filled(0, uint32)
    high = cast(offset >> 32, uint32) if offset.dtype.primitive_bitwidth > 32 else zero
    return philox(seed, cast(offset, uint32), high, zero, zero, n_rounds)


@builtin
def randint(seed: Any, offset: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> MaybeScalar:
    """A random uint32 for each offset."""
    return randint4x(seed, offset, n_rounds)[0]


@builtin
def uint_to_uniform_float(x: Any) -> MaybeScalar:
    """Random integers of 32 or 64 bits as fp32 values in [0, 1)."""
    bits = _width(to_integers(x, "the input of uint_to_uniform_float"), "uint_to_uniform_float")
    signed = cast(x, integer_type(bits, signed=True))
    (scale,) = struct.unpack("f", struct.pack("I", _TO_UNIT[bits]))
    return cast(where(signed < 0, ~signed, signed), float32) * scale


@builtin
def rand(seed: Any, offset: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> MaybeScalar:
    """A uniform fp32 value in [0, 1) for each offset."""
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


@builtin
def rand4x(seed: Any, offsets: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> _Four:
    """Four uniform fp32 values in [0, 1) for each offset."""
    a, b, c, d = map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds))
    return a, b, c, d


@builtin
def pair_uniform_to_normal(u1: Any, u2: Any) -> tuple[tensor, tensor]:
    """Two standard normal values from two uniform ones, by the Box-Muller transform."""
    radius = math.sqrt(-2.0 * math.log(math.maximum(u1, _SMALLEST_UNIFORM)))
    angle = tau * to_tensor(u2)
    return radius * math.cos(angle), radius * math.sin(angle)


@builtin
def randn(seed: Any, offset: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> MaybeScalar:
    """A standard normal fp32 value for each offset."""
    return pair_uniform_to_normal(*rand4x(seed, offset, n_rounds)[:2])[0]


@builtin
def randn4x(seed: Any, offset: Any, n_rounds: int = N_ROUNDS_DEFAULT) -> _Four:
    """Four standard normal fp32 values for each offset."""
    a, b, c, d = rand4x(seed, offset, n_rounds)
    return *pair_uniform_to_normal(a, b), *pair_uniform_to_normal(c, d)
