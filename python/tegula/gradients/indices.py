"""Evaluates a survey for one launch, in all its programs and iterations at once.

An *instance* is one run of a block: a program, or one iteration of a loop in it. A tile of integers is kept
as a base for each instance and a step along each axis, and a mask as limits along each axis:

    offsets = pid * 4 + arange(0, 4)      base [0, 4, 8], step 1
    offsets < 10                          limits [0, 10), [0, 6), [0, 2)

A scalar that depends on data is one more axis, which only a mask limits. Whatever has another form is None.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tegula.gradients.surveys import OUTSIDE, Node, Survey

FAR = 1 << 40
"""The limit of an axis that nothing limits."""
_MOST_NUMBERS = 1 << 25


class Affine(NamedTuple):
    base: Any
    steps: Mapping[int, Any]
    """By axis. That of an unknown scalar is negative."""


class Box(NamedTuple):
    """The lanes in which a mask may be true."""

    holds: Any
    limits: Mapping[int, tuple[Any, Any]]
    is_exact: bool

    def meet(self, other: Box) -> Box:
        limits = dict(self.limits)
        for axis, (low, high) in other.limits.items():
            before = limits.get(axis, (low, high))
            limits[axis] = np.maximum(before[0], low), np.minimum(before[1], high)
        return Box(self.holds & other.holds, limits, self.is_exact and other.is_exact)

    @property
    def is_uniform(self) -> bool:
        return self.is_exact and not self.limits

    def negated(self) -> Box:
        return Box(np.logical_not(self.holds), {}, True) if self.is_uniform else ANY_LANES


ANY_LANES, ALL_LANES = Box(np.True_, {}, False), Box(np.True_, {}, True)


class Level(NamedTuple):
    """The instances of a loop's body."""

    size: int
    within: Mapping[int, np.ndarray]
    """For each loop around it and for the kernel, the instance of that to which each of these belongs."""
    box: Box
    """It is not exact if one instance stands for many iterations."""
    most_trips: int | None = None


def _truncated_quotient(a: Any, b: Any) -> Any:
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.maximum(np.abs(b), 1))


_ON_SCALARS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(["divsi", "divui"], _truncated_quotient),
    **dict.fromkeys(["remsi", "remui"], lambda a, b: a - _truncated_quotient(a, b) * b),
    **dict.fromkeys(["shrsi", "shrui"], lambda a, b: a >> np.clip(b, 0, 63)),
    **dict.fromkeys(["maxsi", "maxui"], np.maximum),
    **dict.fromkeys(["minsi", "minui"], np.minimum),
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
}
_SAME = "splat", "broadcast", "hint", "extsi", "trunci"
OPERATIONS = frozenset(
    [
        *("constant", "program_id", "num_programs", "arange", "expand_dims", "permute", "reshape", "item"),
        *("addptr", "addi", "subi", "muli", "shli", "extui", "cmpi", "select", *_SAME, *_ON_SCALARS),
    ]
)
"""Those that a survey follows."""


def _signed(number: int, bits: int) -> np.int64:
    half = 1 << (bits - 1)
    return np.int64((int(number) + half) % (2 * half) - half)


def _sum(a: Affine, b: Affine, sign: int) -> Affine:
    axes = a.steps.keys() | b.steps.keys()
    steps = {axis: a.steps.get(axis, 0) + sign * b.steps.get(axis, 0) for axis in axes}
    return Affine(a.base + sign * b.base, {axis: step for axis, step in steps.items() if np.any(step)})


def _scaled(a: Affine, factor: Any) -> Affine:
    return Affine(a.base * factor, {axis: step * factor for axis, step in a.steps.items()})


def _ends(value: Affine, shape: Sequence[int]) -> tuple[Any, Any] | None:
    if any(axis < 0 for axis in value.steps):
        return None
    spans = [step * (shape[axis] - 1) for axis, step in value.steps.items()]
    return (
        value.base + sum(np.minimum(span, 0) for span in spans),
        value.base + sum(np.maximum(span, 0) for span in spans),
    )


