"""From the tile dialect to loops over native vectors, in one sweep."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from tegula import ir
from tegula.backends.cpu import (
    atomics,
    dot,
    elementwise,
    moves,
    pausing,
    reductions,
    regions,
    reporting,
    sorting,
    stores,
)
from tegula.backends.cpu.code import POINTER, CpuBuilder
from tegula.backends.cpu.elementwise import ElementwiseLowering, lowered_element
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index, dense
from tegula.backends.cpu.lookahead import look_ahead
from tegula.backends.cpu.machine import Machine
from tegula.backends.cpu.nests import Nest
from tegula.backends.cpu.passes import before_lowering
from tegula.backends.cpu.plan import FUSIBLE, FusionPlan, Hold
from tegula.backends.cpu.prefetch import Prefetcher
from tegula.backends.cpu.row_locks import RowLocks
from tegula.backends.cpu.scratch import Scratch
from tegula.backends.interface import Metadata
from tegula.backends.launches import CpuLaunch
from tegula.dialects import tilegpu
from tegula.errors import CompilationError


def lower_to_vectors(module: ir.Module, metadata: Metadata, machine: Machine) -> ir.Module:
    """A new module whose entry point has the signature of `TegulaKernel` in abi.h."""
    before_lowering(module)
    source, lowered = ir.kernel_of(module), ir.mlir.Module.create()
    code = CpuBuilder(lowered, machine)
    # The prefix keeps a kernel that is named like a C function from replacing it.
    symbol = f"tegula_{metadata.name}"
    entry = code.function(
        symbol,
        "i32 (ptr, ptr, i64, i64, ptr, ptr)",
        passthrough=code.function_attributes(),
    )
    block = code.add_block(entry.regions[0], [POINTER, POINTER, "i64", "i64", POINTER, POINTER])
    arguments, grid, first, end, scratch, fault = block.arguments

    with code.at(block):
        sizes = [code.load(code.pointer(4 * axis, grid), "i32") for axis in range(3)]
        arithmetic = ElementwiseLowering(code, machine, metadata.options.enable_fp_fusion)
        plan = FusionPlan(source)
        kernel = KernelState(
            code,
            plan,
            Scratch(code, scratch),
            arithmetic,
            metadata,
            fault,
            sizes,
            ir.arguments_of(source.body),
            Prefetcher(code),
            RowLocks(code, plan, scratch, arguments),
        )
        for position, argument in enumerate(source.body.arguments):
            slot, element = code.pointer(8 * position, arguments), lowered_element(ir.element_of(argument))
            kernel.scalars[argument] = (
                code.test("ne", code.load(slot, "i8"), 0) if element == "i1" else code.load(slot, element)
            )
        with atomics.merging_updates(kernel):
            _each_program(kernel, first, end, source)
        if code.has_streaming_stores:
            code.intrinsic("llvm.x86.sse.sfence", [])
        code.create("llvm.return", [code.constant(0, "i32")])
    needs = kernel.scratch.total_bytes, machine.triple, sorted(machine.features)
    metadata.launch = CpuLaunch(symbol, *needs, may_wait=bool(kernel.plan.waiting.loops))
    return lowered


def _each_program(kernel: KernelState, first: ir.Value, end: ir.Value, source: ir.FuncOp) -> None:
    code = kernel.code
    width, height = (code.resize(size, "i64") for size in kernel.grid[:2])
    rest = code.div(first, width)
    start = [
        code.resize(at, "i32")
        for at in (code.rem(first, width), code.rem(rest, height), code.div(rest, height))
    ]

    def run(_: ir.Value, program: list[ir.Value]) -> list[ir.Value]:
        kernel.program = program
        following, carry = [], code.constant(1, "i1")
        for position, size in zip(program, kernel.grid, strict=True):
            position = code.add(position, code.resize(carry, "i32", signed=False))
            carry = code.compare("eq", position, size)
            following.append(code.select(carry, code.constant(0, "i32"), position))
        kernel.prefetcher = look_ahead(kernel, source, following)
        _lower_block(kernel, source.body)
        return following

    code.for_loop(first, end, code.integer(1), start, run)


def _lower_block(kernel: KernelState, block: ir.Block) -> None:
    *ops, terminator = ir.operations_of(block)
    for op in ops:
        kernel.scratch.position = kernel.plan.position[op]
        if op in kernel.plan.waiting.work:
            pausing.note_work(kernel)
        RULES.get(type(op), _refuse)(kernel, op)
    kernel.scratch.position = kernel.plan.position[terminator]


def _refuse(kernel: KernelState, op: ir.Operation) -> NoReturn:
    file, line = ir.source_line(op)
    reason = NEVER_MET.get(type(op), "it has no rule")
    raise CompilationError(f"{file}:{line}: the CPU cannot run {op.NAME}: {reason}")


def _lower_fusible(kernel: KernelState, op: ir.Operation) -> None:
    result, plan = op.result, kernel.plan
    if not ir.shape_of(result):
        kernel.scalars[result] = dense(kernel.code, Nest(kernel).compute(op, Index()), 0)
    elif plan.is_held(result) and not any(result in tiles for tiles in plan.written_by.values()):
        is_in_transit = plan.decisions[result] is Hold.OVERWRITTEN
        target = kernel.allocate(result, inner_axis=kernel.stored_axis(result) if is_in_transit else None)
        moves.fill(kernel, target, result)
        kernel.held[result] = target


def _lower_load(kernel: KernelState, op: ir.LoadOp) -> None:
    (atomics.lower_ordered_load if op.is_volatile else _lower_fusible)(kernel, op)


def _lower_grid_query(kernel: KernelState, op: ir.GridQuery) -> None:
    kernel.scalars[op.result] = kernel.query_grid(op)


def _lower_item(kernel: KernelState, op: ir.ItemOp) -> None:
    kernel.scalars[op.result] = Nest(kernel).dense(op.source, Index((0,) * len(ir.shape_of(op.source))))


RULES: dict[type[ir.Operation], Callable[..., None]] = {
    **dict.fromkeys([*elementwise.RULES, *FUSIBLE], _lower_fusible),
    ir.LoadOp: _lower_load,
    ir.StoreOp: stores.lower_store,
    ir.ProgramIdOp: _lower_grid_query,
    ir.NumProgramsOp: _lower_grid_query,
    ir.ItemOp: _lower_item,
    ir.ConcatOp: moves.lower_concat,
    ir.ReduceOp: reductions.lower_reduce,
    ir.ScanOp: reductions.lower_scan,
    ir.DotOp: dot.lower_dot,
    ir.SortOp: sorting.lower_sort,
    ir.TopKOp: sorting.lower_sort,
    ir.BitonicMergeOp: sorting.lower_merge,
    ir.HistogramOp: atomics.lower_histogram,
    ir.AtomicLoadOp: atomics.lower_ordered_load,
    ir.AtomicStoreOp: atomics.lower_ordered_store,
    ir.AtomicRMWOp: atomics.lower_update,
    ir.AtomicCASOp: atomics.lower_compare_and_swap,
    ir.BarrierOp: lambda kernel, op: None,  # One thread runs the program, and no load is fused across this.
    ir.AssertOp: reporting.lower_assert,
    ir.PrintOp: reporting.lower_print,
    **dict.fromkeys([ir.AwaitPreviousOp, ir.AllowNextOp], lambda kernel, op: None),
    ir.ClockOp: reporting.lower_clock,
    ir.IfOp: partial(regions.lower_if, lower_block=_lower_block),
    ir.ForOp: partial(regions.lower_for, lower_block=_lower_block),
    ir.WhileOp: partial(regions.lower_while, lower_block=_lower_block),
}
"""Each takes the kernel's state and the operation."""

