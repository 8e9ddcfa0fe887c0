"""AVX-512 instructions that LLVM does not pick by itself. Operands fill one register."""

from __future__ import annotations

from collections.abc import Sequence

from tegula.backends.cpu.math.lanes import Lanes, on_registers, where

_CURRENT_ROUNDING = 4


def _masked(name: str, *operands: Lanes | int, passes_through: bool = True) -> Lanes:
    x = operands[0]
    assert isinstance(x, Lanes)
    every_lane = x.emitter.constant(-1, f"i{x.count}", 0)
    intrinsic = f"x86.avx512.mask.{name}.{'ps' if x.width == 32 else 'pd'}.512"
    return x.emitter.intrinsic(
        intrinsic, [*operands, *[x] * passes_through, every_lane, _CURRENT_ROUNDING], x.value.type
    )


def scale(x: Lanes, exponent: Lanes, keep: Lanes) -> Lanes:
    """`x * 2 ** floor(exponent)`, or zero outside `keep`. An exponent of +inf gives +inf even for NaN."""
    return where(keep, _masked("scalef", x, exponent), 0.0)


def exponent_of(x: Lanes) -> Lanes:
    """`floor(log2(abs(x)))` as a float, denormals included."""
    return _masked("getexp", x)


def mantissa_near_one(x: Lanes) -> Lanes:
    """`x` scaled by a power of two into [0.75, 1.5). Zeros and +inf give 1, and negative numbers NaN."""
    return _masked("getmant", x, 0b1111)


@on_registers
def quieted(x: Lanes) -> Lanes:
    """With a quiet NaN for each signalling one."""
    # A nibble for each class of input, of which the second is signalling NaN: 1 keeps it, 2 quietens it.
    return _masked("fixupimm", x, x, x.like(0x11111121, f"i{x.width}"), 0, passes_through=False)


@on_registers
def extreme(a: Lanes, b: Lanes, *, larger: bool) -> Lanes:
    """The larger or the smaller, with +0 above -0 and quiet NaN skipped."""
    return _masked("range", a, b, 0b0100 | larger)


def look_up(table: Sequence[float], index: Lanes) -> Lanes:
    """From a table of one or two registers, by the low bits of each index."""
    emitter, element, count = index.emitter, f"f{index.width}", index.count
    low = emitter.table(table[:count], element)
    if len(table) == count:
        return low.intrinsic(f"x86.avx512.permvar.{'sf' if count == 16 else 'df'}.512", index)
    high = emitter.table(table[count:], element)
    return low.intrinsic(f"x86.avx512.vpermi2var.{'ps' if count == 16 else 'pd'}.512", index, high)
