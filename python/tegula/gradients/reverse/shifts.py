"""Finds the maxima that only keep exponentials in range. No result depends on them, so they need no gradient.

    m = max(x)                   moves by d
    e = exp(x - m)               scales by exp(-d)
    y = e / sum(e)               stays

Each maximum moves by an unknown of its own, and the proof follows that to every store. In a loop, what an
iteration hands on must depend on its maximum as what it was given depended on the one before.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.gradients.reverse.activity import live_operations
from tegula.gradients.reverse.combiners import simple_combiner
from tegula.gradients.reverse.loops import INERT, is_inside
from tegula.gradients.reverse.pointers import chain_of
from tegula.gradients.reverse.values import as_value
from tegula.language.operators import where
from tegula.language.reductions import reduce
from tegula.language.tiles import tensor
from tegula.language.tracing import builtin, tracer

_MAXIMA = ir.MaxNumFOp, ir.MaximumFOp
_LN2 = math.log(2)
_INFINITE = math.inf, -math.inf


class _Unknown(NamedTuple):
    maximum: ir.Value
    version: object = None
    """Tells the maximum of an earlier iteration from this one's."""


class _Term(NamedTuple):
    unknown: _Unknown
    axes: tuple[int, ...]
    """Those of the value along which the unknown's own axes lie."""
    factors: tuple[int, ...] = ()
    """Numbers of scalars that multiply it."""


class _Change(NamedTuple):
    """How a value follows the unknowns: by a sum of terms, or if it `scales`, by itself times that sum."""

    terms: Mapping[_Term, float]
    scales: bool = False
    is_zero: bool = False
    """The value itself is zero, so it scales in any way."""

    def times(self, factor: float) -> _Change:
        return _Change({term: weight * factor for term, weight in self.terms.items()}, self.scales)

    def plus(self, other: _Change, sign: int) -> _Change:
        terms = dict(self.terms)
        for term, weight in other.terms.items():
            if math.isclose(before := terms.pop(term, 0.0), -sign * weight, rel_tol=1e-14):
                continue
            terms[term] = before + sign * weight
        return _Change(terms, not (self.can(False) and other.can(False)))

    def renamed(self, rename: Callable[[_Term], _Term | None]) -> _Change:
        terms = ((rename(term), weight) for term, weight in self.terms.items())
        return self._replace(terms={term: weight for term, weight in terms if term is not None})

    def can(self, scale: bool) -> bool:
        return not self.terms or self.scales == scale

    def fits(self, other: _Change) -> bool:
        """Whether `other` describes it too."""
        return (self.is_zero and other.scales) or (self.can(other.scales) and not self.plus(other, -1).terms)

    def varies_along(self, axis: int) -> bool:
        return any(axis in term.axes for term in self.terms)


_STAYS, _ZERO = _Change({}), _Change({}, is_zero=True)


def _common(a: _Change, b: _Change) -> _Change | None:
    if a.is_zero and b.is_zero:
        return _ZERO
    return b._replace(is_zero=False) if a.fits(b) else a._replace(is_zero=False) if b.fits(a) else None


def _is_maximum(op: ir.Operation | None) -> bool:
    """Over a tile, or a running one of those."""
    if isinstance(op, ir.ReduceOp):
        return isinstance(simple_combiner(op), _MAXIMA)
    return isinstance(op, _MAXIMA) and any(_comes_from_maximum(each) for each in op.operands)


def _comes_from_maximum(value: ir.Value) -> bool:
    op = ir.producer_of(value)
    if isinstance(op, (ir.ShapeOp, ir.FloatConversion)):
        return _comes_from_maximum(op.source)
    sides = op.operands if isinstance(op, ir.MulFOp) else (value,)
    return any(isinstance(each := ir.producer_of(side), ir.ReduceOp) and _is_maximum(each) for side in sides)


