"""Printing, assertions and the clock."""

from __future__ import annotations

import functools
import math

from tegula import ir
from tegula.backends.faults import register_site
from tegula.backends.gpu.layouts.rearrangements import row_major
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile
from tegula.backends.nvidia.lowering.scalars import Scalars, width_of


def _program(kernel: GpuKernel) -> list[Reg]:
    return [kernel.program_id(axis) for axis in range(3)]


def _format(value: ir.Value, signed: int, in_hex: bool) -> str:
    element = ir.element_of(value)
    if ir.is_pointer(element):
        return "0x%llx"
    if ir.is_float(element):
        return "%a" if in_hex else "%f"
    return f"0x%0{ir.bit_width(element) // 4}llx" if in_hex else "%lld" if signed else "%llu"


def _argument(code: Scalars, x: Reg, form: str) -> Reg:
    """Every argument takes 8 bytes."""
    if x.type[0] != "i":
        return x if x.type == "f64" else code.pure("llvm.fpext", "f64", x)
    return code.resize(code.bits(x), "i64", signed=form == "%lld")


def _print(kernel: GpuKernel, op: ir.PrintOp) -> None:
    code, values = kernel.code, kernel.tiles_of(op.values)
    layout = kernel.layout_of(op.values[0]) if values else kernel.layout_of.scalar
    forms = [_format(*pair, op.hex) for pair in zip(op.values, op.is_signed, strict=True)]
    index = f" idx ({', '.join(['%lld'] * len(layout.shape))})" if values else ""
    prefix = op.prefix.replace("%", "%%").replace("\0", "")
    text = kernel.text(f"pid (%lld, %lld, %lld){index} {prefix}{', '.join(forms)}\n")
    slots = code.stack(3 + len(layout.shape) + len(values))

    def show(register: int) -> None:
        place = _program(kernel) + [
            kernel.coordinate(layout, register, axis) for axis in range(len(layout.shape))
        ]
        arguments = [code.resize(x, "i64") for x in place]
        arguments += [_argument(code, tile[register], form) for tile, form in zip(values, forms, strict=True)]
        for position, argument in enumerate(arguments):
            step = ("elem_type", "i64"), ("rawConstantIndices", f"array<i32: {position}>")
            code.effect(
                "llvm.store",
                None,
                argument,
                code.pure("llvm.getelementptr", "!llvm.ptr", slots, attributes=step),
            )
        kernel.call("vprintf", "i32", text, slots, is_pure=False)

    for register in layout.registers:
        code.branch(
            code.both(kernel.is_owner(layout), kernel.is_inside(layout, register)),
            functools.partial(show, register),
        )


def _in_any_thread(code: Scalars, condition: Reg) -> Reg:
    (found,) = code.assembly("bar.red.or.pred $0, 0, $1;", ["i1"], condition)
    # Only the vote tells ptxas that a branch on it splits no warp. Later shuffles then need no slow path.
    return code.assembly("vote.sync.any.pred $0, $1, 0xffffffff;", ["i1"], found)[0]


def _assert(kernel: GpuKernel, op: ir.AssertOp) -> None:
    (_record_failure if kernel.metadata.options.debug else _fail_as_cuda_does)(kernel, op)


def _fail_as_cuda_does(kernel: GpuKernel, op: ir.AssertOp) -> None:
    """The driver prints the message, and fails the next call that waits. No thread of the program goes on."""
    code, layout = kernel.code, kernel.layout_of(op.condition)
    holds, failed = kernel.tiles[op.condition], code.constant(0, "i1")
    for register in layout.registers:
        fails = code.both(kernel.is_inside(layout, register), code.negate(holds[register]))
        failed = code.bitwise("or", failed, fails)
    file, line = ir.source_line(op)
    message, place, name = (
        kernel.text(text.replace("\0", "")) for text in (op.message, file, kernel.metadata.name)
    )

    def fail() -> None:
        character_bytes = code.constant(1, "i64")
        kernel.call(
            "__assertfail", "", message, place, code.constant(line), name, character_bytes, is_pure=False
        )

    def report() -> None:
        code.branch(
            code.both(failed, kernel.is_owner(layout)),
            fail,
        )
        code.assembly("exit;", [])

    code.branch(_in_any_thread(code, failed) if layout.thread_mask else failed, report)


def _record_failure(kernel: GpuKernel, op: ir.AssertOp) -> None:
    """If any lane fails, the first one fills in the launch's fault record, and the whole program ends."""
    code, layout, record = kernel.code, kernel.layout_of(op.condition), kernel.hidden_parameters[-1]
    holds, details = kernel.tiles[op.condition], None if op.detail is None else kernel.tiles[op.detail]
    site, count = register_site(kernel.metadata, op), math.prod(layout.shape)
    failed, lane, detail = code.constant(0, "i1"), code.constant(0), code.constant(0, "i64")
    for register in reversed(layout.registers):
        fails = code.both(kernel.is_inside(layout, register), code.negate(holds[register]))
        failed = code.bitwise("or", failed, fails)
        lane = code.select(fails, kernel.flat_index(layout, register, row_major(layout.shape)), lane)
        detail = code.select(fails, details[register], detail) if details else detail

    def keep_lowest(state: list[Reg]) -> tuple[Reg, list[Reg]]:
        bit, candidate = state
        lower = code.both(candidate, code.compare("eq", code.bitwise("and", lane, bit), 0))
        return code.compare("ugt", bit, 1), [
            code.bitwise("lshr", bit, 1),
            code.select(_in_any_thread(code, lower), lower, candidate),
        ]

    def report() -> None:
        first = (
            code.repeat([code.constant(1 << count.bit_length()), failed], keep_lowest)[1]
            if count > 1
            else failed
        )
        claim = f"atom.relaxed.gpu.global.cas.b64 $0, [$1], 0, {site};"
        reports = code.both(first, kernel.is_owner(layout))
        (earlier,) = kernel.guarded(reports, claim, ["i64"], record, otherwise=[code.constant(1, "i64")])
        for position, field in enumerate([*_program(kernel), lane, detail], start=1):
            wide = field if width_of(field.type) == 64 else code.resize(field, "i64")
            kernel.guarded(
                code.compare("eq", earlier, 0), f"st.global.b64 [$0+{8 * position}], $1;", [], record, wide
            )
        code.assembly("exit;", [])

    code.branch(_in_any_thread(code, failed) if layout.thread_mask else failed, report)


def _clock(kernel: GpuKernel, op: ir.ClockOp) -> Tile:
    return {0: kernel.code.assembly("mov.u64 $0, %globaltimer;", ["i64"])[0]}


RULES: Rules = {ir.PrintOp: _print, ir.AssertOp: _assert, ir.ClockOp: _clock}
