"""Nests whose loads run along different axes, as in `x + y.T`. Some are transposed first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tegula import ir
from tegula.analysis.address.strides import Step
from tegula.backends.cpu.elementwise import lowered_element
from tegula.backends.cpu.kernel_state import KernelState, last_axis
from tegula.backends.cpu.moves import block_size, fill


def _loads(kernel: KernelState, roots: Sequence[ir.Value]) -> list[ir.LoadOp]:
    fused = (tile for tile, is_aligned in kernel.fused_tree(roots) if is_aligned and tile not in kernel.held)
    return [op for op in map(ir.producer_of, fused) if isinstance(op, ir.LoadOp)]


def _own_axis(kernel: KernelState, load: ir.LoadOp) -> int | None:
    """Addresses that are irregular along the last axis often turn out to be rows."""
    strides, last = kernel.plan.strides, last_axis(ir.shape_of(load.result))
    if (axis := strides.contiguous_axis(load.pointer)) is not None:
        return axis
    return last if last is not None and strides.of(load.pointer)[last] == Step.IRREGULAR else None


def _strays(kernel: KernelState, roots: Sequence[ir.Value], axis: int | None) -> list[ir.Value]:
    """The loads that are contiguous along another axis, if any runs along this one."""
    loads, strides = _loads(kernel, roots), kernel.plan.strides
    if axis is None or not any(_own_axis(kernel, load) == axis for load in loads):
        return []
    strays = []
    for load in loads:
        own, shape = strides.contiguous_axis(load.pointer), ir.shape_of(load.result)
        size = block_size(kernel, lowered_element(ir.element_of(load.result)))
        is_strided = strides.of(load.pointer)[axis] not in (0, 1, -1)
        if own is not None and is_strided and min(shape[own], shape[axis]) >= size:
            strays.append(load.result)
    return strays


def common_axis(kernel: KernelState, roots: Sequence[ir.Value], natural: int | None) -> int | None:
    """The last axis if loads disagree about it, else the `natural` one."""
    last = last_axis(ir.shape_of(roots[0]))
    return last if _strays(kernel, roots, last) else natural


@contextmanager
def loads_along(kernel: KernelState, roots: Sequence[ir.Value], axis: int | None) -> Iterator[None]:
    """Holds the loads that a nest along `axis` would gather."""
    strays = [tile for tile in _strays(kernel, roots, axis) if ir.element_of(tile) != "i1"]
    for tile in strays:
        held = kernel.scratch.allocate(
            lowered_element(ir.element_of(tile)), ir.shape_of(tile), inner_axis=axis
        )
        fill(kernel, held, tile)
        kernel.held[tile] = held
    yield
    for tile in strays:
        del kernel.held[tile]
