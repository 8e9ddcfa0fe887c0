"""The tilegpu dialect. TileGPUOps.td says what each operation means, and a test holds these against it."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from tegula.dialects.schema import Attribute, Operand, Operands, Operation, OptionalOperand, view_of
from tegula.dialects.tile import Combining, UsesView
from tegula.dialects.traits import (
    ControlFlow,
    DotLike,
    GlobalAccess,
    HoldsBody,
    PointerAccess,
    Pure,
    Terminator,
    Unary,
)

if TYPE_CHECKING:
    from tegula.dialects.handles import Value

_Numbers = Attribute[tuple[int, ...]]


class ConvertOp(Pure, name="tilegpu.convert"):
    source = Operand(0)


class FlipOp(Pure, name="tilegpu.flip"):
    source, bits = Operand(0), Attribute[int]()


class SharedAllocation(Operation):
    """Of shared or tensor memory."""


class AllocOp(SharedAllocation, name="tilegpu.alloc"):
    slots = Attribute[int]()


class BufferView(Pure):
    """The same shared memory, or a part of it."""

    whole = Operand(0)


class SlotOp(BufferView, name="tilegpu.slot"):
    ring, index = Operand(0), Operand(1)


class TransposeOp(BufferView, name="tilegpu.transpose"):
    source = Operand(0)


class SqueezeOp(BufferView, name="tilegpu.squeeze"):
    source = Operand(0)


class RearrangeOp(BufferView, name="tilegpu.rearrange"):
    source = Operand(0)


class SharedAccess(Operation):
    """It reads each buffer among its operands, and writes those that `written_buffers` names."""

    written_buffers: ClassVar[tuple[str, ...]] = ()
    is_async_proxy: ClassVar[bool] = False
    """Whether it reaches memory as wgmma and TMA do, which ordinary barriers do not order."""

    def writes_to(self, buffer: Value) -> bool:
        named = (getattr(self, name) for name in self.written_buffers)
        return any(buffer in each if isinstance(each, list) else buffer == each for each in named)


class WriteOp(SharedAccess, name="tilegpu.write"):
    written_buffers = ("buffer",)
    buffer, value = Operand(0), Operand(1)


class ReadOp(SharedAccess, name="tilegpu.read"):
    buffer, origin = Operand(0), _Numbers()


class ReadLineOp(SharedAccess, name="tilegpu.read_line"):
    buffer, index = Operand(0), Operand(1)


class AnyOutsideOp(SharedAccess, name="tilegpu.any_outside"):
    buffer, low, high = Operand(0), Attribute[int](), Attribute[int]()


class PartitionOp(ControlFlow, HoldsBody, name="tilegpu.partition"):
    num_warps, registers = Attribute[int](), Attribute[int | None]()

    def _flows(self) -> list[tuple[list[Value], list[Value]]]:
        return []


class GpuYieldOp(Terminator, name="tilegpu.yield"): ...


class SyncOp(Operation, name="tilegpu.sync"):
    fence, cluster = Attribute[str | None](), Attribute[str | None]()


class ProxyFenceOp(Operation, name="tilegpu.proxy_fence"): ...


class Turn(Operation):
    half = Attribute[int | None]()


class TakeTurnOp(Turn, name="tilegpu.take_turn"): ...


class PassTurnOp(Turn, name="tilegpu.pass_turn"): ...


class BlockIdOp(Pure, name="tilegpu.block_id"):
    count = Attribute[int]()


class CollectOp(Operation, name="tilegpu.collect"):
    sources = Operands(0)


class ScratchOp(SharedAllocation, name="tilegpu.scratch"):
    bytes = Attribute[int]()


class ScratchAccess(SharedAccess):
    scratch = Operand(0)


class ScratchWrite(ScratchAccess):
    """Other threads read it back before anything else uses that memory."""

    written_buffers = ("scratch",)
    value = Operand(1)


class ByRounds(ScratchAccess):
    offsets, rounds, round = _Numbers(), Attribute[int](), Attribute[int]()


class PutOp(ScratchWrite, ByRounds, name="tilegpu.put"): ...


class GetOp(ByRounds, name="tilegpu.get"):
    earlier, flip, peer = OptionalOperand(1), Attribute[int](0), Attribute[int | None]()


class ByStrides(ScratchAccess):
    strides, start = _Numbers(), Attribute[int]()


class SpillOp(ScratchWrite, ByStrides, name="tilegpu.spill"): ...


class FetchOp(ByStrides, name="tilegpu.fetch"):
    indices, axis, last = OptionalOperand(1), Attribute[int](), Attribute[int]()


class CountOp(ScratchWrite, name="tilegpu.count"):
    bins = Attribute[int]()


class FoldOp(Combining, name="tilegpu.fold"):
    bits, reverse = _Numbers(), Attribute[bool]()


class ScanAcrossOp(Combining, name="tilegpu.scan_across"):
    reverse = Attribute[bool]()


class CopyOp(PointerAccess, SharedAccess, name="tilegpu.copy"):
    reads, written_buffers = True, ("buffer",)
    mask, buffer = OptionalOperand(1), Operand(2)


class CommitOp(Operation, name="tilegpu.commit"): ...


class WaitCopiesOp(SharedAccess, name="tilegpu.wait_copies"):
    written_buffers = ("buffers",)
    buffers, pending = Operands(0), Attribute[int]()


class TensorMapOp(UsesView, SharedAccess, name="tilegpu.tensor_map"):
    written_buffers = ("draft",)
    draft, width, padding = OptionalOperand(1), Attribute[int](), Attribute[str]()


class MappedBlock(Operation):
    """It names one block of a tensor map's view, and a buffer of that shape."""

    map, buffer = Operand(0), Operand(1)
    offsets: Operands

    @property
    def tensor_map(self) -> TensorMapOp:
        op = view_of(self.map.owner.operation)  # type: ignore[attr-defined]
        assert isinstance(op, TensorMapOp)
        return op


