"""`for` over a run-time range."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable

from tegula import dialects
from tegula.errors import CompilationError
from tegula.frontend.control_flow import conditional_loop, counted_loop
from tegula.frontend.frames import Frame
from tegula.language import loops
from tegula.language.casts import cast, filled, to_tensor, type_of
from tegula.language.dtypes import dtype as DType
from tegula.language.dtypes import int32, int64, integer_type
from tegula.language.operators import binary, where
from tegula.language.promotion import common_type
from tegula.language.shapes import reshape
from tegula.language.tiles import Undefined, constant_int, emit, static_value, tensor
from tegula.language.tracing import tracer


def range_loop(
    frame: Frame,
    node: ast.For,
    variable: str,
    bounds: loops.range,
    assigned: frozenset[str],
    ends_early: bool,
    body: Callable[[], None],
) -> None:
    given = bounds.start, bounds.end, bounds.step
    for bound in map(to_tensor, given):
        if not bound.dtype.is_int() or bound.numel != 1:
            raise CompilationError(f"the bounds of a range must be integer scalars, but one is {bound}")
    declared = functools.reduce(common_type, map(type_of, given))
    dtype = common_type(declared, int32)
    if dtype == int32 and tracer().has_large_arrays:
        dtype = int64
    start, end = (cast(reshape(bound, ()), dtype) for bound in given[:2])
    step = reshape(bounds.step, ())
    step = cast(step, dtype) if dtype.is_int_signed() else step
    if static_value(step) is not step and step.known == 0:
        raise CompilationError("the step of a range must not be zero")

    if isinstance(frame.variables.get(variable, Undefined("")), Undefined):
        frame.variables[variable] = _narrowed(start, declared)
    assigned |= {variable}

    def run(index: tensor) -> None:
        frame.variables[variable] = _narrowed(index, declared)
        body()

    hints = {
        f"tile.{name}": constant_int(value, name)
        for name in (
            "num_stages",
            "loop_unroll_factor",
            "flatten",
            "warp_specialize",
            "disallow_acc_multi_buffer",
        )
        if (value := getattr(bounds, name)) is not None and value is not False
    }
    if not ends_early and dtype.is_int_signed() and step.known is not None and step.known > 0:
        counted_loop(frame, node, assigned, (start, end, cast(step, dtype)), run, hints)
        return

    count, stride = _trip_count(start, end, step), cast(step, dtype)
    zero, one = filled(0, count.dtype), filled(1, count.dtype)

    def run_trip(trip: tensor) -> None:
        run(binary("+", start, binary("*", cast(trip, dtype), stride, wraps=True), wraps=True))

    if not ends_early:
        counted_loop(frame, node, assigned, (zero, count, one), run_trip, hints)
        return

    counter = f"$count{frame.loop_depth}"

    def advance() -> None:
        done = frame.variables[counter]
        frame.variables[counter] = done + 1
        run_trip(done)

    frame.variables[counter] = zero
    conditional_loop(frame, node, assigned | {counter}, lambda: frame.variables[counter] < count, advance)
    del frame.variables[counter]


def _narrowed(index: tensor, declared: DType) -> tensor:
    """With large arrays a loop counts in 64 bits, and addresses made from its variable see all of them."""
    if index.dtype == int64 and declared == int32 and index.known is None:
        return emit(dialects.TruncIOp, [index], int32, (), **{"tile.signed": True})
    return cast(index, declared)


def _trip_count(start: tensor, end: tensor, step: tensor) -> tensor:
    """How often the loop runs, for a step of either sign. A run-time step of zero runs it never."""
    bits = start.dtype.int_bitwidth
    unsigned = integer_type(bits, signed=False)
    if step.known is None:
        rising = step > 0
        low, high, size = where(rising, start, end), where(rising, end, start), where(rising, step, -step)
        runs = (low < high) & (step != 0)
    else:
        low, high, size = (start, end, step) if step.known > 0 else (end, start, -step)
        runs = low < high
    # Unsigned, the distance between any two bounds is exact.
    divisor = cast(size if step.known is not None else where(runs, size, 1), unsigned)
    count = (cast(high, unsigned) - cast(low, unsigned) - 1) // divisor + 1
    return cast(where(runs, count, 0), integer_type(bits, signed=True))
