"""How an operation is defined: a class with its name, named operands and attributes, and traits as bases.

    class StoreOp(PointerAccess, name="tile.store"):
        writes = True
        value, mask = Operand(1), OptionalOperand(2)

An instance is a view of one MLIR operation. Views are made freely, and equal if their operations are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from tegula.errors import CompilationError

if TYPE_CHECKING:
    from tegula.dialects.handles import Block, Region, Value

_Plain = TypeVar("_Plain")

OPERATIONS: dict[str, type[Operation]] = {}
"""Every defined operation, by name."""

_TARGET_DIALECTS = "llvm.", "nvvm.", "vector."
_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["BoolAttr", "IntegerAttr", "FloatAttr", "StringAttr"], lambda each: each.value),
    **dict.fromkeys(["DenseI64ArrayAttr", "DenseI32ArrayAttr"], tuple),
    **dict.fromkeys(
        ["DenseElementsAttr", "DenseIntElementsAttr", "DenseFPElementsAttr"],
        lambda each: plain_value(each.get_splat_value()) if each.is_splat else each,
    ),
    "UnitAttr": lambda each: True,
}


def listed(sequence: Any) -> list[Any]:
    """One of MLIR's lists. To iterate it would end in a C++ exception, which costs as much as ten items."""
    count = len(sequence)
    if count == 1:  # Most have one or two, and a comprehension is a call.
        return [sequence[0]]
    return [sequence[0], sequence[1]] if count == 2 else [sequence[position] for position in range(count)]


def plain_value(attribute: Any) -> Any:
    """As a Python number, string or tuple, if it is one of those. A uniform tile reads as its number."""
    reader = _READERS.get(type(attribute).__name__)
    return attribute if reader is None else reader(attribute)


class OperandList(Protocol):
    """For code that treats all operands alike. Any other code uses their names."""

    def __iter__(self) -> Iterator[Value]: ...
    def __len__(self) -> int: ...
    def __contains__(self, value: object, /) -> bool: ...


class Operation:
    """Any operation. `raw` is MLIR's own object."""

    __slots__ = ("raw",)
    NAME: ClassVar[str]
    raw: Any

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.NAME, OPERATIONS[name] = name, cls

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and self.raw == other.raw

    def __hash__(self) -> int:
        """MLIR's, which changes with the operands and attributes: edit no operation that is a key."""
        return hash(self.raw)

    def __repr__(self) -> str:
        return str(self.raw)

    @property
    def is_pure(self) -> bool:
        """Whether it neither touches memory nor has any other effect, what it holds aside."""
        return False

    @property
    def operands(self) -> OperandList:
        return tuple(listed(self.raw.operands))

    @property
    def results(self) -> list[Value]:
        return listed(self.raw.results)

    @property
    def result(self) -> Value:
        return self.raw.result

    @property
    def attributes(self) -> MutableMapping[str, Any]:
        return self.raw.attributes

    @property
    def regions(self) -> list[Region]:
        return listed(self.raw.regions)

    @property
    def blocks(self) -> list[Block]:
        """Those that it holds."""
        return [block for region in listed(self.raw.regions) for block in listed(region.blocks)]

    @property
    def location(self) -> Any:
        return self.raw.location

    @property
    def block(self) -> Block:
        """The one that it stands in."""
        return self.raw.block

    @property
    def parent(self) -> Operation:
        return view_of(self.raw.parent)

    def ancestors(self) -> Iterator[Operation]:
        """From its parent out to the module."""
        raw = self.raw
        while (raw := raw.parent) is not None:
            yield view_of(raw)

    def replace_operands(self, replacement: Callable[[Value], Value]) -> None:
        operands = self.raw.operands
        for position, old in enumerate(listed(operands)):
            if (new := replacement(old)) is not old:
                operands[position] = new

    def is_before_in_block(self, other: Operation) -> bool:
        return self.raw.is_before_in_block(other.raw)

    def move_before(self, other: Operation) -> None:
        self.raw.move_before(other.raw)

    def erase(self) -> None:
        self.raw.erase()


class TargetOp(Operation):
    """One of the dialects that back ends emit and LLVM reads, which no pass of ours rewrites."""

    __slots__ = ()


def class_named(name: str) -> type[Operation] | None:
    return OPERATIONS.get(name) or (TargetOp if name.startswith(_TARGET_DIALECTS) else None)


def view_of(raw: Any) -> Operation:
    """`raw` is one of MLIR's `Operation`s."""
    if (kind := OPERATIONS.get(name := raw.name) or class_named(name)) is not None:
        return kind(raw)
    raise CompilationError(f"{raw.location}: {name} is not among the operations that Tegula compiles")


class Operand:
    def __init__(self, position: int) -> None:
        self.position = position

    def __get__(self, op: Operation, owner: type) -> Value:
        return op.raw.operands[self.position]

    def __set__(self, op: Operation, value: Value) -> None:
        op.raw.operands[self.position] = value


class OptionalOperand:
    """It can be replaced, but not added."""

    def __init__(self, position: int) -> None:
        self.position = position

    def __get__(self, op: Operation, owner: type) -> Value | None:
        operands = op.raw.operands
        return operands[self.position] if self.position < len(operands) else None

    def __set__(self, op: Operation, value: Value) -> None:
        op.raw.operands[self.position] = value


class Operands:
    """All from a position on. As many can be assigned."""

    def __init__(self, position: int) -> None:
        self.position = position

    def __get__(self, op: Operation, owner: type) -> list[Value]:
        return listed(op.raw.operands)[self.position :]

    def __set__(self, op: Operation, values: list[Value]) -> None:
        operands = op.raw.operands
        for position, value in zip(range(self.position, len(operands)), values, strict=True):
            operands[position] = value


class Attribute(Generic[_Plain]):
    """Reads as `plain_value` gives it, or as `default` where the operation has none."""

    def __init__(self, default: Any = None, name: str | None = None) -> None:
        self.default, self.name = default, name

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.name or name

    def __get__(self, op: Operation, owner: type) -> _Plain:
        attributes = op.raw.attributes
        return plain_value(attributes[self.name]) if self.name in attributes else self.default
