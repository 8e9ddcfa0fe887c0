"""Whole modules: reading, printing, upstream passes and translation."""

from __future__ import annotations

from typing import Any

from tegula.errors import CompilationError
from tegula.ir.loader import Module, Operation, dialects, mlir, passmanager
from tegula.ir.reading import operations_of


def parse_module(text: str) -> Module:
    try:
        return mlir.Module.parse(text)
    except mlir.MLIRError as error:
        raise CompilationError(str(error)) from None


def print_module(module: Module, locations: bool = True) -> str:
    return module.operation.get_asm(enable_debug_info=locations)


def kernel_of(module: Module) -> Operation:
    """The module's kernel: its first function with a body."""
    for op in operations_of(module.body):
        if op.name.endswith(".func") and len(op.regions[0].blocks):
            return op
    raise CompilationError("the module holds no function")


def run_pipeline(module: Module, pipeline: str) -> None:
    """Runs upstream passes. MLIR aborts on bad IR, so the module is verified first."""
    module.operation.verify()
    manager = passmanager.PassManager.parse(f"builtin.module({pipeline})")
    manager.enable_verifier(False)
    manager.run(module.operation)


def to_llvm_ir(module: Module) -> str:
    problems: list[str] = []

    def collect(diagnostic: Any) -> bool:
        problems.append(diagnostic.message)
        return True

    module.operation.verify()
    with module.context.attach_diagnostic_handler(collect):
        text: str = dialects.translate_to_llvm(module.operation)
    if not text:
        raise RuntimeError("translation to LLVM IR failed: " + "; ".join(problems))
    return text
