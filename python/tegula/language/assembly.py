"""Inline PTX."""

from __future__ import annotations

import re
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language.casts import to_tensor
from tegula.language.dtypes import dtype as DType
from tegula.language.shapes import broadcast_all
from tegula.language.tiles import (
    constant_dtype,
    constant_flag,
    constant_int,
    constant_text,
    ir_type,
    tensor,
    value_type,
)
from tegula.language.tracing import builtin, tracer

_MAX_PACK = 64


def _registers(element: DType, pack: int) -> int:
    """Elements under 32 bits share registers of up to 32."""
    return -(-pack // max(1, 32 // element.primitive_bitwidth))


def _checked_operands(asm: str, constraints: str, outputs: int, constants: list[bool]) -> list[str]:
    """The constraint of each. LLVM aborts on assembly whose operands do not add up."""
    inputs = len(constants)
    given = re.sub(r"(,~\{\w+\})*$", "", constraints, count=1).split(",")
    if not all(re.fullmatch(r"(=&?)?[bchrlfdniq]|\d{1,3}", each) for each in given):
        raise CompilationError(
            f"cannot read the constraints {constraints!r}: expected a list such as '=r,r,f'"
        )
    if [each.startswith("=") for each in given] != [True] * outputs + [False] * inputs:
        raise CompilationError(
            f"the constraints must name {outputs} outputs and then {inputs} inputs, but are {constraints!r}"
        )
    immediates = [each[-1] in "in" for each in given]
    if any(wanted > known for wanted, known in zip(immediates, [False] * outputs + constants, strict=True)):
        raise CompilationError(f"an `i` or `n` in the constraints {constraints!r} needs a constant argument")
    ties = [int(each) for each in given if each.isdigit()]
    if len(set(ties)) < len(ties):
        raise CompilationError(f"the constraints {constraints!r} tie two inputs to one output")
    if any(output >= outputs for output in ties):
        raise CompilationError(
            f"the constraints {constraints!r} tie an input to an output that does not exist"
        )
    if re.search(r"\$(?!\d|\{\d+(:r)?\}|\{:uid\})", asm.replace("$$", "")):
        raise CompilationError(
            "the assembly has a `$` that is no operand such as $0: write `$$` for the sign"
        )
    for number in re.findall(r"\$\{?(\d+)", asm.replace("$$", "")):
        if int(number) >= len(given):
            raise CompilationError(f"the assembly uses ${number}, but has only {len(given)} operands")
    return given


@builtin
def inline_asm_elementwise(
    asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int
) -> Any:
    """Applies PTX to `pack` elements of each argument at a time. A tuple of types gives a tuple of tiles.

    Assembly that only computes on registers also runs on the CPU and the interpreter.
    """
    elements = [constant_dtype(each) for each in (dtype if isinstance(dtype, tuple) else (dtype,))]
    inputs = [to_tensor(arg) for arg in (args if isinstance(args, tuple) else (args,))]
    count = constant_int(pack, "pack")
    if not elements or not 1 <= count <= _MAX_PACK:
        raise CompilationError(f"inline assembly needs a result, and a pack from 1 to {_MAX_PACK}")
    text, constraints = constant_text(asm, "asm"), "".join(constant_text(constraints, "constraints").split())
    if count > 1 and any(each.is_bool() for each in (*elements, *(x.dtype for x in inputs))):
        raise CompilationError("inline assembly cannot pack bools: cast them to tl.int8")
    constants = [x.known is not None for x in inputs for _ in range(_registers(x.dtype, count))]
    operands = _checked_operands(text, constraints, sum(_registers(x, count) for x in elements), constants)
    attributes = {
        "text": text,
        "constraints": constraints,
        "is_pure": constant_flag(is_pure, "is_pure"),
        "pack": count,
    }
    if tracer().target.is_gpu:
        results = _emit(broadcast_all(*inputs) if inputs else [], elements, attributes)
    else:
        from tegula.language.ptx.operands import apply_assembly

        results = apply_assembly(text, operands, inputs, elements, count)
    return tuple(results) if isinstance(dtype, tuple) else results[0]


def _emit(inputs: list[tensor], elements: list[DType], attributes: dict[str, Any]) -> list[tensor]:
    shape = inputs[0].shape if inputs else ()
    types = [ir_type(element, shape) for element in elements]
    op = tracer().builder.create(dialects.InlineAsmOp, [value.handle for value in inputs], types, attributes)
    return [tensor(result, value_type(e, shape)) for result, e in zip(op.results, elements, strict=True)]
