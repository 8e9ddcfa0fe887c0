"""The derivative of each pure operation.

A rule takes a `Step`, and returns each operand's share of the gradient, or None. `sweep` has the rules of
memory and of control flow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tegula.language as tl
from tegula import ir
from tegula.gradients.reverse import library, permutations
from tegula.gradients.reverse.combiners import simple_combiner
from tegula.gradients.reverse.tapes import Tapes
from tegula.gradients.reverse.tracing import refusal
from tegula.gradients.reverse.values import unless_unused, wide, zero_gradient
from tegula.language.indexing import with_item
from tegula.language.pieces import along
from tegula.language.tiles import tensor

WAY_OUT = (
    "Put it in a jit helper that has its own derivative, from tegula.derivative_of, or pass its operands "
    "through tl.stop_gradient"
)
_BITS = f"cannot differentiate through the bits of a float. {WAY_OUT}"


class Step(NamedTuple):
    op: Any
    gradient: tensor
    result: tensor
    operands: Sequence[tensor]
    tapes: Tapes


Shares = Sequence[tensor | None]


def _times(gradient: tensor, slope: tensor | float | None) -> tensor | None:
    if not isinstance(slope, tensor):
        return None if slope is None else gradient if slope == 1 else gradient * slope
    is_finite = math.isfinite(number) if (number := ir.constant_of(slope.handle)) is not None else False
    return gradient * slope if is_finite else unless_unused(gradient, gradient * slope)


def _by_slopes(name: str) -> Callable[[Step], Shares]:
    def rule(step: Step) -> Shares:
        slopes = library.SLOPES[name](wide(step.result), *map(wide, step.operands))
        return [
            _times(step.gradient, slope) for slope in (slopes if isinstance(slopes, tuple) else (slopes,))
        ]

    return rule


def _divide(step: Step) -> Shares:
    gradient, divisor = step.gradient, wide(step.operands[1])
    share = gradient / divisor
    # Where the divisor is infinite, as in the sigmoid of a large negative number, the share is zero too.
    return unless_unused(gradient, share), unless_unused(gradient, -share * wide(step.result))


def _library_call(step: Step) -> Shares:
    if (operation := library.operation_of(step.op)) == "div":
        return _divide(step)
    if operation is None:
        raise refusal(step.op, f"cannot differentiate the external function {step.op.symbol}. {WAY_OUT}")
    if operation not in library.SLOPES:
        raise refusal(step.op, _BITS)
    return _by_slopes(operation)(step)


def _bits(step: Step) -> Shares:
    raise refusal(step.op, _BITS)


def _is_chosen(x: tensor, best: tensor) -> tensor:
    return (x == best) | (best != best)


def _extreme(step: Step) -> Shares:
    """Equal operands share the gradient evenly."""
    first, second = (_is_chosen(each, step.result) for each in step.operands)
    share = tl.where(first & second, step.gradient * 0.5, step.gradient)
    return tl.where(first, share, 0.0), tl.where(second, share, 0.0)


def _select(step: Step) -> Shares:
    condition = step.operands[0]
    return None, tl.where(condition, step.gradient, 0.0), tl.where(condition, 0.0, step.gradient)


def _broadcast(step: Step) -> Shares:
    gradient, shape = step.gradient, step.operands[0].shape
    for axis, size in enumerate(gradient.shape):
        if size > 1 and (not shape or shape[axis] == 1):
            gradient = tl.sum(gradient, axis, keep_dims=True)
    return [tl.reshape(gradient, shape)]


def _slice(step: Step) -> Shares:
    spans = []
    for start, stride, count in zip(step.op.starts, step.op.steps, step.gradient.shape, strict=True):
        stop = start + stride * count
        spans.append(slice(start, None if stop < 0 else stop, stride))
    if step.gradient.shape == step.operands[0].shape:  # A flip is its own inverse.
        return [step.gradient[tuple(spans)]]
    return [with_item(zero_gradient(step.op.source), tuple(spans), step.gradient)]


def _concatenate(step: Step) -> Shares:
    axis, middle = step.op.axis, step.operands[0].shape[step.op.axis]
    return [
        along(step.gradient, axis, span) for span in (range(middle), range(middle, step.gradient.shape[axis]))
    ]


def _reduce(step: Step) -> Shares:
    source, axis = step.operands[0], step.op.axis
    if isinstance(simple_combiner(step.op), ir.AddFOp):
        return [tl.broadcast_to(tl.expand_dims(step.gradient, axis), source.shape)]
    chosen = source == tl.expand_dims(step.result, axis)
    if isinstance(simple_combiner(step.op), (ir.MaximumFOp, ir.MinimumFOp)):
        chosen |= source != source
    ties = tl.sum(tl.cast(chosen, step.gradient.dtype), axis)
    return [tl.where(chosen, tl.expand_dims(step.gradient / ties, axis), 0.0)]


def _gather(step: Step) -> Shares:
    source, indices = step.operands
    return permutations.scatter_add(step.gradient, indices, step.op.axis, source.shape, step.tapes), None


def _sort(step: Step) -> Shares:
    source, axis = step.operands[0], step.op.axis
    origins = along(permutations.origins(step.op, source), axis, range(step.gradient.shape[axis]))
    return [permutations.scatter_add(step.gradient, origins, axis, source.shape, step.tapes)]


def _is_transposed(value: ir.Value) -> bool:
    op = ir.producer_of(value)
    if isinstance(op, ir.FloatConversion):
        return _is_transposed(op.source)
    return isinstance(op, ir.PermuteOp) and op.order[-1] == len(op.order) - 2


def _dot(step: Step) -> Shares:
    """The gradient is rounded to the operands' type, as tensor cores need, but to no fewer than 16 bits."""
    a, b = step.operands[:2]
    element = tl.bfloat16 if a.dtype.is_fp8() else a.dtype
    gradient, magnitudes = tl.cast(step.gradient, element), tl.abs(step.gradient)
    # A row or a column that no result depends on may hold anything.
    a, b = (
        tl.where(tl.sum(magnitudes, axis, keep_dims=True) != 0, tl.cast(x, element), 0.0)
        for x, axis in ((a, -1), (b, -2))
    )

    def product(left: tensor, right: tensor, operand: ir.Value) -> tensor:
        if _is_transposed(operand):  # Its gradient is about to be transposed back.
            return tl.trans(tl.dot(tl.trans(right), tl.trans(left), input_precision=step.op.precision))
        return tl.dot(left, right, input_precision=step.op.precision)

    return product(gradient, tl.trans(b), step.op.a), product(tl.trans(a), gradient, step.op.b), step.gradient


