"""Kernels that Inductor's C++ launches, as under AOTInductor. It keeps only the cubin and a few numbers.

That code passes the kernel's parameters, then the address of `global_scratch_size` bytes for each program,
to blocks of `num_warps` warps. It checks no precondition, encodes no tensor map and reads no fault record.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tegula import compiler
from tegula.backends.interface import Options
from tegula.compiler.identity import digest_of
from tegula.errors import CompilationError
from tegula.frontend.dependencies import Dependencies
from tegula.frontend.signature import Group
from tegula.targets import WARP_SIZE, Target

if TYPE_CHECKING:
    from tegula import ir


class _BuildsItsOwnMaps(compiler.ASTSource):
    def hash(self, dependencies: Dependencies | None = None) -> str:
        return digest_of(super().hash(dependencies), type(self).__name__)

    def build(self, target: Target, options: Options) -> ir.Module:
        from tegula import ir
        from tegula.backends.gpu.marks import NO_PASSED_MAPS

        ir.mark(ir.module_op(module := super().build(target, options)), NO_PASSED_MAPS)
        return module


def inductors_tuner(source: compiler.ASTSource) -> Any:
    """Its decorator takes the kernel's name in the module. For another's kernel, this is something else."""
    return source.fn.fn.__globals__.get(source.fn.__name__)


def is_launched_from_cpp(source: compiler.ASTSource) -> bool:
    return bool(getattr(inductors_tuner(source), "inductor_meta", {}).get("store_cubin"))


def compile_for_cpp(
    source: compiler.ASTSource, target: Any, options: Mapping[str, Any]
) -> compiler.CompiledKernel:
    def refuse(reason: str) -> CompilationError:
        return CompilationError(f"Inductor's C++ cannot launch {source.name}: {reason}")

    if Options.resolve(options).debug:
        raise refuse("it is a debug build, whose checks the host must read. Unset TEGULA_DEBUG")
    for name, argument in source.arguments.items():
        if isinstance(argument, Group):
            raise refuse(
                f"`{name}` is a tuple or a descriptor. Pass a pointer, and make the descriptor inside"
            )
    # Inductor widens the indices of its own kernels where it must. A user's may meet arrays of any size.
    source = source.generalized() if inductors_tuner(source).custom_kernel else copy.copy(source)
    source.__class__ = _BuildsItsOwnMaps
    kernel = compiler.compile(source, target, {**options, "without_preconditions": True})
    launch = kernel.metadata.gpu
    if launch.cluster != (1, 1, 1):
        raise refuse("it runs in clusters of blocks")
    # Inductor prefers this to the option, which leaves out any warps that the compiler adds.
    vars(kernel)["num_warps"] = launch.threads // WARP_SIZE
    return kernel
