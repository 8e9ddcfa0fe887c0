"""Traces a `noinline` helper once for each signature. Every later call copies the operations that it made."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tegula import ir
from tegula.frontend.limits import Budget
from tegula.frontend.merging import signature_of
from tegula.language.casts import filled
from tegula.language.constants import rebuild_sequence
from tegula.language.dtypes import dtype
from tegula.language.source import SourceFunction
from tegula.language.tiles import Composite, tensor

_Arguments = dict[str, Any]
_HOLD_NO_TILE = (int, float, str, type(None), dtype, enum.Enum, SourceFunction)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, Composite)):
        for part in value.parts() if isinstance(value, Composite) else value:
            yield from _leaves(part)
    else:
        yield value


def _handles(value: Any) -> list[ir.Value] | None:
    """Of the run-time values in it. None if it has a part that may hide one, as a range or a slice may."""
    leaves = list(_leaves(value))
    if not all(isinstance(leaf, (tensor, *_HOLD_NO_TILE)) for leaf in leaves):
        return None
    return [leaf.handle for leaf in leaves if isinstance(leaf, tensor) and leaf.known is None]


def _with_handles(value: Any, handles: Iterator[ir.Value]) -> Any:
    if isinstance(value, Composite):
        return value.with_parts([_with_handles(part, handles) for part in value.parts()])
    if isinstance(value, tuple):
        return rebuild_sequence(value, [_with_handles(part, handles) for part in value])
    if isinstance(value, tensor):
        return tensor(next(handles), value.type) if value.known is None else filled(value.known, value.dtype)
    return value


@dataclass
class _Trace:
    signature: Any
    holder: ir.Operation
    """Its block takes the run-time arguments, and yields the run-time results."""
    result: Any
    operations: int


class Traces:
    """They stand at the start of the kernel, out of reach of a loop that is thrown away and built again."""

    def __init__(self, builder: ir.Builder, budget: Budget) -> None:
        self._builder, self._budget, self._entry = builder, budget, builder.point.block
        self._traces: dict[SourceFunction, list[_Trace]] = {}

    def call(
        self, function: SourceFunction, arguments: _Arguments, inline: Callable[[_Arguments], Any]
    ) -> Any:
        values = tuple(arguments.values())
        if (inputs := _handles(values)) is None:
            return inline(arguments)
        signature, known = signature_of(values), self._traces.setdefault(function, [])
        trace = next((each for each in known if each.signature == signature), None)
        if trace is None:
            known.append(trace := self._trace(signature, arguments, inputs, inline))
        else:
            self._budget.count_operation(trace.operations)
        return inline(arguments) if _handles(trace.result) is None else self._copy(trace, inputs)

    def _trace(
        self, signature: Any, arguments: _Arguments, inputs: Sequence[ir.Value], inline: Callable[..., Any]
    ) -> _Trace:
        builder, before = self._builder, self._budget.operations
        start = ir.Builder(self._entry, builder.location)
        start.point = ir.mlir.InsertionPoint.at_block_begin(self._entry)
        holder = start.create(ir.ExecuteRegionOp, regions=1)
        block = builder.add_block(holder.regions[0], [each.type for each in inputs])
        with builder.at(block):
            parameters = iter(block.arguments)
            result = inline({name: _with_handles(value, parameters) for name, value in arguments.items()})
            builder.create(ir.YieldOp, _handles(result) or ())
        return _Trace(signature, holder, result, self._budget.operations - before)

    def _copy(self, trace: _Trace, inputs: Sequence[ir.Value]) -> Any:
        copy = self._builder.clone(trace.holder)
        (block,) = copy.blocks
        for parameter, value in zip(ir.arguments_of(block), inputs, strict=True):
            parameter.replace_all_uses_with(value)
        *body, end = ir.operations_of(block)
        for op in body:
            op.move_before(copy)
        results = list(end.operands)
        copy.erase()
        return _with_handles(trace.result, iter(results))

    def discard(self) -> None:
        for traces in self._traces.values():
            for trace in traces:
                trace.holder.erase()
