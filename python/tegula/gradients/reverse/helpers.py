"""The rule of a redirection: no gradient, the same gradient, or what a helper's own derivative says."""

from __future__ import annotations

from collections.abc import Sequence

import tegula.language as tl
from tegula import ir
from tegula.errors import CompilationError
from tegula.gradients.reverse.tracing import (
    UNCHANGED,
    gradient_tracer,
    like,
    map_tensors,
    refusal,
    tensors_in,
)
from tegula.gradients.reverse.values import zero_gradient
from tegula.language.tiles import tensor


def _per_argument(returned: object, count: int) -> list[object]:
    given = list(returned) if isinstance(returned, tuple) else [returned]
    return given + [...] * (count - len(given))


def pull_back(
    op: ir.InlineAsmOp, gradients: Sequence[tensor | None], targets: Sequence[ir.Value]
) -> list[tensor | None]:
    """The gradient of each target."""
    if int(op.text) <= UNCHANGED:
        return list(gradients[: len(targets)])
    tracer = gradient_tracer()
    helper, arguments, result = tracer.calls[int(op.text)]
    incoming = [
        given if given is not None else zero_gradient(each)
        for given, each in zip(gradients, op.results, strict=True)
    ]
    remaining, handles = iter(incoming), iter(targets)
    gradient = map_tensors(lambda each: next(remaining) if each.dtype.is_floating() else None, result)
    values = map_tensors(lambda each: like(each, next(handles)), tuple(arguments.values()))
    try:
        returned = tracer.call(helper.derivative, [gradient, *values], {})
    except CompilationError as error:
        raise CompilationError(error.message, (*tracer.spans_of(op), *error.spans)) from None
    if len(values) == 1 and isinstance(values[0], tuple):
        returned = (returned,)

    def mistake(name: str, problem: str) -> CompilationError:
        return refusal(op, f"the derivative of {helper.__name__} {problem} for `{name}`")

    def pair(name: str, value: object, share: object) -> list[tensor | None]:
        leaves = tensors_in(value)
        if share is None or not any(leaf.dtype.is_floating() for leaf in leaves):
            return [None] * len(leaves)
        if isinstance(value, tuple) and isinstance(share, tuple) and len(value) == len(share):
            return [each for both in zip(value, share, strict=True) for each in pair(name, *both)]
        if not isinstance(value, tensor) or not isinstance(share, (tensor, float, int)):
            raise mistake(name, "must return a gradient or None")
        if (found := tl.to_tensor(share)).shape not in (value.shape, ()):
            raise mistake(name, f"must return the shape {list(value.shape)}, not {list(found.shape)},")
        found = tl.broadcast_to(tl.cast(found, zero_gradient(value.handle).dtype), value.shape)
        if any(each.shape != found.shape for each in incoming):
            return [found]
        is_stray = found * 0 != 0  # Not finite, in a lane that no result depends on.
        for each in incoming:
            is_stray &= each == 0
        return [tl.where(is_stray, 0.0, found)]

    if len(shares := _per_argument(returned, len(values))) > len(values):
        raise refusal(op, f"the derivative of {helper.__name__} returns more gradients than it has arguments")
    return [each for triple in zip(arguments, values, shares, strict=True) for each in pair(*triple)]
