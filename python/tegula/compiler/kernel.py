"""A compiled kernel, and the one place where launches happen in Python."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tegula import hooks, settings
from tegula.analysis import formulas
from tegula.arguments.adapters import is_mock
from tegula.arguments.binding import Binding, Value
from tegula.arguments.conforming import (
    bind_to,
    check_views,
    name_arguments,
    positional_names,
    too_large,
    wrongly_shared,
)
from tegula.arguments.dispatch import Dispatcher, present_state
from tegula.arguments.grids import resolve_grid
from tegula.arguments.placement import Placement, stream_handle
from tegula.arguments.writes import announce_writes
from tegula.backends import backend_for
from tegula.backends.interface import OPTION_NAMES, Backend, Buffer, Grid, Launcher, Metadata, Options
from tegula.compiler import ir_files
from tegula.compiler.introspection import Introspection
from tegula.compiler.sources import ASTSource
from tegula.errors import ArgumentError, LaunchError, TegulaError
from tegula.frontend.signature import BOUNDS, Constant, Signature, runtime_arguments
from tegula.interrupts import uninterrupted

UNBOUNDED = (-(2**62), 2**62)
_MAY_WRITE = "may write it through a pointer made from an integer, or in assembly. If not, mark it `tl.const`"


class LowOccupancyWarning(UserWarning):
    """A GPU launch leaves multiprocessors idle."""


class LazyDict:
    """What launch hooks are given. `get()` runs the kernel's `launch_metadata` function, if it has one."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self.extras: list[tuple[Callable[..., Mapping[str, Any]], Sequence[Any]]] = []

    def add(self, func: Callable[..., Mapping[str, Any]], args: Sequence[Any]) -> None:
        self.extras.append((func, args))

    def get(self) -> dict[str, Any]:
        while self.extras:
            func, args = self.extras.pop(0)
            self.data = {**self.data, **func(*args)}
        return self.data


class _Process:
    """What belongs to this process alone, and is made again after unpickling."""

    def __init__(self, backend: Backend | None = None) -> None:
        self.backend = backend
        self.launcher: Launcher | None = None
        self.dispatchers: dict[bool, Dispatcher] = {}
        self.generalized: dict[bool, CompiledKernel] = {}

    def __reduce__(self) -> Any:
        return _Process, ()


class Listings(dict[str, str | bytes]):
    def __init__(self, artifacts: Mapping[str, str | bytes], target: str) -> None:
        super().__init__(artifacts)
        self._target = target

    def __missing__(self, name: str) -> str | bytes:
        if name in ir_files.STAGE_ALIASES:
            return self[ir_files.STAGE_ALIASES[name]]
        return backend_for(self._target).derived()[name](self)