class SuitsTMAOp(MappedBlock, Pure, name="tilegpu.suits_tma"):
    offsets = Operands(2)


class TMAAccess(MappedBlock, GlobalAccess, SharedAccess):
    is_async_proxy = True

    @property
    def address(self):  # type: ignore[no-untyped-def]
        return self.tensor_map.view


class TMALoadOp(TMAAccess, name="tilegpu.tma_load"):
    reads, written_buffers = True, ("buffer",)
    mbarrier, enabled, offsets = Operand(2), Operand(3), Operands(4)


class TMAStoreOp(TMAAccess, name="tilegpu.tma_store"):
    writes = True
    offsets = Operands(2)


class LoadBlockOp(TMAAccess, name="tilegpu.load_block"):
    reads, written_buffers = True, ("buffer",)
    offsets = Operands(2)


class WaitStoresOp(Operation, name="tilegpu.wait_stores"):
    written = Attribute[bool]()


class MBarrierInitOp(SharedAccess, name="tilegpu.mbarrier_init"):
    written_buffers = ("ring",)
    ring, arrivals = Operand(0), Attribute[int]()


class MBarrierArriveOp(SharedAccess, name="tilegpu.mbarrier_arrive"):
    mbarrier, enabled, by = Operand(0), OptionalOperand(1), Attribute[str | None]()


class MBarrierWaitOp(SharedAccess, name="tilegpu.mbarrier_wait"):
    mbarrier, parity, buffers = Operand(0), Operand(1), Operands(2)


class MBarrierDropOp(SharedAccess, name="tilegpu.mbarrier_drop"):
    written_buffers = ("ring",)
    ring = Operand(0)


class FMADotOp(DotLike, SharedAccess, name="tilegpu.fma"): ...


class TensorCoreDot(DotLike):
    warps = _Numbers()


class MMAOp(TensorCoreDot, Pure, name="tilegpu.mma"): ...


class FromE2M1Op(Unary, name="tilegpu.from_e2m1"): ...


class ScaledMMAOp(TensorCoreDot, Pure, name="tilegpu.scaled_mma"):
    a_scale, b_scale = Operand(3), Operand(4)


class WGMMAOp(TensorCoreDot, SharedAccess, name="tilegpu.wgmma"):
    is_async_proxy = True


class WaitDotsOp(SharedAccess, name="tilegpu.wait_dots"):
    is_async_proxy = True
    value, buffers, pending = Operand(0), Operands(1), Attribute[int]()


class ReserveTMemOp(ScratchAccess, name="tilegpu.reserve_tmem"):
    written_buffers = ("scratch",)
    columns = Attribute[int]()


class UseTMemOp(ScratchAccess, name="tilegpu.use_tmem"): ...


class FreeTMemOp(SharedAccess, name="tilegpu.free_tmem"):
    columns = Attribute[int]()


class TMemTransfer(SharedAccess):
    """Between tensor memory and registers, in the one layout that the matrix's shape allows."""

    buffer = Operand(0)


class TMemStoreOp(TMemTransfer, name="tilegpu.tmem_store"):
    written_buffers = ("buffer",)
    value = Operand(1)


class TMemLoadOp(TMemTransfer, name="tilegpu.tmem_load"): ...


class TCMMAOp(SharedAccess, name="tilegpu.tc_mma"):
    written_buffers: ClassVar[tuple[str, ...]] = ("total",)
    is_async_proxy = True
    a, b, total, adds = Operand(0), Operand(1), Operand(2), Operand(3)
    paired = Attribute[bool](False)


class TCScaledMMAOp(TCMMAOp, name="tilegpu.tc_scaled_mma"):
    written_buffers = "total", "landing"
    a_scale, b_scale, landing = Operand(4), Operand(5), Operand(6)


class WaitMMAsOp(Operation, name="tilegpu.wait_mmas"):
    pending = Attribute[int]()
