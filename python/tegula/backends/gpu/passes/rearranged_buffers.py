"""Puts a tile in shared memory as it was before any reshapes and permutations, so that a copy can fill it.

%y = tile.permute (tile.reshape %x)    =>    tilegpu.write %buffer, %x
                                             %view = tilegpu.rearrange %buffer
"""

from __future__ import annotations

from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.configuration import chip_of
from tegula.backends.gpu.layouts.algebra import bits_of
from tegula.backends.gpu.layouts.encoding import buffer_type, contents_of
from tegula.backends.gpu.layouts.linear import SharedLayout, positions
from tegula.backends.gpu.layouts.rearrangements import bit_mapping_of
from tegula.backends.gpu.marks import VECTOR
from tegula.backends.gpu.passes.async_copies import block_layout
from tegula.backends.gpu.passes.staging import buffer_with, last_step


class Rearranged(NamedTuple):
    tile: ir.Value
    origin: ir.Value
    sources: dict[int, int]
    """The origin's bit for each bit of a position in the tile, from the lowest."""

    @staticmethod
    def of(tile: ir.Value) -> Rearranged:
        origin, sources = tile, {bit: bit for bit in bits_of(positions(ir.shape_of(tile)).count - 1)}
        while isinstance(op := ir.producer_of(origin), (ir.ReshapeOp, ir.PermuteOp, ir.ExpandDimsOp)):
            if (mapping := bit_mapping_of(op)) is None:
                break
            origin, sources = op.source, {bit: mapping.sources[to] for bit, to in sources.items()}
        return Rearranged(tile, origin, sources)

    def origin_layout(self, layout: SharedLayout) -> SharedLayout:
        """In which the tile has `layout`."""
        offsets = tuple(layout.offset(bit) for bit in sorted(self.sources, key=self.sources.__getitem__))
        return SharedLayout(ir.shape_of(self.origin), offsets, layout.gaps)

    def loaded_layout(self, user: ir.Operation) -> SharedLayout:
        """The tile's, in the buffer that an asynchronous copy would choose."""
        op, shape = ir.producer_of(self.origin), ir.shape_of(self.origin)
        if isinstance(op, ir.ViewLoadOp):
            own = block_layout(op)
        else:
            axis = len(shape) - 1 if op is None else ir.attribute_of(op, VECTOR, (len(shape) - 1,))[0]
            own = chip_of(user).buffer_layout(shape, ir.size_of(ir.element_of(self.origin)), axis)
        return SharedLayout(ir.shape_of(self.tile), tuple(map(own.offset, self.sources.values())))

    def stage(self, user: ir.Operation, layout: SharedLayout) -> ir.Value:
        """A buffer that holds the tile in `layout`."""
        buffer = buffer_with(user, self.origin, self.origin_layout(layout))
        if isinstance(load := ir.producer_of(self.origin), ir.LoadOp):
            _shorten_vectors(load, contents_of(buffer)[1])
        if self.origin == self.tile:
            return buffer
        type_ = buffer_type(ir.element_of(self.tile), layout)
        return ir.Builder.after(last_step(buffer), user).op(ir.RearrangeOp, buffer, type=type_)


def _shorten_vectors(load: ir.LoadOp, memory: SharedLayout) -> None:
    """A copy's vector must be in one piece on both sides."""
    axis, length = ir.attribute_of(load, VECTOR, (None, 1))
    if axis == memory.inner_axis:
        steps = positions(memory.shape).bits(axis)[: length.bit_length() - 1]
        broken = (1 << i for i, step in enumerate(steps) if memory.offset(step) != 1 << i)
        ir.set_attribute(load, VECTOR, [axis, next(broken, length)])