NEVER_MET: dict[type[ir.Operation], str] = {
    ir.InlineAsmOp: "the front end translates assembly, except for a GPU",
    ir.PoisonOp: "neither the front end nor a pass makes it",
    ir.DotScaledOp: "expand-scaled-dots replaces it",
    **dict.fromkeys([ir.MakeViewOp, ir.ViewLoadOp, ir.ViewStoreOp], "expand-views replaces it"),
    **dict.fromkeys([ir.ModuleOp, ir.FuncOp], "it holds the kernel"),
    **dict.fromkeys([ir.ReturnOp, ir.YieldOp, ir.ConditionOp, ir.CombinedOp], "its parent's rule reads it"),
    **dict.fromkeys(
        [ir.CountTrailingZerosOp, ir.FPToSIOp, ir.FPToUIOp, ir.ExecuteRegionOp], "only lowered code has it"
    ),
    **{kind: "it is a GPU's" for kind in ir.OPERATIONS.values() if kind.__module__ == tilegpu.__name__},
}


def lower_to_llvm(module: ir.Module) -> str:
    ir.run_pipeline(
        module, "cse,convert-scf-to-cf,convert-vector-to-llvm,convert-to-llvm,reconcile-unrealized-casts"
    )
    _add_exits(module)
    return ir.to_llvm_ir(module)


def _add_exits(module: ir.Module) -> None:
    marked = []

    def visit(raw: Any) -> object:  # MLIR's own walk is many times faster, and this module is large.
        if pausing.EXIT_MARK in raw.attributes:
            marked.append(ir.view_of(raw))
        return ir.mlir.WalkResult.ADVANCE

    ir.module_op(module).raw.walk(visit)
    for op in marked:
        block = op.block
        ir.operations_of(block)[-1].erase()
        builder = ir.Builder(block, op.location)
        one = builder.op(
            "llvm.mlir.constant", type="i32", value=ir.mlir.IntegerAttr.get(ir.make_type("i32"), 1)
        )
        builder.create("llvm.return", [one])
