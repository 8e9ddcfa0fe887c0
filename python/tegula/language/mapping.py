"""`map_elementwise`: a scalar function, control flow and all, applied to every lane of a tile."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tegula.errors import CompilationError
from tegula.language.casts import to_tensor
from tegula.language.dtypes import int1
from tegula.language.pieces import along, cat
from tegula.language.reductions import as_sources, reduce_or
from tegula.language.shapes import reshape
from tegula.language.tiles import Shape, constant_int, ir_type, tensor, value_type
from tegula.language.tracing import builtin, tracer

# How many operands an access has before its mask.
_UNMASKED_OPERANDS = {
    "tile.load": 1,
    "tile.store": 2,
    "tile.atomic_rmw": 2,
    "tile.atomic_load": 1,
    "tile.atomic_store": 2,
}


@builtin
def map_elementwise(scalar_fn: Any, *args: Any, pack: int = 1) -> Any:
    """Calls a jit function of scalars on each element. Each lane takes its own branches and loops.

    With `pack`, a call gets that many elements of each argument in turn, and returns as many of each result.
    """
    sources, count = as_sources(args, "map_elementwise"), constant_int(pack, "pack")
    shape, numel = sources[0].shape, sources[0].numel
    if count < 1 or numel % count:
        raise CompilationError(f"pack must divide the {numel} elements of the tile, but is {count}")
    if count > 1:
        sources = [
            along(reshape(x, numel // count, count), 1, range(i, i + 1))
            for x in sources
            for i in range(count)
        ]
    results = _map(scalar_fn, sources)
    if len(results) % count:
        raise CompilationError(f"with pack={count} the function must return a multiple of {count} values")
    packs = [results[start : start + count] for start in range(0, len(results), count)]
    joined = [reshape(functools.reduce(functools.partial(cat, dim=1), columns), shape) for columns in packs]
    return joined[0] if len(joined) == 1 else tuple(joined)


def _map(scalar_fn: Any, sources: list[tensor]) -> list[tensor]:
    builder, shape = tracer().builder, sources[0].shape
    holder = builder.create("scf.execute_region", regions=1)
    block = builder.add_block(holder.regions[0], [ir_type(source.dtype) for source in sources])
    with builder.at(block):
        scalars = [
            tensor(handle, source.dtype) for handle, source in zip(block.arguments, sources, strict=True)
        ]
        returned = tracer().call(scalar_fn, scalars, {})
        results = [to_tensor(each) for each in (returned if isinstance(returned, tuple) else (returned,))]
        if any(result.shape for result in results):
            raise CompilationError(f"a mapped function must return scalars, but returned {returned}")
        builder.create("scf.yield", [result.handle for result in results])
    lanes = _Lanes(shape or (1,))
    inputs = [reshape(source, lanes.shape).handle for source in sources]
    handles = lanes.run(block, inputs, builder.constant(True, ir_type(int1, lanes.shape)))
    holder.erase()
    tiles = [
        tensor(handle, value_type(x.dtype, lanes.shape)) for handle, x in zip(handles, results, strict=True)
    ]
    return [reshape(tile, shape) for tile in tiles]


class _Lanes:
    """Copies scalar code as code on tiles. Every path runs, and a mask says which lanes are on it."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._builder = tracer().builder
        self._tiles: dict[Any, Any] = {}

    def _type(self, scalar: Any) -> Any:
        from tegula import ir

        if ir.shape_of(scalar):
            raise CompilationError("a mapped function may only compute on scalars")
        return ir.make_type(scalar.type, self.shape)

    def _read(self, values: Any) -> list[Any]:
        return [
            self._tiles[v] if v in self._tiles else self._builder.op("tile.splat", v, type=self._type(v))
            for v in values
        ]

    def run(self, block: Any, arguments: Sequence[Any], active: Any) -> list[Any]:
        from tegula import ir

        self._tiles.update(zip(block.arguments, arguments, strict=True))
        *ops, end = ir.operations_of(block)
        for op in ops:
            outer, self._builder.location = self._builder.location, op.location
            copy = {"scf.if": self._if, "scf.for": self._for, "scf.while": self._while}.get(
                op.name, self._plain
            )
            self._tiles.update(zip(op.results, copy(op, self._read(op.operands), active), strict=True))
            self._builder.location = outer
        return self._read(end.operands)

    def _and(self, a: Any, b: Any) -> Any:
        return self._builder.op("arith.andi", a, b)

    def _not(self, mask: Any) -> Any:
        return self._builder.op("arith.xori", mask, self._builder.constant(True, mask.type))

    def _merge(self, mask: Any, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
        return [self._builder.select(mask, a, b) for a, b in zip(new, old, strict=True)]

    def _plain(self, op: Any, operands: list[Any], active: Any) -> list[Any]:
        from tegula import ir

        builder, types = self._builder, [self._type(result) for result in op.results]
        attributes = {name: op.attributes[name] for name in op.attributes}
        if op.name in ("arith.constant", "tile.program_id", "tile.num_programs"):
            scalar = builder.create(op.name, (), [op.result.type], attributes).result
            return [builder.op("tile.splat", scalar, type=types[0])]
        if op.name == "tile.hint":
            return operands
        if op.name in _UNMASKED_OPERANDS:
            at = _UNMASKED_OPERANDS[op.name]
            if len(operands) > at:
                operands[at] = self._and(operands[at], active)
            else:
                operands += [active, builder.constant(0, types[0])] if op.name == "tile.load" else [active]
        elif op.name == "tile.assert":
            operands[0] = builder.op("arith.ori", operands[0], self._not(active))
        elif op.name in ("tile.atomic_cas", "tile.print", "tile.barrier", "tile.clock", "tile.make_view") or (
            op.name == "tile.inline_asm" and not ir.attribute_of(op, "is_pure")
        ):
            raise CompilationError(
                f"a mapped function cannot use {op.name.partition('.')[2]}, which has no mask"
            )
        elif op.name.startswith("arith.") and tracer().debug:
            attributes["tile.unchecked"] = True  # Lanes that are not on this path compute on anything.
        return list(builder.create(op.name, operands, types, attributes).results)

    def _if(self, op: Any, operands: list[Any], active: Any) -> list[Any]:
        (test,) = operands
        masks = self._and(active, test), self._and(active, self._not(test))
        then, otherwise = (
            self.run(region.blocks[0], (), mask) for region, mask in zip(op.regions, masks, strict=True)
        )
        return self._merge(test, then, otherwise)

    def _repeat(self, running: Any, initial: Sequence[Any], step: Any) -> list[Any]:
        """Applies `step(running, values)` until no lane is running."""

        def any_running(carried: list[Any]) -> Any:
            return reduce_or(tensor(carried[0], value_type(int1, self.shape)), None).handle

        return self._builder.while_loop([running, *initial], any_running, lambda now: step(now[0], now[1:]))[
            1:
        ]

    def _for(self, op: Any, operands: list[Any], active: Any) -> list[Any]:
        lower, upper, stride, *initial = operands

        def step(running: Any, values: list[Any]) -> list[Any]:
            carried = self._merge(running, self.run(op.regions[0].blocks[0], values, running), values[1:])
            index = self._builder.op("arith.addi", values[0], stride)
            return [self._and(running, self._builder.compare("slt", index, upper)), index, *carried]

        return self._repeat(
            self._and(active, self._builder.compare("slt", lower, upper)), [lower, *initial], step
        )[1:]

    def _while(self, op: Any, operands: list[Any], active: Any) -> list[Any]:
        test, body = (region.blocks[0] for region in op.regions)

        def step(running: Any, values: list[Any]) -> list[Any]:
            goes_on, *passed = self.run(test, self.run(body, values, running), running)
            return [self._and(running, goes_on), *self._merge(running, passed, values)]

        goes_on, *passed = self.run(test, operands, active)
        return self._repeat(self._and(active, goes_on), passed, step)
