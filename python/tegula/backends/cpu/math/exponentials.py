"""Exponentials."""

from __future__ import annotations

import math

from tegula.backends.cpu.math import avx512
from tegula.backends.cpu.math.lanes import Lanes, call_libm, multiply_add, on_registers

_LN2 = math.log(2)


@on_registers
def _by_table(x: Lanes, *, natural: bool) -> Lanes:
    magic = 1.5 * 2.0**18
    shifted = multiply_add(x, 1 / _LN2, magic) if natural else x + magic
    n = shifted - magic
    r = multiply_add(n, 1.904654299957768e-09, multiply_add(n, -0.6931471824645996, x)) if natural else x - n
    unit = 1 if natural else _LN2
    step = avx512.look_up([2 ** (i / 32) for i in range(32)], shifted.bits())
    slope = multiply_add(r, unit * unit / 2, unit * (1 + (_LN2 / 64) ** 2 / 8))
    return avx512.scale(multiply_add(step * r, slope, step), n, x.compare("uge", -104 if natural else -150))


def exp(x: Lanes) -> Lanes:
    return _by_table(x, natural=True) if x.emitter.has_avx512 and x.width == 32 else call_libm("exp", x)


def exp2(x: Lanes) -> Lanes:
    return _by_table(x, natural=False) if x.emitter.has_avx512 and x.width == 32 else call_libm("exp2", x)
