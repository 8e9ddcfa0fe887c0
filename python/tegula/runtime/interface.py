"""What kernels and their wrappers have in common."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from tegula.arguments.adapters import MockTensor
from tegula.errors import ArgumentError
from tegula.runtime.interception import interceptor

_Function = TypeVar("_Function")


class KernelInterface(Generic[_Function]):
    """Anything that is launched as `kernel[grid](*args)`."""

    _dispatcher: Any = None

    @abc.abstractmethod
    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """Compiles for these arguments if need be, and launches unless `warmup` is set."""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if (handler := interceptor.get()) is not None:
            return functools.partial(handler, self, grid)
        if self._dispatcher is None:
            return functools.partial(self.run, grid=grid, warmup=False)
        return self._dispatcher.bind(grid)

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        """Compiles, and launches nothing. A NumPy or PyTorch dtype stands for an array of it."""
        return self.run(*map(MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)

    def forall(self, ntasks: int, block: int | str | None = None) -> Callable[..., Any]:
        """Launches enough programs for `ntasks` elements.

        `block` is the number that each program takes, or the parameter that holds it. By default it
        is the one parameter whose name starts with BLOCK, or 1 if there is none.
        """
        if operator.index(ntasks) < 0:
            raise ArgumentError(f"forall takes a count of zero or more, not {ntasks}")

        def grid(arguments: Mapping[str, Any]) -> tuple[int]:
            names = [name for name in arguments if name.upper().startswith("BLOCK")] if block is None else []
            if len(names) > 1:
                raise ArgumentError(f"forall needs `block=` to choose between {' and '.join(names)}")
            chosen = names[0] if names else 1 if block is None else block
            size: Any = arguments.get(chosen) if isinstance(chosen, str) else chosen
            if not hasattr(size, "__index__") or operator.index(size) < 1:
                raise ArgumentError(f"forall needs a positive block size, but {chosen} gives {size!r}")
            return (-(-ntasks // operator.index(size)),)

        return self[grid]
