"""Float arithmetic. An approximate instruction gets the precise function, which is within its bounds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from tegula.language import math
from tegula.language.constants import PropagateNan
from tegula.language.dtypes import dtype as DType
from tegula.language.extra import libdevice
from tegula.language.ptx.instructions import FLOAT_PAIRS, FLOATS, Instruction, Rules, Type
from tegula.language.ptx.words import bits_of, choose, reinterpret, width
from tegula.language.tiles import tensor

TYPES = FLOATS | FLOAT_PAIRS
ROUNDINGS = {"rn": "rn", "rz": "rz", "rm": "rd", "rp": "ru"}
"""PTX's names, and libdevice's."""
_INFINITY = float("inf")
# opcode: (its sources, what it computes if it names no rounding)
_ROUNDED: dict[str, tuple[int, Callable[..., tensor]]] = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "div": (2, operator.truediv),
    "fma": (3, math.fma),
    "rcp": (1, lambda x: 1 / x),
    "sqrt": (1, math.sqrt),
}
_APPROXIMATE: dict[str, Callable[..., tensor]] = {
    "ex2": math.exp2,
    "lg2": math.log2,
    "sin": math.sin,
    "cos": math.cos,
    "tanh": libdevice.tanh,
    "rsqrt": math.rsqrt,
}


def _smallest_normal(dtype: DType) -> float:
    return float(2.0 ** (1 - dtype.exponent_bias))


def flushed(x: tensor) -> tensor:
    return choose(math.abs(x) < _smallest_normal(x.dtype), x * 0.0, x)


def clamped(instruction: Instruction) -> Callable[[tensor], tensor]:
    """What `.sat` or `.relu` does to a result. The first turns NaN to zero, and the second keeps it."""
    if instruction.take("sat"):
        return lambda x: choose(x > 0, math.minimum(x, 1.0), 0.0)
    return (lambda x: choose(x <= 0, 0.0, x)) if instruction.take("relu") else lambda x: x


def flushing(instruction: Instruction) -> Callable[[tensor], tensor]:
    return flushed if instruction.take("ftz") else lambda x: x


def _compute(instruction: Instruction, type: Type, sources: int, function: Callable[..., tensor]) -> None:
    flush, clamp = flushing(instruction), clamped(instruction)
    instruction.apply(type, sources, lambda *operands: clamp(flush(function(*map(flush, operands)))))


def _arithmetic(instruction: Instruction) -> None:
    name, type = instruction.opcode.replace("mad", "fma"), instruction.take_type(TYPES)
    sources, function = _ROUNDED[name]
    roundings = ROUNDINGS if type.element.primitive_bitwidth >= 32 else ["rn"]
    if name in ("div", "rcp", "sqrt"):
        rounding = instruction.require("approx", "full", *roundings)
    else:
        rounding = instruction.take(*roundings) or ""
    if rounding in ROUNDINGS:  # Unlike the operators, these are never fused with their neighbours.
        function = getattr(libdevice, f"{name}_{ROUNDINGS[rounding]}")
    _compute(instruction, type, sources, function)


def _approximate(instruction: Instruction) -> None:
    instruction.require("approx")
    _compute(instruction, instruction.take_type(TYPES), 1, _APPROXIMATE[instruction.opcode])


def _with_sign(magnitude: tensor, sign: tensor) -> tensor:
    top = 1 << width(magnitude) - 1
    return reinterpret((bits_of(magnitude) & top - 1) | (bits_of(sign) & top), magnitude.dtype)


def _extreme(instruction: Instruction) -> None:
    pick, merge = (
        (math.minimum, operator.or_) if instruction.opcode == "min" else (math.maximum, operator.and_)
    )
    nan = PropagateNan.ALL if instruction.take("NaN") else PropagateNan.NONE
    of_magnitudes, xors_signs = instruction.take("abs"), instruction.take("xorsign")

    def of_two(a: tensor, b: tensor) -> tensor:
        # Equal numbers differ only if they are zeros, of which the negative one is the smaller.
        return choose(a == b, reinterpret(merge(bits_of(a), bits_of(b)), a.dtype), pick(a, b, nan))

    def of_all(*values: tensor) -> tensor:
        result = functools.reduce(of_two, map(math.abs, values) if of_magnitudes else values)
        return _with_sign(result, bits_of(values[0]) ^ bits_of(values[1])) if xors_signs else result

    _compute(instruction, instruction.take_type(TYPES), 3 if len(instruction.operands) > 3 else 2, of_all)


def _test(instruction: Instruction) -> None:
    size = math.abs(instruction.read(1, instruction.take_type(FLOATS)))
    tiny = _smallest_normal(size.dtype)
    tests: dict[str, Callable[[], tensor]] = {
        "finite": lambda: size < _INFINITY,
        "infinite": lambda: size == _INFINITY,
        "number": lambda: size <= _INFINITY,
        "notanumber": lambda: ~(size <= _INFINITY),
        "normal": lambda: (size == 0) | ((size >= tiny) & (size < _INFINITY)),
        "subnormal": lambda: (size > 0) & (size < tiny),
    }
    instruction.write(tests[instruction.require(*tests)]())


RULES: Rules = {
    **dict.fromkeys((*_ROUNDED, "mad"), _arithmetic),
    **dict.fromkeys(_APPROXIMATE, _approximate),
    **dict.fromkeys(("min", "max"), _extreme),
    "abs": lambda each: _compute(each, each.take_type(TYPES), 1, math.abs),
    "neg": lambda each: _compute(each, each.take_type(TYPES), 1, operator.neg),
    "copysign": lambda each: each.apply(each.take_type(FLOATS), 2, lambda a, b: _with_sign(b, a)),
    "testp": _test,
}
