"""Makes the regions of reductions and scans straight-line code: both sides of an `if` run, then a select."""

from __future__ import annotations

from tegula import ir
from tegula.errors import CompilationError

_SCALAR_TILE_OPS = {"float_cast", "float_to_int", "mulhi", "libcall", "inline_asm", "hint", "yield"}


def flatten_combiners(module: ir.Module) -> None:
    for op in [op for op in ir.walk(module.operation) if op.name in ("tile.reduce", "tile.scan")]:
        _flatten(ir.body_of(op))


def _flatten(block: ir.Block) -> None:
    # Code that only asked for a type, as in `(a + tl.zeros((1,), tl.int1)).dtype`, is no reason to refuse.
    for op in reversed(ir.operations_of(block)):
        unused = len(op.results) and not any(True for result in op.results for _ in result.uses)
        if unused and not len(op.regions) and "atomic" not in op.name:
            op.erase()
    for op in ir.operations_of(block):
        dialect, _, name = op.name.partition(".")
        if op.name == "scf.if":
            _replace_with_selects(op)
        elif name != "yield" and (dialect == "scf" or (dialect == "tile" and name not in _SCALAR_TILE_OPS)):
            file, line = ir.source_line(op)
            raise CompilationError(
                f"{file}:{line}: a combine function may only compute on scalars, with no run-time loop "
                f"or memory access, but this needs {op.name}"
            )


def _replace_with_selects(branch: ir.Operation) -> None:
    sides = []
    for region in branch.regions:
        for block in region.blocks:
            _flatten(block)
            *body, end = ir.operations_of(block)
            for op in body:
                op.move_before(branch)
            sides.append(list(end.operands))
    builder = ir.Builder(branch)
    for position, result in enumerate(branch.results):
        result.replace_all_uses_with(builder.select(branch.operands[0], *(side[position] for side in sides)))
    branch.erase()
