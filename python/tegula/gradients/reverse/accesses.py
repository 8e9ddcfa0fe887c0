"""The rules of loads and stores: a load adds to a gradient in memory, and a store takes one from there."""

from __future__ import annotations

from tegula import ir
from tegula.gradients import strategy
from tegula.gradients.reverse.loops import spread
from tegula.gradients.reverse.pointers import chain_of
from tegula.gradients.reverse.values import as_value, dtype_of, wide
from tegula.gradients.reverse.workers import own_number
from tegula.language.casts import cast, filled
from tegula.language.creation import arange
from tegula.language.dtypes import float32, int32
from tegula.language.math import minimum
from tegula.language.tiles import tensor
from tegula.language.tracing import tracer

_RELAXED = {"ordering": "relaxed", "scope": "gpu"}
_ZEROED_AT_ONCE = 1024


def load(pointer: ir.Value, mask: ir.Value | None, **marks: str) -> tensor:
    builder = tracer().builder
    type_ = builder.like(pointer, ir.pointee_of(ir.element_of(pointer)))
    masking = [] if mask is None else [mask, builder.constant(0, type_)]
    return as_value(builder.create(ir.LoadOp, [pointer, *masking], [type_], marks).result)


def _written(pointer: ir.Value, value: tensor, mask: ir.Value | None) -> list[ir.Value]:
    element = dtype_of(ir.pointee_of(ir.element_of(pointer)))
    return [pointer, cast(value, element).handle, *([] if mask is None else [mask])]


def store(pointer: ir.Value, value: tensor, mask: ir.Value | None, **marks: str) -> None:
    tracer().builder.create(ir.StoreOp, _written(pointer, value, mask), attributes=marks)


def update(kind: str, pointer: ir.Value, value: tensor, mask: ir.Value | None, **marks: object) -> tensor:
    operands, attributes = _written(pointer, value, mask), {"kind": kind, **_RELAXED, **marks}
    return as_value(tracer().builder.create(ir.AtomicRMWOp, operands, [operands[1].type], attributes).result)


class GradientArray:
    """Each method takes an access of the forward kernel, which may be a masked one."""

    def __init__(
        self, base: ir.Value, chosen: strategy.Gradient, share: ir.Value | None, has_threads: bool
    ) -> None:
        self._base, self.chosen, self._share = base, chosen, share
        self._needs_barriers = has_threads and chosen.is_ordered

    def _pointer(self, pointer: ir.Value) -> ir.Value:
        builder = tracer().builder
        return chain_of(pointer).follow(
            builder, self._base, lambda at, offset: builder.op(ir.AddPtrOp, at, offset)
        )

    def _order(self) -> None:
        """The threads of a program may make their atomics in any order."""
        if self._needs_barriers:
            tracer().builder.create(ir.BarrierOp)

    def start_program(self) -> None:
        if self.chosen.adds != strategy.OWNED or self._share is None:
            return
        builder, size, lanes = tracer().builder, as_value(self._share), arange(0, _ZEROED_AT_ONCE)
        first = builder.op(ir.AddPtrOp, self._base, (own_number() * size).handle)

        def zero(start: ir.Value, _: object) -> None:
            row = spread(builder, builder.op(ir.AddPtrOp, first, start), lanes.shape)
            inside = lanes < cast(minimum(size - as_value(start), _ZEROED_AT_ONCE), int32)
            store(builder.op(ir.AddPtrOp, row, lanes.handle), filled(0, float32, lanes.shape), inside.handle)

        builder.for_loop(
            builder.constant(0, "i64"), size.handle, builder.constant(_ZEROED_AT_ONCE, "i64"), [], zero
        )

    def add(self, pointer: ir.Value, mask: ir.Value | None, gradient: tensor) -> None:
        pointer, how = self._pointer(pointer), self.chosen.adds
        if how == strategy.FRESH:
            store(pointer, gradient, mask)
        elif how == strategy.ONCE:
            store(pointer, wide(load(pointer, mask)) + gradient, mask)
        else:
            update(
                "fadd", pointer, gradient, mask, **{ir.AtomicRMWOp.EXCLUSIVE: how != strategy.ATOMIC or None}
            )

    def take(self, pointer: ir.Value, mask: ir.Value | None, overwrites: bool) -> tensor:
        pointer, how = self._pointer(pointer), self.chosen.takes if overwrites else strategy.KEEP
        zeros = filled(0, float32, ir.shape_of(pointer))
        self._order()
        gradient = update("xchg", pointer, zeros, mask) if how == strategy.SWAP else load(pointer, mask)
        if how == strategy.CLEAR:
            store(pointer, zeros, mask)
        self._order()
        return gradient
