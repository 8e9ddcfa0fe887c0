"""Decides how one launch treats each array and its gradient, from the elements that its accesses touch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tegula import byte_ranges
from tegula.arguments.adapters import is_mock
from tegula.arguments.binding import occupies_memory
from tegula.arguments.buffers import numpy_dtype
from tegula.backends.interface import Buffer, Grid
from tegula.byte_ranges import ByteRange
from tegula.elements import BY_SIGNATURE
from tegula.errors import ArgumentError
from tegula.gradients import strategy
from tegula.gradients.footprints import (
    Footprint,
    are_apart_by,
    are_disjoint,
    cells_of,
    touch_once,
)
from tegula.gradients.indices import Indices
from tegula.gradients.layouts import is_dense
from tegula.gradients.strategy import Gradient, Strategy
from tegula.gradients.surveys import LOAD, OUTSIDE, STORE, UPDATE, Access, Survey

WIDE_TYPES = "fp32", "fp64"
_ATOMIC_COST = 4
"""On the CPU, that of adding an element atomically over that of zeroing and summing one of a private copy."""
_ASSUMED_TRIPS = 16


class Staging(NamedTuple):
    """Scratch memory that stands in for some arrays, or for their gradients, during the launch."""

    offsets: Mapping[str, int]
    """Of each array, in elements from the first."""
    span: tuple[int, int]
    """The elements that it holds, counted likewise."""
    dtype: str
    starts_as_copy: bool
    """Otherwise it starts as zeros."""
    is_returned: bool
    """Whether it goes back: in place of the original if it began as a copy, and otherwise added to it."""
    copies: int = 1

    @property
    def stride(self) -> int:
        """From one copy to the next. No two share a cache line."""
        return -((self.span[0] - self.span[1]) // 16) * 16


@dataclass
class Schedule:
    strategy: Strategy
    argument_copies: list[Staging]
    stagings: list[Staging]
    zeroed: list[str]
    """The gradients that the launch zeroes first."""
    trips: list[int | None]
    """The most iterations of each loop, where no data decides that."""
    needs_tape: bool = False
    workers: int = 0
    """With none, each program of the forward kernel has one of its own."""
    slots: Sequence[int] = ()
    tape_bytes: int = 0
    """Those of one worker."""
    shares: dict[str, int] = field(default_factory=dict)
    """The elements in a worker's private copy of a gradient, or in a program's own part of it."""


class Wishes(NamedTuple):
    overwritten: Collection[str]
    """The arrays whose gradients are not to be added into."""
    cleared: Collection[str]
    """The written arrays whose earlier contents want a gradient, even if the kernel never reads them."""
    scratch_bytes: int
    threads: int | None
    """On the CPU."""


def is_float(array: Buffer) -> bool:
    return BY_SIGNATURE[array.dtype].is_float


def itemsize(array: Buffer) -> int:
    return numpy_dtype(array.dtype).itemsize


def size_in_elements(array: Buffer) -> int:
    return (array.extent[1] - array.extent[0]) // itemsize(array)


def _distance(array: Buffer, first: Buffer) -> float:
    return (array.address - first.address) / itemsize(first)


class Scheduler:
    def __init__(
        self, kernel_name: str, survey: Survey, names: Sequence[str], values: Sequence[Any], grid: Grid | None
    ) -> None:
        """With no grid it proves nothing, so what it decides serves any launch."""
        self._kernel_name, self._survey = kernel_name, survey
        self._arrays = {
            name: each for name, each in zip(names, values, strict=True) if isinstance(each, Buffer)
        }
        self._indices = indices = grid and Indices(survey, values, grid)
        self._programs = math.prod(grid) if grid else None
        self._accesses = [(names[each.argument], each) for each in survey.accesses]
        self._cells = [cells_of(each, survey, indices) if indices else None for each in survey.accesses]

    def _refuse(self, reason: str) -> ArgumentError:
        return ArgumentError(f"cannot differentiate this launch of {self._kernel_name}: {reason}")

    def _places(self, names: Collection[str], *kinds: str) -> list[int]:
        return [
            place
            for place, (name, access) in enumerate(self._accesses)
            if name in names and access.kind in (kinds or (access.kind,))
        ]

    def _footprints(self, places: Sequence[int], arrays: Mapping[str, Buffer]) -> list[Footprint]:
        chosen = ((self._cells[place], arrays[self._accesses[place][0]]) for place in places)
        return [Footprint(cells, array.address, itemsize(array)) for cells, array in chosen]

    def _window(self, name: str, array: Buffer) -> ByteRange:
        """The bytes that accesses to `name` may touch, if `array` stands for it."""
        own = self._arrays[name]
        low, high = ((end - own.address) // itemsize(own) for end in own.storage)
        found = [self._cells[place] for place in self._places([name])]
        known = [cells for cells in found if cells is not None and cells.starts.size]
        reaches = [(int(each.starts.min()), int((each.starts + each.lengths).max())) for each in known]
        if not any(cells is None for cells in found):
            low = max(low, min((reach[0] for reach in reaches), default=0))
            high = min(high, max((reach[1] for reach in reaches), default=0))
        size = itemsize(array)
        for cells, reach in zip(known, reaches, strict=True):
            touched = array.address + reach[0] * size, array.address + reach[1] * size
            if (
                cells.is_exact
                and array is not own
                and not is_mock(array)
                and not byte_ranges.contains(array.storage, touched)
            ):
                raise self._refuse(
                    f"it touches the elements from {reach[0]} to {reach[1] - 1} of `{name}`, and not all of "
                    "them lie in the gradient"
                )
        low = max(array.address + low * size, array.storage[0])
        return low, max(min(array.address + high * size, array.storage[1]), low)

    def _groups(self, arrays: Mapping[str, Buffer]) -> list[dict[str, Buffer]]:
        """Those of the arrays that are accessed, gathered wherever their accesses may meet."""
        windows = {name: self._window(name, array) for name, array in arrays.items() if self._places([name])}
        shared = {
            name: window
            for name, window in windows.items()
            if occupies_memory(arrays[name]) and not byte_ranges.is_empty(window)
        }
        groups = [
            {name: arrays[name] for name, window in shared.items() if byte_ranges.contains(merged, window)}
            for merged in byte_ranges.merge(shared.values())
        ]
        return groups + [{name: arrays[name]} for name in windows if name not in shared]

    def _staging(self, group: Mapping[str, Buffer], size: int, *fields: Any) -> Staging:
        first = next(iter(group.values())).address
        offsets = {name: (array.address - first) // size for name, array in group.items()}
        ends = [(end - first) // size for name, array in group.items() for end in self._window(name, array)]
        return Staging(offsets, (min(ends), max(ends)), *fields)

    def _common_loop(self, first: Access, second: Access) -> int:
        def around(loop: int) -> list[int]:
            return [loop] if loop == OUTSIDE else [loop, *around(self._survey.nodes[loop].loop)]

        return next(loop for loop in around(first.loop) if loop in around(second.loop))

    def _may_see(self, load: int, write: int, group: Mapping[str, Buffer]) -> bool:
        loop = self._common_loop(self._accesses[load][1], self._accesses[write][1])
        is_earlier = load < write and not self._survey.synchronises
        if is_earlier and loop == OUTSIDE:
            return False
        loaded, written = self._footprints([load, write], group)
        return not (is_earlier and are_apart_by(loop, [loaded, written])) and not are_disjoint(
            [loaded], [written]
        )

    def _read_back(self, group: Mapping[str, Buffer]) -> dict[str, Buffer]:
        """Its arrays through which a value may go from a store to a load."""
        linked: set[str] = set()
        for load, write in itertools.product(self._places(group, LOAD), self._places(group, STORE, UPDATE)):
            pair = {self._accesses[load][0], self._accesses[write][0]}
            if not pair <= linked and self._may_see(load, write, group):
                linked |= pair
        return {name: array for name, array in group.items() if name in linked}

    def _lie_alike(self, a: str, b: str, gradients: Mapping[str, Buffer]) -> bool:
        return all(
            a in arrays and b in arrays and arrays[a].dtype == arrays[b].dtype
            for arrays in (self._arrays, gradients)
        ) and _distance(self._arrays[b], self._arrays[a]) == _distance(gradients[b], gradients[a])

    def _check_overlaps(self, group: Mapping[str, Buffer], gradients: Mapping[str, Buffer]) -> None:
        for a, b in itertools.permutations(group, 2):
            if group[a].dtype != group[b].dtype:
                raise self._refuse(f"the gradients of `{a}` and `{b}` overlap, but have different types")
            if not self._lie_alike(a, b, gradients) and not are_disjoint(
                self._footprints(self._places([a], STORE, UPDATE), group),
                self._footprints(self._places([b]), group),
            ):
                raise self._refuse(
                    f"the gradients of `{a}` and `{b}` overlap where those arrays do not. Give each its own"
                )

    def _check_inputs_survive(self, gradients: Mapping[str, Buffer], changed: Collection[str]) -> None:
        for name, (other, array) in itertools.product(changed, self._arrays.items()):
            is_read = self._places([other], LOAD) and occupies_memory(array)
            if is_read and byte_ranges.overlap(gradients[name].extent, array.extent):
                raise self._refuse(f"the gradient of `{name}` overlaps `{other}`, which it is computed from")

    def _traffic(self, places: Sequence[int]) -> int:
        """About how many elements these accesses touch."""
        assert self._indices is not None
        total = 0
        for access in (self._accesses[place][1] for place in places):
            level = self._indices.levels[access.loop]
            runs = level.size * (1 if level.box.is_exact else level.most_trips or _ASSUMED_TRIPS)
            total += max(runs, self._programs or 0) * math.prod(self._survey.nodes[access.pointer].shape)
        return total

    def _takes(self, group: Mapping[str, Buffer], must_clear: bool) -> str:
        stores, updates = (self._footprints(self._places(group, kind), group) for kind in (STORE, UPDATE))
        if stores and not (touch_once(stores) and are_disjoint(stores, updates)):
            return strategy.SWAP
        return strategy.CLEAR if stores and must_clear else strategy.KEEP

    def _adds(self, group: Mapping[str, Buffer], wishes: Wishes, room: int) -> str:
        loads, (first, *others) = self._places(group, LOAD), group.values()
        footprints, is_only_read = self._footprints(loads, group), not self._places(group, STORE, UPDATE)
        may_be_fresh = is_only_read and not others and next(iter(group)) in wishes.overwritten
        prefers_once = first.dtype not in WIDE_TYPES or wishes.threads is None
        if (may_be_fresh or prefers_once) and touch_once(footprints):
            if may_be_fresh and self._covers(next(iter(group)), first):
                return strategy.FRESH
            if prefers_once:
                return strategy.ONCE
        if wishes.threads is None or self._programs is None:
            return strategy.ATOMIC
        workers = min(wishes.threads, self._programs)
        if (
            may_be_fresh
            and first.dtype in WIDE_TYPES
            and self._is_shared_out(footprints, first, self._programs)
        ):
            return strategy.OWNED
        if self._programs == 1 or are_apart_by(OUTSIDE, self._footprints(self._places(group), group)):
            return strategy.EXCLUSIVE
        if workers == 1:
            return strategy.SERIAL
        elements = workers * self._staging(group, itemsize(first), "", False, False).stride
        pays = elements <= _ATOMIC_COST * self._traffic(loads) and elements * max(itemsize(first), 4) <= room
        return strategy.PRIVATE if is_only_read and pays else strategy.ATOMIC

    @staticmethod
    def _is_shared_out(footprints: Sequence[Footprint], gradient: Buffer, programs: int) -> bool:
        share, rest = divmod(size_in_elements(gradient), programs)
        is_plain = not rest and gradient.address == gradient.extent[0] and is_dense(gradient)
        return is_plain and all(
            cells is not None and cells.lie_in_shares(share) for cells, _, _ in footprints
        )

    def _covers(self, name: str, gradient: Buffer) -> bool:
        """Given that no element is loaded twice: whether each is loaded."""
        found = [self._cells[place] for place in self._places([name])]
        loaded = sum(cells.size for cells in found if cells is not None and cells.is_exact)
        is_inside = self._window(name, gradient) == gradient.extent and is_dense(gradient)
        return is_inside and loaded == size_in_elements(gradient)

    def _trips(self) -> list[int | None]:
        return [
            self._indices.levels[loop].most_trips if self._indices else None for loop in self._survey.loops
        ]

    def _replay(self, schedule: Schedule, gradients: Mapping[str, Buffer]) -> list[dict[str, Buffer]]:
        """Returns the groups that carry values from stores to loads, and have no gradient for that."""
        intermediates = []
        for group in self._groups(self._arrays):
            if not (linked := self._read_back(group)):
                continue
            schedule.argument_copies.append(self._staging(group, 1, "u8", True, False))
            first, *others = linked
            if not any(map(is_float, linked.values())):
                continue
            if is_new := gradients.keys().isdisjoint(linked):
                intermediates.append(linked)
            for other in others:
                if not self._lie_alike(first, other, linked if is_new else gradients):
                    raise self._refuse(
                        f"`{first}` and `{other}` overlap, and it may load from one what it stored in the "
                        "other. They need one type, and gradients that overlap in the same way"
                    )
        return intermediates

    def schedule(self, gradients: Mapping[str, Buffer], wishes: Wishes) -> Schedule:
        if not self._places(gradients, STORE, UPDATE):
            written = dict.fromkeys(name for name, access in self._accesses if access.kind != LOAD)
            floats = ", ".join(f"`{name}`" for name in written if is_float(self._arrays[name]))
            advice = f"add that of one of {floats}" if floats else "it writes no array of floats"
            raise self._refuse(f"`grads` has no incoming gradient, so every other would be zero: {advice}")
        schedule, chosen = Schedule(Strategy((), (), ()), [], [], [], self._trips()), []
        for group in self._replay(schedule, gradients):
            first = next(iter(group.values()))
            wide = "fp64" if first.dtype == "fp64" else "fp32"
            schedule.stagings.append(self._staging(group, itemsize(first), wide, False, False))
            adds = self._adds(group, wishes, 0)
            chosen += [Gradient(name, adds, self._takes(group, True), True) for name in group]

        room = wishes.scratch_bytes
        changed: list[str] = []
        for group in self._groups(gradients):
            self._check_overlaps(group, gradients)
            first = next(iter(group.values()))
            is_read, is_written = bool(self._places(group, LOAD)), bool(self._places(group, STORE, UPDATE))
            is_wanted = is_read or any(name in wishes.cleared for name in group) or self._programs is None
            takes = self._takes(group, is_wanted)
            adds = self._adds(group, wishes, room) if is_read else strategy.ONCE
            chosen += [
                Gradient(name, adds, takes, takes != strategy.KEEP or (is_read and is_written))
                for name in group
            ]
            changed += group if is_read or (is_wanted and takes != strategy.KEEP) else ()

            sums = adds not in (strategy.ONCE, strategy.FRESH) or takes == strategy.SWAP
            spares_original = takes == strategy.SWAP and not is_wanted
            if (sums and first.dtype not in WIDE_TYPES) or spares_original or adds == strategy.PRIVATE:
                copies = min(wishes.threads or 1, self._programs or 1) if adds == strategy.PRIVATE else 1
                wide = "fp64" if first.dtype == "fp64" else "fp32"
                schedule.stagings.append(
                    self._staging(group, itemsize(first), wide, is_written, is_wanted, copies)
                )
                room -= (copies > 1) * copies * schedule.stagings[-1].stride * max(itemsize(first), 4)
            if adds == strategy.PRIVATE:
                schedule.shares |= dict.fromkeys(group, schedule.stagings[-1].stride)
            elif adds == strategy.OWNED:
                schedule.shares |= dict.fromkeys(group, size_in_elements(first) // (self._programs or 1))

        self._check_inputs_survive(gradients, changed)
        spared = {
            each.name for each in chosen if each.adds in (strategy.FRESH, strategy.OWNED) or each.is_ordered
        }
        schedule.zeroed = [
            name
            for name in wishes.overwritten
            if name not in spared and not self._places([name], STORE, UPDATE)
        ]
        replayed = tuple(name for copy in schedule.argument_copies for name in copy.offsets)
        unbounded = tuple(loop for loop, trips in enumerate(schedule.trips) if trips is None)
        schedule.needs_tape = bool(self._survey.loops or self._survey.scatters or replayed)
        order = list(self._arrays)
        schedule.strategy = Strategy(
            tuple(sorted(chosen, key=lambda each: order.index(each.name))), replayed, unbounded
        )
        return schedule
