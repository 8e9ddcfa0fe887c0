"""In a debug build, puts a `tile.assert` before each operation that can go wrong.

    %q = arith.divui %a, %b   ->   tile.assert (%b != 0), "integer division by zero"
                                   %q = arith.divui %a, %b

Accesses are checked against the storage of the arguments that their pointers come from. The launch passes
it as two trailing parameters per pointer: the offsets in bytes from the pointer to the storage's ends.
"""

from __future__ import annotations

import functools

from tegula import ir
from tegula.analysis.effects import ANYWHERE, EffectsAnalysis
from tegula.frontend.signature import BOUNDS
from tegula.passes.expand_views import expand_accesses
from tegula.passes.widen_offsets import SIGNED, UNCHECKED, has_large_arrays

_SYMBOLS = {ir.AddIOp: "+", ir.SubIOp: "-", ir.MulIOp: "*"}
_FIRST_MAPPED_ADDRESS = 4096
"""Operating systems leave the first page unmapped, so a lower address is a null pointer plus an offset."""


def insert_checks(module: ir.Module) -> None:
    """Also removes the marks that the front end left for this pass and for `widen_offsets`."""
    kernel = ir.kernel_of(module)
    if ir.attribute_of(kernel, "tile.debug"):
        _check_arithmetic(kernel.body, "tile.may_overflow" in kernel.attributes)
        _check_accesses(module)
        del kernel.attributes["tile.debug"]
    elif not has_large_arrays(kernel):
        return
    for op in ir.walk(kernel):
        for mark in (SIGNED, UNCHECKED):
            if mark in op.attributes:
                del op.attributes[mark]


class _Check(ir.Builder):
    def test(self, value: ir.Value, predicate: str, number: int) -> ir.Value:
        return self.compare(predicate, value, self.constant(number, value.type))

    def either(self, *truths: ir.Value) -> ir.Value:
        return functools.reduce(lambda a, b: self.op(ir.OrIOp, a, b), truths)

    def wide(self, value: ir.Value) -> ir.Value:
        return (
            value
            if ir.element_of(value) == "i64"
            else self.op(ir.ExtSIOp, value, type=self.like(value, "i64"))
        )

    def spread(self, scalar: ir.Value, like: ir.Value) -> ir.Value:
        return self.op(ir.SplatOp, scalar, type=like.type) if ir.shape_of(like) else scalar

    def require(self, holds: ir.Value, message: str, *detail: ir.Value) -> None:
        self.create(ir.AssertOp, [holds, *map(self.wide, detail)], attributes={"message": message})


def _check_arithmetic(block: ir.Block, may_overflow: bool) -> None:
    for op in ir.operations_of(block):
        # A combiner sees partial results in an unspecified order, so only the ones around it are checked.
        if isinstance(op, ir.ControlFlow):
            for inner in op.blocks:
                _check_arithmetic(inner, may_overflow)
        elif UNCHECKED in op.attributes:
            continue
        elif isinstance(op, ir.Wrapping) and SIGNED in op.attributes and not may_overflow:
            _check_overflow(_Check(op), op)
        elif isinstance(op, ir.Division):
            _check_division(_Check(op), op)
        elif isinstance(op, ir.Shift):
            check, bits = _Check(op), ir.bit_width(ir.element_of(op.result))
            check.require(check.test(op.rhs, "ult", bits), f"a {bits}-bit integer is shifted by", op.rhs)
        elif isinstance(op, ir.GatherOp):
            check, size = _Check(op), ir.shape_of(op.source)[op.axis]
            message = f"gather along an axis of size {size} got the index"
            check.require(check.test(op.indices, "ult", size), message, op.indices)


def _check_overflow(check: _Check, op: ir.Wrapping) -> None:
    a, b, bits = op.lhs, op.rhs, ir.bit_width(ir.element_of(op.result))
    wrapped = check.op(type(op), a, b)
    if not isinstance(op, ir.MulIOp):
        # A sum overflows if its sign is that of neither term. A difference is one term of a sum.
        total, *terms = (wrapped, a, b) if isinstance(op, ir.AddIOp) else (a, wrapped, b)
        changes = check.op(ir.AndIOp, *(check.op(ir.XOrIOp, total, term) for term in terms))
        holds = check.test(changes, "sge", 0)
    elif bits < 64:
        holds = check.compare("eq", check.op(ir.MulIOp, check.wide(a), check.wide(b)), check.wide(wrapped))
    else:
        top = check.constant(63, a.type)
        high = check.op(ir.MulHiOp, a, b)
        for x, y in ((a, b), (b, a)):  # From the unsigned high half to the signed one.
            high = check.op(ir.SubIOp, high, check.op(ir.AndIOp, check.op(ir.ShRSIOp, x, top), y))
        holds = check.compare("eq", high, check.op(ir.ShRSIOp, wrapped, top))
    check.require(holds, f"int{bits} overflow in `{_SYMBOLS[type(op)]}`")


