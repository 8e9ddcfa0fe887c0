"""Compiling in the background."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from tegula import compiler, settings
from tegula.backends.interface import Options
from tegula.errors import CompilationError
from tegula.targets import Target

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

    from tegula.compiler import ASTSource, CompiledKernel

    _Callback = Callable[[Any], object]


class CompileJob:
    """Compiles when called. It pickles, so it can fill the disk cache from another process."""

    def __init__(self, source: ASTSource, target: Target, options: Options) -> None:
        self.source, self.target, self.options = source, target, options
        self.digest, self.settings, self.process = source.hash(), settings.snapshot(), os.getpid()

    def __call__(self) -> CompiledKernel:
        if os.getpid() != self.process:
            for name, value in self.settings.items():
                setattr(settings, name, value)
        if self.source.hash() != self.digest:
            raise CompilationError(
                f"{self.source.name} reads a value that has since changed, or differs in this process"
            )
        return compiler.compile(self.source, self.target, self.options)


class FutureKernel:
    """A kernel that is being compiled. Using it as a `CompiledKernel` waits for it.

    `finalize_compile` is given the kernel, or else `cleanup_compile` is given this object.
    """

    def __init__(
        self, finalize_compile: _Callback, cleanup_compile: _Callback | None, future: Future[CompiledKernel]
    ) -> None:
        self.future = future
        self._finalize, self._cleanup = finalize_compile, cleanup_compile
        self._kernel: CompiledKernel | None = None
        self._lock = threading.Lock()

    def result(self, ignore_errors: bool = False) -> Any:
        has_failed = self.future.exception() is not None
        with self._lock:
            if has_failed and self._cleanup:
                self._cleanup(self)
                self._cleanup = None
            if self._kernel is None and not (has_failed and ignore_errors):
                self._finalize(kernel := self.future.result())
                self._kernel = kernel
        return self._kernel

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.result(), name)

    def __getitem__(self, grid: Any) -> Any:
        return self.result()[grid]


class AsyncCompileMode:
    """Inside this context `warmup` hands its compile to a pool of threads or processes, and returns at once.

    Leaving it waits for them all, and raises the first failure unless `ignore_errors` is set.
    """

    def __init__(self, executor: Executor, *, ignore_errors: bool = False) -> None:
        self.executor = executor
        self.ignore_errors = ignore_errors
        self._pending: dict[Any, FutureKernel] = {}

    def submit(
        self,
        key: Any,
        compile_fn: Callable[[], CompiledKernel],
        finalize_fn: _Callback,
        cleanup_fn: _Callback | None = None,
    ) -> FutureKernel:
        if key not in self._pending:
            self._pending[key] = FutureKernel(finalize_fn, cleanup_fn, self.executor.submit(compile_fn))
        return self._pending[key]

    def __enter__(self) -> AsyncCompileMode:
        self._token = active_mode.set(self)
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        active_mode.reset(self._token)
        pending, self._pending = list(self._pending.values()), {}
        if kind is not None:
            for kernel in pending:
                kernel.future.cancel()
            return
        for kernel in pending:
            kernel.result(ignore_errors=True)
        for kernel in pending:
            kernel.result(self.ignore_errors)


active_mode: ContextVar[AsyncCompileMode | None] = ContextVar("compile mode", default=None)
