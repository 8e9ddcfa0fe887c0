"""Values that are known at compile time.

Inside a kernel they are plain Python values; `constexpr` is an annotation and a wrapper for globals.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class base_type:
    """The base of all that a value's `.type` can be."""

    def mangle(self) -> str:
        """A short spelling, which tells it from other types."""
        return repr(self)


class base_value:
    """The base of tensors, wrapped constants, aggregates and descriptors."""


class constexpr(base_value):
    """Marks a parameter or a value as known at compile time."""

    def __init__(self, value: Any) -> None:
        self.value: Any = unwrap(value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value}]"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self.value[unwrap(index)]

    def logical_and(self, other: Any) -> constexpr:
        return constexpr(self.value and unwrap(other))

    def logical_or(self, other: Any) -> constexpr:
        return constexpr(self.value or unwrap(other))

    @property
    def type(self) -> constexpr_type:
        return constexpr_type(self.value)


@dataclass(frozen=True, repr=False)
class constexpr_type(base_type):
    """The type of one compile-time value."""

    value: Any

    def __repr__(self) -> str:
        return f"constexpr_type[{self.value}]"

    def mangle(self) -> str:
        return "c" + (self.value.mangle() if isinstance(self.value, base_type) else repr(self.value))


class const:
    """Annotates a pointer parameter that the kernel may not write through."""


class PropagateNan(enum.Enum):
    """Whether `maximum`, `minimum` and `clamp` skip NaN (`NONE`) or return it (`ALL`)."""

    NONE = 0
    ALL = 0xFFFF


def unwrap(value: Any) -> Any:
    """`value` with no `constexpr` wrapper, at any depth."""
    if isinstance(value, constexpr):
        return value.value
    if isinstance(value, (tuple, list)):
        return rebuild_sequence(value, [unwrap(item) for item in value])
    return value


def rebuild_sequence(like: Any, items: Any) -> tuple[Any, ...]:
    """A tuple of `items`, which is a named tuple if `like` is one."""
    return like._make(items) if hasattr(like, "_fields") else tuple(items)


def _forward(name: str, function: Callable[..., Any], wrap: Callable[[Any], Any] = constexpr) -> None:
    setattr(constexpr, f"__{name}__", lambda *operands: wrap(function(*map(unwrap, operands))))


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda right, left: function(left, right)


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
):
    _forward(_name, getattr(operator, f"__{_name}__"))
    _forward(f"r{_name}", _reflected(getattr(operator, f"__{_name}__")))
for _name in ("neg", "pos", "invert", "not", "eq", "ne", "lt", "le", "gt", "ge"):
    _forward(_name, getattr(operator, f"__{_name}__"))
for _name in ("lt", "le", "gt", "ge"):
    _forward(f"r{_name}", _reflected(getattr(operator, _name)))
for _conversion in (bool, int, float, hash, iter, operator.index):
    _forward(_conversion.__name__, _conversion, wrap=unwrap)
