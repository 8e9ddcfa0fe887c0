"""Applies a traced function of scalars to whole tiles, control flow and all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language.dtypes import dtype, int1
from tegula.language.shapes import reshape
from tegula.language.tiles import Shape, ir_type, tensor, value_type
from tegula.language.tracing import tracer

if TYPE_CHECKING:
    from tegula.ir import Block, Type, Value


def apply_to_tiles(block: Block, sources: Sequence[tensor], results: Sequence[dtype]) -> list[tensor]:
    """What `block` yields for each element of `sources`, which have one shape."""
    shape = sources[0].shape
    lanes = _Lanes(shape or (1,))
    inputs = [reshape(source, lanes.shape).handle for source in sources]
    handles = lanes.run(block, inputs, tracer().builder.constant(True, ir_type(int1, lanes.shape)))
    tiles = (tensor(x, value_type(each, lanes.shape)) for x, each in zip(handles, results, strict=True))
    return [reshape(tile, shape) for tile in tiles]


class _Lanes:
    """Copies scalar code as code on tiles. Every path runs, and a mask says which lanes are on it."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._builder = tracer().builder
        self._tiles: dict[Value, Value] = {}

    def _type(self, scalar: Value) -> Type:
        from tegula import ir

        if ir.shape_of(scalar):
            raise CompilationError("a function of scalars cannot compute on tiles")
        return ir.make_type(scalar.type, self.shape)

    def _read(self, values: Iterable[Value]) -> list[Value]:
        return [
            self._tiles[v] if v in self._tiles else self._builder.op(dialects.SplatOp, v, type=self._type(v))
            for v in values
        ]

    def run(self, block: Block, arguments: Sequence[Value], active: Value) -> list[Value]:
        from tegula import ir

        self._tiles.update(zip(block.arguments, arguments, strict=True))
        *ops, end = ir.operations_of(block)
        for op in ops:
            tracer().count_operation()
            outer, self._builder.location = self._builder.location, op.location
            self._tiles.update(zip(op.results, self._copy(op, active), strict=True))
            self._builder.location = outer
        return self._read(end.operands)

    def _and(self, a: Value, b: Value) -> Value:
        return self._builder.op(dialects.AndIOp, a, b)

    def _not(self, mask: Value) -> Value:
        return self._builder.op(dialects.XOrIOp, mask, self._builder.constant(True, mask.type))

    def _merge(self, mask: Value, new: Sequence[Value], old: Sequence[Value]) -> list[Value]:
        return [self._builder.select(mask, a, b) for a, b in zip(new, old, strict=True)]

    def _copy(self, op: dialects.Operation, active: Value) -> list[Value]:
        if isinstance(op, dialects.IfOp):
            return self._if(op, active)
        if isinstance(op, dialects.ForOp):
            return self._for(op, active)
        if isinstance(op, dialects.WhileOp):
            return self._while(op, active)
        builder, operands = self._builder, self._read(op.operands)
        types = [self._type(result) for result in op.results]
        if isinstance(op, (dialects.ConstantOp, dialects.GridQuery)):
            return [builder.op(dialects.SplatOp, builder.clone(op).result, type=types[0])]
        if isinstance(op, dialects.HintOp):
            return operands
        has_mask = isinstance(op, dialects.PointerAccess) and not isinstance(op, dialects.AtomicCASOp)
        if isinstance(op, dialects.MakeViewOp) or not (
            op.is_pure or has_mask or isinstance(op, dialects.AssertOp)
        ):
            raise CompilationError(f"a function of scalars cannot use {op.NAME}, which has no mask")
        if isinstance(op, dialects.PointerAccess) and op.mask is None:
            other = [builder.constant(0, types[0])] if isinstance(op, dialects.LoadOp) else []
            return builder.rebuild(op, [*operands, active, *other], types).results
        copy = builder.rebuild(op, operands, types)
        with builder.at(copy):
            self._restrict(copy, active)
        return copy.results

    def _restrict(self, op: dialects.Operation, active: Value) -> None:
        """Makes it harmless in the lanes that are not on its path, where it computes on anything."""
        from tegula import ir

        if isinstance(op, ir.PointerAccess) and op.mask is not None:
            op.mask = self._and(op.mask, active)
        elif isinstance(op, ir.AssertOp):
            op.condition = self._builder.op(ir.OrIOp, op.condition, self._not(active))
        elif isinstance(op, ir.Binary) and tracer().debug:
            ir.set_attribute(op, "tile.unchecked", True)

    def _if(self, op: dialects.IfOp, active: Value) -> list[Value]:
        (test,) = self._read([op.condition])
        masks = self._and(active, test), self._and(active, self._not(test))
        then, otherwise = (self.run(block, (), mask) for block, mask in zip(op.blocks, masks, strict=True))
        return self._merge(test, then, otherwise)

    def _repeat(
        self, running: Value, initial: Sequence[Value], step: Callable[[Value, list[Value]], list[Value]]
    ) -> list[Value]:
        """Applies `step(running, values)` until no lane is running."""

        def any_running(carried: list[Value]) -> Value:
            from tegula.language.reductions import reduce_or

            return reduce_or(tensor(carried[0], value_type(int1, self.shape)), None).handle

        _, *final = self._builder.while_loop(
            [running, *initial], any_running, lambda now: step(now[0], now[1:])
        )
        return final

    def _for(self, op: dialects.ForOp, active: Value) -> list[Value]:
        lower, upper, stride, *initial = self._read([op.lower, op.upper, op.step, *op.initial])

        def step(running: Value, values: list[Value]) -> list[Value]:
            carried = self._merge(running, self.run(op.body, values, running), values[1:])
            index = self._builder.op(dialects.AddIOp, values[0], stride)
            return [self._and(running, self._builder.compare("slt", index, upper)), index, *carried]

        running = self._and(active, self._builder.compare("slt", lower, upper))
        return self._repeat(running, [lower, *initial], step)[1:]

    def _while(self, op: dialects.WhileOp, active: Value) -> list[Value]:
        def step(running: Value, values: list[Value]) -> list[Value]:
            goes_on, *passed = self.run(op.test, self.run(op.body, values, running), running)
            return [self._and(running, goes_on), *self._merge(running, passed, values)]

        goes_on, *passed = self.run(op.test, self._read(op.initial), active)
        return self._repeat(self._and(active, goes_on), passed, step)
