"""Random well-typed kernels whose results are the same on every target, bit for bit.

Programs share only read-only arrays and commutative atomics, no store names an address twice, and floats
are summed only where they are small whole numbers. Integer ranges are tracked, so accesses stay in bounds.
"""

import math
import random
from typing import NamedTuple

REACH = 8192
"""Each array can be indexed from -REACH to REACH."""
DTYPES = [
    *("int1", "int8", "uint8", "int16", "int32", "int32", "int32", "uint32", "int64"),
    *("float16", "bfloat16", "float32", "float32", "float32", "float64"),
]
SIZES = [1, 2, 3, 4, 5, 7, 8, 8, 12, 16, 16, 17, 24, 32, 32, 33, 48, 64, 64, 100, 128]
MAX_ELEMENTS = 2048
MAX_TRIPS = 4


class Program(NamedTuple):
    lines: list[str]
    """`r_T` and `w_T` are inputs, `o_T` is this program's output, `m0` and `m1` its overlapping scratch."""
    scalars: dict[str, int]
    programs: int
    scratch_dtype: str
    scratch_shift: int
    misalignment: int
    options: dict


class Index(NamedTuple):
    text: str
    low: int
    high: int


class Variable(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]


def is_float(dtype):
    return "float" in dtype


def placed(text, axis, rank):
    return (
        text if rank == 1 else f"{text}[{', '.join(':' if each == axis else 'None' for each in range(rank))}]"
    )


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sizes = [self.pick(SIZES) for _ in range(3)]
        self.programs = self.pick([1, 2, 3])
        self.scalars = {
            "a": self.between(-20, 20),
            "b": self.pick([1, 1, 2, 3, 16, 32, -1, -16]),
            "n": self.pick([*self.sizes, 16, 48, 9]),
        }
        self.counters = [
            Index("pid", 0, self.programs - 1),
            *(Index(k, v, v) for k, v in self.scalars.items()),
        ]
        self.scratch_dtype = self.pick(DTYPES[1:])
        self.misalignment = self.pick([0, 0, 0, 1])
        self.scalars["stride"] = self.pick([16, 32, 32, 24, 17])
        self.variables, self.pointers, self.lines = [], [], []
        self.names = self.depth = self.loops = self.written = self.advances = 0

    def pick(self, options):
        return self.random.choice(options)

    def between(self, low, high):
        return self.random.randint(low, high)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def shape(self):
        while (
            math.prod(
                shape := tuple(self.pick(self.sizes) for _ in range(self.pick([0, 1, 1, 1, 2, 2, 2, 2, 3])))
            )
            > MAX_ELEMENTS
        ):
            pass
        return shape

    def size_beside(self, shape):
        """A size for one more axis."""
        return self.pick(
            [size for size in (*self.sizes, 2) if size * math.prod(shape) <= MAX_ELEMENTS] or [1]
        )

    # Indices and masks, in the forms that address analyses reason about.

    def scalar(self):
        number = self.pick([0, 1, 2, 4, 16, -3, -16, self.pick(self.sizes)])
        counter = self.pick(self.counters)
        return self.pick(
            [
                Index(f"({number})", number, number),
                counter,
                self.scaled(counter, Index(f"({number})", number, number)),
            ]
        )

    @staticmethod
    def scaled(x, y):
        ends = [p * q for p in (x.low, x.high) for q in (y.low, y.high)]
        return Index(f"({x.text} * {y.text})", min(ends), max(ends))

    def added(self, x, y):
        if self.chance(0.8):
            return Index(f"({x.text} + {y.text})", x.low + y.low, x.high + y.high)
        return Index(f"({x.text} - {y.text})", x.low - y.high, x.high - y.low)

    def twisted(self, x):
        k = self.pick([2, 3, 4, 8, 16, 32, self.pick(self.sizes)])
        divisor, k = self.pick([(str(k), k), (str(k), k), ("n", self.scalars["n"])])
        signs = Index("", min(x.low, 0), max(x.high, 0))
        return self.pick(
            [
                signs._replace(text=f"({x.text} // {divisor})"),
                Index(f"({x.text} % {divisor})", 0 if x.low >= 0 else -k, k),
                Index(f"({x.text} % {divisor})", 0 if x.low >= 0 else -k, k),
                Index(f"({x.text} & {k})", 0, k),
                Index(f"({x.text} ^ {k})", 2 * signs.low - 2 * k, x.high + 2 * k),
                Index(f"({x.text} >> 1)", x.low >> 1, x.high >> 1),
                Index(f"({x.text} << 1)", x.low * 2, x.high * 2),
                Index(f"tl.minimum({x.text}, {divisor})", min(x.low, k), k),
                Index(f"tl.where({x.text} < {divisor}, {x.text}, 0)", signs.low, signs.high),
                x._replace(text=f"{x.text}.to(tl.int64)"),
                Index(f"{x.text}.to(tl.int8).to(tl.int32)", -128, 127),
                self.added(self.scalar(), x),
                self.scaled(x, self.scalar()),
            ]
        )

    def line(self, size):
        start = self.pick([0, 0, 0, 0, 3, -8, 16])
        x = Index(f"tl.arange({start}, {start + size})", start, start + size - 1)
        x = self.added(x, self.scalar()) if self.chance(0.6) else x
        while self.chance(0.3):
            x = self.twisted(x)
        return x

    def index(self, shape):
        """Of exactly `shape`, and within half of REACH."""
        total = self.added(self.pick(self.counters), self.scalar()) if not shape else None
        for axis, size in enumerate(shape):
            x = self.line(size)
            x = x._replace(text=placed(x.text, axis, len(shape)))
            if self.chance(0.85 if axis < len(shape) - 1 else 0.15):
                stride = math.prod(shape[axis + 1 :])
                x = self.scaled(x, self.pick([Index(str(stride), stride, stride), *self.counters[2:4]]))
            total = x if total is None else self.added(total, x)
        total = self.twisted(total) if self.chance(0.1) else total
        if max(-total.low, total.high) >= REACH // 2:
            return Index(f"({total.text} % 1024)", -1023, 1023)
        return total

    def mask(self, shape):
        """Broadcasts to `shape`."""
        if not shape or self.chance(0.15):
            return self.value("int1", shape, 1)
        tests = []
        for axis in self.random.sample(range(len(shape)), self.between(1, len(shape))):
            x = self.line(shape[axis])
            bound = self.pick(["n", "n", "a", self.between(x.low - 1, x.high + 1), x.high + 1])
            relation = self.pick(["<", "<", "<", "<=", ">", ">=", "==", "!="])
            tests.append(f"({placed(x.text, axis, len(shape))} {relation} {bound})")
        return f"({self.pick([' & ', ' & ', ' | ']).join(tests)})"

    def distinct(self, shape):
        """Offsets of `shape`, no two of them equal."""
        order = list(reversed(range(len(shape))))
        if self.chance(0.3):
            self.random.shuffle(order)
        terms, stride = [self.pick(["0", "a", "16", "b"])], self.pick([1, 1, 1, 1, 2])
        for axis in order:
            steps, size = f"tl.arange(0, {shape[axis]})", shape[axis]
            steps = self.pick([steps, steps, steps, f"({size - 1} - {steps})", f"(({steps} + n) % {size})"])
            terms.append(f"{placed(steps, axis, len(shape))} * {stride}")
            stride *= size + (self.chance(0.2) and size > 3)
        return f"({' + '.join(reversed(terms))})"

    # Expressions of a given type and shape.

    def literal(self, dtype):
        return self.pick(
            ["True", "False"]
            if dtype == "int1"
            else ["0.5", "-3.0", "0.0", "1.25"]
            if is_float(dtype)
            else ["0", "1", "5", "100"]
        )

    @staticmethod
    def cast(text, source, dtype):
        return text if source == dtype else f"{text}.to(tl.{dtype})"

    def load(self, dtype, shape):
        source = dtype if self.chance(0.6) else self.scratch_dtype
        base = self.pick(["m0", "m1"]) if source == self.scratch_dtype and self.chance(0.7) else f"r_{source}"
        address = f"{base} + {self.index(shape).text}"
        if (moving := [p for p in self.pointers if p.shape == shape]) and self.chance(0.8):
            address, source, _ = self.pick(moving)
        elif self.chance(0.1):
            address = f"{base} + {self.value('int8', shape, 1)}"
        elif shape and self.chance(0.12):
            return self.cast(self.load_block(base, shape), source, dtype)
        masking = ""
        if self.chance(0.6):
            other = self.pick(["", f", {self.literal(source)}", f", {self.literal(source)}"])
            masking = (
                f", {self.mask(shape)}{f', {self.value(source, shape, 0)}' if self.chance(0.1) else other}"
            )
        return self.cast(f"tl.load({address}{masking})", source, dtype)

    def load_block(self, base, shape):
        sizes = [self.pick(["n", "13"]) if len(shape) < 3 else "13" for _ in shape]
        strides = ["48", "24", "1"][-len(shape) :]
        offsets = [self.pick(["0", "a", "pid * 8", "-2"]) for _ in shape]
        axes = list(range(len(shape)))
        parts = ", ".join(
            f"[{', '.join(map(str, part))}]" for part in (sizes, strides, offsets, shape, axes[::-1])
        )
        return f"tl.load(tl.make_block_ptr({base}, {parts}), boundary_check={axes})"

    def leaf(self, dtype, shape):
        if (known := [v for v in self.variables if v.shape == shape]) and self.chance(0.75):
            name, source, _ = self.pick(known)
            return self.cast(name, source, dtype)
        if self.chance(0.75):
            return self.load(dtype, shape)
        if dtype == "int1" and shape:
            return f"tl.broadcast_to({self.mask(shape)}, {shape})"
        return (
            f"{self.index(shape).text}.to(tl.{dtype})"
            if self.chance(0.8)
            else f"tl.full({shape}, {self.literal(dtype)}, tl.{dtype})"
        )

    def value(self, dtype, shape, depth):
        if depth <= 0:
            return self.leaf(dtype, shape)
        rules = [self.elementwise] * 5 + [self.converted, self.selected, self.reduced, self.reduced]
        rules += [self.rearranged, self.rearranged, self.along_axis] * bool(shape) + [self.product] * 2 * (
            len(shape) > 1
        )
        return self.pick(rules)(dtype, shape, depth - self.pick([1, 1, 2]))

    def operand(self, dtype, shape, depth):
        """Broadcasts to `shape`."""
        if self.chance(0.2):
            return f"tl.full((), {self.literal(dtype)}, tl.{dtype})"
        if self.chance(0.4) and shape:
            axis = self.between(0, len(shape) - 1)
            return self.pick(
                [
                    placed(self.value(dtype, shape[axis : axis + 1], depth), axis, len(shape)),
                    self.value(dtype, (), depth),
                ]
            )
        return self.value(dtype, shape, depth)

    def elementwise(self, dtype, shape, depth):
        source = self.pick(DTYPES) if dtype == "int1" else dtype
        forms = ["({} + {})", "({} - {})", "({} * {})", "tl.maximum({}, {})", "tl.minimum({}, {})"]
        if dtype == "int1":
            forms = ["({} < {})", "({} >= {})", "({} == {})", "({} != {})"] + [
                "({} & {})",
                "({} | ~{})",
            ] * 3 * (source == "int1")
        elif is_float(dtype):
            forms += ["(tl.abs({}) + -{})", "(tl.floor({}) * {})", "tl.div_rn({}, tl.abs({}) + 1)"]
        else:
            forms += ["({} ^ {})", "({} & {})", "({} | {})", "({} << ({} & 7))", "({} >> ({} & 7))"]
            forms += ["({} // (({} & 15) + 1))", "({} % (({} & 15) + 1))", "({} // 3 + {} % 8)"]
        return self.pick(forms).format(self.value(source, shape, depth), self.operand(source, shape, depth))

    def converted(self, dtype, shape, depth):
        source = self.pick(DTYPES)
        by_way_of = (
            self.pick(["", "", "", ".to(tl.float8e4nv)", ".to(tl.float8e5)"]) if is_float(source) else ""
        )
        return f"{self.value(source, shape, depth)}{by_way_of}.to(tl.{dtype})"

    def selected(self, dtype, shape, depth):
        sides = self.value(dtype, shape, depth), self.operand(dtype, shape, depth)
        return f"tl.where({self.mask(shape)}, {sides[0]}, {sides[1]})"

    def summable(self, dtype, shape, depth):
        """Small whole numbers, if floats."""
        if not is_float(dtype):
            return self.value(dtype, shape, depth)
        return (
            f"tl.load(w_{dtype} + {self.index(shape).text}, {self.mask(shape)})"
            if self.chance(0.5)
            else f"({self.value('int32', shape, depth)} % 5).to(tl.{dtype})"
        )

    def reduced(self, dtype, shape, depth):
        if len(shape) > 2:
            return self.leaf(dtype, shape)
        axis, source = self.between(0, len(shape)), self.pick([dtype, self.pick(DTYPES)])
        larger = (*shape[:axis], self.size_beside(shape), *shape[axis:])
        if not shape and self.chance(0.3):
            axis, larger = None, self.shape() or (3,)
        function = self.pick(
            ["sum", "sum", "max", "min", "argmax", "argmin"] + ["xor_sum"] * (not is_float(source))
        )
        x = (self.summable if function == "sum" else self.value)(source, larger, depth)
        return f"tl.{function}({x}, {axis}).to(tl.{dtype})"

    def along_axis(self, dtype, shape, depth):
        axis, kind = (
            self.between(0, len(shape) - 1),
            self.pick(["sum", "sum", "last", "gather", "gather", "sort", "count"]),
        )
        if kind == "sum":
            return (
                f"tl.cumsum({self.summable(dtype, shape, depth)}, {axis}, {self.chance(0.3)}).to(tl.{dtype})"
            )
        if kind == "last":
            pair = f"({self.value(dtype, shape, depth)}, {self.value('int1', shape, 0)})"
            return f"tl.associative_scan({pair}, {axis}, last_flagged, {self.chance(0.3)})[0]"
        if kind == "count" and len(shape) == 1:
            values = self.value("int32", (self.pick(self.sizes),), depth)
            return f"tl.histogram({values} % {shape[0] + 2}, {shape[0]}).to(tl.{dtype})"
        if kind == "sort":
            return f"tl.sort({self.value(dtype, shape, depth)}, {axis}, {self.chance(0.5)})"
        size = self.size_beside(shape[:axis] + shape[axis + 1 :])
        source = self.value(dtype, (*shape[:axis], size, *shape[axis + 1 :]), depth)
        index = self.pick([self.index(shape).text, self.value("int32", shape, 0)])
        return f"tl.gather({source}, tl.floor_mod({index}, {size}), {axis})"

    def rearranged(self, dtype, shape, depth):
        axis, rank = self.between(0, len(shape) - 1), len(shape)
        size, kind = (
            shape[axis],
            self.pick(
                ["permute", "permute", "reshape", "slice", "slice", "cat", "row", "broadcast", "pairs"]
            ),
        )

        def along(count):
            return self.value(dtype, (*shape[:axis], count, *shape[axis + 1 :]), depth)

        if kind == "permute" and rank > 1:
            order = self.random.sample(range(rank), rank)
            before = tuple(shape[order.index(i)] for i in range(rank))
            return f"tl.permute({self.value(dtype, before, depth)}, {order})"
        if kind == "slice" and math.prod(shape) <= MAX_ELEMENTS // 2:
            start, step = self.pick([0, 1, 2, size]), self.pick([1, 1, 2])
            return f"{along(start + size * step)}[{':, ' * axis}{start}::{step}]"
        if kind == "cat" and size > 1:
            first = self.pick([size // 2, self.between(1, size - 1)])
            return f"tl.cat({along(first)}, {along(size - first)}, dim={axis})"
        if kind == "row" and rank < 3:
            count = self.size_beside(shape)
            at = self.pick([self.between(-count, count - 1), f"a % {count}"])
            return f"{self.value(dtype, (*shape[:axis], count, *shape[axis:]), depth)}[{':, ' * axis}{at}]"
        if kind == "broadcast":
            return f"tl.broadcast_to({along(1)}, {shape})"
        if kind == "pairs" and shape[-1] % 2 == 0:
            half = (*shape[:-1], shape[-1] // 2)
            return f"tl.interleave({self.value(dtype, half, depth)}, {self.value(dtype, half, depth)})"
        if kind == "reshape":
            factor = self.pick([f for f in range(1, size + 1) if size % f == 0])
            other = self.pick([shape[::-1], (math.prod(shape),), (factor, math.prod(shape) // factor)])
            return f"tl.reshape({self.value(dtype, other, depth)}, {shape})"
        return f"tl.flip({self.value(dtype, shape, depth)}, {axis})"

    def product(self, dtype, shape, depth):
        *batch, m, n = shape
        k, source = (
            self.size_beside((*batch, max(m, n))),
            self.pick(["float16", "float16", "bfloat16", "float32", "float32", "int8"]),
        )
        a, b = self.summable(source, (*batch, m, k), depth), self.summable(source, (*batch, k, n), depth)
        if self.chance(0.25):
            b = f"tl.trans({self.summable(source, (*batch, n, k), depth)})"
        start = (
            self.summable("int32" if source == "int8" else "float32", shape, 0) if self.chance(0.4) else None
        )
        # Doubled, or else a fraction that is added next could become the accumulator and round differently.
        return f"(tl.dot({a}, {b}, {start}, {self.pick(['ieee', 'tf32'])!r}) * 2).to(tl.{dtype})"

    # Statements.

    def emit(self, text):
        self.lines.append("    " * self.depth + text)

    def output(self, variable):
        name, dtype, shape = variable
        if self.written + math.prod(shape) <= 4 * REACH:
            self.emit(f"tl.store(cells(o_{dtype} + {self.written}, {shape}), {name})")
            self.written += -(-math.prod(shape) // 16) * 16

    def define(self):
        shape = self.pick(self.variables).shape if self.variables and self.chance(0.5) else self.shape()
        variable = Variable(self.name("v"), self.pick(DTYPES), shape)
        self.emit(f"{variable.name} = {self.value(variable.dtype, shape, self.pick([0, 1, 1, 2, 2, 3]))}")
        self.variables.append(variable)

    def define_pointer(self):
        shape, dtype = self.pick(self.variables).shape, self.pick([self.scratch_dtype, self.pick(DTYPES)])
        base = self.pick(["m0", "m1"]) if dtype == self.scratch_dtype else f"r_{dtype}"
        self.pointers.append(Variable(self.name("p"), dtype, shape))
        self.emit(f"{self.pointers[-1].name} = {base} + {self.index(shape).text}")

    def update(self):
        name, dtype, shape = self.pick(self.variables)
        if shape and self.chance(0.15):
            index = self.pick(["0", "-1", f"a % {shape[0]}", "::2"])
            self.emit(f"{name}[{index}] = {self.value(dtype, shape[1:], 0)}")
        elif self.chance(0.6):
            symbol = self.pick("+*" if is_float(dtype) else "+^")
            self.emit(f"{name} {symbol}= {self.value(dtype, shape, self.pick([0, 1, 2]))}")
        else:
            self.emit(f"{name} = {self.value(dtype, shape, 2)}")

    def advance(self):
        if not self.pointers or self.advances == 3:  # So that they stay within REACH.
            return self.update()
        self.advances += 1
        name, _, shape = self.pick(self.pointers)
        steps = ["16", "b", "a", "-1"] + [f"tl.arange(0, {size}) % 4" for size in shape[-1:]]
        self.emit(f"{name} += {self.pick(steps)}")

    def store(self):
        shape = self.pick(self.variables).shape
        address, mask = (
            f"{self.pick(['m0', 'm1'])} + {self.distinct(shape)}",
            self.mask(shape) if self.chance(0.6) else None,
        )
        value = self.value(self.scratch_dtype, shape, self.pick([0, 1]))
        if self.scratch_dtype in ("int32", "uint32", "int64") and self.chance(0.3):
            self.variables.append(Variable(self.name("v"), self.scratch_dtype, shape))
            kind = self.pick(["add", "max", "min", "xor", "xchg"])
            self.emit(f"{self.variables[-1].name} = tl.atomic_{kind}({address}, {value}, {mask})")
        elif self.chance(0.15):
            self.emit(
                f"tl.atomic_add(totals + {self.index(shape).text}, {self.value('int32', shape, 0)}, {mask})"
            )
        else:
            self.emit(f"tl.store({address}, {value}, {mask})")

    def condition(self):
        counter = self.pick(self.counters[:1] + self.counters[4:] * 2).text
        return self.pick(
            [
                f"{counter} % 2 == {self.between(0, 1)}",
                f"{counter} > {self.between(0, 1)}",
                self.value("int1", (), 1),
            ]
        )

    def block(self, header, *first_lines, counter=None):
        saved = list(self.variables), list(self.pointers), list(self.counters), self.loops
        self.emit(header)
        self.depth += 1
        for line in first_lines:
            self.emit(line)
        if counter:
            self.counters.append(counter)
            self.loops += 1
        self.update()
        for _ in range(self.between(0, 2)):
            self.statement()
        if len(self.variables) > len(saved[0]):
            self.update()
        self.depth -= 1
        self.variables, self.pointers, self.counters, self.loops = saved

    def branch(self):
        if self.loops and self.chance(0.3):
            return self.emit(f"if {self.condition()}: {self.pick(['break', 'continue'])}")
        if self.chance(0.08):
            return self.emit(f"if pid == 1 and {self.condition()}: return")
        self.block(f"if {self.condition()}:")
        if self.chance(0.5):
            self.block("else:")

    def loop(self):
        if self.chance(0.5):
            self.define_pointer()
        i, trips = self.name("i"), self.pick([MAX_TRIPS, 3, "n % 5", "pid + 1", "a % 5"])
        step = self.pick([1, 1, 16, -1, -3, "b"])
        reach = MAX_TRIPS * abs(self.scalars.get(step, step))
        if self.chance(0.2):
            self.emit(f"{i} = 0")
            self.block(f"while {i} < {trips}:", f"{i} += 1", counter=Index(i, 0, MAX_TRIPS))
        else:
            stages = self.pick(["", "", ", num_stages=2", ", num_stages=3"])
            self.block(
                f"for {i} in tl.range(0, ({trips}) * {step}, {step}{stages}):",
                counter=Index(i, -reach, reach),
            )

    def matrix(self, dtype, shape, k_axis, step):
        """Sets up an operand of `accumulate`. Returns its load, and the statement that moves it on."""
        if transposed := self.chance(0.3):
            shape, k_axis = shape[::-1], 1 - k_axis
        p, base, k = self.name("p"), f"w_{dtype} - {REACH // 2}", shape[k_axis]
        move = [step if axis == k_axis else "0" for axis in (0, 1)]
        kind, wrap = (
            self.pick(["tile", "tile", "tile", "block", "descriptor"]),
            self.pick(["", "", "", " % n"]),
        )
        if kind == "descriptor" and not self.misalignment:
            self.emit(
                f"{p} = tl.make_tensor_descriptor({base}, [{self.pick(['n', 100])}, 56], [64, 1], {shape})"
            )
            load, advance = f"{p}.load([{', '.join(f'{each} * {k}' for each in move)}])", "pass"
        elif kind == "block":
            self.emit(f"{p} = tl.make_block_ptr({base}, (n, 112), (stride, 1), (0, 0), {shape}, (1, 0))")
            load = f"tl.load({p}, boundary_check={self.pick([(), (0,), (0, 1)])})"
            advance = f"{p} = tl.advance({p}, {(k, 0) if k_axis == 0 else (0, k)})"
        else:
            rows, columns = f"(tl.arange(0, {shape[0]}){wrap})[:, None]", f"tl.arange(0, {shape[1]})[None, :]"
            self.emit(f"{p} = {base} + {rows} * stride + {columns}")
            edge = f"{(rows, columns)[k_axis]} < {self.pick(['n', 80, 50])} - {step} * {k}"
            mask = self.pick([None, edge, edge, f"({edge}) & ({(columns, rows)[k_axis]} < n)"])
            load = f"tl.load({p}, {mask}, {self.pick([0, 0, 0, 1]) if mask else None})"
            advance = f"{p} += {k}{' * stride' * (k_axis == 0)}"
        load = self.pick([load] * 5 + [f"({load} + 1)", f"{load}.to(tl.int32).to(tl.{dtype})"])
        return load + ".T" * transposed, advance

    def accumulate(self):
        """The loop of a matrix product or of attention, which back ends treat specially."""
        m, n = (self.pick([16, 32, 64, 64, 64, 128, 24, 48]) for _ in range(2))
        k, n, i = self.pick([16, 32, 32, 64, 24]), min(n, 4096 // m), self.name("i")
        dtype = self.pick(["float16", "float16", "bfloat16", "float32", "int8", "float8e4nv"])
        total = Variable(self.name("v"), "int32" if dtype == "int8" else "float32", (m, n))
        (a, move_a), (b, move_b) = self.matrix(dtype, (m, k), 1, i), self.matrix(dtype, (k, n), 0, i)
        v, peak = total.name, Variable(self.name("v"), total.dtype, (m,))
        self.emit(f"{v} = tl.zeros({(m, n)}, tl.{total.dtype})")
        self.emit(f"{peak.name} = tl.zeros({(m,)}, tl.{total.dtype})")
        self.emit(f"for {i} in range({self.pick([MAX_TRIPS, 1, 'n % 5', 'pid + 1', 'a % 5'])}):")
        extras = [f"{peak.name} = tl.maximum({peak.name}, tl.max({v}, 1))", f"{v} -= tl.min({v}, 0)[None, :]"]
        extras += [f"if {i} == pid: {v} *= 2", f"tl.store(m0 + tl.arange(0, {m}), tl.sum({v}, 1) > 0)"]
        steps = [self.pick([f"{v} = tl.dot({a}, {b}, {v})", f"{v} += tl.dot({a}, {b})"])]
        if self.chance(0.25) and dtype != "float8e4nv":
            scores = f"tl.dot({a}, tl.load(cells(w_{dtype}, {(k, k)})))"
            steps = [f"{v} += tl.dot(tl.where({scores} > 0, 1, -2).to(tl.{dtype}), {b})"]
        for line in [*steps, *self.random.sample(extras, self.pick([0, 0, 1, 2])), move_a, move_b]:
            self.emit("    " + line)
        self.output(total)
        self.variables += [peak, total] if m * n <= MAX_ELEMENTS else [peak]

    def statement(self):
        kinds = (
            [self.define] * 3 + [self.update, self.store, self.store] + [self.advance] * 2 * bool(self.loops)
        )
        self.pick(kinds + [self.branch, self.loop, self.loop] * (self.depth < 2))()

    def program(self):
        has_product = self.chance(0.2)
        (self.accumulate if has_product else self.define)()
        for _ in range(self.between(0, 1) if has_product else self.between(1, 4)):
            self.statement()
        for variable in self.variables:
            if variable is self.variables[-1] or self.chance(0.7):
                self.output(variable)
        options = {
            "num_warps": self.pick([1, 2, 4, 4, 8]),
            "num_stages": self.pick([1, 2, 3]),
            "enable_fp_fusion": False,
        }
        shift = self.pick([0, 0, 1, -3, 16, None])
        return Program(
            self.lines,
            self.scalars,
            self.programs,
            self.scratch_dtype,
            shift,
            self.misalignment,
            options,
        )


def generate(seed):
    return Generator(seed).program()
