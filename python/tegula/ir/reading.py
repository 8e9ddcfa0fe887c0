"""Finds operations from values and blocks, as typed views, and reads IR as plain Python values."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from tegula.dialects import ConstantOp, FuncOp, Operation, class_named, listed, plain_value, view_of
from tegula.ir.loader import Block, Value, dialects

_Kind = TypeVar("_Kind", bound=Operation)


def attribute_of(op: Operation, name: str, default: Any = None) -> Any:
    """For a mark that a pass has left. An operation's own attributes have names in its schema."""
    attributes = op.attributes
    return plain_value(attributes[name]) if name in attributes else default


def argument_attribute(kernel: FuncOp, index: int, name: str, default: Any = None) -> Any:
    if "arg_attrs" not in kernel.attributes:
        return default
    attributes = kernel.attributes["arg_attrs"][index]
    return plain_value(attributes[name]) if name in attributes else default


def _raw(handle: Value | Block) -> Any:
    """With the members that give MLIR's untyped operations, which no other module may use."""
    return handle


def producer_of(value: Value) -> Operation | None:
    """The operation whose result this is; None for a block argument."""
    owner = _raw(value).owner
    return None if isinstance(owner, Block) else view_of(owner.operation)


def made_by(value: Value, kind: type[_Kind]) -> _Kind:
    """The producer of a value that can have no other kind."""
    op = producer_of(value)
    assert isinstance(op, kind), f"expected a {kind.__name__}, but found {op}"
    return op


def block_of(value: Value) -> Block:
    """The one that has it as an argument, or in which its producer stands."""
    owner = _raw(value).owner
    return owner if isinstance(owner, Block) else owner.operation.block


def holder_of(block: Block) -> Operation:
    return view_of(_raw(block).owner.operation)


def arguments_of(block: Block) -> list[Value]:
    return listed(block.arguments)


class Use(NamedTuple):
    user: Operation
    position: int
    """Among all of its operands. For a terminator, that is also the place of the value that it hands on."""

    def replace(self, value: Value) -> None:
        self.user.raw.operands[self.position] = value


def uses_of(value: Value) -> list[Use]:
    return [Use(view_of(use.owner.operation), use.operand_number) for use in _raw(value).uses]


def users_of(value: Value) -> list[Operation]:
    """One for each use."""
    return [view_of(use.owner.operation) for use in _raw(value).uses]


def is_used(op: Operation) -> bool:
    return any(True for result in op.results for _ in _raw(result).uses)


def constant_of(value: Value) -> Any:
    """The number in a constant scalar or uniform tile, else None. Integers read as signed, i1 as bool."""
    return producer.value if isinstance(producer := producer_of(value), ConstantOp) else None


@functools.cache
class _Views(dict[str, Any]):
    """By an operation's name, what makes its view, or None if it is not of the kind."""

    def __init__(self, kind: type[Operation] | tuple[type[Operation], ...]) -> None:
        self._kind = kind

    def __missing__(self, name: str) -> Any:
        if (view := class_named(name)) is None:
            return view_of  # That raises the error.
        return self.setdefault(name, view if issubclass(view, self._kind) else None)


def operations_of(block: Block) -> list[Operation]:
    return dialects.operations_of(block, _Views(Operation))


def reversed_operations_of(block: Block) -> Iterator[Operation]:
    """For finding one near the end of a long block."""
    operations = _raw(block).operations
    return (view_of(operations[at].operation) for at in reversed(range(len(operations))))


def walk(op: Operation) -> Iterator[Operation]:
    """Every operation inside `op`, in program order, each before those that it holds.

    They are listed at the start, so the caller must erase none that is still to come.
    """
    return iter(find(op, Operation))


def find(op: Operation, kind: type[_Kind] | tuple[type[_Kind], ...]) -> list[_Kind]:
    """Those of `walk` that are of a kind. The others cost next to nothing."""
    return dialects.operations_inside(op.raw, _Views(kind))


def source_line(op: Operation) -> tuple[str, int]:
    """The file and line that `op` came from, in the innermost jit function."""
    location = op.location
    while location.is_a_callsite():
        location = location.callee
    return (location.filename, location.start_line) if location.is_a_file() else ("<unknown>", 0)
