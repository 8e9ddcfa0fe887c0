"""What `for` and `while` statements can run over, and loops for the language's own library."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tegula.errors import warn_of_no_effect
from tegula.language.constants import base_value, unwrap
from tegula.language.tiles import MAX_CONSTANT_SIZE, check_constant_size, constant_int, tensor
from tegula.language.tracing import builtin, tracer


class _Bounds(base_value):
    start: Any

    def __init__(self, arg1: Any, arg2: Any = None, step: Any = None) -> None:
        arg1, arg2, step = unwrap((arg1, arg2, step))
        self.start, self.end = (0, arg1) if arg2 is None else (arg1, arg2)
        self.step = 1 if step is None else step

    def constants(self) -> builtins.range:
        """Python's range, if the bounds are known."""
        bounds = (
            constant_int(bound, "each bound of this range") for bound in (self.start, self.end, self.step)
        )
        return builtins.range(*bounds)

    def __len__(self) -> int:
        return len(self.constants())

    def __iter__(self) -> Iterator[Any]:
        numbers = self.constants()
        check_constant_size(len(numbers[: MAX_CONSTANT_SIZE + 1]))
        return iter(numbers)

    def __next__(self) -> int:
        raise TypeError("a range is no iterator: loop over it")

    def __reversed__(self) -> Iterator[Any]:
        return reversed(tuple(self))

    def __getitem__(self, index: Any) -> Any:
        found: Any = self.constants()[index]
        return found if isinstance(found, int) else type(self)(found.start, found.stop, found.step)


@builtin
class static_range(_Bounds):
    """Like `range` with compile-time bounds. The loop is unrolled, and its variable is a constant."""


@builtin
class range(_Bounds):
    """Like Python's `range`, with hints that never change results. `num_stages` sets the pipeline's depth."""

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
    ) -> None:
        super().__init__(arg1, arg2, step)
        self.num_stages = unwrap(num_stages)
        self.loop_unroll_factor = unwrap(loop_unroll_factor)
        self.flatten = unwrap(flatten)
        self.warp_specialize = unwrap(warp_specialize)
        self.disallow_acc_multi_buffer = unwrap(disallow_acc_multi_buffer)
        _warn_if_set(disable_licm=disable_licm)


@builtin
class condition(base_value):
    """Wraps the test of a `while`, with a hint that never changes results."""

    def __init__(self, arg1: Any, disable_licm: bool = False) -> None:
        self.condition = unwrap(arg1)
        _warn_if_set(disable_licm=disable_licm)


def _warn_if_set(**hints: Any) -> None:
    for name, value in hints.items():
        if isinstance(value, tensor) or value:
            warn_of_no_effect(f"the loop hint {name}")


def repeat_while(
    initial: Sequence[tensor], test: Callable[..., tensor], body: Callable[..., Sequence[tensor]]
) -> list[tensor]:
    """A run-time loop. Both functions take the carried values, which keep their types."""

    def typed(handles: Sequence[Any]) -> list[tensor]:
        return [tensor(handle, value.type) for handle, value in zip(handles, initial, strict=True)]

    return typed(
        tracer().builder.while_loop(
            [value.handle for value in initial],
            lambda carried: test(*typed(carried)).handle,
            lambda carried: [value.handle for value in body(*typed(carried))],
        )
    )
