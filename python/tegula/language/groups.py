"""Tuples and slices under Triton's names, and the type that any value reports as `.type`."""

from __future__ import annotations

import builtins
import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tegula.errors import CompilationError
from tegula.language import dtypes
from tegula.language.constants import base_type, base_value, constexpr_type, unwrap
from tegula.language.tiles import describe
from tegula.language.tracing import builtin


def _items(given: Iterable[Any], user: str) -> Iterable[Any]:
    if isinstance(unwrap(given), str) or not isinstance(unwrap(given), Iterable):
        raise CompilationError(f"{user} needs a list or a tuple, but found {describe(given)}")
    return given


@builtin
class tuple_type(base_type):
    """The type of a tuple: that of each item, and the `fields` of a named one."""

    def __init__(self, types: Iterable[Any], fields: Sequence[str] | None = None) -> None:
        self.types = list(_items(types, "tl.tuple_type"))
        self.fields = fields

    @property
    def name(self) -> str:
        labels = [f"{field}:" for field in self.fields] if self.fields else [""] * len(self.types)
        return f"[{','.join(f'{label}{each}' for label, each in zip(labels, self.types, strict=True))}]"

    def __repr__(self) -> str:
        return self.name

    def __iter__(self) -> Iterator[Any]:
        return iter(self.types)

    def __getitem__(self, index: int) -> Any:
        return self.types[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple_type) and (self.types, self.name) == (other.types, other.name)

    def __hash__(self) -> int:
        return len(self.types)

    def mangle(self) -> str:
        return f"T{'_'.join(each.mangle() for each in self.types)}T"


@builtin
@dataclass(frozen=True)
class tensor_descriptor_type(base_type):
    """The type of a tensor descriptor: those of its block, its sizes and its strides."""

    block_type: dtypes.block_type
    shape_type: tuple_type | None = None
    strides_type: tuple_type | None = None

    def __neq__(self, other: object) -> bool:
        return self != other

    def __str__(self) -> str:
        return f"tensor_descriptor<{self.block_type}>"

    def mangle(self) -> str:
        return f"TD{self.block_type.mangle()}"


class slice_type(dtypes.dtype):
    def __init__(self) -> None:
        self.name = self._public = "slice_type"
        self._ir = ""


def descriptor_type(block: dtypes.block_type) -> tensor_descriptor_type:
    rank = len(block.shape)
    return tensor_descriptor_type(block, tuple_type([dtypes.int32] * rank), tuple_type([dtypes.int64] * rank))


def type_of_value(value: Any) -> Any:
    if isinstance(value, builtins.tuple):
        return tuple_type(map(type_of_value, value), getattr(value, "_fields", None))
    own = getattr(value, "type", None) if isinstance(value, base_value) else None
    return (
        slice_type() if isinstance(value, builtins.slice) else constexpr_type(value) if own is None else own
    )


@builtin
def str_to_ty(name: Any, c: Any = None) -> Any:
    """The type that a signature spells as "i32", "*fp16", "*kfp32" for read-only, or a tuple of such.

    "constexpr" gives the type of the constant `c`, and "tensordesc<fp16[64,32]>" that of a descriptor.
    """
    if isinstance(name, builtins.tuple):
        return tuple_type([str_to_ty(each, c) for each in name], getattr(name, "_fields", None))
    if not isinstance(name, str):
        raise CompilationError(f"str_to_ty needs a string, but found {describe(name)}")
    if name.startswith("constexpr"):
        return constexpr_type(c)
    if name.startswith("tensordesc<"):
        element, _, rest = name.removeprefix("tensordesc<").partition("[")
        sizes = [size.strip() for size in rest.removesuffix("]>").split(",")]
        if all(size.isdecimal() for size in sizes):
            return descriptor_type(dtypes.block_type(dtypes.parse_type(element), sizes))
    return dtypes.int1 if name == "B" else dtypes.parse_type(name)


class _StandsFor(type):
    """Makes `isinstance` accept the Python type that kernels really use."""

    python_type: type

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.python_type)


@builtin
class tuple(builtins.tuple[Any, ...], base_value, metaclass=_StandsFor):
    """Makes a tuple, which is a named one if `type` has fields. Kernels use Python's own."""

    python_type = builtins.tuple

    def __new__(cls, args: Iterable[Any], type: Any = None) -> Any:
        fields = getattr(type, "fields", None)
        return super().__new__(_named(builtins.tuple(fields)) if fields else cls, _items(args, "tl.tuple"))

    @property
    def values(self) -> list[Any]:
        return list(self)

    @property
    def type(self) -> tuple_type:
        return type_of_value(self)

    def __add__(self, other: Any) -> Any:
        return tuple([*self, *other])

    def __eq__(self, other: object) -> bool:
        return unwrap(self) == unwrap(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = builtins.tuple.__hash__


@functools.lru_cache(maxsize=256)
def _named(fields: builtins.tuple[str, ...]) -> Any:
    return collections.namedtuple("tuple", fields)


@builtin
class slice(metaclass=_StandsFor):
    """Makes a slice. Kernels use Python's own."""

    python_type = builtins.slice

    def __new__(cls, start: Any, stop: Any, step: Any) -> Any:
        return builtins.slice(*unwrap((start, stop, step)))
