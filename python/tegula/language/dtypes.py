"""The types of values in a kernel."""

from __future__ import annotations

import enum
import math
from typing import TYPE_CHECKING, Any, ClassVar

from tegula.elements import ELEMENTS
from tegula.errors import CompilationError
from tegula.language.constants import base_type, unwrap

# name: (spelling in the IR, name in `tl`, bits, mantissa bits, exponent bias)
_FLOATS = {
    **{
        each.signature: (each.mlir, each.language, each.bits, each.mantissa_bits, each.exponent_bias)
        for each in ELEMENTS
        if each.is_float
    },
    # These have names, so that code can compare with them, but no value may have one.
    "fp8e4b8": ("", "float8e4b8", 8, 3, 8),
    "fp8e4b15": ("", "float8e4b15", 8, 3, 15),
    "fp8e5b16": ("", "float8e5b16", 8, 2, 16),
}


class dtype(base_type):
    """The type of a number. Pointer and tile types derive from it."""

    SINT_TYPES: ClassVar = ["int8", "int16", "int32", "int64"]
    UINT_TYPES: ClassVar = ["int1", "uint8", "uint16", "uint32", "uint64"]
    FP_TYPES: ClassVar = list(_FLOATS)
    STANDARD_FP_TYPES: ClassVar = ["fp16", "bf16", "fp32", "fp64"]
    OTHER_TYPES: ClassVar = ["void"]

    class SIGNEDNESS(enum.Enum):
        SIGNED = 0
        UNSIGNED = 1

    class KIND(enum.Enum):
        BOOLEAN = 0
        INTEGRAL = 1
        FLOATING = 2

    _instances: ClassVar[dict[str, dtype]] = {}

    def __new__(cls, name: Any = None, *_args: Any, **_kwargs: Any) -> Any:
        """Each number type exists once, since kernels test `x.dtype is tl.float32`."""
        name = unwrap(name)
        if cls is dtype and isinstance(name, str) and dtype.is_dtype(name):
            return dtype._instances.setdefault(name, super().__new__(cls))
        return super().__new__(cls)

    def __getnewargs__(self) -> tuple[str]:
        return (self.name,)

    def __init__(self, name: str) -> None:
        if "itemsize" in self.__dict__:
            return
        self.name = name = unwrap(name)
        if name in _FLOATS:
            self._ir, self._public, bits, self.fp_mantissa_width, self.exponent_bias = _FLOATS[name]
        elif self.is_int():
            bits = self.int_bitwidth = int(name.rpartition("int")[2])
            self.int_signedness = dtype.SIGNEDNESS(int(self.is_int_unsigned()))
            self._ir, self._public = f"i{bits}", name
        elif name == "void":
            self._ir, self._public, bits = "none", name, 0
        else:
            raise CompilationError(f"there is no dtype named {name!r}")
        self.primitive_bitwidth = bits
        self.itemsize = bits // 8

    def __eq__(self, other: object) -> bool:
        other = getattr(other, "value", other)
        return isinstance(other, dtype) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"tegula.language.{self._public}"

    @property
    def scalar(self) -> dtype:
        return self

    @property
    def cache_key_part(self) -> str:
        return self.name

    @staticmethod
    def is_dtype(type_str: str) -> bool:
        return type_str in dtype.SINT_TYPES + dtype.UINT_TYPES + dtype.FP_TYPES + dtype.OTHER_TYPES

    def codegen_name(self) -> str:
        """The name under `tl`."""
        return self._public

    def mangle(self) -> str:
        return spell_type(self)

    def to_ir(self, builder: Any) -> Any:
        """For a builtin that works on handles."""
        from tegula.language.tiles import ir_type

        return ir_type(self.scalar, getattr(self, "shape", ()))

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return unwrap(element_ty)

    def kind(self) -> dtype.KIND:
        if self.is_floating():
            return dtype.KIND.FLOATING
        return dtype.KIND.BOOLEAN if self.is_bool() else dtype.KIND.INTEGRAL

    def is_floating(self) -> bool:
        return self.name in _FLOATS

    def is_standard_floating(self) -> bool:
        return self.name in dtype.STANDARD_FP_TYPES

    def is_fp8(self) -> bool:
        return self.is_floating() and self.primitive_bitwidth == 8

    def is_int_signed(self) -> bool:
        return self.name in dtype.SINT_TYPES

    def is_int_unsigned(self) -> bool:
        return self.name in dtype.UINT_TYPES

    def is_int(self) -> bool:
        return self.is_int_signed() or self.is_int_unsigned()

    def is_bool(self) -> bool:
        return self.name == "int1"

    @staticmethod
    def is_ptr() -> bool:
        return False

    @staticmethod
    def is_block() -> bool:
        return False

    @staticmethod
    def is_const() -> bool:
        return False

    def is_void(self: dtype | None = None) -> bool:
        return self is void

    def get_int_max_value(self) -> int:
        return (1 << (self.int_bitwidth - self.is_int_signed())) - 1

    def get_int_min_value(self) -> int:
        return -(1 << (self.int_bitwidth - 1)) if self.is_int_signed() else 0

    if TYPE_CHECKING:
        element_ty: Any
        shape: Any
        is_int1 = is_int8 = is_int16 = is_int32 = is_int64 = is_bool
        is_uint8 = is_uint16 = is_uint32 = is_uint64 = is_bool
        is_fp16 = is_bf16 = is_fp32 = is_fp64 = is_fp8e4nv = is_fp8e5 = is_bool
        is_fp8e4b8 = is_fp8e4b15 = is_fp8e5b16 = is_bool