def checked_for_overflow(op: ir.Operation) -> ir.Value | None:
    """If `op` is a test as `_check_overflow` makes them, the result that must not have wrapped."""
    if not isinstance(op, ir.CmpIOp):
        return None
    left, right = map(ir.producer_of, op.operands)
    if op.predicate == "sge" and ir.constant_of(op.rhs) == 0 and isinstance(left, ir.AndIOp):
        changes = [x.operands for x in map(ir.producer_of, left.operands) if isinstance(x, ir.XOrIOp)]
        for value in (value for pair in changes for value in pair):
            if isinstance(maker := ir.producer_of(value), (ir.AddIOp, ir.SubIOp)):
                a, b = maker.operands
                total, *terms = (value, a, b) if isinstance(maker, ir.AddIOp) else (a, value, b)
                if {frozenset(pair) for pair in changes} == {frozenset((total, term)) for term in terms}:
                    return value if len(changes) == 2 else None
    if op.predicate == "eq" and isinstance(left, ir.MulIOp) and isinstance(right, ir.ExtSIOp):
        product = ir.producer_of(right.source)
        if isinstance(product, ir.MulIOp) and set(map(_number, left.operands)) == set(
            map(_number, product.operands)
        ):
            return right.source
    return None


def _number(value: ir.Value) -> object:
    """What identifies it, however wide it is."""
    op = ir.producer_of(value)
    return (
        op.value
        if isinstance(op, ir.ConstantOp)
        else _number(op.source)
        if isinstance(op, ir.ExtSIOp)
        else value
    )


def _check_division(check: _Check, op: ir.Division) -> None:
    a, b, bits = op.lhs, op.rhs, ir.bit_width(ir.element_of(op.result))
    check.require(check.test(b, "ne", 0), "integer division by zero")
    if op.is_signed:
        fits = check.either(check.test(a, "ne", -(1 << (bits - 1))), check.test(b, "ne", -1))
        check.require(fits, f"int{bits} overflow in a division")


def _check_accesses(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    arguments = ir.arguments_of(kernel.body)
    names = [ir.argument_attribute(kernel, i, "tile.name", "") for i in range(len(arguments))]
    ends = [argument for argument, name in zip(arguments, names, strict=True) if name.startswith(BOUNDS)]
    if not ends:
        return  # The interpreter checks every access itself.
    pointers = [i for i, argument in enumerate(arguments) if ir.is_pointer(ir.element_of(argument))]
    bounds = {i: (arguments[i], *ends[2 * n : 2 * n + 2]) for n, i in enumerate(pointers)}
    expand_accesses(module)
    effects = EffectsAnalysis(kernel)
    for op in ir.find(kernel, ir.PointerAccess):
        check = _Check(op)
        action = "atomic on" if op.reads and op.writes else "load from" if op.reads else "store to"
        origins = sorted(effects.origins(op.pointer))
        address = check.op(ir.PtrToIntOp, op.pointer, type=check.like(op.pointer, "i64"))
        idle = [] if op.mask is None else [check.test(op.mask, "eq", 0)]
        if not origins or ANYWHERE in origins:
            check.require(
                check.either(check.test(address, "uge", _FIRST_MAPPED_ADDRESS), *idle),
                f"{action} a null pointer",
            )
            continue
        size = ir.size_of(ir.pointee_of(ir.element_of(op.pointer)))
        offsets, inside = zip(*(_locate(check, address, size, *bounds[i]) for i in origins), strict=True)
        element = check.op(ir.ShRSIOp, offsets[0], check.constant(size.bit_length() - 1, address.type))
        arrays = " or ".join(f"`{names[i]}`" for i in origins)
        check.require(check.either(*inside, *idle), f"out-of-bounds {action} {arrays} at element", element)


def mask_of(condition: ir.Value) -> ir.Value | None:
    """Of a check as `_check_accesses` makes them: a tile, outside of which it always passes."""
    either = ir.producer_of(condition)
    for idle in map(ir.producer_of, either.operands) if isinstance(either, ir.OrIOp) else ():
        if not isinstance(idle, ir.CmpIOp) or ir.element_of(idle.lhs) != "i1":
            continue
        if idle.predicate == "eq" and ir.constant_of(idle.rhs) == 0 and ir.shape_of(idle.lhs):
            return idle.lhs
    return None


def _locate(
    check: _Check, address: ir.Value, size: int, base: ir.Value, low: ir.Value, high: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """The offsets in bytes from `base`, and whether an element there lies between `low` and `high`."""
    offset = check.op(ir.SubIOp, address, check.spread(check.op(ir.PtrToIntOp, base, type="i64"), address))
    last = check.op(ir.SubIOp, high, check.constant(size, "i64"))
    above, below = (
        check.compare(p, offset, check.spread(end, address)) for p, end in (("sge", low), ("sle", last))
    )
    return offset, check.op(ir.AndIOp, above, below)
