"""Inline PTX."""

from __future__ import annotations

import re
from typing import Any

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


def _check_operands(asm: str, constraints: str, outputs: int, inputs: int) -> None:
    """LLVM aborts on assembly whose operands do not add up."""
    given = [each.strip() for each in constraints.split(",") if not each.strip().startswith("~{")]
    if not all(re.fullmatch(r"=?&?[bchrlfdnq]|\d+", each) for each in given):
        raise CompilationError(
            f"cannot read the constraints {constraints!r}: expected a list such as '=r,r,f'"
        )
    if [each.startswith("=") for each in given] != [True] * outputs + [False] * inputs:
        raise CompilationError(
            f"the constraints must name {outputs} outputs and then {inputs} inputs, but are {constraints!r}"
        )
    if any(each.isdigit() and int(each) >= outputs for each in given):
        raise CompilationError(
            f"the constraints {constraints!r} tie an input to an output that does not exist"
        )
    for number in re.findall(r"\$\{?(\d+)", asm.replace("$$", "")):
        if int(number) >= len(given):
            raise CompilationError(f"the assembly uses ${number}, but has only {len(given)} operands")


@builtin
def inline_asm_elementwise(
    asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int
) -> Any:
    """Applies PTX to `pack` elements of each argument at a time. A tuple of types gives a tuple of tiles."""
    if not tracer().target.startswith("cuda"):
        raise CompilationError(
            f"inline_asm_elementwise is PTX, which cannot run on the target {tracer().target}: "
            "guard it with `if tl.target_info.is_cuda():`"
        )
    elements = [constant_dtype(each) for each in (dtype if isinstance(dtype, tuple) else (dtype,))]
    inputs = [to_tensor(arg) for arg in (args if isinstance(args, tuple) else (args,))]
    inputs = broadcast_all(*inputs) if inputs else []
    count = constant_int(pack, "pack")
    if not elements or not 1 <= count <= _MAX_PACK:
        raise CompilationError(f"inline assembly needs a result, and a pack from 1 to {_MAX_PACK}")
    text, constraints = constant_text(asm, "asm"), constant_text(constraints, "constraints")
    sides = elements, [value.dtype for value in inputs]
    _check_operands(text, constraints, *(sum(_registers(each, count) for each in side) for side in sides))
    shape = inputs[0].shape if inputs else ()
    attributes = {
        "text": text,
        "constraints": constraints,
        "is_pure": constant_flag(is_pure, "is_pure"),
        "pack": count,
    }
    types = [ir_type(element, shape) for element in elements]
    op = tracer().builder.create("tile.inline_asm", [value.handle for value in inputs], types, attributes)
    results = [tensor(result, value_type(e, shape)) for result, e in zip(op.results, elements, strict=True)]
    return tuple(results) if isinstance(dtype, tuple) else results[0]
