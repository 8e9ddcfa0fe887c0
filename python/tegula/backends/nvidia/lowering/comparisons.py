"""Comparisons of tiles. Where many elements differ only in a constant, each meets one shared distance."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tegula import ir
from tegula.backends.gpu.marks import ALIGNED_RUNS, REPEATS
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel
from tegula.backends.nvidia.lowering.scalars import width_of

_Function = Callable[..., Reg]
_FEW_COORDINATES = 4


def repeats_of(kernel: GpuKernel, op: ir.Operation) -> int:
    """The bits of a position that the result does not depend on."""
    groups = ir.attribute_of(op, REPEATS)
    return kernel.layout_of(op.result).positions.of([n - 1 for n in groups]) if groups else 0


def _counted(x: Reg) -> tuple[Reg | None, int]:
    """An integer, or the 32 bits that it was widened from, as a base and a small constant."""
    x = x.operands[0] if x.name == "llvm.sext" and x.operands[0].type == "i32" else x
    return (x.base, x.addend) if abs(x.addend) < 1 << 30 and width_of(x.type) >= 32 else (None, 0)


def _matching(kernel: GpuKernel, op: ir.Comparison) -> _Function | None:
    """`base + c == target` as `c == target - base`, in 32 bits, where many elements differ only in c."""
    code, lhs, rhs = kernel.code, kernel.tiles[op.lhs], kernel.tiles[op.rhs]
    is_swapped = len(set(lhs.values())) < len(set(rhs.values()))
    pairs = {(rhs[r], x) if is_swapped else (x, rhs[r]) for r, x in lhs.items()}
    shared = {(_counted(x)[0], target) for x, target in pairs}
    if len(pairs) < _FEW_COORDINATES * len(shared) or not all(
        base and target.base for base, target in shared
    ):
        return None

    def fits(wide: Reg) -> Reg:
        return code.compare("eq", code.resize(code.resize(wide, "i32"), "i64", signed=True), wide)

    @functools.cache
    def distance(base: Reg, target: Reg) -> Reg:
        difference = code.sub(code.resize(target, base.type), base)
        if target.type == "i32":
            return difference
        is_near = fits(difference if base.type == "i64" else target)
        return code.select(is_near, code.resize(difference, "i32"), -1 << 31)

    def apply(a: Reg, b: Reg) -> Reg:
        base, addend = _counted(b if is_swapped else a)
        return code.compare(op.predicate, distance(base, a if is_swapped else b), addend)

    return apply


def _within_run(kernel: GpuKernel, op: ir.Comparison, predicate: str) -> _Function | None:
    """`first + c < bound` as `c < room`. An operand that counts through an aligned run cannot wrap."""
    code, repeats, side = kernel.code, repeats_of(kernel, op), int(predicate != op.predicate)
    run, other = kernel.tiles_of((op.rhs, op.lhs) if side else (op.lhs, op.rhs))
    pairs = {(x, other[register]) for register, x in run.items() if not register & repeats}
    firsts = {_counted(x)[0]: x for x in sorted(run.values(), key=lambda x: -_counted(x)[1])}
    rooms = {(_counted(x)[0], bound) for x, bound in pairs}
    is_inclusive, type = predicate in ("sle", "sgt"), run[0].type
    # In 32 bits the gain is only each element's addition, which all its bounds share.
    saved = len(pairs) + 2 * len({x for x, _ in pairs}) if type == "i64" else len({x for x, _ in pairs})
    if None in firsts or saved <= len(rooms) * (12 if type == "i64" else 2 + 2 * is_inclusive):
        return None

    @functools.cache
    def room(first: Reg, bound: Reg) -> Reg:
        distance = code.pure("llvm.sub", type, code.intrinsic("smax", bound, first), first)
        if type == "i32" and not is_inclusive:
            return distance
        near = code.resize(code.intrinsic("umin", distance, code.constant(1 << 30, type)), "i32")
        return code.add(near, code.resize(code.compare("sle", first, bound), "i32")) if is_inclusive else near

    def apply(*operands: Reg) -> Reg:
        base, addend = _counted(operands[side])
        count = addend - _counted(firsts[base])[1]
        return code.compare(
            "ugt" if "l" in predicate else "ule", room(firsts[base], operands[1 - side]), count
        )

    return apply


def compare(kernel: GpuKernel, op: ir.Comparison) -> _Function:
    code, predicate = kernel.code, op.predicate
    for seen in ir.attribute_of(op, ALIGNED_RUNS, "").split():
        if function := _within_run(kernel, op, seen):
            return function
    if predicate not in ("eq", "ne", "slt", "sge") or not ir.shape_of(op.result):
        return functools.partial(code.compare, predicate)
    if predicate in ("eq", "ne"):
        return _matching(kernel, op) or functools.partial(code.compare, predicate)
    repeats = repeats_of(kernel, op)
    coordinates = {x for register, x in kernel.tiles[op.lhs].items() if not register & repeats}
    bounds = set(kernel.tiles[op.rhs].values())
    if len(bounds) > 1 or len(coordinates) < _FEW_COORDINATES:
        return functools.partial(code.compare, predicate)

    def apply(a: Reg, b: Reg) -> Reg:
        if a.base not in code.coordinates or not 0 <= a.addend < 1 << 30 or b.number is not None:
            return code.compare(predicate, a, b)
        # `thread + c < n` as `c < n - thread` holds one register for the tile, and not one for each c.
        room = code.sub(code.intrinsic("smax", b, code.constant(0)), a.base)
        return code.compare("sgt" if predicate == "slt" else "sle", room, a.addend)

    return apply
