"""Gives TMA what it needs beyond a launch's arguments: a place to build tensor maps, and a slow path.

tilegpu.tma_load %map[%i] if %on {tests}    =>    %fits = tilegpu.suits_tma %map[%i] {tests}
                                                  tilegpu.tma_load %map[%i] if %on & %fits
                                                  scf.if %on & !%fits {
                                                    tilegpu.load_block %map[%i]
                                                    tilegpu.mbarrier_arrive %mbarrier
                                                  }
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.marks import TESTS
from tegula.backends.nvidia.architectures import TENSOR_MAP_BYTES
from tegula.backends.nvidia.passes.use_tma import Need, host_operands, tests_on


def complete_tma(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    for op in ir.find(kernel, (ir.TensorMapOp, ir.TMALoadOp)):
        if isinstance(op, ir.TMALoadOp) and tests_on(op) & ~Need.FILLED:
            _add_slow_path(op)
        elif isinstance(op, ir.TensorMapOp) and not host_operands(op.maker):
            builder = ir.Builder(op)
            draft = builder.op(ir.ScratchOp, type="!tilegpu.scratch", bytes=TENSOR_MAP_BYTES)
            ir.replace(op, builder.rebuild(op, [op.view, draft], ["i64"]).result)


def _add_slow_path(load: ir.TMALoadOp) -> None:
    builder, block, enabled = ir.Builder(load), [load.map, load.buffer, *load.offsets], load.enabled
    fits = builder.create(ir.SuitsTMAOp, block, ["i1"], {TESTS: ir.attribute_of(load, TESTS)}).result
    load.enabled = builder.op(ir.AndIOp, enabled, fits)
    builder = ir.Builder.after(load, load)

    def by_threads() -> None:
        builder.create(ir.LoadBlockOp, block)
        builder.create(ir.MBarrierArriveOp, [load.mbarrier])

    builder.if_else(builder.op(ir.XOrIOp, enabled, load.enabled), by_threads)
