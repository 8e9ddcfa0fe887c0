"""`@tegula.jit`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, overload

from tegula import settings
from tegula.backends.interface import Buffer, Options
from tegula.compiler import ASTSource, CompiledKernel, compile
from tegula.errors import ArgumentError
from tegula.frontend.dependencies import Dependencies
from tegula.language.source import SourceFunction
from tegula.runtime.binding import Binding, parameter_rules, specialization_key
from tegula.runtime.grids import resolve_grid
from tegula.runtime.interception import interceptor
from tegula.runtime.placement import place

_OPTION_NAMES = frozenset(option.name for option in dataclasses.fields(Options))


class JITFunction(SourceFunction):
    """A kernel. `kernel[grid](*args)` compiles it for those arguments if need be, and launches it."""

    def __init__(
        self,
        fn: Callable[..., Any],
        do_not_specialize: Iterable[int | str] | None = None,
        do_not_specialize_on_alignment: Iterable[int | str] | None = None,
        debug: bool | None = None,
    ) -> None:
        super().__init__(fn)
        self.debug = debug
        self._rules = parameter_rules(
            self, list(do_not_specialize or ()), list(do_not_specialize_on_alignment or ())
        )
        self._compiled: dict[Any, tuple[CompiledKernel, Dependencies]] = {}

    def __repr__(self) -> str:
        return f"JITFunction({self.fn.__module__}:{self.fn.__qualname__})"

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        if (handler := interceptor.get()) is not None:
            return functools.partial(handler, self, grid)
        return functools.partial(self.run, grid=grid, warmup=False)

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> CompiledKernel:
        """Compiles for these arguments, and launches nothing."""
        return self.run(*args, grid=grid, warmup=True, **kwargs)

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> CompiledKernel:
        options = {name: kwargs[name] for name in sorted(_OPTION_NAMES & kwargs.keys())}
        options["debug"] = bool(options.get("debug") or self.debug or settings.debug)
        arguments = self._name_arguments(args, kwargs)
        binding = Binding(self.__name__)
        for rule in self._rules:
            binding.add(rule, arguments[rule.name])
        binding.mark_overlaps()
        placement = place(self.__name__, binding.buffers())
        kernel = self._kernel_for(binding, placement.target, options)
        if warmup:
            return kernel

        sizes = resolve_grid(grid, self.__name__, {**kwargs, **arguments})
        for parameter, value in zip(kernel.metadata.parameters, binding.values, strict=True):
            if parameter.written and isinstance(value, Buffer) and value.readonly:
                raise ArgumentError(
                    f"argument `{parameter.name}` of {self.__name__} is read-only, but the kernel writes it"
                )
        if 0 not in sizes:
            kernel._launcher(sizes, binding.values, placement.stream)
        return kernel

    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        own = {
            name: value
            for name, value in kwargs.items()
            if name in self.arg_names or name not in _OPTION_NAMES
        }
        try:
            self.signature.bind_partial(
                *args, **own
            )  # An unknown name explains a missing one, so it comes first.
            bound = self.signature.bind(*args, **own)
        except TypeError as error:
            raise ArgumentError(
                f"cannot launch {self.__name__}({', '.join(self.arg_names)}): {error}"
            ) from None
        if len(self._rules) != len(self.arg_names):
            raise ArgumentError(f"cannot launch {self.__name__}: a kernel cannot take *args or **kwargs")
        bound.apply_defaults()
        return bound.arguments

    def _kernel_for(self, binding: Binding, target: str, options: dict[str, Any]) -> CompiledKernel:
        key = target, settings.cpu_features, specialization_key((*binding.signature.values(), options))
        try:
            found = self._compiled.get(key)
        except TypeError as error:
            raise ArgumentError(
                f"a constexpr argument of {self.__name__} cannot be compiled in: {error}"
            ) from None
        if found is None or found[1].changed():
            dependencies = Dependencies(self, binding.signature)
            found = self._compiled[key] = (
                compile(ASTSource(self, binding.signature), target, options),
                dependencies,
            )
        return found[0]


@overload
def jit(fn: Callable[..., Any], /) -> JITFunction: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Makes a function a kernel, or a helper that kernels can call. The options are `JITFunction`'s."""
    return functools.partial(JITFunction, **options) if fn is None else JITFunction(fn, **options)
