"""Random well-typed kernels whose results are the same on every target, bit for bit.

Most are small, and concentrate on one or two features: a compile costs about as much as its kernel is long.
"""

import functools
import random

from kernel_tools.fuzz.generator import (
    atomics,
    dot_flows,
    dots,
    handovers,
    pointers,
    scaled_dots,
    updates,
    views,
)
from kernel_tools.fuzz.generator.statements import Statements
from kernel_tools.fuzz.generator.tuning import tune
from kernel_tools.fuzz.program import Program, Storage


def _expression(g):
    g.define(g.pick([1, 2, 2, 3]))


def _control_flow(g):
    if not g.variables:
        g.define()
    g.pick([g.loop, g.loop, g.branch])()


# name: its weight, and what writes it
FEATURES = {
    "expression": (16, _expression),
    "control flow": (10, _control_flow),
    "store": (3, Statements.store),
    "overlap": (8, pointers.overlapping_moves),
    "negative dividend": (4, pointers.wrapped_load),
    "view load": (7, views.read_view),
    "view store": (11, views.write_view),
    "view rows": (2, views.gather_rows),
    "view pipeline": (6, views.stream_view),
    "dot loop": (9, dots.accumulate),
    "private atomic": (8, atomics.private_atomic),
    "shared atomic": (6, atomics.shared_atomic),
    "tickets": (2, atomics.take_tickets),
    "last program sums": (4, handovers.last_program_sums),
    "chain": (3, handovers.chain),
    "lock": (2, handovers.lock),
    "in place": (0, updates.in_place),
    "dot flow": (0, dot_flows.flow),
    "scaled dot loop": (0, scaled_dots.scaled_loop),
}
DOT_FLOW_SHARE, SCALED_DOT_SHARE, SPECIALIZED_SHARE = 0.05, 0.03, 0.4
IN_PLACE_SHARE = 0.1
"""It has dice of its own, and comes last, so that the seeds without it keep their programs."""
_NESTABLE = ["private atomic", "shared atomic", "view load", "view store"]
_WAITING = {"last program sums", "chain"}


class Generator(Statements):
    def add(self, feature):
        self.features.add(feature)
        FEATURES[feature][1](self)

    def nestable(self):
        return super().nestable() + [functools.partial(self.add, name) for name in _NESTABLE]

    def program(self, tuned_share, is_in_place, only=None):
        count = self.between(3, 4) if self.is_large else self.pick([1, 1, 1, 2])
        chosen = self.random.choices(list(FEATURES), [weight for weight, _ in FEATURES.values()], k=count)
        chosen = [only] if only else chosen
        self.may_return = _WAITING.isdisjoint(chosen)
        self.features |= {"large"} if self.is_large else set()
        for feature in chosen + ["in place"] * is_in_place:
            self.add(feature)
        # A tuner launches again on flags that the last launch left set, and a wait may then never end.
        tuning = tune(self) if self.may_return and self.chance(tuned_share) else None
        self.features |= {"tuned"} if tuning else set()
        for variable in self.variables:
            self.output(variable)
        self.declare("r_table", Storage("table", "int32", len(self.loaded) + 1, (*self.loaded, 0)))
        options = {
            "num_warps": self.pick([1, 2, 4, 4, 4, 8]),
            "num_stages": self.pick([1, 2, 3, 3]),
            "enable_fp_fusion": False,
            "specialize_warps": self.chance(SPECIALIZED_SHARE),
            "num_ctas": self.pick([1, 1, 1, 1, 1, 2, 2, 4, 8]),
        }
        parts = self.lines, self.arrays, self.descriptors, self.scalars, self.programs, options, tuning
        return Program(*parts, tuple(sorted(self.features))).pruned()


def generate(seed, tuned_share=0.06, only=None):
    """With `only`, the program has that feature alone."""
    dice = random.Random(f"in place {seed}")
    is_in_place, is_flow = dice.random() < IN_PLACE_SHARE, dice.random() < DOT_FLOW_SHARE
    alone = "dot flow" if is_flow else "scaled dot loop" if dice.random() < SCALED_DOT_SHARE else None
    return Generator(seed).program(tuned_share, is_in_place, only or alone)
