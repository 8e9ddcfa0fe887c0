"""Whole modules: reading, printing, upstream passes and translation."""

from __future__ import annotations

from typing import Any

from tegula.dialects import FuncOp, ModuleOp
from tegula.errors import CompilationError
from tegula.ir.loader import Module, dialects, mlir, passmanager
from tegula.ir.reading import operations_of


def parse_module(text: str) -> Module:
    try:
        return mlir.Module.parse(text)
    except mlir.MLIRError as error:
        raise CompilationError(str(error)) from None


def module_op(module: Module) -> ModuleOp:
    return ModuleOp(module.operation)  # type: ignore[attr-defined]


def print_module(module: Module, locations: bool = True) -> str:
    return dialects.print_operation(module_op(module).raw, locations)


def verify(module: Module) -> None:
    module_op(module).raw.verify()


def kernel_of(module: Module) -> FuncOp:
    """The module's kernel: its first function with a body."""
    for op in operations_of(module.body):
        if isinstance(op, FuncOp) and op.blocks:
            return op
    raise CompilationError("the module holds no function")


def run_pipeline(module: Module, pipeline: str) -> None:
    """Runs upstream passes. MLIR aborts on bad IR, so the module is verified first."""
    verify(module)
    managers = module_op(module).raw.context.pass_managers
    if (manager := managers.get(pipeline)) is None:
        manager = managers[pipeline] = passmanager.PassManager.parse(f"builtin.module({pipeline})")
        manager.enable_verifier(False)
    manager.run(module_op(module).raw)


def to_llvm_ir(module: Module, is_verified: bool = False) -> str:
    problems: list[str] = []

    def collect(diagnostic: Any) -> bool:
        problems.append(diagnostic.message)
        return True

    if not is_verified:
        verify(module)
    with module_op(module).raw.context.attach_diagnostic_handler(collect):
        text: str = dialects.translate_to_llvm(module_op(module).raw)
    if not text:
        raise RuntimeError("translation to LLVM IR failed: " + "; ".join(problems))
    return text
