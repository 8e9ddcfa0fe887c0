"""Scalars and vectors with Python's operators, so that a function body reads as its formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tegula import ir
from tegula.backends.cpu.machine import Machine
from tegula.elements import BY_MLIR_NAME

LanesOrNumber: TypeAlias = "Lanes | float"


def lanes_type(element: str, count: int) -> ir.Type:
    return ir.make_type(f"vector<{count}x{element}>" if count else element)


class MathEmitter:
    """Where code goes, and for which CPU."""

    def __init__(self, builder: ir.Builder, machine: Machine) -> None:
        self.builder, self.machine = builder, machine
        self.has_avx512 = machine.vector_bytes == 64

    def wrap(self, value: ir.Value) -> Lanes:
        return Lanes(self, value, ir.element_of(value), (ir.shape_of(value) or (0,))[0])

    def constant(self, number: float, element: str, count: int) -> Lanes:
        return Lanes(self, self.builder.constant(number, lanes_type(element, count)), element, count)

    def table(self, numbers: Sequence[float], element: str) -> Lanes:
        type_, scalar = lanes_type(element, len(numbers)), ir.make_type(element)
        make = ir.mlir.FloatAttr.get if ir.is_float(element) else ir.mlir.IntegerAttr.get
        value = ir.mlir.DenseElementsAttr.get([make(scalar, number) for number in numbers], type_)
        return self.wrap(self.builder.op(ir.ConstantOp, type=type_, value=value))

    def _call(self, op: str, arguments: Sequence[Lanes], result: ir.Type, **attributes: Any) -> Lanes:
        attributes.update(_call_attributes(len(arguments)))
        return self.wrap(self.builder.op(op, *(each.value for each in arguments), type=result, **attributes))

    def intrinsic(self, name: str, arguments: Sequence[Lanes | int], result: ir.Type) -> Lanes:
        """A call of an LLVM intrinsic. A Python integer becomes an i32."""
        given = [each if isinstance(each, Lanes) else self.constant(each, "i32", 0) for each in arguments]
        return self._call("llvm.call_intrinsic", given, result, intrin=f"llvm.{name}")

    def effect(self, name: str, argument: int) -> None:
        """A call of an LLVM intrinsic that has no result."""
        attributes = {"intrin": f"llvm.{name}", **_call_attributes(1)}
        self.builder.create("llvm.call_intrinsic", [self.constant(argument, "i32", 0).value], (), attributes)

    def call(
        self, symbol: str, arguments: Sequence[Lanes], result: str, body: Callable[..., Lanes] | None = None
    ) -> Lanes:
        """Calls the C library's function, or a private one with `body` that is never inlined."""
        holder = ir.holder_of(self.builder.point.block)
        *_, module = holder, *holder.ancestors()
        assert isinstance(module, ir.ModuleOp)
        types, returned = [each.value.type for each in arguments], lanes_type(result, arguments[0].count)
        if all(ir.attribute_of(op, "sym_name") != symbol for op in ir.operations_of(module.body)):
            signature = ir.make_type(f"!llvm.func<{returned} ({', '.join(map(str, types))})>")
            attributes = {"sym_name": symbol, "function_type": ir.mlir.TypeAttr.get(signature)}
            if body:
                attributes["linkage"] = ir.mlir.Attribute.parse("#llvm.linkage<internal>")
                attributes["no_inline"] = ir.mlir.UnitAttr.get()
            with self.builder.at(module.body):
                function = self.builder.create("llvm.func", attributes=attributes, regions=1)
            if body:
                block = self.builder.add_block(function.regions[0], types)
                with self.builder.at(block):
                    self.builder.create("llvm.return", [body(*map(self.wrap, block.arguments)).value])
        return self._call("llvm.call", arguments, returned, callee=ir.mlir.FlatSymbolRefAttr.get(symbol))


def _call_attributes(count: int) -> dict[str, Any]:
    sizes = ir.mlir.DenseI32ArrayAttr.get
    return {"operandSegmentSizes": sizes([count, 0]), "op_bundle_sizes": sizes([])}