def _add_name_test(name: str) -> None:
    def test(self: dtype) -> bool:
        return self.name == name

    setattr(dtype, f"is_{name}", test)


for _name in dtype.SINT_TYPES + dtype.UINT_TYPES + dtype.FP_TYPES:
    _add_name_test(_name)


class pointer_type(dtype):
    """The type of a pointer to `element_ty`. A `const` one cannot be written through."""

    def __init__(self, element_ty: dtype, address_space: Any = "global", const: bool = False) -> None:
        if not isinstance(element_ty := unwrap(element_ty), dtype) or element_ty.is_block():
            raise CompilationError(f"a pointer must point to a dtype, not to {element_ty!r}")
        self.element_ty = element_ty
        self.address_space = address_space
        self.const = const
        self.name = f"{'const_' if const else ''}pointer<{element_ty}>"
        self.primitive_bitwidth, self.itemsize = 64, 8
        self._ir = f"!tile.ptr<{ir_name(storage_type(element_ty))}>"

    def is_ptr(self) -> bool:  # type: ignore[override]
        return True

    def is_const(self) -> bool:  # type: ignore[override]
        return self.const

    def __repr__(self) -> str:
        return self.name


class block_type(dtype):
    """The type of a tile."""

    def __init__(self, element_ty: dtype, shape: Any) -> None:
        self.element_ty: dtype = unwrap(element_ty)
        self.shape = tuple(int(size) for size in shape)
        self.numel = math.prod(self.shape)
        self.name = f"<{list(self.shape)}, {self.element_ty}>"

    def __repr__(self) -> str:
        return self.name

    def is_block(self) -> bool:  # type: ignore[override]
        return True

    @property
    def scalar(self) -> dtype:
        return self.element_ty

    @property
    def nbytes(self) -> int:
        return self.numel * self.element_ty.itemsize

    def get_block_shapes(self) -> tuple[int, ...]:
        return self.shape

    def with_element_ty(self, scalar_ty: dtype) -> dtype:
        return block_type(scalar_ty, self.shape)

    def mangle(self) -> str:
        return f"{self.element_ty.mangle()}S{'_'.join(map(str, self.shape))}S"


void = dtype("void")
int1, int8, int16, int32, int64 = (dtype(f"int{bits}") for bits in (1, 8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, bfloat16, float32, float64 = (dtype(name) for name in dtype.STANDARD_FP_TYPES)
float8e4nv, float8e5 = dtype("fp8e4nv"), dtype("fp8e5")
float8e4b8, float8e4b15, float8e5b16 = dtype("fp8e4b8"), dtype("fp8e4b15"), dtype("fp8e5b16")


def storage_type(element: dtype) -> dtype:
    """How memory holds an element: a bool as a byte, and a pointer as its address."""
    return int8 if element.is_bool() else int64 if element.is_ptr() else element


def ir_name(element: dtype) -> str:
    if not element._ir:
        raise CompilationError(f"{element} is not supported: the fp8 types are tl.float8e4nv and tl.float8e5")
    return element._ir


def integer_type(bits: int, signed: bool) -> dtype:
    return dtype(f"{'' if signed else 'u'}int{bits}")


def parse_type(text: str) -> dtype:
    """A type as a signature spells it: "i32", "u8", "fp16", "*bf16", or "*kfp32" for read-only."""
    if text.startswith("*"):
        const = text.startswith("*k")
        return pointer_type(parse_type(text[1 + const :]), const=const)
    if text in ("i1", "u1"):
        return int1
    if text[:1] in ("i", "u") and text[1:].isdigit():
        return integer_type(int(text[1:]), text[0] == "i")
    return dtype(text)


def spell_type(element: dtype) -> str:
    """The inverse of `parse_type`."""
    if isinstance(element, pointer_type):
        return f"*{'k' * element.const}{spell_type(element.element_ty)}"
    if element.is_int():
        return f"{'i' if element.is_int_signed() else 'u'}{element.int_bitwidth}"
    return element.name


pi32_t = pointer_type(int32)
