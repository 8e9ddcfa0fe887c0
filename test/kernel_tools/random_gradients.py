"""Random fp64 kernels, whose derived gradients are held against finite differences.

    PYTHONPATH=test python -m kernel_tools.random_gradients FIRST_SEED COUNT

They have branches, loops, masks, shared loads, stores that hide each other, and work in place.
"""

import random
import sys
import textwrap

import numpy as np

import tegula
from kernel_tools import define
from kernel_tools.differences import check_gradient, on_target

TARGETS = (
    "interpret",
    "cpu",
    "interpret",
    "cpu",
    "sim:sm_80",
    "interpret",
    "cpu",
    "interpret",
    "cpu",
    "sim:sm_90",
)
PROGRAMS, INPUT_SIZE, SLOTS = 3, 400, 2
HELPERS = """
@tegula.jit
def smooth_max(a, b):
    return tl.log(tl.exp(a) + tl.exp(b))

@tegula.jit
def recur(gate, value, next_gate, next_value):
    return gate * next_gate, value * next_gate + next_value
"""


class Generator:
    """The tiles `a`, `b` and `c` have one shape, and `s` is a scalar. All stay near 1."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rows, self.columns = self.pick(1, 2, 3, 4), self.pick(2, 4, 5, 8, 19)
        self.size, self.counters = self.rows * self.columns, []

    def pick(self, *choices):
        """A choice may be a function that makes it."""
        chosen = self.random.choice(choices)
        return chosen() if callable(chosen) else chosen

    def number(self):
        return f"{self.random.uniform(-0.9, 0.9):.3f}"

    def count(self):
        """From 0 to 4."""
        return self.pick("pid", "n", "2", "tl.load(picks + pid) % 4", *self.counters, *self.counters)

    def mask(self):
        return self.pick(
            lambda: f"col < {self.count()} + 1",
            lambda: f"(row <= {self.count()}) & (col >= 1)",
            lambda: f"i + pid * {self.size} < {self.size * 2 + 1}",
            lambda: f"(i + {self.count()}) % 3 != 0",
            lambda: f"{self.pick('a', 'b', 'c')} > {self.number()}",
        )

    def offsets(self):
        stride = self.pick(self.size, self.size, self.size - 1, 1, 0)
        return self.pick(
            lambda: f"pid * {stride} + i",
            lambda: f"pid * {stride} + {self.count()} * {self.pick(1, self.columns, 40)} + i",
            lambda: f"pid * {self.columns} + row * {self.columns * self.pick(1, 3)} + col",
            lambda: f"pid * {stride} + col * {self.rows} + row",
            lambda: f"390 - pid * {stride} - i * {self.pick(1, 2)}",
            lambda: f"pid * {stride} + {self.pick('i // 2', 'i % 3', 'col + row * 0', 'col + row')}",
            "tl.load(picks + i)",
        )

    def own(self):
        """Distinct offsets in one of the program's own slots."""
        lanes = self.pick(
            "i", "i", f"{self.size - 1} - i", f"col * {self.rows} + row", f"(i + 1) % {self.size}"
        )
        slot = self.pick("0", "1", lambda: f"({self.count()}) % {SLOTS}")
        return f"(pid * {SLOTS} + {slot}) * {self.size} + ({lanes})"

    def load(self, depth):
        pointer = self.pick(
            lambda: f"x + ({self.offsets()})",
            lambda: f"y + ({self.offsets()})",
            lambda: f"state + {self.own()}",
            "p",
        )
        other = self.pick("0.25", lambda: self.tile(depth - 1))
        return (
            f"tl.load({pointer})" if self.pick(True, False) else f"tl.load({pointer}, {self.mask()}, {other})"
        )

    def tile(self, depth):
        if depth <= 0:
            return self.pick("a", "b", "c")

        def t():
            return self.tile(depth - self.pick(1, 1, 2))

        def spread(text):
            return f"tl.broadcast_to({text}, i.shape)"

        def weights(axis):
            return f"tl.exp(b - tl.max(b, {axis}, keep_dims=True))"

        axis, backwards = self.pick(0, 1), self.pick(True, False)
        return self.pick(
            *[lambda: self.load(depth)] * 5,
            *[lambda: f"({t()} {self.pick('+', '-')} {t()}) * 0.6", lambda: f"tl.sin({t()} * {t()})"] * 2,
            lambda: f"({t()} * {self.pick('tl.cos(s)', self.number)})",
            lambda: f"tl.{self.pick('sin', 'cos', 'erf', 'sigmoid', 'abs')}({t()})",
            lambda: f"({t()} / (1.5 + tl.cos({t()})) * 0.5)",
            lambda: f"tl.{self.pick('log', 'sqrt', 'rsqrt')}(1.2 + tl.sin({t()}))",
            lambda: f"tl.{self.pick('maximum', 'minimum')}({t()}, {t()} + {self.number()})",
            lambda: f"tl.where({self.mask()}, {t()}, {t()})",
            lambda: f"tl.where(a > 0.1, tl.sqrt(a - 0.05), {t()})",
            lambda: spread(f"tl.sin(tl.{self.pick('sum', 'max', 'min')}({t()}, {axis}, keep_dims=True))"),
            lambda: spread(f"tl.reduce(tl.sin({t()}), {axis}, smooth_max, keep_dims=True) - 1"),
            lambda: f"tl.softmax({t()}, {axis})",
            lambda: f"{weights(axis)} / (tl.sum({weights(self.pick(0, 1))}, {axis}, keep_dims=True))",
            lambda: f"tl.sin(tl.cumsum({t()}, {axis}, reverse={backwards}))",
            lambda: f"tl.associative_scan((tl.sin({t()}) * 0.5, {t()}), {axis}, recur, {backwards})[1]",
            lambda: f"tl.sort({t()}, {axis}, descending={backwards})",
            lambda: f"tl.gather({t()}, (i * i + {self.count()}) % {(self.rows, self.columns)[axis]}, {axis})",
            lambda: f"tl.flip({t()}, {axis})",
            lambda: f"tl.reshape(tl.trans({t()}), i.shape)",
            lambda: f"tl.sin(tl.dot(tl.dot({t()}, tl.trans({t()})), {t()}, {t()}) * 0.2)",
        )

    def condition(self):
        return self.pick(
            lambda: f"{self.count()} {self.pick('>', '==', '!=')} 1", lambda: f"s > {self.number()}"
        )

    def write(self):
        value, mask = self.tile(2), self.pick("", lambda: f", {self.mask()}")
        return self.pick(
            *[lambda: f"tl.store(out + {self.own()}, {value}{mask})"] * 2,
            lambda: f"tl.store(state + {self.own()}, {value}{mask})",
            lambda: f"tl.atomic_add(sums + ({self.offsets()}), {value}{mask})",
        )

    def loop(self, depth):
        counter = f"k{len(self.counters)}"
        bounds = self.pick(
            "n", "3", self.count, lambda: f"{self.count()}, -1, -1", lambda: f"1, {self.count()} + 1, 2"
        )
        self.counters.append(counter)
        body = self.block(depth - 1)
        leaves = self.pick(
            "",
            "",
            lambda: (
                f"\n    if {self.condition()}:\n        {self.pick('break', 'continue')}\n{self.block(0)}"
            ),
        )
        self.counters.pop()
        if self.random.random() < 0.75:
            return f"for {counter} in range({bounds}):\n{body}{leaves}"
        return f"{counter} = 0\nwhile ({counter} < 3) & (s < 0.8):\n    {counter} += 1\n{body}{leaves}"

    def statement(self, depth):
        name = self.pick("a", "b", "c")
        simple = [
            *[lambda: f"{name} = {self.tile(2)}"] * 3,
            lambda: f"{name} += {self.load(1)} * 0.3",
            lambda: f"s = tl.sin(tl.sum({self.tile(1)}) + s)",
            lambda: self.pick(
                "a, b = b, a", "a, b, c = c, a, b", "p += 1", "p = y + i", "p = tl.where(col > 0, p, x + i)"
            ),
            self.write,
        ]
        nested = [
            *[lambda: self.loop(depth)] * 2,
            lambda: (
                f"if {self.condition()}:\n{self.block(depth - 1)}"
                + self.pick("", "", "\n    return", lambda: f"\nelse:\n{self.block(depth - 1)}")
            ),
        ]
        return self.pick(*simple, *(nested if depth > 0 else ()))

    def block(self, depth, most=3):
        statements = [self.statement(depth) for _ in range(self.random.randint(1, most))]
        return textwrap.indent("\n".join(statements), "    ")

    def source(self):
        return f"""
@tegula.jit
def kernel(x, y, state, out, sums, picks, n):
    row, col = tl.arange(0, {self.rows})[:, None], tl.arange(0, {self.columns})[None, :]
    pid, i = tl.program_id(0), row * {self.columns} + col
    p = x + pid * {self.size} + i
    a, b, c, s = tl.load(p), tl.load(y + i), tl.load(x + 300 + i), tl.sin(tl.load(y + pid))
    tl.store(out + pid * {SLOTS * self.size}, s)
{self.block(2, 5)}
    tl.store(out + {self.own()}, a * b + c * s)
"""


