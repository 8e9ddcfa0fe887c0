"""Leaves the CPU one kind of sort to lower: of signed integers, rising along the last axis.

%y = tile.sort %x {axis = 0, descending}   ->   %k = tile.sort (trans ~keys(%x)) {axis = 1}
                                                %y = values(~trans %k)
"""

from __future__ import annotations

from functools import partial

from tegula import ir
from tegula.language.casts import cast
from tegula.language.dtypes import integer_type
from tegula.language.shapes import permute
from tegula.language.tiles import emit, tensor
from tegula.passes.expand_compounds import expand_with
from tegula.passes.expand_compounds.sorting import on_keys


def order_by_keys(module: ir.Module) -> None:
    expand_with(module, dict.fromkeys(ir.find(ir.module_op(module), ir.Sorting), partial(on_keys, _order)))


def _order(keys: tensor, op: ir.Sorting) -> tensor:
    signed, last = integer_type(keys.dtype.int_bitwidth, signed=True), len(keys.shape) - 1
    flipped = (0 if keys.dtype == signed else signed.get_int_min_value()) ^ (-1 if op.descending else 0)
    swapped = [{op.axis: last, last: op.axis}.get(axis, axis) for axis in range(last + 1)]
    rows = permute(cast(keys, signed, bitcast=True) ^ flipped, swapped)
    ordered = emit(type(op), [rows], signed, (*rows.shape[:-1], ir.shape_of(op.result)[op.axis]), axis=last)
    return cast(permute(ordered, swapped) ^ flipped, keys.dtype, bitcast=True)
