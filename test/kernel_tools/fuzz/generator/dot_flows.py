"""Dots that feed each other through loops and branches, which decide where results stay and who waits."""

from kernel_tools.fuzz.generator.state import MAX_TRIPS, Index, Variable, row_major
from kernel_tools.fuzz.generator.views import View

_PAIRED = 256, 64
"""With a right operand from a view, two blocks of a cluster multiply it together."""


class _Flow:
    def __init__(self, g):
        self.g, self.dtype = g, g.pick(["float16", "float16", "bfloat16", "float32", "int8"])
        self.shape = g.pick([(64, 32), (64, 32), (128, 32), (48, 48), (256, 32), (64, 64), (16, 32), _PAIRED])
        total = "int32" if self.dtype == "int8" else "float32"
        self.totals = [Variable(g.name("v"), total, self.shape) for _ in range(g.between(1, 2))]
        self.zeros, self.loaded = f"tl.zeros({self.shape}, tl.{total})", []
        self.kept = f"o_{self.dtype} + {g.written} + {row_major(self.shape)}" if g.chance(0.25) else None
        self.is_paired = self.shape == _PAIRED
        self.kept = None if self.is_paired else self.kept
        g.written += 0 if self.is_paired else self.shape[0] * self.shape[1]
        shapes = [each for each in (self.shape, (self.shape[1],) * 2) if g.chance(0.4)]
        self.always_viewed = [(_PAIRED[1],) * 2] * self.is_paired
        shapes = dict.fromkeys(shapes + self.always_viewed)
        views = {each: View(g, self.dtype, each, contents="whole", walks=0) for each in shapes}
        self.views = {each: view.walk(0, "STEP")[0] for each, view in views.items()}

    def total(self):
        return self.g.pick(self.totals).name

    def small(self):
        return f"tl.where({self.total()} > 0, 1, -2).to(tl.{self.dtype})"

    def load(self, shape):
        g = self.g
        if (known := [name for name, each in self.loaded if each == shape]) and g.chance(0.3):
            return g.pick(known)
        step = g.counters[-1].text if g.loops else "pid"
        if shape in self.always_viewed:
            text = self.views[shape].replace("STEP", step) + g.pick(["", ".T"])
        elif g.chance(0.25) and not self.is_paired:
            text = f"tl.load(w_{self.dtype} + {step} * 16 - 4096 + {row_major(shape[::-1])}).T"
        elif shape in self.views and g.chance(0.6):
            text = self.views[shape].replace("STEP", step)
        else:
            offsets = f"({row_major(shape)}) % 8000" if self.is_paired else row_major(shape)
            text = f"tl.load(w_{self.dtype} - {g.between(0, 9) * 16} * {step} - 4096 + {offsets})"
        self.loaded.append((g.name("t"), shape))
        g.emit(f"{self.loaded[-1][0]} = {text}")
        return self.loaded[-1][0]

    def multiply(self):
        g, x = self.g, self.total()
        a = self.small() if g.chance(0.3) else None
        a = a or (f"tl.load({self.kept})" if self.kept and g.chance(0.4) else self.load(self.shape))
        b = self.load((self.shape[1],) * 2)
        g.emit(f"{x} = tl.dot({a}, {b}, {g.pick([x, x, x, f'-{x}', self.total(), None])})")

    def output(self, total):
        """One that is too large to store gives its sums along both axes."""
        if not self.is_paired:
            return self.g.output(total)
        for axis in (0, 1):
            self.g.output(Variable(f"tl.sum({total.name}, {axis})", total.dtype, (self.shape[1 - axis],)))

    def other(self):
        g, x, y = self.g, self.total(), self.total()
        lines = [f"{x} = {self.zeros}", f"{x}, {y} = {y}, {x}", f"{x} = tl.maximum({x}, {y})"]
        lines += [f"tl.store({self.kept}, {self.small()})"] * 2 * bool(self.kept)
        if g.chance(0.3):
            self.output(g.pick(self.totals))
        else:
            g.emit(g.pick(lines))

    def nested(self, depth):
        g, loaded, i = self.g, list(self.loaded), self.g.name("i")
        if g.chance(0.3):
            with g.inside(f"if {g.pick(g.counters).text} % 2 == {g.between(0, 1)}:"):
                self.statements(depth - 1)
        elif g.chance(0.15):
            g.emit(f"{i} = 0")
            with g.inside(f"while {i} < {g.trips()}:", Index(i, 0, MAX_TRIPS)):
                self.statements(depth - 1)
                g.emit(f"{i} += 1")
        else:
            with g.inside(f"for {i} in range({g.trips()}):", Index(i, 0, MAX_TRIPS)):
                self.statements(depth - 1)
        self.loaded = loaded

    def statements(self, depth):
        for _ in range(self.g.pick([1, 1, 2, 2, 3])):
            if depth and self.g.chance(0.3 * depth):
                self.nested(depth)
            else:
                (self.multiply if self.g.chance(0.7) else self.other)()


def flow(g):
    dots = _Flow(g)
    for each in dots.totals:
        g.emit(f"{each.name} = {dots.zeros}")
    if dots.kept:
        g.emit(f"tl.store({dots.kept}, {dots.small()})")
    dots.statements(3)
    for each in dots.totals:
        dots.output(each)