def check(seed, target=None):
    generator, rng = Generator(seed), np.random.default_rng(seed)
    source = generator.source()
    kernel, own = define(HELPERS + source)["kernel"], PROGRAMS * SLOTS * generator.size
    sizes = {"x": INPUT_SIZE + 200, "y": INPUT_SIZE + 200, "state": own, "sums": INPUT_SIZE + 200}
    arrays = {name: rng.uniform(-1, 1, size) for name, size in sizes.items()}
    arrays |= {"out": np.full(own, np.nan), "picks": rng.integers(0, 60, 80, np.int32)}
    written = [
        "out",
        *(name for name in ("state", "sums") if f"store({name}" in source or f"add({name}" in source),
    ]
    # Tapes are often too short, but not the logs of what was read back, which must fit.
    room = 1 << 22 if "state" in written else generator.pick(1 << 22, 12 * 64 * generator.size + 2048)
    try:
        with on_target(target or TARGETS[seed % len(TARGETS)]):
            backward = tegula.grad(kernel, clear="state", scratch_bytes=room)
            check_gradient(kernel, (PROGRAMS,), written, tolerance=1e-5, grad=backward, **arrays, n=3)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {type(error).__name__}: {error}\n{source}") from error


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failures = 0
    with tegula.sim.checking_global_races():
        for seed in range(first, first + count):
            try:
                check(seed)
            except AssertionError as error:
                failures += 1
                print(error, flush=True)
    print(f"{count - failures} of {count} agree")
    sys.exit(failures > 0)
