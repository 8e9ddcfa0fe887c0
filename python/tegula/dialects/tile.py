"""The tile dialect. TileOps.td says what each operation means, and a test holds these against it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tegula.dialects.schema import Attribute, Operand, Operands, Operation, OptionalOperand, view_of
from tegula.dialects.traits import (
    AlongAxis,
    Binary,
    DotLike,
    Elementwise,
    GlobalAccess,
    HoldsBody,
    PointerAccess,
    Pure,
    Rearrangement,
    ShapeOp,
    Terminator,
    Unary,
)
from tegula.dialects.upstream import FloatConversion
from tegula.errors import CompilationError

if TYPE_CHECKING:
    from tegula.dialects.handles import Value

_Numbers = Attribute[tuple[int, ...]]


# fmt: off
class GridQuery(AlongAxis, Pure): ...
class ProgramIdOp(GridQuery, name="tile.program_id"): ...
class NumProgramsOp(GridQuery, name="tile.num_programs"): ...

class LaunchOrder(Operation):
    """It matters only where a GPU lets launches overlap."""
class AwaitPreviousOp(LaunchOrder, name="tile.await_previous"): ...
class AllowNextOp(LaunchOrder, name="tile.allow_next"): ...

class ArangeOp(Pure, name="tile.arange"):
    start = Attribute[int]()
class SplatOp(ShapeOp, name="tile.splat"): ...
class ItemOp(ShapeOp, name="tile.item"): ...
class BroadcastOp(ShapeOp, name="tile.broadcast"): ...
class ExpandDimsOp(ShapeOp, AlongAxis, name="tile.expand_dims"): ...
class ReshapeOp(ShapeOp, name="tile.reshape"): ...
class PermuteOp(ShapeOp, name="tile.permute"):
    order = _Numbers()
class SliceOp(ShapeOp, name="tile.slice"):
    starts, steps = _Numbers(), _Numbers()
class ConcatOp(Rearrangement, AlongAxis, name="tile.concat"):
    first, second = Operand(0), Operand(1)
class GatherOp(AlongAxis, Pure, name="tile.gather"):
    source, indices = Operand(0), Operand(1)

class FloatCastOp(FloatConversion, name="tile.float_cast"): ...
class FloatToIntOp(Unary, name="tile.float_to_int"):
    is_signed = Attribute[bool]()
class MulHiOp(Binary, name="tile.mulhi"): ...
class LibCallOp(Elementwise, Pure, name="tile.libcall"):
    inputs, symbol = Operands(0), Attribute[str]()
class HintOp(Unary, name="tile.hint"):
    kind, values = Attribute[str](), _Numbers()

class AddPtrOp(Elementwise, Pure, name="tile.addptr"):
    pointer, offset = Operand(0), Operand(1)
class AddressCast(Unary):
    """The same addresses, as another type."""
class PtrCastOp(AddressCast, name="tile.ptr_cast"): ...
class PtrToIntOp(AddressCast, name="tile.ptr_to_int"): ...
class IntToPtrOp(AddressCast, name="tile.int_to_ptr"): ...
# fmt: on


class InlineAsmOp(Elementwise, name="tile.inline_asm"):
    """Unless it is pure, it may touch any memory."""

    inputs = Operands(0)
    text, constraints, pack = Attribute[str](), Attribute[str](), Attribute[int]()
    is_pure = Attribute[bool]()


class PlainAccess(PointerAccess):
    cache, eviction = Attribute[str | None](), Attribute[str | None]()


class LoadOp(PlainAccess, name="tile.load"):
    reads = True
    mask, other = OptionalOperand(1), OptionalOperand(2)
    is_volatile = Attribute[bool](False)


class StoreOp(PlainAccess, name="tile.store"):
    writes = True
    value, mask = Operand(1), OptionalOperand(2)


class Atomic(PointerAccess):
    ordering, scope = Attribute[str](), Attribute[str]()

    @property
    def acquires(self) -> bool:
        return self.ordering in ("acquire", "acq_rel")

    @property
    def releases(self) -> bool:
        return self.ordering in ("release", "acq_rel")


class AtomicRMWOp(Atomic, name="tile.atomic_rmw"):
    EXCLUSIVE = "tile.exclusive"
    """The mark of one whose cells no other program touches meanwhile."""
    reads = writes = True
    value, mask, kind = Operand(1), OptionalOperand(2), Attribute[str]()


class AtomicCASOp(Atomic, name="tile.atomic_cas"):
    reads = writes = True
    expected, value = Operand(1), Operand(2)
    mask = OptionalOperand(3)
    """It never has one."""


class AtomicLoadOp(Atomic, name="tile.atomic_load"):
    reads = True
    mask = OptionalOperand(1)


class AtomicStoreOp(Atomic, name="tile.atomic_store"):
    writes = True
    value, mask = Operand(1), OptionalOperand(2)


class MakeViewOp(Pure, name="tile.make_view"):
    base, _fields = Operand(0), Operands(1)
    aligned = Attribute[bool](False)

    @property
    def sizes(self) -> list[Value]:
        return self._fields[: len(self.operands) // 2]

    @property
    def strides(self) -> list[Value]:
        return self._fields[len(self.operands) // 2 :]


class UsesView(Operation):
    view = Operand(0)

    @property
    def maker(self) -> MakeViewOp:
        """The front end makes a view right where it is used."""
        owner = self.view.owner  # type: ignore[attr-defined]
        if not hasattr(owner, "operation") or not isinstance(op := view_of(owner.operation), MakeViewOp):
            raise CompilationError(f"{self.location}: a view must come straight from tile.make_view")
        return op


class ViewAccess(GlobalAccess, UsesView):
    offsets: Operands
    checked = _Numbers()

    @property
    def tile(self) -> Value:
        """What it loads or stores."""
        return self.value if isinstance(self, ViewStoreOp) else self.result


class ViewLoadOp(ViewAccess, name="tile.view_load"):
    reads = True
    offsets, padding = Operands(1), Attribute[str]()


class ViewStoreOp(ViewAccess, name="tile.view_store"):
    writes = True
    value, offsets = Operand(1), Operands(2)


class DotOp(DotLike, Pure, name="tile.dot"):
    precision, narrow_sum = Attribute[str](), Attribute[int | None]()
    a_unsigned, b_unsigned = Attribute[bool](False), Attribute[bool](False)


class Compound(Pure):
    """`passes/expand_compounds` writes it with other operations, for a back end that has nothing better."""


class DotScaledOp(DotLike, Compound, name="tile.dot_scaled"):
    UNSCALED = 127
    """1 in e8m0."""
    a_scale, b_scale = Operand(3), Operand(4)
    a_packed_axis, b_packed_axis = Attribute[int | None](), Attribute[int | None]()

    @property
    def is_all_e2m1(self) -> bool:
        return self.a_packed_axis is not None and self.b_packed_axis is not None


class Sorting(AlongAxis, Compound):
    source = Operand(0)
    descending, is_unsigned = Attribute[bool](False), Attribute[bool](False)


class SortOp(Sorting, name="tile.sort"): ...


class TopKOp(Sorting, name="tile.topk"): ...


class BitonicMergeOp(Sorting, name="tile.bitonic_merge"): ...


class Combining(HoldsBody, AlongAxis, Pure):
    """`body` takes one scalar of each source for the left side, and then one of each for the right."""

    sources = Operands(0)


class ReduceOp(Combining, name="tile.reduce"): ...


class ScanOp(Combining, name="tile.scan"):
    reverse = Attribute[bool]()


class CombinedOp(Terminator, name="tile.yield"): ...


class HistogramOp(Pure, name="tile.histogram"):
    source = Operand(0)


class PrintOp(Operation, name="tile.print"):
    values = Operands(0)
    prefix, is_signed, hex = Attribute[str](), _Numbers(), Attribute[bool]()


class AssertOp(Operation, name="tile.assert"):
    condition, detail, message = Operand(0), OptionalOperand(1), Attribute[str]()


class BarrierOp(Operation, name="tile.barrier"): ...


class ClockOp(Operation, name="tile.clock"): ...
