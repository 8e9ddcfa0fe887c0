"""`map_elementwise`: a scalar function, control flow and all, applied to every lane of a tile."""

from __future__ import annotations

import functools
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language.casts import to_tensor
from tegula.language.lanes import apply_to_tiles
from tegula.language.pieces import along, cat
from tegula.language.reductions import as_sources
from tegula.language.shapes import reshape
from tegula.language.tiles import constant_int, ir_type, tensor
from tegula.language.tracing import builtin, tracer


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
    builder = tracer().builder
    holder = builder.create(dialects.ExecuteRegionOp, regions=1)
    block = builder.add_block(holder.regions[0], [ir_type(source.dtype) for source in sources])
    with builder.at(block):
        scalars = [
            tensor(handle, source.dtype) for handle, source in zip(block.arguments, sources, strict=True)
        ]
        returned = tracer().call(scalar_fn, scalars, {})
        results = [to_tensor(each) for each in (returned if isinstance(returned, tuple) else (returned,))]
        if any(result.shape for result in results):
            raise CompilationError(f"a mapped function must return scalars, but returned {returned}")
        builder.create(dialects.YieldOp, [result.handle for result in results])
    tiles = apply_to_tiles(block, sources, [each.dtype for each in results])
    holder.erase()
    return tiles
