"""Objects with `data_ptr()` and `dtype`, and compiled kernels that a library keeps and launches again."""

from types import SimpleNamespace

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula import Config


class Bare:
    def __init__(self, array, offset=0):
        self.address, self.dtype = array.ctypes.data + offset * array.itemsize, array.dtype

    def data_ptr(self):
        return self.address


class Holder(Bare):
    def __init__(self, array, offset=0):
        super().__init__(array, offset)
        self._array = array


class Strided(Holder):
    def __init__(self, array, offset, size, step):
        super().__init__(array, offset)
        self.shape, self.stride = (size,), lambda: (step,)


@tegula.jit
def shift(source, out, step, BLOCK: tl.constexpr = 4):
    """With overlapping arrays, each iteration reads what the last one wrote."""
    for i in range(8):
        tl.store(out + i, tl.load(source + i * step) + 1)


@tegula.jit
def accumulate(source, out, step, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.atomic_add(out + i * step, tl.load(source + i, i < 4), i < 4)


def test_a_holder_is_a_view_of_its_array(target):
    for dtype in (np.int32, np.int32, np.float64):
        x, out = np.arange(20).astype(dtype), np.zeros(8, dtype)
        shift[(1,)](Strided(x, 16, 8, -2), Holder(out), -2)
        assert out.tolist() == list(range(17, 1, -2))
        shift[(1,)](Holder(x), Holder(x[1:]), 1)
        shift[(1,)](Holder(x, 8), Holder(x, 9), 1)
        assert x[:17].tolist() == list(range(17))


def test_the_array_may_lie_behind_an_object_that_is_no_pointer(target):
    x, out = np.arange(8), np.zeros(8, int)
    pointer = Bare(out)
    pointer.storage = SimpleNamespace(layout=None, data=out)
    shift[(1,)](x, pointer, 1)
    assert (out == x + 1).all()


def test_a_bare_pointer_keeps_its_type_and_may_overlap():
    for dtype in (np.int32, np.int32, np.float32, np.int64):
        x = np.zeros(9, dtype)
        kernel = shift[(1,)](Bare(x), Bare(x, 1), 1)
        assert x.tolist() == list(range(9))
    with pytest.raises(tegula.ArgumentError, match="array of i32"):
        kernel[(1,)](Bare(x.view(np.int32)), Bare(x, 1), 1)


def test_a_bare_pointer_on_a_gpu(gpu):
    x = tegula.cuda.to_device(np.zeros(9, np.int32))
    first, second = Bare(np.zeros(1, np.int32)), Bare(np.zeros(1, np.int32))
    first.address, second.address = x.address, x.address + 4
    assert shift[(1,)](first, second, 1).metadata.target.is_gpu
    assert x.copy_to_host().tolist() == list(range(9))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"address": "1"}, "no address"),
        ({"address": 6}, "not aligned"),
        ({"dtype": "complex64"}, "complex64"),
    ],
)
def test_a_faulty_pointer_is_refused(change, reason):
    pointer = Bare(x := np.zeros(8, np.int32))
    vars(pointer).update(change)
    with pytest.raises(tegula.ArgumentError, match=f"`out` .*{reason}"):
        shift[(1,)](x, pointer, 1)


def test_the_simulator_cannot_copy_unknown_memory(monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", "sim:sm_90")
    with pytest.raises(tegula.ArgumentError, match=r"`out` .* holds no array"):
        shift[(1,)](x := np.zeros(8, np.int32), Bare(x), 1)


def test_tuning_leaves_no_trace_behind_a_pointer():
    def tuned(**options):
        configs = [Config({"BLOCK": size}) for size in (4, 8)]
        return tegula.autotune(configs, [], cache_results=False, **options)(accumulate)

    ones, out = np.ones(4, np.int32), np.full(9, 5, np.int32)
    tuned()[(1,)](ones, Holder(out), 2)
    assert out.tolist() == [6, 5] * 4 + [5]
    tuned(reset_to_zero=["out"])[(1,)](ones, Strided(out, 1, 4, 2), 2)
    assert out.tolist() == [6, 1] * 4 + [5]
    with pytest.raises(tegula.TuningError, match="integer address"):
        tuned()[(1,)](ones, Bare(out), 2)
    assert out.tolist() == [6, 1] * 4 + [5]


def test_a_kept_kernel_takes_arrays_that_overlap(target):
    kernel = shift[(1,)](np.zeros(8, np.int32), np.zeros(16, np.int32)[:8], 1)
    for _ in range(2):
        x = np.zeros(16, np.int32)
        kernel[(1,)](x[:12], x[4:], 1)
        assert x[4:12].tolist() == [1] * 4 + [2] * 4


def test_a_promise_of_separate_arrays_is_still_held_to():
    types, promise = {"source": "*i32", "out": "*i32", "step": "i32"}, [["tile.noalias", 1]]
    kernel = tegula.compile(tegula.compiler.ASTSource(shift, types, attrs={"out": promise}))
    with pytest.raises(tegula.ArgumentError, match="overlaps `source`"):
        kernel[(1,)](x := np.zeros(16, np.int32), x[4:], 1)


def test_a_kept_kernel_takes_none_without_its_constexprs():
    @tegula.jit
    def fill(N: tl.constexpr, bias, out, value):
        tl.store(out + tl.arange(0, N), value if bias is None else value + tl.load(bias))

    kernel = fill[(1,)](2, None, out := np.zeros(2, np.int32), 5)
    kernel[(1,)](None, out, 7)
    assert out.tolist() == [7, 7]
