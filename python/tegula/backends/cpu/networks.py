"""Bitonic networks over integer keys in memory, several steps for each trip through the registers.

A step puts each key in order with the one at its position xor a pattern. A sort takes the lanes as
the *highest* bits of a position, so all but a few steps compare whole vectors and need no shuffle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tegula import ir
from tegula.backends.cpu.code import CpuBuilder, Int
from tegula.backends.cpu.shuffles import interleaved, transposed

_GROUP_BITS = 3  # Eight vectors at a time leave registers to work with.


class _Step(NamedTuple):
    """The pattern's bits in the number of a vector, and in that of a lane."""

    vectors: int
    lanes: int


def _top(bits: int) -> int:
    return 1 << bits.bit_length() >> 1


def _halvings(size: int) -> list[int]:
    return [size >> level for level in range(1, size.bit_length())]


def _extended(basis: list[int], pattern: int) -> list[int]:
    """A basis whose xors also give `pattern`. No member has another's top bit."""
    for member in basis:
        pattern ^= member if pattern & _top(member) else 0
    if not pattern:
        return basis
    return sorted([pattern, *(member ^ pattern if member & _top(pattern) else member for member in basis)])


def _trips(steps: Sequence[_Step]) -> Iterator[tuple[list[int], tuple[_Step, ...]]]:
    """Neighbouring steps that stay within small groups of vectors.

    A group is one vector, xor any members of the basis. The steps now count vectors within their group.
    """
    while steps:
        basis: list[int] = []
        taken = 0
        while taken < len(steps) and len(larger := _extended(basis, steps[taken].vectors)) <= _GROUP_BITS:
            basis, taken = larger, taken + 1
        bits = [_top(member) for member in basis]
        local = [
            _Step(sum(1 << at for at, bit in enumerate(bits) if step.vectors & bit), step.lanes)
            for step in steps[:taken]
        ]
        yield basis, tuple(local)
        steps = steps[taken:]


@dataclass(frozen=True)
class Network:
    """For `size` keys, which is a power of two above 1."""

    code: CpuBuilder
    element: str
    size: int

    @property
    def width(self) -> int:
        return min(self.size, self.code.machine.vector_bytes // ir.size_of(self.element))

    @property
    def _count(self) -> int:
        return self.size // self.width

    @property
    def _vector_bytes(self) -> int:
        return self.width * ir.size_of(self.element)

    def sort(self, keys: ir.Value, target: ir.Value) -> None:
        """Writes the keys to `target` in rising order, and leaves them in some other order."""
        patterns = [
            pattern
            for merged in reversed(_halvings(2 * self.size)[:-1])
            for pattern in (merged - 1, *_halvings(merged)[1:])
        ]

        def body(keys: ir.Value, target: ir.Value) -> None:
            self._run([_Step(pattern % self._count, pattern // self._count) for pattern in patterns], keys)
            self._read_out(keys, target)

        self.code.call_shared(("sort", self.element, self.size), [keys, target], body)

    def merge(self, keys: ir.Value) -> None:
        """`tile.bitonic_merge`, in place."""
        self._run([_Step(*divmod(pattern, self.width)) for pattern in _halvings(self.size)], keys)

    def _run(self, steps: Sequence[_Step], keys: ir.Value) -> None:
        for basis, local in _trips(steps):
            self._trip(keys, [member * self._vector_bytes for member in basis], local)

    def _trip(self, keys: ir.Value, basis: list[int], steps: tuple[_Step, ...]) -> None:
        code = self.code

        def body(keys: ir.Value, groups: ir.Value, tops: ir.Value, *basis: ir.Value) -> None:
            members = [code.integer(0)]
            for pattern in basis:
                members += [code.op(ir.XOrIOp, member, pattern) for member in members]

            def group(_: Int, carried: list[ir.Value]) -> list[ir.Value]:
                (first,) = carried
                places = [code.pointer(code.op(ir.XOrIOp, first, member), keys) for member in members]
                vectors = [code.load(place, self.element, self.width) for place in places]
                for step in steps:
                    self._exchange(vectors, step)
                for place, vector in zip(places, vectors, strict=True):
                    code.store(place, vector)
                # The next offset that has none of the top bits: a carry runs through them.
                carried_past = code.add(code.op(ir.OrIOp, first, tops), self._vector_bytes)
                return [code.op(ir.AndIOp, carried_past, code.sub(-1, tops))]

            code.repeat(0, groups, 1, group, [code.integer(0)])

        numbers = self._count >> len(basis), sum(map(_top, basis)), *basis
        key = "network", self.element, self.width, steps
        code.call_shared(key, [keys, *map(code.integer, numbers)], body)

    def _exchange(self, vectors: list[ir.Value], step: _Step) -> None:
        code, lanes = self.code, range(self.width)
        across = [lane ^ step.lanes for lane in lanes]
        upper = [lane + self.width * bool(lane & _top(step.lanes)) for lane in lanes]
        for at in (at for at in range(len(vectors)) if not at & _top(step.vectors)):
            own, other = vectors[at], vectors[at ^ step.vectors]
            other = code.shuffle(other, other, across) if step.lanes else other
            low, high = code.min(own, other), code.max(own, other)
            if step.lanes:
                low, high = (
                    code.shuffle(low, high, upper),
                    code.shuffle(high, low, [upper[x] for x in across]),
                )
            vectors[at ^ step.vectors] = high
            vectors[at] = low

    def _read_out(self, keys: ir.Value, target: ir.Value) -> None:
        """Lane by lane, which is the order of the positions."""
        code, size, together = self.code, ir.size_of(self.element), min(self._count, self.width)

        def block(first: Int, _: object) -> None:
            offsets = (code.mul(code.add(first, at), self._vector_bytes) for at in range(together))
            vectors = [code.load(code.pointer(offset, keys), self.element, self.width) for offset in offsets]
            if together < self.width:
                code.store(target, interleaved(code, vectors))
                return
            for lane, vector in enumerate(transposed(code, vectors)):
                code.store(code.pointer(code.mul(code.add(first, lane * self._count), size), target), vector)

        code.repeat(0, self._count, together, block)
