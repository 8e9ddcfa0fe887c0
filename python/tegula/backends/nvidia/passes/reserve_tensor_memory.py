"""Places the matrices in tensor memory, and has the block take its columns at the start and give them back.

%m = tilegpu.alloc : tmem    =>    tilegpu.reserve_tmem 128 to %address; tilegpu.use_tmem %address
... last use of %m                 %m = tilegpu.alloc {tilegpu.offset = [0, 128]} : tmem
                                   ...
                                   tilegpu.free_tmem 128
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.configuration import partitions_in
from tegula.backends.gpu.layouts.encoding import is_tmem
from tegula.backends.gpu.layouts.linear import padded_size
from tegula.backends.gpu.marks import OFFSET
from tegula.backends.gpu.passes.allocate_shared import live_blocks, place
from tegula.backends.gpu.passes.async_copies import make_mbarriers
from tegula.backends.gpu.passes.rewriting import accesses_to, holder_in
from tegula.backends.nvidia.architectures import TMEM_COLUMNS
from tegula.backends.nvidia.chip import MMA_GROUPS, architecture_of
from tegula.errors import OutOfResources

_FEWEST_COLUMNS = 32


def reserve_tensor_memory(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if not architecture_of(kernel).has_tcgen05:
        return
    if not (blocks := {op: block for op, block in live_blocks(kernel).items() if is_tmem(op.result)}):
        return
    if (needed := place(list(blocks.values()))) > TMEM_COLUMNS:
        raise OutOfResources(needed, TMEM_COLUMNS, "columns of tensor memory", "Reduce the block sizes.")
    for op, block in blocks.items():
        ir.set_attribute(op, OFFSET, [block.offset, block.size])

    partitions, columns = partitions_in(kernel), {"columns": max(_FEWEST_COLUMNS, padded_size(needed))}
    body = partitions[0].body if partitions else kernel.body
    users: list[ir.Operation] = [op for alloc in blocks for op in accesses_to(alloc.result)]
    holders = {holder_in(body, op) for op in users + ir.find(kernel, ir.WaitMMAsOp)}
    end = ir.Builder.after(next(op for op in ir.reversed_operations_of(body) if op in holders), kernel)
    end.create(ir.FreeTMemOp, attributes=columns)

    start = ir.Builder(ir.operations_of(kernel.body)[0], kernel.location)
    address = start.op(ir.ScratchOp, type="!tilegpu.scratch", bytes=4)
    start.create(ir.ReserveTMemOp, [address], attributes=columns)
    if not partitions:
        groups = make_mbarriers(start, 2, 1)
        ir.mark(ir.made_by(groups, ir.AllocOp), MMA_GROUPS)
        end.create(ir.MBarrierDropOp, [groups])
    start.create(ir.UseTMemOp, [address])
