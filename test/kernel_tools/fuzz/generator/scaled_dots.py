"""Loops of `dot_scaled` in the shapes and formats that block-scaling hardware takes, and in some beside."""

from kernel_tools.fuzz.generator.state import MAX_TRIPS, REACH, Index, Variable, row_major
from kernel_tools.fuzz.program import Storage

_TYPES = {"e4m3": "float8e4nv", "e5m2": "float8e5", "bf16": "bfloat16", "fp16": "float16"}
_FORMATS = ["e2m1", "e2m1", "e2m1", "e4m3", "e4m3", "e5m2", "bf16", "fp16"]


def _load(g, array, shape, step):
    """With either axis first in memory."""
    start = f"{array} + {step} * {g.pick([16, 16, 32, 3])}"
    rows, columns = shape[::-1] if (is_transposed := g.chance(0.2)) else shape
    # Long rows overlap, so that the largest tile stays within reach.
    offsets = f"tl.arange(0, {rows})[:, None] * {min(columns, 112)} + tl.arange(0, {columns})"
    return f"tl.load({start} + {offsets}){'.T' * is_transposed}"


def _values(g, format, rows, depth, step):
    """With K last, and whether they are packed along it."""
    if format != "e2m1":
        return _load(g, f"w_{_TYPES[format]} - {REACH}", (rows, depth), step), True
    if g.chance(0.15):
        return _load(g, "r_uint8 - 4096", (rows // 2, depth), step), False
    return _load(g, "r_uint8 - 4096", (rows, depth // 2), step), True


def _scales(g, is_e4m3, rows, groups, step, bias):
    """Powers of two, close enough that every sum is exact."""
    array = g.declare(g.name("s"), _storage(g, is_e4m3, bias, rows * groups + 32 * MAX_TRIPS))
    if rows == 128 and groups % 4 == 0 and g.chance(0.4):
        blocks = f"tl.load({array} + {step} * 16 + {row_major((groups // 4, 512))})"
        return f"{blocks}.reshape({groups // 4}, 32, 4, 4).trans(2, 1, 0, 3).reshape({rows}, {groups})"
    return _load(g, array, (rows, groups), step)


def _storage(g, is_e4m3, bias, length):
    choices = (1, 2, -1, 0.5) if is_e4m3 else (127 + bias, 128 + bias)
    contents = tuple(g.random.choices(choices, k=length))
    return Storage(g.name("scales"), "float8e4nv" if is_e4m3 else "uint8", len(contents), contents)


def scaled_loop(g):
    (m, n), depth = (
        g.pick([(128, 32), (128, 32), (16, 128), (64, 64), (96, 24), (32, 16)]),
        g.pick([32, 64, 64, 96, 128, 128]),
    )
    left = g.pick(_FORMATS)
    formats = left, left if g.chance(0.5) else g.pick(_FORMATS)
    depth = min(depth, 64) if "fp16" in formats else depth  # In tf32, more would not fit in shared memory.
    is_e4m3 = g.chance(0.4 if formats == ("e2m1", "e2m1") else 0.1)
    # Scales at the two ends of their range, which cancel.
    bias = g.pick([-127, -120, 100, 126]) if not is_e4m3 and g.chance(0.2) else 0
    total, i = Variable(g.name("v"), "float32", (m, n)), g.name("i")
    g.emit(f"{total.name} = tl.zeros({total.shape}, tl.float32)")
    with g.inside(f"for {i} in range({g.trips()}):", Index(i, 0, MAX_TRIPS)):
        operands, packing = [], []
        for side, format, rows, own in zip(("lhs", "rhs"), formats, (m, n), (bias, -1 - bias), strict=True):
            values, is_along_k = _values(g, format, rows, depth, i)
            groups = g.pick([depth // (16 if is_e4m3 else 32)] * 5 + [1])
            scales = _scales(g, is_e4m3, rows, groups, i, own) if bias or g.chance(0.8) else None
            operands.append(f"{values}{'.T' * (side == 'rhs')}, {scales}, {format!r}")
            packing.append(f"{side}_k_pack={is_along_k}")
        g.emit(f"{total.name} = tl.dot_scaled({', '.join([*operands, total.name, *packing])})")
    g.output(total)
