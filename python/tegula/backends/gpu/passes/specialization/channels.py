"""Rings of buffers that one role, their owner, lends to others, and the two mbarriers of each slot.

    owner:     acquire; write; lend
    borrower:                       borrow; read; give_back

Every role counts through the slots alike. A fresh mbarrier lets a wait for the parity before its first phase
pass, so each slot is acquired at once the first time.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.marks import OWNER, ROLE, SIGNALS
from tegula.backends.gpu.passes.async_copies import make_mbarriers
from tegula.backends.gpu.passes.specialization.roles import Role
from tegula.backends.gpu.passes.variables import Variables


class Signature(NamedTuple):
    """Loops that follow each other share a channel if they agree in this."""

    owner: Role
    types: tuple[str, ...]
    slots: int
    lent: int
    returned: int
    """How many arrivals end a phase of each mbarrier."""
    is_multicast: bool
    """Whether other blocks' owners fill the slots too, and so must have them back."""


def create(
    role: Role,
    builder: ir.Builder,
    kind: type[ir.Operation],
    operands: Iterable[ir.Value] = (),
    **attributes: object,
) -> ir.Operation:
    return builder.create(kind, operands, attributes={**attributes, ROLE: role})


def arrive(role: Role, builder: ir.Builder, *operands: ir.Value, signals: str | None = None) -> None:
    """Each warp for itself, so that none waits for another."""
    by = "dots" if role == Role.MULTIPLIER else "warps"
    create(role, builder, ir.MBarrierArriveOp, operands, by=by, **{SIGNALS: signals})


class Channel:
    def __init__(self, start: ir.Builder, variables: Variables, signature: Signature) -> None:
        """`start` is before the partitions."""
        self.owner, self._slots, self._variables = signature.owner, signature.slots, variables
        self._signals = "all" if signature.is_multicast else None
        marks = {"slots": self._slots, OWNER: self.owner}
        self.rings = [start.create(ir.AllocOp, (), [each], marks).result for each in signature.types]
        self._lent = make_mbarriers(start, self._slots, signature.lent)
        self._returned = make_mbarriers(start, self._slots, signature.returned)
        self._slot, self._previous, self._parity = (variables.new(0) for _ in range(3))
        self._has_own_count = True

    def keep_step_with(self, other: Channel) -> None:
        """It has as many slots, and advances in the same places, so one count serves both."""
        self._slot, self._previous, self._parity = other._slot, other._previous, other._parity
        self._has_own_count = False

    def _at(self, builder: ir.Builder, ring: ir.Value, variable: int) -> ir.Value:
        if self._slots == 1:
            return ring
        return builder.op(ir.SlotOp, ring, self._variables.read(builder, variable))

    def buffer(self, builder: ir.Builder, position: int) -> ir.Value:
        return self._at(builder, self.rings[position], self._slot)

    def lent(self, builder: ir.Builder) -> ir.Value:
        """The mbarrier on which the owner arrives."""
        return self._at(builder, self._lent, self._slot)

    def acquire(self, builder: ir.Builder) -> None:
        parity = builder.op(
            ir.XOrIOp, self._variables.read(builder, self._parity), builder.constant(1, "i32")
        )
        mbarrier = self._at(builder, self._returned, self._slot)
        create(self.owner, builder, ir.MBarrierWaitOp, [mbarrier, parity, *self.rings])

    def borrow(self, role: Role, builder: ir.Builder) -> None:
        parity = self._variables.read(builder, self._parity)
        create(role, builder, ir.MBarrierWaitOp, [self.lent(builder), parity])

    def give_back(self, role: Role, builder: ir.Builder) -> None:
        arrive(role, builder, self._at(builder, self._returned, self._slot), signals=self._signals)

    def give_back_previous(self, role: Role, builder: ir.Builder, exists: ir.Value) -> None:
        arrive(
            role, builder, self._at(builder, self._returned, self._previous), exists, signals=self._signals
        )

    def advance(self, builder: ir.Builder) -> None:
        if not self._has_own_count:
            return
        variables, one = self._variables, builder.constant(1, "i32")
        slot, parity = (variables.read(builder, each) for each in (self._slot, self._parity))
        if self._slots > 1:
            following = builder.op(ir.AddIOp, slot, one)
            wraps = builder.compare("eq", following, builder.constant(self._slots, "i32"))
            variables.write(builder, self._previous, slot)
            variables.write(builder, self._slot, builder.select(wraps, builder.constant(0, "i32"), following))
            one = builder.op(ir.ExtUIOp, wraps, type="i32")
        variables.write(builder, self._parity, builder.op(ir.XOrIOp, parity, one))

    def _await_all(self, builder: ir.Builder, ring: ir.Value, freed: Sequence[ir.Value]) -> None:
        slot, parity = (self._variables.read(builder, each) for each in (self._slot, self._parity))
        for number in (builder.constant(each, "i32") for each in range(self._slots)):
            is_of_last_round = builder.op(ir.ExtUIOp, builder.compare("sge", number, slot), type="i32")
            operands = (
                builder.op(ir.SlotOp, ring, number),
                builder.op(ir.XOrIOp, parity, is_of_last_round),
                *freed,
            )
            create(self.owner, builder, ir.MBarrierWaitOp, operands)

    def await_fills(self, builder: ir.Builder) -> None:
        """The owner waits until all that it has started to write has arrived."""
        self._await_all(builder, self._lent, ())

    def drain(self, builder: ir.Builder) -> None:
        """The owner waits until it has every slot back, after which their memory is free."""
        self._await_all(builder, self._returned, self.rings)
