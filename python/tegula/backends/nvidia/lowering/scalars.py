"""Arithmetic on one thread's values, folded as it is built."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tegula import ir
from tegula.backends.nvidia.architectures import LANES
from tegula.backends.nvidia.lowering.emitter import (
    Attributes,
    Reg,
    ThreadEmitter,
    assembly_attributes,
    call_attributes,
    constraints_of,
    quoted,
)

_PAIRED = {"llvm.fadd", "llvm.fsub", "llvm.fmul", "llvm.fneg", "llvm.fptrunc"}
"""What has an instruction for two 16-bit floats."""
_WIDE_EXTREMES: dict[tuple[Attributes, Attributes], str] = {
    ((("intrin", quoted(f"llvm.{sign}{yes}")),), (("intrin", quoted(f"llvm.{sign}{no}")),)): sign + order
    for sign in "su"
    for yes, no, order in (("min", "max", "lt"), ("max", "min", "gt"))
}
"""By the two that a select chooses between: when the first of them is its first operand."""


@functools.cache
def register_type(element: str) -> str:
    """Pointers are addresses, and fp8 values their bits."""
    return "i64" if element.startswith("!") else "i8" if ir.is_fp8(element) else element


@functools.cache
def width_of(type: str) -> int:
    return ir.bit_width(type)


def _ones_of_sum(a: int, b: int) -> int:
    if a < 0 or b < 0 or not a & b:
        return a | b
    return (1 << (a + b).bit_length()) - ((a | b) & -(a | b))


def _ones_of_product(ones: int, factor: int) -> int:
    product = ones * factor
    return product if factor.bit_count() == 1 else (1 << product.bit_length()) - 1 & -(product & -product)


def _within(node: Reg, ones: int) -> Reg:
    """Notes the bits that may be set, unless the sign is among them."""
    if node.type != "i1" and 0 <= ones < 1 << width_of(node.type) - 1:
        node.ones = ones
    return node


class Scalars(ThreadEmitter):
    def __init__(self, entry: ir.Block, location: object) -> None:
        super().__init__(entry, location)
        self.coordinates: set[Reg] = set()
        """The results of `linear`, which are small and never negative."""
        self._integers: dict[tuple[float, str], Reg] = {}
        self._halves: dict[Reg, tuple[str, Reg]] = {}
        self.pairings: dict[Reg, tuple[Callable[..., Reg | None], Any]] = {}
        """16-bit floats that are cheaper two at a time: what makes their word, and each one's input."""

    def constant(self, number: float, type: str = "i32") -> Reg:
        if known := self._integers.get(key := (number, type)):
            return known
        if type[0] == "i":
            half = 1 << width_of(type) - 1
            number = int(number) & 1 if type == "i1" else (int(number) + half) % (2 * half) - half
            node = self.pure("llvm.mlir.constant", type, attributes=(("value", f"{number} : {type}"),))
            node.base, node.addend, node.ones = None, number, -1 if type == "i1" else max(number, -1)
            self._integers[key] = node
        else:
            node = self.pure("llvm.mlir.constant", type, attributes=(("value", _spell_float(number, type)),))
        node.number = number
        return node

    def _operand(self, value: Reg | float, like: Reg) -> Reg:
        return value if isinstance(value, Reg) else self.constant(value, like.type)

    def _displaced(self, base: Reg | None, addend: int, type: str) -> Reg:
        constant = self.constant(addend, type)
        if base is None or not constant.number:
            return base or constant
        node = self.pure("llvm.add", type, base, constant)
        node.base, node.addend = base, constant.number
        return _within(node, _ones_of_sum(base.ones, constant.ones))

    def add(self, a: Reg, b: Reg | int) -> Reg:
        if not isinstance(b, Reg):
            return self._displaced(a.base, a.addend + b, a.type)
        base = a.base or b.base
        if a.base and b.base:
            base = _within(
                self.pure("llvm.add", a.type, a.base, b.base), _ones_of_sum(a.base.ones, b.base.ones)
            )
        return self._displaced(base, a.addend + b.addend, a.type)

    def sub(self, a: Reg, b: Reg) -> Reg:
        return self.add(a, -b.addend) if b.base is None else self.pure("llvm.sub", a.type, a, b)

    def mul(self, a: Reg, b: Reg | int) -> Reg:
        b = self._operand(b, a)
        a, b = (b, a) if a.base is None else (a, b)
        if b.base is not None:
            return self.pure("llvm.mul", a.type, a, b)
        base = a.base if b.number == 1 else a.base and self.pure("llvm.mul", a.type, a.base, b)
        if base and a.base and a.base.ones >= 0 and b.number > 0:
            _within(base, _ones_of_product(a.base.ones, b.number))
        return self._displaced(base if b.number else None, a.addend * b.number, a.type)

    def bitwise(self, name: str, a: Reg, b: Reg | int) -> Reg:
        """`name` is "and", "or", "xor", or a shift by less than the width: "shl", "lshr", "ashr"."""
        b = self._operand(b, a)
        if name in ("and", "or", "xor"):
            a, b = (b, a) if a.base is None else (a, b)
            if a.base is None:
                return self.constant(getattr(a.number, f"__{name}__")(b.number), a.type)
            if b.number == (1 if a.type == "i1" else -1) and name != "xor":
                return a if name == "and" else b
        if b.number == 0:
            return b if name == "and" else a
        if name in ("and", "lshr") and b.number and b.number > 0 and a.ones >= 0 and a.type != "i1":
            return self._pick_bits(name, a, b)
        node = self.pure(f"llvm.{name}", a.type, a, b)
        return _within(node, a.ones & b.ones if name == "and" else a.ones | b.ones if "or" in name else -1)

    def _pick_bits(self, name: str, a: Reg, b: Reg) -> Reg:
        """A mask or a shift takes a thread's part of a coordinate and a register's part each on its own."""
        pick = int.__and__ if name == "and" else int.__rshift__
        if a.base is None or not pick(a.ones, b.number):
            return self.constant(pick(a.ones, b.number), a.type)
        if a.addend > 0 and a.base.ones >= 0 and not a.base.ones & a.addend:
            return self.add(self.bitwise(name, a.base, b), pick(a.addend, b.number))
        if name == "and" and not a.ones & ~b.number:
            return a
        return _within(self.pure(f"llvm.{name}", a.type, a, b), pick(a.ones, b.number))

    def both(self, a: Reg, b: Reg) -> Reg:
        return self.bitwise("and", a, b)

    def negate(self, condition: Reg) -> Reg:
        return self.bitwise("xor", condition, 1)

    def compare(self, predicate: str, a: Reg, b: Reg | float) -> Reg:
        b = self._operand(b, a)
        if a.base is None and b.base is None and a.type != "i1" and predicate[0] != "u":
            return self.constant(getattr(a.number, f"__{predicate[-2:]}__")(b.number), "i1")
        if predicate in ("eq", "ne") and a.base and a.addend and b.base and a.type != "i1":
            # One subtraction then serves a whole tile, and each element meets a constant.
            a, b = self.sub(b, a.base), self.constant(a.addend, a.type)
        # The `llvm` dialect numbers its predicates as `arith` does.
        name, kind = ("llvm.icmp", ir.CmpIOp) if a.type[0] == "i" else ("llvm.fcmp", ir.CmpFOp)
        return self.pure(
            name,
            "i1",
            a,
            b,
            attributes=(("predicate", str(kind.PREDICATES.index(predicate))),),
        )

    def select(self, condition: Reg, yes: Reg, no: Reg | float) -> Reg:
        no = self._operand(no, yes)
        if condition.number is not None or yes is no:
            return yes if condition.number else no
        if (
            yes.type == "i64"
            and yes.operands == no.operands
            and (order := _WIDE_EXTREMES.get((yes.attributes[:1], no.attributes[:1])))
        ):
            a, b = yes.operands  # No instruction has a 64-bit minimum, so one comparison serves both.
            return self.select(self.bitwise("xor", self.compare(order, a, b), condition), b, a)
        return self.pure("llvm.select", yes.type, condition, yes, no)

    def resize(self, x: Reg, type: str, signed: bool = False) -> Reg:
        before, after = width_of(x.type), width_of(type)
        if before == after:
            return x
        if x.number is not None and before > 1:
            return self.constant(x.number if signed else x.number % (1 << before), type)
        if before < after and x.base and x.addend > 0 and x.ones >= 0 and x.base.ones >= 0:
            return self.add(self.resize(x.base, type, signed), x.addend)  # The sum does not wrap.
        name = "llvm.trunc" if after < before else "llvm.sext" if signed else "llvm.zext"
        ones = (1 << before) - 1 if name == "llvm.zext" and x.ones < 0 else x.ones
        return _within(self.pure(name, type, x), ones)

    def bitcast(self, x: Reg, type: str) -> Reg:
        x = x.operands[0] if x.name == "llvm.bitcast" else x
        return x if x.type == type else self.pure("llvm.bitcast", type, x)

    def bits(self, x: Reg) -> Reg:
        return self.bitcast(x, f"i{width_of(x.type)}")

    def intrinsic(self, name: str, *operands: Reg) -> Reg:
        attributes = (("intrin", quoted(f"llvm.{name}")), *call_attributes(len(operands)))
        return self.pure("llvm.call_intrinsic", operands[0].type, *operands, attributes=attributes)

    def instruction(self, opcode: str, type: str, *operands: Reg, literal: int | None = None) -> Reg:
        """One PTX instruction with no effect, whose last operand may be a `literal`."""
        places = [f"${i}" for i in range(len(operands) + 1)] + ([] if literal is None else [str(literal)])
        text = f"{opcode} {', '.join(places)};"
        return self.pure(
            "llvm.inline_asm",
            type,
            *operands,
            attributes=assembly_attributes(text, constraints_of(text, [type], operands)),
        )

    def shuffle(self, kind: str, x: Reg, lane: Reg) -> Reg:
        """`x` in another lane: that of this number if `kind` is "idx", or at this XOR distance if "bfly"."""
        if width_of(x.type) == 64:
            halves = self.unpack(self.bits(x), "i32")
            return self.bitcast(self.pack([self.shuffle(kind, half, lane) for half in halves]), x.type)
        operands = self.constant(-1), self.resize(self.bits(x), "i32"), lane, self.constant(LANES - 1)
        moved = self.pure(
            "nvvm.shfl.sync", "i32", *operands, attributes=(("kind", f"#nvvm<shfl_kind {kind}>"),)
        )
        return self.bitcast(self.resize(moved, f"i{width_of(x.type)}"), x.type)

    def stack(self, words: int) -> Reg:
        """Local memory. As a pure node it is made once, outside every loop and branch."""
        node = self.pure("llvm.alloca", "!llvm.ptr", self.constant(words), attributes=(("elem_type", "i64"),))
        node.floor = self._root
        return node

    def half_of(self, opcode: str, x: Reg) -> Reg:
        """One byte from an instruction that converts two values. `pack` gives it both."""
        byte = self.resize(self.instruction(opcode, "i16", x, x), "i8")
        self._halves[byte] = opcode, x
        return byte

    def linear(self, x: Reg, bases: Sequence[int]) -> Reg:
        """The XOR of `bases[i]` over the set bits i of x. Bits that move by one distance share a shift."""
        masks: dict[int, int] = {}
        for i, basis in enumerate(bases):
            for j in range(basis.bit_length()):
                if basis >> j & 1:
                    masks[j - i] = masks.get(j - i, 0) | 1 << j
        total, reached = self.constant(0), 0
        for distance, mask in masks.items():
            part = self.bitwise(
                "and", self.bitwise("shl" if distance > 0 else "lshr", x, abs(distance)), mask
            )
            total, reached = self.bitwise("xor" if reached & mask else "or", total, part), reached | mask
        self.coordinates.add(total)
        return total

    def pack(self, parts: Sequence[Reg]) -> Reg:
        """Neighbours in memory as one integer."""
        if len(parts) == 1:
            return self.bits(parts[0])
        if all(part in self._halves for part in parts):
            opcodes, sources = zip(*(self._halves[part] for part in parts), strict=True)
            if len(set(opcodes)) == 1:
                pairs = zip(sources[1::2], sources[::2], strict=True)
                return self.pack([self.instruction(opcodes[0], "i16", *pair) for pair in pairs])
        return self.bitcast(self._vector(parts, depth=64), f"i{width_of(parts[0].type) * len(parts)}")

    def unpack(self, word: Reg, type: str) -> list[Reg]:
        count = width_of(word.type) // width_of(type)
        if count == 1:
            return [self.bitcast(word, type)]
        vector = self.bitcast(word, f"vector<{count}x{type}>")
        return [self.pure("llvm.extractelement", type, vector, self.constant(i)) for i in range(count)]

    def _vector(self, parts: Sequence[Reg], depth: int) -> Reg:
        first = parts[0]
        type = f"vector<{len(parts)}x{first.type}>"
        if len(parts) == 2 and all(part in self.pairings for part in parts):
            (make, other), inputs = zip(*(self.pairings[part] for part in parts), strict=True)
            if make == other and (word := make(self, inputs, first.type)):
                return self.bitcast(word, type)
        if depth and all(part.name == first.name and part.attributes == first.attributes for part in parts):
            columns = list(zip(*(part.operands for part in parts), strict=True))
            if first.name == "llvm.extractelement" and first.operands[0].type == type:
                if len(set(columns[0])) == 1 and [index.number for index in columns[1]] == list(
                    range(len(parts))
                ):
                    return first.operands[0]
            elif first.name == "llvm.select" and len(set(columns[0])) == 1 and width_of(first.type) < 32:
                return self.pure(
                    first.name, type, first.operands[0], *(self._vector(c, depth - 1) for c in columns[1:])
                )
            elif (
                first.name in _PAIRED
                and width_of(first.type) == 16
                and all(x.type != "f64" for x in columns[0])
            ):
                operands = (self._vector(column, depth - 1) for column in columns)
                return self.pure(first.name, type, *operands, attributes=first.attributes)
        vector = self.pure("llvm.mlir.poison", type)
        for i, part in enumerate(parts):
            vector = self.pure("llvm.insertelement", type, vector, part, self.constant(i))
        return vector

    def to_words(self, parts: Sequence[Reg]) -> list[Reg]:
        """As the registers of a memory instruction, which have at least 16 bits."""
        parts = [self.resize(part, "i8") for part in parts] if parts[0].type == "i1" else parts
        step = max(1, 32 // width_of(parts[0].type))
        words = [self.pack(parts[i : i + step]) for i in range(0, len(parts), step)]
        return [self.resize(words[0], "i16")] if words[0].type == "i8" else words

    def from_words(self, words: Sequence[Reg], type: str, count: int) -> list[Reg]:
        if type == "i1":
            return [self.resize(part, "i1") for part in self.from_words(words, "i8", count)]
        if type == "i8" and count == 1:
            return [self.resize(words[0], "i8")]
        return [part for word in words for part in self.unpack(word, type)]


def word_form(type: str, count: int) -> tuple[str, list[str]]:
    """The suffix of an instruction that moves `count` elements, and the types of its registers."""
    size = max(8, width_of(type))
    word = min(size * count, max(32, size))
    words = size * count // word
    return f"{f'.v{words}' if words > 1 else ''}.b{word}", [f"i{max(16, word)}"] * words


def _spell_float(number: float, type: str) -> str:
    """In hexadecimal, which also spells infinities and NaN. The number is exact in its type."""
    packed = struct.pack({"f16": ">e", "f64": ">d"}.get(type, ">f"), number)
    return f"0x{packed[: width_of(type) // 8].hex()} : {type}"
