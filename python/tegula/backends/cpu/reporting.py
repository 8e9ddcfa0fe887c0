"""What a running kernel tells the outside: prints, failed assertions and the time."""

from __future__ import annotations

from tegula import ir
from tegula.backends.cpu.access import active_lanes
from tegula.backends.cpu.code import POINTER, Int, width_of
from tegula.backends.cpu.interior import Interior
from tegula.backends.cpu.kernel_state import KernelState, last_axis
from tegula.backends.cpu.lanes import Index, Varying
from tegula.backends.cpu.nests import Nest, in_versions
from tegula.backends.cpu.pausing import EXIT_MARK, library_calls
from tegula.backends.cpu.proofs import Prover
from tegula.backends.cpu.scratch import packed_strides
from tegula.backends.faults import register_site
from tegula.passes.insert_checks import mask_of

_CLOCK_MONOTONIC = 1


def lower_assert(kernel: KernelState, op: ir.AssertOp) -> None:
    code, shape = kernel.code, ir.shape_of(op.condition)
    site = register_site(kernel.metadata, op)

    def build(nest: Nest) -> None:
        def check(index: Index) -> None:
            holds = nest.dense(op.condition, index)
            failed = active_lanes(
                code, index, Varying(code.op(ir.XOrIOp, holds, code.constant(1, holds.type)))
            )
            assert failed is not None
            detail = code.integer(0) if op.detail is None else nest.dense(op.detail, index)
            code.if_else(code.any_lane(failed), lambda: report(index, failed, detail))

        mask = mask_of(op.condition)
        live = () if mask is None else Interior(kernel, []).live_sizes(mask)
        nest.everywhere(shape, last_axis(shape), kernel.lanes_for([]), check, live)

    def report(index: Index, failed: ir.Value, detail: ir.Value) -> None:
        coordinates = list(index.coordinates)
        if index.axis is not None:
            bits = code.resize(code.bitcast(failed, f"i{index.width}"), "i64", signed=False)
            lane = code.op(ir.CountTrailingZerosOp, bits)
            coordinates[index.axis] = code.add(coordinates[index.axis], lane)
            detail = code.lane(detail, lane) if width_of(detail) else detail
        flat: Int = 0
        for coordinate, stride in zip(coordinates, packed_strides(shape, 1), strict=True):
            flat = code.add(flat, code.mul(coordinate, stride))
        for position, word in enumerate(
            [site, *(code.resize(p, "i64") for p in kernel.program), flat, detail]
        ):
            operands = [code.integer(word), code.pointer(8 * position, kernel.fault)]
            code.create("llvm.store", operands, attributes={EXIT_MARK: position == 0 or None})

    # Most checks are of indices, whose bounds follow from a few scalars.
    is_proved = Prover(kernel, op.condition).proves(op.condition)
    code.choose(is_proved, tuple, lambda: in_versions(kernel, list(op.operands), build))


def lower_print(kernel: KernelState, op: ir.PrintOp) -> None:
    code, nest = kernel.code, Nest(kernel)
    shape = ir.shape_of(op.values[0]) if op.values else ()
    in_hex, signs = op.hex, op.is_signed

    def field(tile: ir.Value, signed: bool, index: Index) -> tuple[str, ir.Value]:
        value, element = nest.dense(tile, index), ir.element_of(tile)
        if ir.is_pointer(element):
            return "0x%llx", value
        if ir.is_float(element):
            wide = value if element == "f64" else kernel.elementwise.convert(value, element, "f64")
            return "%a" if in_hex else "%f", wide
        if in_hex:
            return f"0x%0{2 * ir.size_of(element)}llx", code.resize(value, "i64", signed=False)
        return "%lld" if signed else "%llu", code.resize(value, "i64", signed)

    def line(index: Index) -> None:
        fields = [field(tile, bool(signed), index) for tile, signed in zip(op.values, signs, strict=True)]
        position = f"idx ({', '.join(['%lld'] * len(shape))}) " if fields else ""
        pattern = f"pid (%d, %d, %d) {position}%s{', '.join(spec for spec, _ in fields)}\n"
        prefix = code.text(op.prefix)
        arguments = [
            *kernel.program,
            *map(code.integer, index.coordinates),
            prefix,
            *(value for _, value in fields),
        ]
        with library_calls(kernel):
            code.call_libc("printf", "i32 (ptr, ...)", [code.text(pattern), *arguments])

    nest.rows(shape, (), line)
    with library_calls(kernel):
        code.call_libc("fflush", "i32 (ptr)", [code.op("llvm.mlir.zero", type=POINTER)])


def lower_clock(kernel: KernelState, op: ir.ClockOp) -> None:
    code, moment = kernel.code, kernel.scratch.allocate("i64", (2,))
    code.call_libc(
        "clock_gettime",
        "i32 (i32, ptr)",
        [code.constant(_CLOCK_MONOTONIC, "i32"), kernel.scratch.pointer(moment)],
    )
    seconds, nanoseconds = (code.load(kernel.scratch.pointer(moment, [part]), "i64") for part in (0, 1))
    kernel.scalars[op.result] = code.add(code.mul(seconds, 10**9), nanoseconds)
