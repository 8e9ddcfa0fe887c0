"""Turns accesses through strided views into masked loads and stores through pointer tiles.

    %v = tile.make_view %base sizes [%m, %n] strides [%s, %one]
    %x = tile.view_load %v[%i, %j] {checked = [0, 1]}

becomes what a user would have written, so that the address analyses see through it:

    rows, cols = i + arange(0, M), j + arange(0, N)
    x = load(base + rows[:, None] * s + cols[None, :], (0 <= rows < m)[:, None] & (0 <= cols < n)[None, :])

The front end makes a view right where it is used, so each access sees its own `tile.make_view`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tegula import ir
from tegula.passes.simplify import simplify

_DESCRIPTOR_ALIGNMENT = 16
"""In bytes, of a descriptor's base and outer strides. TMA needs it, so descriptors promise it."""
_INT32_MAX = (1 << 31) - 1


def expand_views(module: ir.Module, keep: Callable[[ir.MakeViewOp], bool] = lambda view: False) -> None:
    """Expands each access, except through the `tile.make_view` operations that `keep` accepts."""
    if expand_accesses(module, keep):
        simplify(module)


def expand_accesses(
    module: ir.Module, keep: Callable[[ir.MakeViewOp], bool] = lambda view: False, mark: str | None = None
) -> bool:
    """The same with no clean-up. Index arithmetic gets the attribute `mark`. Tells if anything changed."""
    expanded = False
    for access in ir.find(ir.module_op(module), ir.ViewAccess):
        if not keep(access.maker):
            _expand(access, mark)
            expanded = True
    return expanded


def _expand(access: ir.ViewAccess, mark: str | None) -> None:
    builder = ir.Builder(access)
    pointers, mask = _pointers_and_mask(builder, access, mark)
    if isinstance(access, ir.ViewLoadOp):
        type_, padding = access.result.type, math.nan if access.padding == "nan" else 0
        masking = [] if mask is None else [mask, builder.constant(padding, type_)]
        ir.replace(access, builder.op(ir.LoadOp, pointers, *masking, type=type_))
    else:
        builder.create(ir.StoreOp, [pointers, access.tile, *([] if mask is None else [mask])])
        access.erase()


def _pointers_and_mask(
    builder: ir.Builder, access: ir.ViewAccess, mark: str | None
) -> tuple[ir.Value, ir.Value | None]:
    view, block = access.maker, ir.shape_of(access.tile)
    base, strides = (
        _with_alignment(builder, view.base, view.strides) if view.aligned else (view.base, view.strides)
    )

    pointers, mask, rank = base, None, len(block)
    for axis, (offset, size, stride) in enumerate(zip(access.offsets, view.sizes, strides, strict=True)):
        index = offset
        if not ir.shape_of(offset):
            steps = builder.op(ir.ArangeOp, type=ir.make_type("i32", block[axis : axis + 1]), start=0)
            index = builder.op(ir.AddIOp, _spread(builder, offset, ir.shape_of(steps)), steps)
            if mark:
                ir.set_attribute(ir.made_by(index, ir.AddIOp), mark, True)
        wide = _along(builder, builder.op(ir.ExtSIOp, index, type=builder.like(index, "i64")), axis, rank)
        moved = builder.op(ir.MulIOp, wide, _spread(builder, stride, ir.shape_of(wide)))
        shape = (*block[: axis + 1], *[1] * (rank - axis - 1))
        pointers = builder.op(ir.AddPtrOp, _spread(builder, pointers, shape), _spread(builder, moved, shape))
        if axis in access.checked:
            inside = _spread(builder, _along(builder, _inside(builder, index, size), axis, rank), block)
            mask = inside if mask is None else builder.op(ir.AndIOp, mask, inside)
    return pointers, mask


def _with_alignment(
    builder: ir.Builder, base: ir.Value, strides: list[ir.Value]
) -> tuple[ir.Value, list[ir.Value]]:
    """A descriptor's promise, as hints."""

    def promised(value: ir.Value, divisor: int) -> ir.Value:
        if ir.constant_of(value) is not None:
            return value
        return builder.op(ir.HintOp, value, kind="divisibility", values=[divisor])

    elements = _DESCRIPTOR_ALIGNMENT // ir.size_of(ir.pointee_of(ir.element_of(base)))
    outer = [promised(stride, elements) for stride in strides[:-1]]
    return promised(base, _DESCRIPTOR_ALIGNMENT), [*outer, builder.constant(1, "i64")]


def _inside(builder: ir.Builder, index: ir.Value, size: ir.Value) -> ir.Value:
    """`0 <= index < size`, in 32 bits if the size was."""
    known, widening = ir.constant_of(size), ir.producer_of(size)
    compared = index
    if known is not None and known <= _INT32_MAX:
        size = builder.constant(max(0, known), "i32")
    elif isinstance(widening, ir.ExtSIOp) and ir.element_of(widening.source) == "i32":
        size = widening.source
    else:
        compared = builder.op(ir.ExtSIOp, index, type=builder.like(index, "i64"))
    below = builder.compare("slt", compared, _spread(builder, size, ir.shape_of(index)))
    return builder.op(ir.AndIOp, builder.compare("sge", index, builder.constant(0, index.type)), below)


def _along(builder: ir.Builder, line: ir.Value, axis: int, rank: int) -> ir.Value:
    """A tile of one axis, as axis `axis` of `rank`."""
    for position in (each for each in range(rank) if each != axis):
        shape = list(ir.shape_of(line))
        shape.insert(position, 1)
        line = builder.op(ir.ExpandDimsOp, line, type=ir.make_type(ir.element_of(line), shape), axis=position)
    return line


def _spread(builder: ir.Builder, value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
    if ir.shape_of(value) == shape:
        return value
    kind = ir.BroadcastOp if ir.shape_of(value) else ir.SplatOp
    return builder.op(kind, value, type=ir.make_type(ir.element_of(value), shape))
