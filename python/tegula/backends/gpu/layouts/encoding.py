"""Layouts as the attributes and types of the tilegpu dialect."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from tegula import ir
from tegula.backends.gpu.configuration import Partition
from tegula.backends.gpu.layouts.algebra import LANE, OFFSET, WARP
from tegula.backends.gpu.layouts.linear import RegisterLayout, Shape, SharedLayout, positions
from tegula.errors import CompilationError

TMEM_ROWS = 128
"""A taller matrix lies in blocks of so many rows, side by side."""


def _spell(shape: Shape, bases: Iterable[int]) -> str:
    return str([positions(shape).coordinates(basis) for basis in bases])


def _tensor(shape: Shape, element: str, encoding: str) -> str:
    return f"tensor<{'x'.join(map(str, shape))}x{element}, {encoding}>"


@functools.lru_cache(maxsize=4096)
def tile_type(element: str, layout: RegisterLayout) -> str:
    parts = layout.map.inputs.values()
    registers, lanes, warps = (_spell(layout.shape, part) for part in parts)
    return _tensor(
        layout.shape, element, f"#tilegpu.linear<registers = {registers}, lanes = {lanes}, warps = {warps}>"
    )


def buffer_type(element: str, layout: SharedLayout) -> str:
    encoding = f"#tilegpu.shared<offsets = {_spell(layout.shape, layout.map.inputs[OFFSET])}>"
    return f"!tilegpu.buffer<{_tensor(layout.shape, element, encoding)}>"


def is_buffer(value: ir.Value) -> bool:
    """Scratch space and tensor memory count."""
    return ir.element_of(value).startswith("!tilegpu.")


@functools.lru_cache(maxsize=1024)
def _contents(buffer: str) -> tuple[str, SharedLayout]:
    tile = ir.tile_in(ir.make_type(buffer))
    where = positions(ir.shape_of(tile))
    return ir.element_of(tile), SharedLayout.of(where.shape, [where.of(x) for x in ir.bases_of(tile)[OFFSET]])


def contents_of(buffer: ir.Value) -> tuple[str, SharedLayout]:
    """A buffer's element type and layout."""
    return _contents(ir.element_of(buffer))


def bytes_of(buffer: ir.Value) -> int:
    """Of one slot."""
    element, layout = contents_of(buffer)
    return ir.size_of(element) << layout.offset_bits


def tmem_type(tile: ir.Value) -> str:
    return f"!tilegpu.tmem<{ir.make_type(ir.element_of(tile), ir.shape_of(tile))}>"


def is_tmem(buffer: ir.Value) -> bool:
    return ir.element_of(buffer).startswith("!tilegpu.tmem")


def columns_of(matrix: ir.Value) -> int:
    """How many 32-bit columns of tensor memory a tile, or one slot there, takes."""
    tile = ir.tile_in(matrix.type) if is_tmem(matrix) else matrix.type
    rows, columns = positions(ir.shape_of(tile)).padded_shape
    return -(-rows // TMEM_ROWS) * columns * ir.size_of(ir.element_of(tile)) // 4


class LayoutReader:
    """Reads the layouts of values. A scalar is a tile of no axes, which every thread holds."""

    def __init__(self, partition: Partition) -> None:
        self.scalar = partition.spread(())
        self._known: dict[ir.Type, RegisterLayout] = {}

    def __call__(self, value: ir.Value) -> RegisterLayout:
        type_ = value.type
        if (layout := self._known.get(type_)) is None:
            layout = self._known[type_] = self._read(type_) if ir.shape_of(type_) else self.scalar
        return layout

    def _read(self, tile: ir.Type) -> RegisterLayout:
        bases, where = ir.bases_of(tile), positions(ir.shape_of(tile))
        lanes, warps = bases.get(LANE, []), bases.get(WARP, [])
        if (len(lanes), len(warps)) != (wanted := (len(self.scalar.lanes), len(self.scalar.warps))):
            raise CompilationError(
                "{} needs a layout with {} lane bases and {} warp bases".format(tile, *wanted)
            )
        return RegisterLayout(where.shape, tuple(map(where.of, lanes + warps)), len(lanes))
