"""The reverse-mode derivative of a kernel call: another call, of the derived kernel. XLA owns its scratch
memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tegula.arguments.buffers import numpy_dtype
from tegula.frameworks.jax.description import Array, InOut, KernelCall, StandIn
from tegula.frameworks.jax.primitive import kernel_call_p


def bind_with_gradient(
    call: KernelCall, operands: Sequence[Any], device: str, launch: Callable[..., Any]
) -> Any:
    """`launch` is `kernel_call`."""
    bind = functools.partial(kernel_call_p.bind, call=call)

    def forward(*primals: Any) -> Any:
        values = [each.value for each in primals]
        return bind(*values), (
            values,
            [() if each.perturbed else None for each in primals],
        )  # The flags are static.

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        values, flags = saved
        incoming = [None if isinstance(x, jax.custom_derivatives.SymbolicZero) else x for x in cotangents]
        found = _pull_back(call, values, [flag is not None for flag in flags], incoming, device, launch)
        return tuple(found.get(operand) for operand in range(len(values)))

    function = jax.custom_vjp(lambda *values: bind(*values))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*operands)


def _pull_back(
    call: KernelCall,
    values: Sequence[Any],
    wanted: Sequence[bool],
    incoming: Sequence[Any],
    device: str,
    launch: Callable[..., Any],
) -> dict[int, Any]:
    """The gradients, by the positions of their operands."""
    from tegula.gradients import grad, strategy

    args, kwargs = call.arguments.fill(lambda array: StandIn(array, device))
    plan = grad(call.kernel).plan_for(call.grid, args, kwargs)
    buffers, effects = plan.forward.buffers, plan.forward.effects()[0]
    read, written = ({each.name for each in effects if getattr(each, use)} for use in ("read", "written"))
    arrays: dict[str, Array] = {name: buffer.owner.array for name, buffer in buffers.items()}
    floats = {name: array for name, array in arrays.items() if jnp.issubdtype(array.dtype, jnp.floating)}
    needed = {name: x.operand for name, x in floats.items() if x.operand is not None and wanted[x.operand]}
    given = {
        name: incoming[x.result]
        for name, x in floats.items()
        if x.result is not None and incoming[x.result] is not None
    }
    unchanged = {operand: given[name] for name, operand in needed.items() if name in given}
    if 0 in call.grid or not written & given.keys():
        return unchanged
    plan.gradients = {name: buffers[name]._replace() for name in arrays if name in needed or name in given}
    plan.cleared, plan.overwritten = (
        list(needed),
        [name for name in needed if name not in given and name not in written],
    )
    execution = plan.execution(call.grid)
    schedule = execution.schedule
    stagings = {name: staging for staging in schedule.stagings for name in staging.offsets}

    def argument(name: str, array: Array) -> Any:
        if array.operand is None or (array.result is not None and name not in read):
            return jax.ShapeDtypeStruct(array.shape, array.dtype)  # So that XLA need not keep its old value.
        return InOut(values[array.operand]) if name in schedule.strategy.replayed else values[array.operand]

    def gradient(chosen: strategy.Gradient) -> Any:
        array, staging = arrays[chosen.name], stagings.get(chosen.name)
        dtype = array.dtype if staging is None else numpy_dtype(staging.dtype)
        if chosen.adds in (strategy.FRESH, strategy.OWNED):
            return jax.ShapeDtypeStruct(array.shape, dtype)
        if staging is not None and chosen.adds == strategy.PRIVATE:
            return InOut(jnp.zeros(staging.span[0] + staging.copies * staging.stride, dtype))
        start = given[chosen.name].astype(dtype) if chosen.name in given else jnp.zeros(array.shape, dtype)
        return InOut(start) if chosen.is_ordered or chosen.name in read else start

    gradients = {chosen.name: gradient(chosen) for chosen in schedule.strategy.gradients}
    tape = jax.ShapeDtypeStruct((max(schedule.workers * schedule.tape_bytes, 16),), np.uint8)
    stand_ins = {name: argument(name, array) for name, array in arrays.items()}
    arguments = execution.arguments(plan.forward.arguments, stand_ins, gradients, tape)
    outputs = [each for each in jax.tree.leaves(arguments) if isinstance(each, (InOut, jax.ShapeDtypeStruct))]
    results = launch(plan.derived, *arguments, grid=execution.grid, **execution.options)
    final = dict(zip(map(id, outputs), results if len(outputs) > 1 else [results], strict=True))

    for chosen in (each for each in schedule.strategy.gradients if each.name in needed):
        array, passed = arrays[chosen.name], gradients[chosen.name]
        result = final.get(id(passed), passed)
        if chosen.adds == strategy.PRIVATE:
            (low, high), copies = stagings[chosen.name].span, stagings[chosen.name].copies
            total = result[low:].reshape(copies, -1)[:, : high - low].sum(0)
            result = jnp.pad(total, (low, math.prod(array.shape) - high)).reshape(array.shape)
            result += given.get(chosen.name, 0)
        unchanged[needed[chosen.name]] = result.astype(array.dtype)
    return unchanged