class _Proof:
    def __init__(
        self, maxima: Container[ir.Value], active: Container[ir.Value], sinks: Container[ir.Value]
    ) -> None:
        self._maxima, self._active, self._sinks = maxima, active, sinks
        self._changes: dict[ir.Value, _Change] = {}
        self._scalars: dict[ir.Value, int] = {}
        self.refuted: set[ir.Value] = set()

    def _of(self, value: ir.Value) -> _Change:
        return self._changes.get(value) or (_ZERO if ir.constant_of(value) == 0 else _STAYS)

    def _give_up(self, changes: Iterable[_Change]) -> _Change:
        self.refuted.update(term.unknown.maximum for change in changes for term in change.terms)
        return _STAYS

    def follow(self, block: ir.Block) -> list[_Change]:
        *ops, end = ir.operations_of(block)
        for op in ops:
            if isinstance(op, ir.ControlFlow):
                if INERT not in op.attributes:
                    changes = self._loop(op) if isinstance(op, ir.ForOp) else self._branch(op)
                    self._changes.update(zip(op.results, changes, strict=True))
            elif isinstance(op, ir.PointerAccess) and op.writes:
                self._give_up(map(self._of, op.operands) if chain_of(op.pointer).root in self._sinks else ())
            elif any(result in self._active for result in op.results):
                self._changes.update(dict.fromkeys(op.results, self._pure(op)))
        return [self._of(value) for value in end.operands]

    def _pure(self, op: ir.Operation) -> _Change:
        if (result := op.results[0]) in self._maxima:
            axes = tuple(axis for axis, size in enumerate(ir.shape_of(result)) if size > 1)
            return _Change({_Term(_Unknown(result), axes): 1.0})
        changes = [self._of(operand) for operand in op.operands]
        if not any(change.terms for change in changes):
            return _STAYS
        return self._rule(op, *changes) or self._give_up(changes)

    def _rule(self, op: ir.Operation, a: _Change, *others: _Change) -> _Change | None:
        if isinstance(op, (ir.FloatConversion, ir.SplatOp)):
            return a
        if isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
            if all(axis in axes for term in a.terms for axis in term.axes):
                return a.renamed(lambda term: term._replace(axes=tuple(map(axes.index, term.axes))))
        elif isinstance(op, (ir.ExpOp, ir.Exp2Op)) and not a.scales:
            return a.times(_LN2 if isinstance(op, ir.Exp2Op) else 1)._replace(scales=True)
        elif isinstance(op, (ir.LogOp, ir.Log2Op)) and a.scales:
            return a.times(1 / _LN2 if isinstance(op, ir.Log2Op) else 1)._replace(scales=False)
        elif isinstance(op, ir.NegFOp):
            return a if a.scales else a.times(-1)
        elif isinstance(op, (ir.AddFOp, ir.SubFOp)):
            (b,) = others
            return (
                a.plus(b, 1 if isinstance(op, ir.AddFOp) else -1)
                if a.can(False) and b.can(False)
                else _common(a, b)
            )
        elif isinstance(op, (ir.MulFOp, ir.DivFOp)):
            return self._product(op, a, *others)
        elif isinstance(op, ir.SelectOp):
            return self._choice(op, *others)
        elif isinstance(op, ir.ReduceOp) and isinstance(simple_combiner(op), ir.AddFOp):
            if a.scales and not a.varies_along(op.axis):
                return a.renamed(lambda term: term._replace(axes=tuple(x - (x > op.axis) for x in term.axes)))
        elif isinstance(op, ir.DotOp):
            (b, start), last = others, len(ir.shape_of(op.result)) - 1
            if a.can(True) and b.can(True) and not a.varies_along(last) and not b.varies_along(last - 1):
                total = a.plus(b, 1)._replace(scales=True)
                return total if start.fits(total) else None
        return None

    def _product(self, op: ir.Binary, a: _Change, b: _Change) -> _Change | None:
        divides = isinstance(op, ir.DivFOp)
        if a.is_zero or (b.is_zero and not divides):
            return _ZERO
        if a.can(True) and b.can(True):
            return a.plus(b, -1 if divides else 1)._replace(scales=True)
        moving, factor = (a, op.rhs) if a.terms else (b, op.lhs)
        if (a.terms and b.terms) or (divides and b.terms):
            return None
        if (number := ir.constant_of(factor)) is not None:
            return (
                moving.times(1 / number if divides else number) if number and math.isfinite(number) else None
            )
        scalar = splat.source if isinstance(splat := ir.producer_of(factor), ir.SplatOp) else factor
        holder = ir.holder_of(ir.block_of(scalar))
        if (
            divides
            or ir.shape_of(scalar)
            or any(isinstance(each, ir.Loop) for each in (holder, *holder.ancestors()))
        ):
            return None
        place = self._scalars.setdefault(scalar, len(self._scalars))
        return moving.renamed(lambda term: term._replace(factors=tuple(sorted((*term.factors, place)))))

    def _choice(self, op: ir.SelectOp, a: _Change, b: _Change) -> _Change | None:
        """An infinity stays where it is, however far it moves."""
        test = ir.producer_of(op.condition)
        for kept, change, other, predicate in (
            (op.if_true, a, op.if_false, "une"),
            (op.if_false, b, op.if_true, "oeq"),
        ):
            replaces_infinity = (
                kept in self._maxima
                and isinstance(test, ir.CmpFOp)
                and (test.predicate, test.lhs) == (predicate, kept)
                and ir.constant_of(test.rhs) in _INFINITE
                and ir.constant_of(other) is not None
            )
            if not change.scales and (replaces_infinity or ir.constant_of(other) in _INFINITE):
                return change
        return _common(a, b)

    def _branch(self, op: ir.Operation) -> list[_Change]:
        sides = [self.follow(block) for block in op.blocks]
        return (
            [_common(*pair) or self._give_up(pair) for pair in zip(*sides, strict=True)] if op.results else []
        )

    def _iterate(self, loop: ir.ForOp, carried: Sequence[_Change]) -> list[_Change]:
        self._changes.update(zip(loop.carried, carried, strict=True))
        return self.follow(loop.body)

    def _loop(self, loop: ir.ForOp) -> list[_Change]:
        initial, refuted = [self._of(value) for value in loop.initial], set(self.refuted)
        guess = [change._replace(is_zero=False) for change in self._iterate(loop, initial)]
        self.refuted = refuted

        def with_own(replace: Callable[[_Unknown], _Unknown | None]) -> list[_Change]:
            def rename(term: _Term) -> _Term | None:
                unknown = replace(term.unknown) if is_inside(term.unknown.maximum, loop) else term.unknown
                return unknown and term._replace(unknown=unknown)

            return [change.renamed(rename) for change in guess]

        def all_fit(changes: Sequence[_Change], patterns: Sequence[_Change]) -> bool:
            return all(map(_Change.fits, changes, patterns))

        following = self._iterate(
            loop, with_own(lambda own: own._replace(version=(own.version, loop, "before")))
        )
        own = {
            term.unknown for change in guess for term in change.terms if is_inside(term.unknown.maximum, loop)
        }
        given = {term.unknown for change in initial for term in change.terms} if len(own) == 1 else set()
        starts = (with_own(lambda _, first=first: first) for first in (None, *given))  # type: ignore[misc]
        if not all_fit(following, guess) or not any(all_fit(initial, start) for start in starts):
            return [self._give_up([*initial, *guess, *following])] * len(initial)
        return with_own(lambda own: own._replace(version=(own.version, loop, "after")))


def cheapen(maxima: Iterable[ir.Value]) -> None:
    """An idle maximum need not order zeros by their signs, and then a CPU has an instruction for it."""

    @builtin
    def larger(a: tensor, b: Any) -> tensor:
        return where(a > b, a, b)

    builder = tracer().builder
    for op in map(ir.producer_of, maxima):
        if isinstance(op, ir.ReduceOp) and isinstance(simple_combiner(op), ir.MaxNumFOp):
            with builder.at(op):
                ir.replace(op, reduce(larger(as_value(op.sources[0]), -math.inf), op.axis, larger).handle)


def idle_maxima(
    holder: ir.Operation, active: Container[ir.Value], with_gradient: Container[ir.Value]
) -> set[ir.Value]:
    ops = list(live_operations(holder))
    has_exponential = any(isinstance(op, (ir.ExpOp, ir.Exp2Op)) for op in ops)
    maxima = {op.result for op in ops if has_exponential and _is_maximum(op) and op.result in active}
    while maxima:
        proof = _Proof(maxima, active, with_gradient)
        proof.follow(holder.blocks[0])
        if not proof.refuted:
            break
        maxima = maxima - proof.refuted
    return maxima
