"""What a kernel is specialised on: one description for each of its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias


class Constant(NamedTuple):
    """An argument that is compiled in, and not passed at launch."""

    value: Any


class Runtime(NamedTuple):
    """A number or pointer that is passed at launch."""

    type: str
    """As a signature spells it: "i32", "fp32", "*bf16"."""
    divisibility: int = 1
    """A power of two that divides the integer, or the address in bytes."""
    is_one: bool = False
    alias_group: int | None = None
    """Pointers of different groups do not overlap. None may overlap any."""
    is_large: bool = False
    """The array spans 2**31 elements or more."""


class Group(NamedTuple):
    """A tuple or named tuple of arguments."""

    kind: type
    items: tuple[Argument, ...]

    def build(self, values: list[Any]) -> Any:
        """The value that the kernel sees."""
        return self.kind._make(values) if hasattr(self.kind, "_make") else tuple(values)


Argument: TypeAlias = Constant | Runtime | Group
Signature: TypeAlias = Mapping[str, Argument]


def runtime_arguments(signature: Signature) -> Iterator[tuple[str, Runtime]]:
    """What a launch passes, in order. An item of a tuple is named like `sizes[1]`."""
    for name, argument in signature.items():
        if isinstance(argument, Runtime):
            yield name, argument
        elif isinstance(argument, Group):
            yield from runtime_arguments({f"{name}[{i}]": item for i, item in enumerate(argument.items)})
