"""A launch that is worked out, but not yet compiled or run."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from tegula import compiler
from tegula.arguments.binding import Binding
from tegula.arguments.grids import resolve_grid
from tegula.arguments.placement import Placement
from tegula.backends.interface import Buffer, Grid, Options, Parameter
from tegula.errors import CompilationError
from tegula.runtime.background import CompileJob

if TYPE_CHECKING:
    from tegula.compiler import ASTSource, CompiledKernel
    from tegula.compiler.driver import Request
    from tegula.runtime.jit import JITFunction


class LaunchPlan:
    def __init__(
        self,
        function: JITFunction,
        arguments: dict[str, Any],
        keywords: dict[str, Any],
        binding: Binding,
        placement: Placement,
        options: Options,
    ) -> None:
        self.function = function
        self.arguments = arguments
        """Every parameter's value, by name."""
        self.options = options
        self.target, self.stream, self.device = placement
        self._keywords = keywords
        self.binding = binding
        self.placement = placement

    @property
    def buffers(self) -> dict[str, Buffer]:
        """The arrays. An item of a tuple is named like `inputs[1]`."""
        return dict(self.binding.buffers())

    @functools.cached_property
    def source(self) -> ASTSource:
        return compiler.ASTSource(self.function, self.binding.signature)

    @property
    def key(self) -> str:
        """Of the disk cache."""
        return self._request().key

    def is_cached(self) -> bool:
        """Whether the disk cache holds the kernel."""
        return self.missing_entry() is None

    def missing_entry(self) -> str | None:
        """The key under which a compile would fill the disk cache."""
        request = self._request()
        return None if request.cached() else request.usual_key

    def _request(self) -> Request:
        from tegula.compiler.driver import Request

        return Request(self.source, self.target, self.options)

    def job(self) -> CompileJob:
        return CompileJob(self.source, self.target, self.options)

    def compile(self) -> CompiledKernel:
        kernel = self.function._kernels.find_or_compile(self.binding.signature, self.placement, self.options)
        if kernel is None:
            raise CompilationError(f"a `before_compile` hook refused to compile {self.function.__name__}")
        return kernel

    def written(self) -> dict[str, Buffer] | None:
        """The arrays that the kernel may write, or None if it may also write other memory."""
        metadata = self.compile().metadata
        names = {parameter.name for parameter in metadata.parameters if parameter.written}
        return (
            {name: each for name, each in self.buffers.items() if name in names}
            if metadata.effects_known
            else None
        )

    def effects(self) -> tuple[list[Parameter], bool]:
        """What is read and written, and whether some address is foreign. It runs no back end."""
        request = self._request()
        variant = self.function._kernels.find(self.binding.signature, self.target, self.options)
        kernel = variant.kernel if variant else request.cached()
        if kernel is not None and kernel.metadata.effects_known:
            return kernel.metadata.parameters, False
        from tegula.compiler.pipeline import find_effects

        return find_effects(request)

    def launch(self, grid: Any) -> CompiledKernel:
        return self._launch(self.compile(), grid)

    def sizes(self, grid: Any) -> Grid:
        """What a grid, which may be a function, comes to for these arguments."""
        return resolve_grid(grid, self.function.__name__, self._keywords | self.arguments)

    def for_grid(self, grid: Any) -> tuple[LaunchPlan, Grid]:
        """What a tuner launches. A derived kernel's plan depends on the grid."""
        return self, self.sizes(grid)

    def _launch(self, kernel: CompiledKernel, grid: Any) -> CompiledKernel:
        kernel.launch_bound(self.sizes(grid), self.binding, self.placement, self.arguments)
        return kernel
