"""`@tegula.heuristics`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tegula.errors import TuningError
from tegula.runtime import JITFunction, KernelInterface
from tegula.runtime.dispatch import Shortcut
from tegula.runtime.jit import under_decorators

_Rules = Mapping[str, Callable[[dict[str, Any]], Any]]


def innermost_kernel(fn: Any, decorator: str) -> JITFunction:
    if not isinstance(fn := under_decorators(fn), JITFunction):
        raise TuningError(f"{decorator} goes above @tegula.jit, but found {fn!r}")
    return fn


class Heuristics(KernelInterface[Any]):
    """A kernel with some arguments computed from the others."""

    def __init__(self, fn: Any, arg_names: Sequence[str], values: _Rules) -> None:
        kernel = innermost_kernel(fn, "@heuristics")
        self.fn = fn
        self.arg_names = list(arg_names)
        self.values = values
        self.__name__, self.__doc__ = kernel.__name__, kernel.__doc__
        # Native code must not pass by the `run` of a subclass.
        self._shortcut = Shortcut(self, inner=fn if type(self).run is _RUN else None, computed=values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fn, self.arg_names, self.values)

    def __getitem__(self, grid: Any) -> Any:
        return self._shortcut.bind(grid)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn.run(*args, **self.complete(args, kwargs))

    def plan(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn.plan(*args, **self.complete(args, kwargs))

    def complete(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        positional = dict(zip(self.arg_names, args, strict=False))
        for name, rule in self.values.items():
            kwargs[name] = rule(positional | kwargs)
        return kwargs


_RUN = Heuristics.run


def heuristics(values: _Rules) -> Callable[[Any], Heuristics]:
    """Computes each of `values` at launch, from a dict of the arguments and the values before it."""
    return lambda fn: Heuristics(fn, innermost_kernel(fn, "@heuristics").arg_names, values)