def _binary(
    kind: type[ir.Binary], on_integers: type[ir.Binary] | None = None, swapped: bool = False
) -> Callable[[Lanes, LanesOrNumber], Lanes]:
    def apply(self: Lanes, other: LanesOrNumber) -> Lanes:
        left, right = (self.like(other), self) if swapped else (self, other)
        return left.op(kind if on_integers is None or self.is_float else on_integers, right)

    return apply


def _relation(name: str) -> Callable[[Lanes, LanesOrNumber], Lanes]:
    return lambda self, other: self.compare(("o" if self.is_float else "s") + name, other)


class Lanes:
    """A scalar (`count` is 0) or a 1-D vector. Integers read as signed, but `>>` shifts zeros in."""

    __slots__ = ("count", "element", "emitter", "value")

    def __init__(self, emitter: MathEmitter, value: ir.Value, element: str, count: int) -> None:
        self.emitter, self.value, self.element, self.count = emitter, value, element, count

    @property
    def is_float(self) -> bool:
        return ir.is_float(self.element)

    @property
    def width(self) -> int:
        return ir.bit_width(self.element)

    @property
    def precision(self) -> int:
        """The fraction bits of an fp32 or fp64."""
        return BY_MLIR_NAME[f"f{self.width}"].mantissa_bits

    @property
    def bias(self) -> int:
        return BY_MLIR_NAME[f"f{self.width}"].exponent_bias

    @property
    def rounder(self) -> float:
        """Adding this rounds a small float to a whole number, which then fills the sum's low bits."""
        return 1.5 * 2.0**self.precision

    def like(self, number: LanesOrNumber, element: str | None = None) -> Lanes:
        """A number in each of as many lanes. Lanes pass through."""
        if isinstance(number, Lanes):
            return number
        return self.emitter.constant(number, element or self.element, self.count)

    def op(
        self, kind: type[ir.Operation] | str, *others: LanesOrNumber, to: str | None = None, **attributes: Any
    ) -> Lanes:
        element = to or self.element
        operands = (self.like(other).value for other in others)
        type_ = lanes_type(element, self.count)
        value = self.emitter.builder.op(kind, self.value, *operands, type=type_, **attributes)
        return Lanes(self.emitter, value, element, self.count)

    def intrinsic(self, name: str, *others: LanesOrNumber, to: str | None = None) -> Lanes:
        result = lanes_type(to or self.element, self.count)
        return self.emitter.intrinsic(name, [self, *map(self.like, others)], result)

    __add__ = __radd__ = _binary(ir.AddFOp, ir.AddIOp)
    __sub__, __rsub__ = _binary(ir.SubFOp, ir.SubIOp), _binary(ir.SubFOp, ir.SubIOp, swapped=True)
    __mul__ = __rmul__ = _binary(ir.MulFOp, ir.MulIOp)
    __truediv__, __rtruediv__ = _binary(ir.DivFOp), _binary(ir.DivFOp, swapped=True)
    __and__, __or__, __xor__ = _binary(ir.AndIOp), _binary(ir.OrIOp), _binary(ir.XOrIOp)
    __lshift__, __rshift__ = _binary(ir.ShLIOp), _binary(ir.ShRUIOp)
    __lt__, __le__, __gt__, __ge__ = _relation("lt"), _relation("le"), _relation("gt"), _relation("ge")

    def __bool__(self) -> bool:
        raise TypeError("lanes have no value until the kernel runs")

    def __neg__(self) -> Lanes:
        return self.op(ir.NegFOp) if self.is_float else 0 - self

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __abs__(self) -> Lanes:
        if self.is_float:
            return self.intrinsic("fabs")
        return self.intrinsic("abs", self.emitter.constant(0, "i1", 0))

    def compare(self, predicate: str, other: LanesOrNumber) -> Lanes:
        value = self.emitter.builder.compare(predicate, self.value, self.like(other).value)
        return Lanes(self.emitter, value, "i1", self.count)

    def equals(self, other: LanesOrNumber) -> Lanes:
        return self.compare("oeq" if self.is_float else "eq", other)

    def is_nan(self) -> Lanes:
        return self.compare("uno", self)

    def has_sign(self) -> Lanes:
        return self.bits() < 0

    def bitcast(self, element: str) -> Lanes:
        return self if element == self.element else self.op(ir.BitcastOp, to=element)

    def bits(self) -> Lanes:
        return self.bitcast(f"i{self.width}")

    def as_float(self) -> Lanes:
        return self.bitcast(f"f{self.width}")

    def to(self, element: str, signed: bool = True) -> Lanes:
        """LLVM's own conversion: a float must fit the integer type."""
        if element == self.element:
            return self
        wider = ir.bit_width(element) > self.width
        if self.is_float and ir.is_float(element):
            return self.op(ir.ExtFOp if wider else ir.TruncFOp, to=element)
        if self.is_float:
            return self.op(ir.FPToSIOp if signed else ir.FPToUIOp, to=element)
        if ir.is_float(element):
            return self.op(ir.SIToFPOp if signed else ir.UIToFPOp, to=element)
        return self.op((ir.ExtSIOp if signed else ir.ExtUIOp) if wider else ir.TruncIOp, to=element)

    def at_most(self, limit: LanesOrNumber) -> Lanes:
        """One instruction. NaN stays."""
        limit = self.like(limit)
        return where(limit < self, limit, self)

    def at_least(self, limit: LanesOrNumber) -> Lanes:
        limit = self.like(limit)
        return where(limit > self, limit, self)

    def with_sign_of(self, other: Lanes) -> Lanes:
        return self.intrinsic("copysign", other)

    def times_sign_of(self, other: Lanes) -> Lanes:
        return (self.bits() ^ (other.bits() & 1 << self.width - 1)).as_float()

    def sqrt(self) -> Lanes:
        return self.intrinsic("sqrt")

    def any(self) -> Lanes:
        """Whether any lane of a mask is set, as a scalar."""
        if not self.count:
            return self
        return self.emitter.intrinsic("vector.reduce.or", [self], ir.make_type("i1"))

    def shuffle(self, other: Lanes, indices: Sequence[int]) -> Lanes:
        type_, mask = lanes_type(self.element, len(indices)), ir.mlir.DenseI32ArrayAttr.get(list(indices))
        value = self.emitter.builder.op("llvm.shufflevector", self.value, other.value, type=type_, mask=mask)
        return Lanes(self.emitter, value, self.element, len(indices))

    def lane(self, index: Lanes) -> Lanes:
        type_ = ir.make_type(self.element)
        value = self.emitter.builder.op("llvm.extractelement", self.value, index.value, type=type_)
        return Lanes(self.emitter, value, self.element, 0)

    def with_lane(self, index: Lanes, scalar: Lanes) -> Lanes:
        return self.op("llvm.insertelement", scalar, index)