def _is_natural(value: Affine, shape: Sequence[int]) -> bool:
    return (ends := _ends(value, shape)) is not None and bool(np.all(ends[0] >= 0))


def _negative_lanes(value: Affine) -> Box:
    if not value.steps:
        return Box(value.base < 0, {}, True)
    (axis, step), *others = value.steps.items()
    if others:
        return ANY_LANES
    if np.all(step > 0):
        return Box(np.True_, {axis: (-FAR, -(value.base // step))}, axis >= 0)
    if np.all(step < 0):
        return Box(np.True_, {axis: (value.base // -step + 1, FAR)}, axis >= 0)
    return ANY_LANES


def _compare(predicate: str, a: Affine, b: Affine, shape: Sequence[int]) -> Box:
    if predicate[0] == "u" and not (_is_natural(a, shape) and _is_natural(b, shape)):
        return ANY_LANES
    if predicate in ("eq", "ne"):
        equal = _compare("sle", a, b, shape).meet(_compare("sge", a, b, shape))
        return equal if predicate == "eq" else equal.negated()
    excess = _sum(a, b, -1) if predicate[1] == "l" else _sum(b, a, -1)
    return _negative_lanes(excess._replace(base=excess.base - (predicate[2] == "e")))


def _moved_axes(node: Node, before: Sequence[int]) -> dict[int, int] | None:
    """Where each axis of its operand goes, if it only renames them."""
    if node.name == "permute":
        return {axis: place for place, axis in enumerate(node.detail)}
    old, new = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (before, node.shape))
    is_renaming = [before[axis] for axis in old] == [node.shape[axis] for axis in new]
    return dict(zip(old, new, strict=True)) if is_renaming else None


class Indices:
    def __init__(self, survey: Survey, values: Sequence[Any], grid: Sequence[int]) -> None:
        self._nodes, self._arguments, self._grid = survey.nodes, values, grid
        self._most_instances = _MOST_NUMBERS // max(len(survey.nodes), 1)
        programs = math.prod(grid)
        self._lists_programs = programs <= self._most_instances
        self.levels = {
            OUTSIDE: Level(programs, {}, ALL_LANES) if self._lists_programs else Level(1, {}, ANY_LANES)
        }
        self._values: list[Any] = []
        with np.errstate(over="ignore"):
            for place, node in enumerate(survey.nodes):
                self._values.append(self._evaluate(place, node))

    @property
    def tells_programs_apart(self) -> bool:
        return self._lists_programs

    def value_in(self, loop: int, place: int) -> Any:
        """That of a node, in each instance of a loop that sees it."""
        node = self._nodes[place]
        return self._lift(self._values[place], place if node.name == "loop" else node.loop, loop)

    def _lift(self, value: Any, outer: int, inner: int) -> Any:
        if value is None or outer == inner:
            return value
        picks = self.levels[inner].within[outer]

        def pick(numbers: Any) -> Any:
            return numbers[picks] if np.ndim(numbers) else numbers

        if isinstance(value, Affine):
            return Affine(pick(value.base), {axis: pick(step) for axis, step in value.steps.items()})
        limits = {axis: (pick(low), pick(high)) for axis, (low, high) in value.limits.items()}
        return Box(pick(value.holds), limits, value.is_exact)

    def _evaluate(self, place: int, node: Node) -> Affine | Box | None:
        operands = [self.value_in(node.loop, each) for each in node.operands]
        if node.name == "loop":
            return self._enter_loop(place, node, operands)
        value = None if any(each is None for each in operands) else self._apply(node, operands)
        if node.bits == 1:
            return value if isinstance(value, Box) else ANY_LANES
        if isinstance(value, Affine) and node.bits < 64 and (ends := _ends(value, node.shape)):
            half = 1 << (node.bits - 1)
            value = value if np.all(ends[0] >= -half) and np.all(ends[1] < half) else None
        if not isinstance(value, Affine):
            return None if node.shape else Affine(np.int64(0), {-1 - place: np.int64(1)})
        return value

    def _enter_loop(self, place: int, node: Node, bounds: list[Affine]) -> Affine:
        outer, axis, most = self.levels[node.loop], -1 - place, None
        parents, box, index = np.arange(outer.size), ANY_LANES, Affine(np.int64(0), {axis: np.int64(1)})
        if bounds and not any(bound.steps for bound in bounds):
            lower, upper, step = (np.broadcast_to(bound.base, outer.size) for bound in bounds)
            trips = np.maximum(-((lower - upper) // np.maximum(step, 1)), 0)
            most = int(trips.max(initial=0))
            if most * outer.size <= self._most_instances:
                parents, box = np.repeat(parents, trips), ALL_LANES
                trip = np.arange(parents.size) - (np.cumsum(trips) - trips)[parents]
                index = Affine(lower[parents] + trip * step[parents], {})
            else:
                box, index = Box(np.True_, {axis: (0, trips)}, False), Affine(lower, {axis: step})
        within = {loop: picks[parents] for loop, picks in outer.within.items()} | {node.loop: parents}
        self.levels[place] = level = Level(parents.size, within, box, most)
        self.levels[place] = level._replace(box=box.meet(self._lift(outer.box, node.loop, place)))
        return index

    def _source(self, node: Node) -> Affine | Box | None:
        if node.name in ("constant", "parameter"):
            number = node.detail if node.name == "constant" else self._arguments[node.detail]
            return (
                Box(np.bool_(number), {}, True) if node.bits == 1 else Affine(_signed(number, node.bits), {})
            )
        if node.name == "num_programs":
            return Affine(np.int64(self._grid[node.detail]), {})
        if node.name == "arange":
            return Affine(np.int64(node.detail), {0: np.int64(1)} if node.shape[0] > 1 else {})
        if node.name != "program_id" or not self._lists_programs:
            return None
        numbers = np.arange(self.levels[OUTSIDE].size) // math.prod(self._grid[: node.detail])
        return self._lift(Affine(numbers % self._grid[node.detail], {}), OUTSIDE, node.loop)

    def _apply(self, node: Node, operands: list[Any]) -> Any:
        if not operands:
            return self._source(node)
        name, a, b = node.name, operands[0], operands[-1]
        if name in ("expand_dims", "permute", "reshape", "item"):
            if (moved := _moved_axes(node, self._nodes[node.operands[0]].shape)) is None:
                return None
            field = "steps" if isinstance(a, Affine) else "limits"
            return a._replace(**{field: {moved.get(axis, axis): each for axis, each in a[1].items()}})
        if name == "select":
            if not a.is_uniform or isinstance(b, Box) or b.steps or operands[1].steps:
                return None
            return Affine(np.where(a.holds, operands[1].base, b.base), {})
        if isinstance(a, Box):
            return self._on_masks(name, a, b)
        if name in _SAME:
            return a
        if name == "cmpi":
            return _compare(node.detail, a, b, node.shape)
        if name in ("addptr", "addi", "subi"):
            return _sum(a, b, -1 if name == "subi" else 1)
        if name == "muli":
            return None if a.steps and b.steps else _scaled(b, a.base) if b.steps else _scaled(a, b.base)
        if name == "shli":
            return None if b.steps or np.any((b.base < 0) | (b.base > 30)) else _scaled(a, 1 << b.base)
        if name.endswith("ui") and not all(_is_natural(each, node.shape) for each in operands):
            return None
        if name == "extui":
            return a
        if not a.steps and not b.steps:
            return Affine(_ON_SCALARS[name](a.base, b.base), {})
        ends = _ends(a, node.shape) if name.startswith("rem") and not b.steps else None
        return a if ends and np.all(ends[0] >= 0) and np.all(ends[1] < b.base) else None

    @staticmethod
    def _on_masks(name: str, a: Box, b: Box) -> Affine | Box | None:
        if name in ("splat", "broadcast", "hint"):
            return a
        if name == "andi":
            return a.meet(b)
        if not a.is_uniform or not b.is_uniform:
            return None
        if name == "extui":
            return Affine(np.asarray(a.holds, np.int64), {})
        return Box(_ON_SCALARS[name](a.holds, b.holds), {}, True) if name in ("ori", "xori") else None