class CompiledKernel(Introspection):
    """One specialisation of a kernel, for one target. `asm` holds what each stage made.

    `kernel[grid](*args, stream=None)` launches it, after checking that the arguments have the types,
    alignments and values that it was compiled for. Constants may be left out.
    """

    packed_metadata = None
    general: CompiledKernel | None = None
    """In a bundle, which has no source: the same kernel for storages of any overlap and size."""

    def __init__(
        self,
        key: str,
        metadata: Metadata,
        artifacts: Mapping[str, str | bytes],
        signature: Signature,
        src: Any = None,
        backend: Backend | None = None,
    ) -> None:
        self.hash = key
        self.name = metadata.name
        self.metadata = metadata
        vars(metadata)["hash"] = key
        self.asm = Listings(artifacts, metadata.target)
        self.signature = signature
        self.src = src
        self._unconditional: CompiledKernel | None = None
        self._process = _Process(backend)

    def __repr__(self) -> str:
        return f"CompiledKernel({self.name}, {self.metadata.target}, {self.hash[:12]})"

    @property
    def kernel(self) -> str | bytes:
        """The last stage: the cubin or the object file."""
        return list(self.asm.values())[-1]

    @property
    def unconditional(self) -> CompiledKernel:
        """The same kernel without preconditions, for launches that fail them. It is compiled on demand."""
        if not self.metadata.preconditions:
            return self
        if self._unconditional is None:
            from tegula.compiler.driver import compile_unconditional

            self._unconditional = compile_unconditional(self)
        return self._unconditional

    def code_for(self, grid: Grid, values: Sequence[Value]) -> CompiledKernel:
        """This kernel or its unconditional form, for a launch that passes these values."""
        steps = self.metadata.preconditions
        return self if not steps or 0 in grid or formulas.hold(steps, values, grid) else self.unconditional

    def dump(self, folder: str | os.PathLike[str]) -> None:
        """Writes each stage to a file that `compile` can start from."""
        ir_files.write_stages(Path(folder), self.metadata, self.signature, self.asm)

    @property
    def _backend(self) -> Backend:
        self._process.backend = self._process.backend or backend_for(self.metadata.target)
        return self._process.backend

    @property
    def launcher(self) -> Launcher:
        process = self._process
        if process.launcher is None:
            hooks.before_load(None, None, self.name, self.asm, self.hash)
            try:
                loaded = uninterrupted(self._backend.load)(self.metadata, self.asm)
            except RuntimeError as error:
                if isinstance(error, TegulaError):
                    raise
                raise LaunchError(f"cannot load the code of {self.name}: {error}") from error
            # Another thread may have loaded it meanwhile, and warm launches may already point into its code.
            process.launcher = process.launcher or loaded
            if hooks.after_load:
                hooks.after_load(self.module, self.function, self.name, self.asm, self.hash)
        return process.launcher

    @property
    def is_loaded(self) -> bool:
        return self._process.launcher is not None

    def load(self) -> None:
        """Loads the kernel now. On a GPU this raises `OutOfResources` if it cannot fit."""
        _ = self.function

    _init_handles = load  # As Inductor calls it.

    @property
    def function(self) -> int | None:
        """The CUfunction on the current GPU, or the address of the CPU code."""
        on_gpu = self.metadata.target.is_gpu
        return self._on_device().handle if on_gpu else getattr(self.launcher, "entry", None)

    @property
    def module(self) -> int | None:
        return self._on_device().module_handle if self.metadata.target.is_gpu else None

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        return (self._process.dispatchers.get(True) or self._dispatcher(check_size=True)).bind(grid)

    @property
    def run(self) -> Callable[..., None]:
        """The launcher with Triton's arguments, as Inductor calls it. It trusts the width of indices."""
        dispatch = self._dispatcher(check_size=False).call

        def run(
            x: int,
            y: int,
            z: int,
            stream: Any,
            function: Any,
            packed: Any,
            info: Any,
            enter: Any,
            exit: Any,
            *args: Any,
        ) -> None:
            # Our own chains are called by the launch itself.
            if enter is not None and enter is not hooks.before_launch:
                enter(info)
            dispatch((x, y, z), *args, stream=stream)
            if exit is not None and exit is not hooks.after_launch:
                exit(info)

        return run

    def launch_metadata(self, grid: Sequence[int], stream: int | None, *args: Any) -> LazyDict:
        return self._describe_launch(grid, stream, dict(zip(self.signature, args, strict=False)))

    def _describe_launch(
        self, grid: Sequence[int], stream: int | None, arguments: Mapping[str, Any]
    ) -> LazyDict:
        info = LazyDict({"name": self.name, "function": self.function, "stream": stream, "grid": grid})
        if describe := getattr(getattr(self.src, "fn", None), "launch_metadata", None):
            info.add(describe, (grid, self.metadata, arguments))
        return info

    def _dispatcher(self, check_size: bool) -> Dispatcher:
        dispatchers = self._process.dispatchers

        def launch(grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CompiledKernel:
            teach = dispatchers[check_size] if self._has_common_facts else None
            return self._launch_directly(grid, args, kwargs, teach, check_size)

        if check_size not in dispatchers:
            names = list(self.signature)
            dispatchers[check_size] = Dispatcher(
                names, launch, self._constants, takes_stream="stream" not in names
            )
        return dispatchers[check_size]

    @property
    def _constants(self) -> dict[str, Any]:
        return {name: each.value for name, each in self.signature.items() if isinstance(each, Constant)}

    @property
    def _annotated(self) -> list[str]:
        """The parameters that are constants by their annotation, and not by a value such as None."""
        return [
            each.name for each in getattr(getattr(self.src, "fn", None), "params", ()) if each.is_constexpr
        ]

    @property
    def _has_common_facts(self) -> bool:
        """Whether it assumes only what `@jit` specialises on, which is all that a warm launch tells apart."""
        return all(each.divisibility in (1, 16) for _, each in runtime_arguments(self.signature))

    def _name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        extra = {name: kwargs[name] for name in kwargs.keys() & OPTION_NAMES - self.signature.keys()}
        asked = Options.parse(vars(self.metadata.options) | extra) if extra else self.metadata.options
        for name in extra.keys() & vars(asked).keys():
            if extra[name] is not None and getattr(asked, name) != (compiled := getattr(self.metadata, name)):
                raise ArgumentError(
                    f"{name} is {extra[name]!r}, but {self.name} was compiled with {compiled!r}"
                )
        reserved = extra.keys() | {"stream"} - self.signature.keys()
        own = {name: value for name, value in kwargs.items() if name not in reserved}
        return name_arguments(self.name, self.signature, args, own, self._annotated)

    def _launch_directly(
        self,
        grid: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        teach: Dispatcher | None,
        check_size: bool = True,
    ) -> CompiledKernel:
        watches = present_state()
        arguments = self._name_arguments(args, kwargs)
        binding = bind_to(self.metadata, self.signature, arguments)
        if not isinstance(self.src, ASTSource):
            check_views(self.metadata, binding, check_size)
        kernel = self._for_storages(binding, check_size)
        # Only what its source promises is refused. Libraries keep a kernel for all that Triton's would serve.
        check_views(
            kernel.metadata, dataclasses.replace(binding, signature=dict(kernel.signature)), check_size
        )
        placement = binding.place(self.metadata.target)
        if "stream" not in self.signature and kwargs.get("stream") is not None:
            placement = placement._replace(stream=stream_handle(kwargs["stream"]))
        kernel.launch_bound(
            resolve_grid(grid, self.name, {**kwargs, **arguments}), binding, placement, arguments
        )

        # A warm launch gives positional arguments to the parameters in order, constants included.
        named = positional_names(self.signature, len(args), kwargs, self._annotated)[: len(args)]
        if teach and named == list(self.signature)[: len(args)]:
            implied = {
                name: value for name, value in self._constants.items() if name not in (*named, *kwargs)
            }
            teach.remember_launch(args, kwargs, kernel, binding, placement, watches, implied)
        return kernel

    def _for_storages(self, binding: Binding, check_size: bool) -> CompiledKernel:
        """This kernel, or a more general one if the storages that it may reach overlap or are large."""
        large, shared = too_large(binding) if check_size else None, wrongly_shared(self.metadata, binding)
        if not large and not shared:
            return self
        if self.general is not None:
            return self.general
        problem = f"`{shared[0]}` and `{shared[1]}` share a storage" if shared else ""
        problem = problem or f"the storage of `{large}` spans 2**31 elements"
        if isinstance(self.src, ASTSource):
            from tegula.compiler.driver import Request

            is_made = bool(large) in self._process.generalized
            if is_made or Request(self.src, self.metadata.target, self.metadata.options).key == self.hash:
                return self._generalized(large=bool(large))
            raise ArgumentError(
                f"{problem}, which {self.name} was not compiled for, and its source or a setting has changed "
                "since: compile it again"
            )
        if self.src is None:  # An IR file makes its own promises.
            warnings.warn(
                f"{problem}, and the bundle has no code of {self.name} for that, so the kernel must stay "
                "inside each view. Export it again from its source",
                stacklevel=1,
            )
        return self

    def _generalized(self, large: bool = True) -> CompiledKernel:
        from tegula.compiler.driver import compile

        made, source = self._process.generalized, self.src.generalized(large)
        if large not in made:
            is_same = source.arguments == self.src.arguments
            made[large] = self if is_same else compile(source, self.metadata.target, self.metadata.options)
        return made[large]

    def with_bounds(self, values: list[Value]) -> list[Value]:
        """The arguments, and for a debug build how far each pointer may go, which it takes after them."""
        parameters = self.metadata.parameters
        if not parameters or not parameters[-1].name.startswith(BOUNDS):
            return values
        pointers = [value for each, value in zip(parameters, values, strict=False) if each.type[0] == "*"]
        return values + [offset for pointer in pointers for offset in _bounds(pointer)]

    def launch_bound(
        self, grid: Grid, binding: Binding, placement: Placement, arguments: Mapping[str, Any]
    ) -> None:
        """With arguments that are already known to fit."""
        values, parameters = binding.values, self.metadata.parameters
        for parameter, value in zip(parameters, values, strict=False):
            if isinstance(value, Buffer) and is_mock(value):
                raise binding.refuse(
                    parameter.name, "is a MockTensor, which serves `warmup` but has no memory"
                )
            if isinstance(value, Buffer) and value.readonly and parameter.written:
                reason = "writes it" if self.metadata.effects_known else _MAY_WRITE
                raise binding.refuse(parameter.name, f"is read-only, but the kernel {reason}")
        if 0 in grid:
            return
        announce_writes(self, values)
        values = self.with_bounds(values)
        if settings.warn_low_occupancy and self.metadata.target.is_gpu:
            self._check_occupancy(grid, placement.device)
        launcher = self.code_for(grid, values).launcher
        if not hooks.before_launch and not hooks.after_launch:
            launcher(grid, values, placement.stream)
            return
        info = self._describe_launch(grid, placement.stream, arguments)
        hooks.before_launch(info)
        try:
            launcher(grid, values, placement.stream)
        finally:
            hooks.after_launch(info)

    def _check_occupancy(self, grid: Grid, device: int | None) -> None:
        programs, multiprocessors = grid[0] * grid[1] * grid[2], self._on_device(device).multiprocessors
        if programs * self.metadata.gpu.cluster[0] < multiprocessors:
            message = f"{self.name} runs {programs} programs on a GPU with {multiprocessors} multiprocessors"
            warnings.warn(message, LowOccupancyWarning, stacklevel=2)


def _bounds(pointer: Value) -> tuple[int, int]:
    if not isinstance(pointer, Buffer):
        return UNBOUNDED
    return pointer.storage[0] - pointer.address, pointer.storage[1] - pointer.address
