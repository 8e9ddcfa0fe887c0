"""One instruction, as its rule sees it: modifiers to take, and operands to read and write."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tegula.errors import CompilationError
from tegula.language import dtypes
from tegula.language.casts import cast, filled
from tegula.language.dtypes import dtype as DType
from tegula.language.dtypes import integer_type
from tegula.language.ptx import syntax
from tegula.language.ptx.words import choose, concatenate, fields, reinterpret, resize, width
from tegula.language.tiles import tensor


class Type(NamedTuple):
    element: DType
    parts: int = 1

    @property
    def bits(self) -> int:
        return self.element.primitive_bitwidth * self.parts


def _integers(letters: str, *widths: int) -> dict[str, Type]:
    return {f"{sign}{bits}": Type(integer_type(bits, sign == "s")) for sign in letters for bits in widths}


def _pairs(types: Mapping[str, Type], *names: str) -> dict[str, Type]:
    return {f"{name}x2": Type(types[name].element, 2) for name in names}


PREDICATE, U32 = Type(dtypes.int1), Type(dtypes.uint32)
BITS, INTEGERS, BYTES = _integers("b", 16, 32, 64), _integers("us", 16, 32, 64), _integers("bus", 8)
FLOATS = {
    "f16": Type(dtypes.float16),
    "bf16": Type(dtypes.bfloat16),
    "f32": Type(dtypes.float32),
    "f64": Type(dtypes.float64),
}
INTEGER_PAIRS, FLOAT_PAIRS = _pairs(INTEGERS, "u16", "s16"), _pairs(FLOATS, "f16", "bf16", "f32")
TYPES = {"pred": PREDICATE, **BITS, **INTEGERS, **BYTES, **FLOATS, **INTEGER_PAIRS, **FLOAT_PAIRS}
CARRY = "the carry"


@dataclass
class Register:
    bits: int
    value: tensor | None = None
    """In the type in which it was written."""

    def read(self) -> tensor:
        blank = dtypes.int1 if self.bits == 1 else integer_type(self.bits, signed=False)
        return filled(0, blank) if self.value is None else self.value


Scope = Mapping[str, Register | str]
"""By name, a register or the text of a constant."""


class Instruction:
    """Only the elements where `guard` is true are written."""

    def __init__(self, text: str, scope: Scope, guard: tensor) -> None:
        match = re.fullmatch(rf"(?:@ ?(!? ?{syntax.NAME}) )?(\w+)((?: ?\.[\w:]+)*)(.*);", text)
        if match is None:
            raise CompilationError("expected an instruction that ends with `;`")
        self._scope = scope
        self._used: set[int] = set()
        self.opcode, self.operands = match[2], syntax.split_list(match[4].strip())
        self.modifiers = match[3].replace(" ", "").split(".")[1:]
        self.guard = guard & self.value_of(match[1], PREDICATE) if match[1] else guard

    def take(self, *names: str) -> str | None:
        """Removes the first modifier that is one of these."""
        found = next((each for each in self.modifiers if each in names), None)
        if found is not None:
            self.modifiers.remove(found)
        return found

    def require(self, *names: str) -> str:
        if (found := self.take(*names)) is None:
            raise CompilationError(f"{self.opcode} needs one of .{', .'.join(names)}")
        return found

    def take_type(self, types: Mapping[str, Type]) -> Type:
        return types[self.require(*types)]

    def operand(self, index: int) -> str:
        if index >= len(self.operands):
            raise CompilationError("it has too few operands")
        self._used.add(index)
        return self.operands[index]

    def finish(self) -> None:
        """What a rule has not looked at might have changed the result."""
        if self.modifiers:
            raise CompilationError(f"this form of {self.opcode} has no translation with .{self.modifiers[0]}")
        if len(self._used) < len(self.operands):
            raise CompilationError("it has too many operands")

    def read(self, index: int, type: Type, may_be_wider: bool = False) -> tensor:
        return self.value_of(self.operand(index), type, may_be_wider)

    def read_parts(self, index: int, type: Type, may_be_wider: bool = False) -> list[tensor]:
        return fields(self.read(index, type, may_be_wider), type.element, type.parts)

    def value_of(self, text: str, type: Type, may_be_wider: bool = False) -> tensor:
        """A pair comes as one word."""
        word = self.word_of(text, type, may_be_wider)
        return word if type.parts > 1 else reinterpret(word, type.element)

    def word_of(self, text: str, type: Type, may_be_wider: bool = False) -> tensor:
        """The operand's bits, in any type."""
        if type == PREDICATE and text.startswith("!"):
            return ~self.word_of(text[1:].strip(), type)
        if isinstance(found := self._scope.get(text), str):
            return _literal(found, type)
        if not re.fullmatch(syntax.NAME, text) and text != CARRY:
            return _literal(re.sub(r"\$\d+", lambda name: self._spelt(name[0]), text), type)
        return resize(self._register(text, type.bits, may_be_wider).read(), type.bits)

    def write(self, value: tensor, may_be_wider: bool = False) -> None:
        self.assign(self.operand(0), value, may_be_wider)

    def assign(self, text: str, value: tensor, may_be_wider: bool = False) -> None:
        if text == "_":
            return
        register = self._register(text, width(value), may_be_wider)
        if value.dtype.is_int_signed():
            value = cast(value, integer_type(register.bits, signed=True))
        value = resize(value, register.bits)
        if self.guard.known is not True:
            value = choose(self.guard, value, reinterpret(register.read(), value.dtype))
        register.value = value

    def apply(self, type: Type, sources: int, function: Callable[..., tensor]) -> None:
        """For an instruction whose operands have one type. Each half of a pair is computed alone."""
        operands = [self.read_parts(1 + index, type) for index in range(sources)]
        self.write(concatenate([function(*parts) for parts in zip(*operands, strict=True)], type.bits))

    def _spelt(self, name: str) -> str:
        found = self._scope.get(name)
        return found if isinstance(found, str) else name

    def _register(self, name: str, bits: int, may_be_wider: bool) -> Register:
        if not isinstance(register := self._scope.get(name), Register):
            special = ", and the special ones exist only on a GPU" * name.startswith("%")
            raise CompilationError(f"`{name}` is no declared register{special}")
        if register.bits != bits and not (may_be_wider and register.bits > bits):
            raise CompilationError(f"`{name}` has {register.bits} bits, where {bits} are needed")
        return register


Rules = dict[str, Callable[[Instruction], None]]


def names_in(text: str) -> Sequence[str] | None:
    """The parts of an operand such as `{a, b}`."""
    return syntax.split_list(text[1:-1]) if text.startswith("{") and text.endswith("}") else None


def _literal(text: str, type: Type) -> tensor:
    if (bits := syntax.exact_bits(text)) is not None and 4 * len(text[2:]) == type.bits:
        return filled(bits, integer_type(type.bits, signed=False))
    number = syntax.constant(text)
    if type == PREDICATE:
        return filled(bool(number), dtypes.int1)
    if isinstance(number, int) and (number == 0 or type.element.is_int()):
        return filled(number, integer_type(type.bits, signed=False))
    if isinstance(number, float) and type.parts == 1 and (type.element.is_floating() or type.bits >= 32):
        return filled(number, type.element if type.element.is_floating() else FLOATS[f"f{type.bits}"].element)
    raise CompilationError(f"the constant {text} does not suit the type of the instruction")