def where(condition: Lanes, if_true: LanesOrNumber, if_false: LanesOrNumber) -> Lanes:
    model = if_true if isinstance(if_true, Lanes) else if_false
    assert isinstance(model, Lanes)
    return condition.op(ir.SelectOp, model.like(if_true), model.like(if_false), to=model.element)


def multiply_add(a: Lanes, b: LanesOrNumber, c: LanesOrNumber) -> Lanes:
    """`a * b + c`, fused where the CPU can."""
    return a.intrinsic("fma", b, c) if a.emitter.machine.has_fma else a * b + c


def polynomial(x: Lanes, coefficients: Sequence[LanesOrNumber]) -> Lanes:
    """Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def branch(condition: Lanes, then: Callable[[], Lanes], otherwise: Callable[[], Lanes]) -> Lanes:
    """Runs one side only, by a scalar condition."""
    emitter = condition.emitter
    sides = (lambda: [then().value]), (lambda: [otherwise().value])
    return emitter.wrap(emitter.builder.if_else(condition.value, *sides)[0])


def rarely(needed: Lanes, mended: Callable[[], Lanes], usual: Lanes) -> Lanes:
    """`mended` if any lane needs it. A vector with none pays for one branch."""
    return branch(needed.any().intrinsic("expect", 0), mended, lambda: usual)


def lane_by_lane(function: Callable[..., Lanes], operands: Sequence[Lanes], result: str) -> Lanes:
    """A loop that applies a function of scalars to each lane."""
    emitter, count = operands[0].emitter, operands[0].count
    if not count:
        return function(*operands)

    def step(index: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        lane = emitter.wrap(index)
        scalar = function(*(operand.lane(lane) for operand in operands))
        return [emitter.wrap(carried[0]).with_lane(lane, scalar).value]

    first, last, one = (emitter.builder.constant(number, "i32") for number in (0, count, 1))
    initial = [emitter.constant(0, result, count).value]
    return emitter.wrap(emitter.builder.for_loop(first, last, one, initial, step)[0])


def call_libm(name: str, *operands: Lanes) -> Lanes:
    """The C library's function for each lane: `name` for fp64, and with an `f` for fp32."""
    element = next(operand.element for operand in operands if operand.is_float)
    symbol, emitter = name + "f" * (element == "f32"), operands[0].emitter
    return lane_by_lane(lambda *scalars: emitter.call(symbol, scalars, element), operands, element)