def _unchanged(step: Step) -> Shares:
    return [step.gradient]


def _reshape(step: Step) -> Shares:
    return [tl.reshape(step.gradient, step.operands[0].shape)]


RULES: dict[type[ir.Operation], Callable[[Step], Shares]] = {
    **{
        kind: _by_slopes(kind.function)
        for kind in ir.OPERATIONS.values()
        if issubclass(kind, ir.MathFunction) and kind.function in library.SLOPES
    },
    ir.AddFOp: _by_slopes("add"),
    ir.SubFOp: lambda step: (step.gradient, -step.gradient),
    ir.MulFOp: _by_slopes("mul"),
    ir.DivFOp: _divide,
    ir.RemFOp: _by_slopes("fmod"),
    ir.NegFOp: lambda step: [-step.gradient],
    ir.AbsFOp: _by_slopes("abs"),
    ir.FmaOp: _by_slopes("fma"),
    ir.LibCallOp: _library_call,
    ir.BitcastOp: _bits,
    ir.SelectOp: _select,
    **dict.fromkeys([ir.MaxNumFOp, ir.MinNumFOp, ir.MaximumFOp, ir.MinimumFOp], _extreme),
    **dict.fromkeys([ir.ExtFOp, ir.TruncFOp, ir.FloatCastOp, ir.HintOp], _unchanged),
    **dict.fromkeys([ir.SplatOp, ir.BroadcastOp], _broadcast),
    **dict.fromkeys([ir.ItemOp, ir.ExpandDimsOp, ir.ReshapeOp], _reshape),
    ir.PermuteOp: lambda step: [
        tl.permute(step.gradient, [*map(step.op.order.index, range(len(step.op.order)))])
    ],
    ir.SliceOp: _slice,
    ir.ConcatOp: _concatenate,
    ir.GatherOp: _gather,
    ir.ReduceOp: _reduce,
    ir.ScanOp: lambda step: [tl.cumsum(step.gradient, step.op.axis, not step.op.reverse)],
    **dict.fromkeys([ir.SortOp, ir.TopKOp, ir.BitonicMergeOp], _sort),
    ir.DotOp: _dot,
}
"""Reductions and scans arrive here only with a `simple_combiner`."""
