"""Aggregates on the host and in kernels."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import check, kernel_of
from tegula.language.extensions import builtin

X = np.arange(6, dtype=np.float32)


@tegula.aggregate
class Tiling:
    rows: tl.constexpr
    columns: tl.constexpr = 3
    element: tl.constexpr = tl.float16

    @tegula.constexpr_function
    def bytes(self):
        return self.rows.value * self.columns * self.element.itemsize


@tegula.aggregate
class Padded(Tiling):
    margin: tl.constexpr = tl.constexpr(1)


@tegula.aggregate
class Halved:
    size: "tl.constexpr"

    def __init__(self, size):
        self.size = tl.constexpr(size // 2)


@tegula.aggregate
class Vector:
    data: tl.tensor
    factor: tl.constexpr

    @builtin
    def __init__(self, data, factor, _semantic=None):
        self.data, self.factor = data.to(tl.float32, _semantic=_semantic), factor

    @builtin
    def scaled(self, _semantic=None):
        return _semantic.mul(self.data, self.factor.value, True)

    def width(self):
        return self.data.shape[0].value * self.factor

    @builtin
    def __rsub__(self, other, _semantic=None):
        return other.__sub__(self.data, _semantic=_semantic)

    @builtin
    def __getitem__(self, index, _semantic=None):
        return _semantic.add(self.data, index, True)

    @tegula.jit
    def __neg__(self):
        return Vector(-self.data, self.factor)

    @tegula.jit
    def __lt__(self, other):
        return self.data < other

    @tegula.jit
    def logical_and(self, other):
        return self.data * other.data

    @tegula.jit
    def __call__(self, shift):
        return self.data + shift


@tegula.aggregate
class Mixed:
    items: tl.tuple
    either: tl.tensor | tl.constexpr


def test_constants_stay_wrapped_on_the_host():
    padded = Padded(2, element=tl.int32)
    assert all(isinstance(each, tl.constexpr) for each in (padded.rows, padded.columns, padded.margin))
    assert (padded.rows.value, padded.columns.value, padded.margin.value, padded.bytes()) == (2, 3, 1, 24)
    assert list(Padded.__aggregate_fields__) == ["rows", "columns", "element", "margin"]
    assert padded.type == Padded(2, 3, tl.int32).type != Padded(4).type
    changed = tl.aggregate_replace(padded, margin=5)
    assert (type(changed), changed.margin.value, changed.rows.value, padded.margin.value) == (Padded, 5, 2, 1)
    assert tl.aggregate_replace(Halved(8), size=6).size.value == 3  # By way of the constructor.


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: setattr(Tiling(2), "rows", tl.constexpr(3)), AttributeError, "immutable"),
        (lambda: setattr(Tiling(2), "depth", 3), AttributeError, "no field `depth`"),
        (lambda: Tiling(), TypeError, "no value for its field `rows`"),
        (lambda: Tiling(1, rows=1), TypeError, "one value for each"),
        (lambda: Tiling(1, 2, 3, 4), TypeError, "one value for each"),
        (lambda: Tiling(1, depth=1), TypeError, "no field `depth`"),
        (lambda: Mixed(3, 1), TypeError, "the field `items` of Mixed needs"),
        (lambda: tl.aggregate_replace(Tiling(1), depth=1), TypeError, "no field `depth`"),
        (lambda: tl.aggregate_replace((1, 2)), TypeError, "needs an aggregate"),
    ],
)
def test_mistakes_on_the_host(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_constructors_methods_and_operators(target):
    setup = """
        v = Vector(x.to(tl.int8), 2)
        for _ in range(n):
            v = tl.aggregate_replace(v, data=v.data.to(tl.int32) + 1)
        mixed = Mixed((x, 4), 5)
    """
    expected = {
        "v.scaled()": 2 * X + 6,
        "tl.arange(0, v.width())": np.arange(12, dtype=np.int32),
        "x - v": np.full(6, -3, np.float32),
        "v[10] + (-v).data + v(1)": X + 14,
        "5 > v": X < 2,
        "v and v": (X + 3) ** 2,
        "tl.zeros((mixed.items[1], mixed.either), Padded(1).element)": np.zeros((4, 5), np.float16),
        "tl.arange(0, Halved(6).size)": np.arange(3, dtype=np.int32),
    }
    names = {each.__name__: each for each in (Vector, Mixed, Padded, Halved)}
    check(expected, {"x": X, "n": np.int32(3)}, setup=setup, names=names)


def test_an_aggregate_from_the_host_is_a_constant(interpreter):
    out = np.zeros(1, np.int32)
    kernel = kernel_of("out, T: tl.constexpr", "tl.store(out, T.bytes() + OTHER.rows)", OTHER=Tiling(100))
    for rows in (2, 5):
        kernel[(1,)](out, Tiling(rows))
        assert out[0] == 6 * rows + 100