def repeat(times: int, step: Callable[[Lanes], Lanes], x: Lanes) -> Lanes:
    """A loop that applies `step` again and again."""
    emitter = x.emitter
    first, last, one = (emitter.builder.constant(number, "i32") for number in (0, times, 1))
    results = emitter.builder.for_loop(
        first, last, one, [x.value], lambda _, carried: [step(emitter.wrap(carried[0])).value]
    )
    return emitter.wrap(results[0])


def outlined(name: str, body: Callable[..., Lanes], *operands: Lanes, result: str | None = None) -> Lanes:
    """Calls the module's one copy of `body`. `name` tells it from other bodies with these operand types."""
    first = operands[0]
    symbol = f"tegula.{name}.{first.count}x{first.element}"
    return first.emitter.call(symbol, operands, result or first.element, body)


def libm_where(hard: Lanes, name: str, operands: Sequence[Lanes], otherwise: Lanes) -> Lanes:
    """The C library's result in the rare `hard` lanes."""

    def slowly() -> Lanes:
        return where(hard, outlined(name, functools.partial(call_libm, name), *operands), otherwise)

    return rarely(hard, slowly, otherwise)


def in_fp64(function: Callable[..., Lanes]) -> Callable[..., Lanes]:
    def apply(*operands: Lanes) -> Lanes:
        element = next(operand.element for operand in operands if operand.is_float)
        return function(*(each.to("f64") if each.is_float else each for each in operands)).to(element)

    return apply


def on_registers(function: Callable[..., Lanes]) -> Callable[..., Lanes]:
    """Pads or splits the operands, so that a body with target intrinsics sees whole vector registers.

    Scalars take the same path, so a result never depends on how its tile was cut up.
    """

    @functools.wraps(function)
    def apply(*operands: Lanes, **keywords: Any) -> Lanes:
        emitter, count = operands[0].emitter, operands[0].count
        full = emitter.machine.vector_bytes * 8 // operands[0].width
        if count == full:
            return function(*operands, **keywords)
        if not count:
            zero = emitter.constant(0, "i32", 0)
            padded = (emitter.constant(1, each.element, full).with_lane(zero, each) for each in operands)
            return function(*padded, **keywords).lane(zero)
        if count < full:
            repeated = [index % count for index in range(full)]
            whole = function(*(each.shuffle(each, repeated) for each in operands), **keywords)
            return whole.shuffle(whole, range(count))
        low, high = (
            apply(*(each.shuffle(each, range(start, start + count // 2)) for each in operands), **keywords)
            for start in (0, count // 2)
        )
        return low.shuffle(high, range(count))

    return apply
