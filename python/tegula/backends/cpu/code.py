"""The builder of lowered CPU code: index arithmetic that folds constants, vectors, memory and calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tegula import ir
from tegula.backends.cpu.machine import Machine

Int: TypeAlias = Any
"""A Python int, or an integer `ir.Value`."""
POINTER = "!llvm.ptr"

_RELATIONS = {"slt": operator.lt, "sle": operator.le, "eq": operator.eq, "ne": operator.ne}


def vector_type(element: str, width: int) -> str:
    """A vector, or a scalar for a width of 0."""
    return f"vector<{width}x{element}>" if width else element


def width_of(value: ir.Value) -> int:
    shape = ir.shape_of(value)
    return shape[0] if shape else 0


class CpuBuilder(ir.Builder):
    def __init__(self, module: ir.Module, machine: Machine) -> None:
        super().__init__(module.body)
        self.module = module
        self.machine = machine
        self.has_streaming_stores = False
        self._symbols: dict[Any, str] = {}

    def integer(self, number: Int, element: str = "i64") -> ir.Value:
        return self.constant(number, element) if isinstance(number, int) else number

    @staticmethod
    def known(number: Int) -> Int:
        """A Python int if `number` is a constant."""
        constant = number if isinstance(number, int) else ir.constant_of(number)
        return number if constant is None else int(constant)

    def _binary(self, kind: type[ir.Binary], fold: Callable[[int, int], int], a: Int, b: Int) -> Int:
        if isinstance(a, int) and isinstance(b, int):
            return fold(a, b)
        type_ = (b if isinstance(a, int) else a).type
        return self.op(kind, *(self.constant(x, type_) if isinstance(x, int) else x for x in (a, b)))

    def add(self, a: Int, b: Int) -> Int:
        if isinstance(a, int) and not isinstance(b, int):
            a, b = b, a
        return a if isinstance(b, int) and b == 0 else self._binary(ir.AddIOp, operator.add, a, b)

    def sub(self, a: Int, b: Int) -> Int:
        return self.add(a, -b) if isinstance(b, int) else self._binary(ir.SubIOp, operator.sub, a, b)

    def mul(self, a: Int, b: Int) -> Int:
        if isinstance(a, int) and not isinstance(b, int):
            a, b = b, a
        if isinstance(b, int) and b in (0, 1):
            return a if b else 0
        return self._binary(ir.MulIOp, operator.mul, a, b)

    def div(self, a: Int, b: Int) -> Int:
        """Of a number that is not negative by a positive one, as is `rem`."""
        return self._binary(ir.DivUIOp, operator.floordiv, a, b)

    def rem(self, a: Int, b: Int) -> Int:
        return self._binary(ir.RemUIOp, operator.mod, a, b)

    def min(self, a: Int, b: Int) -> Int:
        return self._binary(ir.MinSIOp, min, a, b)

    def max(self, a: Int, b: Int) -> Int:
        return self._binary(ir.MaxSIOp, max, a, b)

    def test(self, predicate: str, a: Int, b: Int) -> Any:
        """A comparison, as a Python bool if both sides are ints."""
        if isinstance(a, int) and isinstance(b, int):
            return _RELATIONS[predicate](a, b)
        type_ = (b if isinstance(a, int) else a).type
        return self.compare(
            predicate, *(self.constant(x, type_) if isinstance(x, int) else x for x in (a, b))
        )

    def all_of(self, conditions: Sequence[Any]) -> Any:
        if any(condition is False for condition in conditions):
            return False
        result: Any = True
        for condition in conditions:
            if condition is not True:
                result = condition if result is True else self.op(ir.AndIOp, result, condition)
        return result

    def choose(
        self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any] = tuple
    ) -> list[Any]:
        """`if_else`, on a condition that may be a Python bool."""
        if isinstance(condition, bool):
            return list((then if condition else otherwise)() or ())
        return self.if_else(condition, then, otherwise)

    def resize(self, number: Int, element: str, signed: bool = True) -> Int:
        if isinstance(number, int) or ir.element_of(number) == element:
            return number
        grows = ir.bit_width(element) > ir.bit_width(ir.element_of(number))
        kind = (ir.ExtSIOp if signed else ir.ExtUIOp) if grows else ir.TruncIOp
        return self.op(kind, number, type=self.like(number, element))

    def repeat(
        self, start: Int, stop: Int, step: int, body: Callable[..., Any], initial: Sequence[Any] = ()
    ) -> Any:
        """A loop over i64, or no loop if it is known to run at most once."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            return list((body(start, list(initial)) or ()) if start < stop else initial)
        return self.for_loop(self.integer(start), self.integer(stop), self.integer(step), initial, body)

    def splat(self, scalar: ir.Value, width: int) -> ir.Value:
        if not width:
            return scalar
        return self.op("vector.broadcast", scalar, type=vector_type(ir.element_of(scalar), width))

    def numbers(self, values: Sequence[int], element: str) -> ir.Value:
        """A constant vector of integers."""
        type_ = vector_type(element, len(values))
        modulus = 1 << ir.bit_width(element)
        listed = ",".join(str(bool(v)).lower() if element == "i1" else str(v % modulus) for v in values)
        return self.op(
            ir.ConstantOp, type=type_, value=ir.mlir.Attribute.parse(f"dense<[{listed}]> : {type_}")
        )

    def shuffle(self, a: ir.Value, b: ir.Value, picks: Sequence[int]) -> ir.Value:
        mask = ir.mlir.DenseI32ArrayAttr.get(list(picks))
        return self.op("llvm.shufflevector", a, b, type=vector_type(ir.element_of(a), len(picks)), mask=mask)

    def lane(self, vector: ir.Value, position: Int) -> ir.Value:
        return self.op("llvm.extractelement", vector, self.integer(position), type=ir.element_of(vector))

    def bitcast(self, value: ir.Value, type_: str) -> ir.Value:
        return value if value.type == ir.make_type(type_) else self.op("llvm.bitcast", value, type=type_)

    def any_lane(self, mask: ir.Value) -> ir.Value:
        return self.test("ne", self.bitcast(mask, f"i{width_of(mask)}"), 0) if width_of(mask) else mask

    def every_lane(self, mask: ir.Value) -> ir.Value:
        return self.test("eq", self.bitcast(mask, f"i{width_of(mask)}"), -1) if width_of(mask) else mask

    def pointer(self, address: Int, origin: ir.Value | None = None) -> ir.Value:
        """A pointer to an i64 address, or to that many bytes past `origin`. Vectors work too."""
        address = self.integer(address)
        type_ = vector_type(POINTER, width_of(address))
        if origin is None:
            return self.op("llvm.inttoptr", address, type=type_)
        return self.step(origin, address, "i8")

    def step(self, origin: ir.Value, count: ir.Value, element: str) -> ir.Value:
        return self.op(
            "llvm.getelementptr",
            origin,
            count,
            type=vector_type(POINTER, width_of(count)),
            rawConstantIndices=ir.mlir.DenseI32ArrayAttr.get([-(2**31)]),  # "See the operand."
            elem_type=ir.mlir.TypeAttr.get(ir.make_type(element)),
        )

    def address(self, pointer: ir.Value) -> ir.Value:
        return self.op("llvm.ptrtoint", pointer, type="i64")

    def load(
        self, pointer: ir.Value, element: str, width: int = 0, mask: Any = None, other: Any = None
    ) -> Any:
        """Consecutive elements, or with a vector of pointers a gather."""
        type_ = vector_type(element, width)
        if mask is None and not width_of(pointer):
            return self.op("llvm.load", pointer, type=type_, alignment=ir.size_of(element))
        mask = self.constant(1, vector_type("i1", width)) if mask is None else mask
        other = self.constant(0, type_) if other is None else other
        name = "llvm.intr.masked.gather" if width_of(pointer) else "llvm.intr.masked.load"
        return self.op(name, pointer, mask, other, type=type_, alignment=self._i32(ir.size_of(element)))

    def store(self, pointer: ir.Value, value: ir.Value, mask: Any = None) -> None:
        size = ir.size_of(ir.element_of(value))
        if mask is None and not width_of(pointer):
            self.create("llvm.store", [value, pointer], attributes={"alignment": size})
            return
        mask = self.constant(1, vector_type("i1", width_of(value))) if mask is None else mask
        name = "llvm.intr.masked.scatter" if width_of(pointer) else "llvm.intr.masked.store"
        self.create(name, [value, pointer, mask], attributes={"alignment": self._i32(size)})

    def stream(self, pointer: ir.Value, value: ir.Value, alignment: int) -> None:
        """A store that goes around the caches. Other threads see it only after a store fence."""
        self.has_streaming_stores = True
        attributes = {"alignment": alignment, "nontemporal": ir.mlir.UnitAttr.get()}
        self.create("llvm.store", [value, pointer], attributes=attributes)

    def prefetch(self, pointer: ir.Value, nearness: int, write: bool = False) -> None:
        """`nearness` runs from 0 (keep it nowhere) to 3 (the first-level cache)."""
        attributes = {"rw": self._i32(int(write)), "hint": self._i32(nearness), "cache": self._i32(1)}
        self.create("llvm.intr.prefetch", [pointer], attributes=attributes)

    def pinned(self, vector: ir.Value) -> ir.Value:
        """The same x86 register, at no cost. LLVM computes it before the loads that follow."""
        unit = ir.mlir.UnitAttr.get()
        return self.op(
            "llvm.inline_asm",
            vector,
            type=vector.type,
            asm_string="",
            constraints="=x,0",
            has_side_effects=unit,
        )

    @staticmethod
    def _i32(number: int) -> Any:
        return ir.mlir.IntegerAttr.get(ir.make_type("i32"), number)

    def _call(self, name: str, arguments: Sequence[ir.Value], result: str | None, **attributes: Any) -> Any:
        attributes["operandSegmentSizes"] = ir.mlir.DenseI32ArrayAttr.get([len(arguments), 0])
        attributes["op_bundle_sizes"] = ir.mlir.DenseI32ArrayAttr.get([])
        call = self.create(name, arguments, [result] if result else [], attributes)
        return call.result if result else None

    def intrinsic(self, name: str, arguments: Sequence[ir.Value], result: str | None = None) -> Any:
        return self._call("llvm.call_intrinsic", arguments, result, intrin=name)

    def call_pointer(self, function: ir.Value, arguments: Sequence[ir.Value], result: str) -> ir.Value:
        return self._call("llvm.call", [function, *arguments], result)

    def function(self, name: str, signature: str, **attributes: Any) -> ir.TargetOp:
        """An `llvm.func` with no body yet. `signature` is like "i32 (ptr, i64)"."""
        attributes |= {
            "sym_name": name,
            "function_type": ir.mlir.TypeAttr.get(ir.make_type(f"!llvm.func<{signature}>")),
        }
        with self.at(self.module.body):
            return self.create("llvm.func", attributes=attributes, regions=1)

    def call_libc(self, name: str, signature: str, arguments: Sequence[ir.Value]) -> ir.Value:
        if name not in self._symbols:
            self._symbols[name] = name
            self.function(name, signature)
        variadic = (
            ir.mlir.TypeAttr.get(ir.make_type(f"!llvm.func<{signature}>")) if "..." in signature else None
        )
        callee = ir.mlir.FlatSymbolRefAttr.get(name)
        return self._call(
            "llvm.call", arguments, signature.split()[0], callee=callee, var_callee_type=variadic
        )

    def call_shared(
        self, key: tuple[Any, ...], arguments: Sequence[ir.Value], body: Callable[..., None]
    ) -> None:
        """Calls a helper that is built once for each `key`, which keeps code and compile time small."""
        if key not in self._symbols:
            name = self._symbols[key] = f"tegula.{key[0]}.{len(self._symbols)}"
            types = [argument.type for argument in arguments]
            helper = self.function(
                name,
                f"void ({', '.join(map(str, types))})",
                linkage=ir.mlir.Attribute.parse("#llvm.linkage<internal>"),
                passthrough=self.function_attributes(),
            )
            entry = self.add_block(helper.regions[0], types)
            with self.at(entry):
                body(*entry.arguments)
                self.create("llvm.return")
        self._call("llvm.call", arguments, None, callee=ir.mlir.FlatSymbolRefAttr.get(self._symbols[key]))

    def function_attributes(self) -> Any:
        # Without these, LLVM splits 512-bit vectors in two on CPUs that it tunes for 256.
        bits = self.machine.vector_bytes * 8
        return ir.mlir.Attribute.parse(
            f'[["prefer-vector-width", "{bits}"], ["min-legal-vector-width", "{bits}"]]'
        )

    def text(self, content: str) -> ir.Value:
        """A pointer to a C string."""
        encoded = content.encode(errors="replace") + b"\0"
        if encoded not in self._symbols:
            self._symbols[encoded] = f"tegula.text.{len(self._symbols)}"
            attributes = {
                "sym_name": self._symbols[encoded],
                "global_type": ir.mlir.TypeAttr.get(ir.make_type(f"!llvm.array<{len(encoded)} x i8>")),
                "linkage": ir.mlir.Attribute.parse("#llvm.linkage<private>"),
                "constant": ir.mlir.UnitAttr.get(),
                "value": ir.mlir.StringAttr.get(encoded),
            }
            with self.at(self.module.body):
                self.create("llvm.mlir.global", attributes=attributes, regions=1)
        name = ir.mlir.FlatSymbolRefAttr.get(self._symbols[encoded])
        return self.op("llvm.mlir.addressof", type=POINTER, global_name=name)
