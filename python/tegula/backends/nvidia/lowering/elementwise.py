"""The operations that work on each element alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tegula import ir
from tegula.analysis.address.axes import NONNEGATIVE
from tegula.backends.gpu.layouts.algebra import log2
from tegula.backends.nvidia.lowering.casts import convert_float, float_to_int, int_to_float, widened
from tegula.backends.nvidia.lowering.comparisons import compare, repeats_of
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile, type_of
from tegula.backends.nvidia.lowering.minifloats import E2M1, from_minifloat
from tegula.backends.nvidia.lowering.pairs import each_pair, pairs_of
from tegula.backends.nvidia.lowering.scalars import Scalars, width_of

Function = Callable[..., Reg]
_Maker = Callable[..., Function]
"""Takes the `GpuKernel` and an operation, and gives what that does to one element of each operand."""

_FOLDED_OFFSET = 1 << 16


def _constant(kernel: GpuKernel, op: ir.ConstantOp | ir.PoisonOp) -> Function:
    number, element = op.value if isinstance(op, ir.ConstantOp) else 0, ir.element_of(op.result)
    if ir.is_fp8(element):
        number = int(np.array(number).astype(ir.numpy_dtype(element)).view(np.uint8))
    value = kernel.code.constant(number, type_of(op.result))
    return lambda: value


def _method(method: Function, *leading: str) -> _Maker:
    return lambda kernel, op: functools.partial(method, kernel.code, *leading)


def _intrinsic(name: str) -> _Maker:
    return _method(Scalars.intrinsic, name)


def _float_op(name: str) -> _Maker:
    return lambda kernel, op: functools.partial(
        kernel.code.pure, name, type_of(op.result), attributes=kernel.contraction
    )


def _shift(name: str) -> _Maker:
    # An oversized shift would be poison to LLVM.
    return lambda kernel, op: (
        lambda a, b: kernel.code.bitwise(name, a, kernel.code.bitwise("and", b, width_of(a.type) - 1))
    )


def _divide(kernel: GpuKernel, op: ir.Division) -> Function:
    code, kind, sign = (
        kernel.code,
        "div" if isinstance(op, ir.Quotient) else "rem",
        "s" if op.is_signed else "u",
    )

    def apply(a: Reg, b: Reg) -> Reg:
        if a.ones >= 0 and (b.number or 0) > 0 and b.number.bit_count() == 1:
            return (
                code.bitwise("lshr", a, log2(b.number))
                if kind == "div"
                else code.bitwise("and", a, b.number - 1)
            )
        if NONNEGATIVE in op.attributes and (b.number or 0) > 0:
            return code.pure(f"llvm.u{kind}", a.type, a, b)
        if b.number not in (None, 0, -1) and a.type != "i1":
            return code.pure(f"llvm.{sign}{kind}", a.type, a, b)
        # PTX gives some value for a zero divisor, where LLVM's own division is undefined behaviour.
        wide = max(32, width_of(a.type))
        operands = (code.resize(x, f"i{wide}", signed=sign == "s") for x in (a, b))
        return code.resize(code.instruction(f"{kind}.{sign}{wide}", f"i{wide}", *operands), a.type)

    return apply


def _mulhi(kernel: GpuKernel, op: ir.MulHiOp) -> Function:
    code, type = kernel.code, type_of(op.result)
    if (width := width_of(type)) >= 32:
        return functools.partial(code.instruction, f"mul.hi.u{width}", type)
    return lambda a, b: code.resize(
        code.bitwise("lshr", code.mul(code.resize(a, "i32"), code.resize(b, "i32")), width), type
    )


def _math(name: str, fast: Callable[..., Reg] | None = None) -> _Maker:
    """By `fast` in fp32, or else by libdevice. Narrower floats are computed in fp32."""

    def make(kernel: GpuKernel, op: ir.Operation) -> Function:
        code, type = kernel.code, type_of(op.result)
        if type == "f64":
            if name == "div":
                return functools.partial(code.pure, "llvm.fdiv", type)
            return functools.partial(kernel.call, f"__nv_{name}", type)
        single = (
            functools.partial(fast, code) if fast else functools.partial(kernel.call, f"__nv_{name}f", "f32")
        )
        if type == "f32":
            return single
        return lambda *xs: code.pure("llvm.fptrunc", type, single(*(widened(code, x) for x in xs)))

    return make


def _by_libdevice(kernel: GpuKernel, op: ir.MathFunction) -> Function:
    return _math(op.function)(kernel, op)


def _approximate(name: str) -> Callable[..., Reg]:
    return lambda code, *operands: code.intrinsic(name, *operands)


def _exp(code: Scalars, x: Reg) -> Reg:
    return code.intrinsic(
        "nvvm.ex2.approx.f32", code.pure("llvm.fmul", "f32", x, code.constant(math.log2(math.e), "f32"))
    )


def _exp2(kernel: GpuKernel, op: ir.Operation) -> Function:
    flushing = "" if kernel.metadata.options.keeps_denormals else ".ftz"
    return _math("exp2", _approximate(f"nvvm.ex2.approx{flushing}.f32"))(kernel, op)


def _resize(kernel: GpuKernel, op: ir.Resize) -> Function:
    return functools.partial(kernel.code.resize, type=type_of(op.result), signed=op.is_signed)


def _float_cast(kernel: GpuKernel, op: ir.FloatConversion) -> Function:
    source, target = ir.element_of(op.source), ir.element_of(op.result)
    toward_zero = op.rounding == "toward_zero"
    return lambda x: convert_float(kernel, x, source, target, toward_zero)


def _float_to_int(kernel: GpuKernel, op: ir.FloatToIntOp) -> Function:
    source, type, signed = ir.element_of(op.source), type_of(op.result), op.is_signed
    wide = "f64" if source == "f64" else "f32"
    return lambda x: float_to_int(kernel.code, convert_float(kernel, x, source, wide), type, signed)


def _int_to_float(kernel: GpuKernel, op: ir.IntToFloat) -> Function:
    return functools.partial(int_to_float, kernel.code, type=type_of(op.result), signed=op.is_signed)


def _add_pointer(kernel: GpuKernel, op: ir.AddPtrOp) -> Function:
    code, size = kernel.code, ir.size_of(ir.pointee_of(ir.element_of(op.result)))
    starts = {x.base for x in kernel.tiles[op.pointer].values()}
    steps = {x.base for x in kernel.tiles[op.offset].values()}
    firsts = {x.operands[0] if x and x.name == "llvm.add" else None for x in starts}
    # With `start + rows + columns`, the few columns go first. Each address is then one multiply-add.
    swaps = None not in firsts and len(firsts) * len(steps) < len(starts)

    def sealed(x: Reg) -> Reg:
        """LLVM would otherwise take a sum apart, and add its terms again for each element."""
        is_sum = x.base is not None and x.base.name == "llvm.add"
        return code.add(code.instruction("mov.b64", "i64", x.base), x.addend) if is_sum and x.base else x

    def apply(pointer: Reg, offset: Reg) -> Reg:
        # A small constant is added after widening, so that it becomes part of the instruction. That differs
        # only for an offset within that constant of -2**31.
        folded = offset.addend if offset.base is not None and 0 < offset.addend <= _FOLDED_OFFSET else 0
        wide = code.add(code.resize(code.add(offset, -folded), "i64", signed=True), folded)
        step = code.mul(wide, size)
        if swaps and pointer.base and step.base:
            first, rest = pointer.base.operands
            return code.add(code.add(sealed(code.add(first, step)), rest), pointer.addend)
        return code.add(sealed(pointer) if len(starts) < len(steps) else pointer, step)

    return apply


def _absolute(kernel: GpuKernel, op: ir.AbsIOp) -> Function:
    code = kernel.code
    return lambda x: code.intrinsic("smax", x, code.sub(code.constant(0, x.type), x))


def _library_call(kernel: GpuKernel, op: ir.LibCallOp) -> Function:
    # libdevice's own is approximate unless nvcc links it, and the manual promises that it is exact.
    symbol = "__nv_fsqrt_rn" if op.symbol == "__nv_sqrtf" else op.symbol
    return functools.partial(kernel.call, symbol, type_of(op.result))


FUNCTIONS: dict[type[ir.Operation], _Maker] = {
    ir.ConstantOp: _constant,
    ir.PoisonOp: _constant,
    ir.AddIOp: _method(Scalars.add),
    ir.SubIOp: _method(Scalars.sub),
    ir.MulIOp: _method(Scalars.mul),
    ir.SelectOp: _method(Scalars.select),
    ir.AndIOp: _method(Scalars.bitwise, "and"),
    ir.OrIOp: _method(Scalars.bitwise, "or"),
    ir.XOrIOp: _method(Scalars.bitwise, "xor"),
    ir.ShLIOp: _shift("shl"),
    ir.ShRSIOp: _shift("ashr"),
    ir.ShRUIOp: _shift("lshr"),
    ir.MaxSIOp: _intrinsic("smax"),
    ir.MaxUIOp: _intrinsic("umax"),
    ir.MinSIOp: _intrinsic("smin"),
    ir.MinUIOp: _intrinsic("umin"),
    ir.AbsIOp: _absolute,
    ir.MulHiOp: _mulhi,
    ir.AddFOp: _float_op("llvm.fadd"),
    ir.SubFOp: _float_op("llvm.fsub"),
    ir.MulFOp: _float_op("llvm.fmul"),
    ir.NegFOp: _float_op("llvm.fneg"),
    ir.DivFOp: _math("div", _approximate("nvvm.div.full")),
    ir.RemFOp: _math("fmod"),
    ir.MaxNumFOp: _intrinsic("maxnum"),
    ir.MinNumFOp: _intrinsic("minnum"),
    ir.MaximumFOp: _intrinsic("maximum"),
    ir.MinimumFOp: _intrinsic("minimum"),
    ir.AbsFOp: _intrinsic("fabs"),
    ir.FmaOp: _intrinsic("fma"),
    ir.ExpOp: _math("exp", _exp),
    ir.Exp2Op: _exp2,
    ir.SqrtOp: _math("sqrt", _approximate("nvvm.sqrt.approx.f")),
    ir.RsqrtOp: _math("rsqrt", _approximate("nvvm.rsqrt.approx.f")),
    ir.FloorOp: _math("floor", _approximate("floor")),
    ir.CeilOp: _math("ceil", _approximate("ceil")),
    ir.BitcastOp: lambda kernel, op: functools.partial(kernel.code.bitcast, type=type_of(op.result)),
    ir.FloatToIntOp: _float_to_int,
    ir.FromE2M1Op: lambda kernel, op: lambda x: from_minifloat(kernel.code, x, E2M1, type_of(op.result)),
    ir.LibCallOp: _library_call,
    ir.AddPtrOp: _add_pointer,
    **dict.fromkeys([ir.LogOp, ir.Log2Op, ir.SinOp, ir.CosOp, ir.ErfOp], _by_libdevice),
    **dict.fromkeys([ir.DivSIOp, ir.DivUIOp, ir.RemSIOp, ir.RemUIOp], _divide),
    **dict.fromkeys([ir.CmpIOp, ir.CmpFOp], compare),
    **dict.fromkeys([ir.ExtSIOp, ir.ExtUIOp, ir.TruncIOp], _resize),
    **dict.fromkeys([ir.ExtFOp, ir.TruncFOp, ir.FloatCastOp], _float_cast),
    **dict.fromkeys([ir.SIToFPOp, ir.UIToFPOp], _int_to_float),
    **dict.fromkeys([ir.PtrCastOp, ir.PtrToIntOp, ir.IntToPtrOp], lambda kernel, op: lambda x: x),
}


def _each_register(kernel: GpuKernel, op: ir.Elementwise) -> Tile:
    function, registers = FUNCTIONS[type(op)](kernel, op), kernel.layout_of(op.result).registers
    operands = kernel.tiles_of(op.operands)
    if not operands:
        return dict.fromkeys(registers, function())
    if bit := pairs_of(kernel, op, kernel.layout_of(op.result)):
        return each_pair(kernel, op, bit, function)
    repeats = repeats_of(kernel, op)
    # A select's condition may be a scalar. Broadcasts repeat whole rows of operands, which are done once.
    rows = list(
        zip(
            *(
                [tile[r & ~repeats] for r in registers] if len(tile) > 1 else [tile[0]] * len(registers)
                for tile in operands
            ),
            strict=True,
        )
    )
    results = {row: function(*row) for row in dict.fromkeys(rows)}
    return {register: results[row] for register, row in zip(registers, rows, strict=True)}


def _call_external(kernel: GpuKernel, op: ir.InlineAsmOp, symbol: str, inputs: Sequence[Reg]) -> Reg:
    """A library declares pointers where we have addresses."""
    code, pointer = kernel.code, "!llvm.ptr<1>"
    operands = [
        code.pure("llvm.inttoptr", pointer, x) if ir.is_pointer(ir.element_of(value)) else x
        for x, value in zip(inputs, op.inputs, strict=True)
    ]
    if not ir.is_pointer(ir.element_of(op.result)):
        return kernel.call(symbol, type_of(op.result), *operands, is_pure=op.is_pure)
    return code.pure("llvm.ptrtoint", "i64", kernel.call(symbol, pointer, *operands, is_pure=op.is_pure))


def assemble(kernel: GpuKernel, op: ir.InlineAsmOp, inputs: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
    """Applies a `tile.inline_asm` once, to `pack` elements of each input. Narrow elements share registers."""
    code, count = kernel.code, op.pack
    if callee := ir.attribute_of(op, "tile.callee"):
        return [[_call_external(kernel, op, callee, [parts[0] for parts in inputs])]]

    def per_word(type: str) -> int:
        return min(count, 32 // width_of(type)) if 1 < width_of(type) < 32 else 1

    def word_type(type: str) -> str:
        bits = width_of(type) << (per_word(type) - 1).bit_length()
        return type if per_word(type) == 1 and bits != 8 else f"i{max(16, bits)}"

    words = []
    for parts in inputs:
        type, step = word_type(parts[0].type), per_word(parts[0].type)
        for start in range(0, count, step):
            group = list(parts[start : start + step])
            group += [code.constant(0, parts[0].type)] * (
                width_of(type) // width_of(parts[0].type) - len(group)
            )
            words.append(code.bitcast(code.pack(group), type))
    types = [type_of(result) for result in op.results]
    outputs = [word_type(type) for type in types for _ in range(0, count, per_word(type))]
    text, constraints = op.text, op.constraints
    made = iter(code.assembly(text, outputs, *words, constraints=constraints))
    return [
        [x for _ in range(0, count, per_word(type)) for x in code.unpack(next(made), type)[: per_word(type)]][
            :count
        ]
        for type in types
    ]


def _inline_assembly(kernel: GpuKernel, op: ir.InlineAsmOp) -> list[Tile]:
    inputs = kernel.tiles_of(op.inputs)
    registers, count = kernel.layout_of(op.results[0]).registers, op.pack
    results: list[Tile] = [{} for _ in op.results]
    for start in range(0, len(registers), count):
        group = registers[start : start + count]
        padded = group + group[-1:] * (count - len(group))
        for tile, parts in zip(
            results, assemble(kernel, op, [[x[r] for r in padded] for x in inputs]), strict=True
        ):
            tile.update(zip(group, parts, strict=False))
    return results


RULES: Rules = {**dict.fromkeys(FUNCTIONS, _each_register), ir.InlineAsmOp: _inline_assembly}
