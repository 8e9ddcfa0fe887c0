"""An argument may reach the whole storage that it is a view of, whoever launches the kernel."""

import ctypes
import itertools
import mmap
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import tegula
import tegula.language as tl
from kernel_tools.launching import aligned, new_add, python_calls
from tegula import byte_ranges, cuda, sim
from tegula.arguments import as_buffer
from tegula.compiler import ASTSource

N = 1024
SHIFTED = [0, *range(N)]


@tegula.jit(do_not_specialize_on_alignment=["source", "out"])
def copy(source, out, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(source + offsets))


@tegula.jit
def fetch(x, out, row, stride):
    tl.store(out, tl.load(x + row * stride))


def counting():
    return np.arange(N + 1, dtype=np.int32)


class Foreign:
    """Another library's array."""

    def __init__(self, array, base=None):
        self.__dlpack__, self.__dlpack_device__, self.base = array.__dlpack__, array.__dlpack_device__, base


def slices(x):
    return x[:1], x[1:], x


def buffers(memory):
    whole = np.frombuffer(memory, np.int32, N + 1)
    whole[:] = counting()
    return np.frombuffer(memory, np.int32, 1), np.frombuffer(memoryview(memory)[4:], np.int32, 1), whole


def tensors():
    return slices(torch.arange(N + 1, dtype=torch.int32))


def foreign(x):
    return Foreign(x[:1], Foreign(x)), Foreign(x[1:2], Foreign(x)), x


VIEWS = {
    "numpy": lambda: slices(counting()),
    "empty": lambda: ((x := counting())[:0], x[1:2], x),
    "strided": lambda: tuple(map(np.lib.stride_tricks.as_strided, slices(counting()))),
    "bytearray": lambda: buffers(bytearray(4 * N + 4)),
    "mmap": lambda: buffers(mmap.mmap(-1, 4 * N + 4)),
    "tensor": tensors,
    "tensor.numpy": lambda: tuple(each.numpy() for each in tensors()),
    "dlpack": lambda: foreign(counting()),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_views_of_one_storage_are_ordered(kind, target):
    for _ in range(2):  # A warm launch on separate arrays must not be taken for this one.
        copy[(1,)](VIEWS[kind]()[0], VIEWS[kind]()[1], N)
        source, out, whole = VIEWS[kind]()
        copy[(1,)](source, out, N)
        assert whole.tolist() == SHIFTED


@pytest.mark.parametrize("kind", [kind for kind in VIEWS if kind != "dlpack"])
def test_a_warm_launch_finds_storages_without_python(kind):
    for _ in range(2):
        copy[(1,)](*VIEWS[kind]()[:2], N)
    source, out, whole = VIEWS[kind]()
    with python_calls() as names:
        copy[(1,)](source, out, N)
    assert names == ["__getitem__"] and whole.tolist() == SHIFTED


@tegula.jit(do_not_specialize=["a", "b", "out", "n"])
def combine(a, b, out, n):
    offsets = tl.arange(0, 100)
    total = tl.load(a + offsets, offsets < n) * 3 + tl.load(b + offsets, offsets < n)
    tl.store(out + offsets, total, offsets < n)


@pytest.mark.parametrize("out_type", [np.int16, np.int32, np.int64])
def test_rows_at_every_distance_on_the_cpu(out_type, rng):
    """Its stores test at run time whether they would overwrite what is still to be loaded."""
    before, size = rng.integers(0, 100, 2048, np.int32), np.dtype(out_type).itemsize
    for start, n in itertools.product(range(1200 // size, 3400 // size), (100, 37)):
        memory, expected = before.copy(), before.copy()
        expected.view(out_type)[start : start + n] = before[512 : 512 + n] * 3 + before[700 : 700 + n]
        combine[(1,)](memory[512:], memory[700:], memory.view(out_type)[start:], n)
        assert (memory == expected).all(), start


def test_a_base_that_is_other_memory_is_no_storage():
    x = counting()
    assert (found := as_buffer(Foreign(x[:4], counting()))).storage == found.extent


def test_debug_bounds_are_the_storage(target):
    source, out, whole = VIEWS["tensor.numpy"]()
    copy[(1,)](source, out, N, debug=True)
    assert whole.tolist() == SHIFTED
    with pytest.raises(tegula.KernelFault, match="out-of-bounds store"):
        copy[(1,)](source, torch.zeros(N + 1, dtype=torch.int32)[2:3].numpy(), N, debug=True)


def test_a_view_that_ends_at_a_guard_page(target):
    memory = mmap.mmap(-1, 3 * mmap.PAGESIZE)
    out = np.frombuffer(memory, np.int32, N, 2 * mmap.PAGESIZE - 4 * N)
    guard = ctypes.c_void_p(out.ctypes.data + 4 * N)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy[(1,)](counting(), out, N)
    assert out.tolist() == list(range(N))


@pytest.fixture
def huge():
    """Only the pages that are touched take memory."""
    x = np.frombuffer(mmap.mmap(-1, 2**31 + 2**16, mmap.MAP_PRIVATE), np.int8)
    x[2**31] = 7
    return x


@pytest.mark.parametrize("where", ["cpu", "interpret"])
def test_a_small_view_of_a_huge_storage_reaches_its_end(huge, where, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", where)
    small, out = aligned(2**10, np.int8), aligned(1, np.int8)
    compiled = fetch[(1,)](small, out, 16, 16)
    for kernel in (fetch, compiled) * 2:
        kernel[(1,)](small, out, 16, 16)
        assert out[0] == 0
        kernel[(1,)](huge[:16], out, 2**15, 2**16)
        assert out[0] == 7


@pytest.mark.parametrize("machine", ["cpu", "cuda:sm_90"])
def test_slices_that_are_only_read_cost_nothing(machine):
    x, y, out = (aligned(64) for _ in range(3))
    plans = new_add().plan(x, y, out, 32, 32), new_add().plan(x[:32], x[32:], out, 32, 32)
    apart, sliced = (tegula.compile(plan.source, machine) for plan in plans)
    assert apart.hash != sliced.hash and apart.kernel == sliced.kernel


def test_block_pointers_into_a_huge_storage(huge):
    @tegula.jit
    def last_rows(x, out, rows, stride):
        block = tl.make_block_ptr(x, (rows, 16), (stride, 1), (rows - 8, 0), (8, 16), (1, 0))
        tl.store(out, tl.max(tl.load(block, boundary_check=(0, 1))))

    out = aligned(1, np.int8)
    plan = last_rows.plan(huge[:16], out, 2**15 + 1, 2**16)
    plan.launch((1,))
    assert out[0] == 7 and "cp.async.bulk.tensor" in tegula.compile(plan.source, "cuda:sm_90").asm["ptx"]


def test_compiled_and_bundled_kernels_take_views_of_one_storage(tmp_path, huge):
    typed = ASTSource(fetch, {"x": "*i8", "out": "*i8", "row": "i32", "stride": "i32"})
    plans = [copy.plan(counting(), counting(), N), typed]
    bundle = tegula.load(*tegula.export(tmp_path / "kernels.tegula", plans))
    for kernel in (plans[0].compile(), bundle["copy"]) * 2:
        x = counting()
        kernel[(1,)](counting(), counting())
        kernel[(1,)](x[:1], x[1:])
        assert x.tolist() == SHIFTED
    with pytest.raises(tegula.ArgumentError, match="overlaps `source`"):
        bundle["copy"][(1,)](x, x[1:])
    out = aligned(1, np.int8)
    bundle["fetch"][(1,)](huge[:16], out, 2**15, 2**16)
    assert out[0] == 7


STEP = 1


def test_a_compiled_kernel_is_not_rebuilt_from_a_changed_source(monkeypatch):
    @tegula.jit
    def step(source, out):
        tl.store(out, tl.load(source) + STEP)

    x = aligned(8)
    kernel = step.specialize(x, aligned(8))
    monkeypatch.setitem(globals(), "STEP", 2)
    with pytest.raises(tegula.ArgumentError, match=r"share a storage.*compile it again"):
        kernel[(1,)](x[:4], x[4:])


def test_a_bundle_with_no_general_variant_says_so(tmp_path):
    bundle = tegula.load(*tegula.export(tmp_path / "copy.tegula", copy.plan(counting(), counting(), N)))
    bundle["copy"].variants[0].general = None  # As in one that an earlier release wrote.
    x = np.arange(2 * N, dtype=np.int32)
    with pytest.warns(UserWarning, match="must stay inside each view"):
        bundle["copy"][(1,)](x[:N], x[N:])
    assert x.tolist() == [*range(N)] * 2
    with pytest.raises(tegula.BundleError, match="which C cannot check"):
        tegula.export(tmp_path / "copy.h", bundle["copy"].variants)


def test_c_is_right_for_any_overlap_and_size(tmp_path, huge):
    typed = ASTSource(fetch, {"x": "*i8", "out": "*i8", "row": "i32", "stride": "i32"})
    files = tegula.export(tmp_path / "k.h", [copy.plan(counting(), counting(), N), typed])
    Path(tmp_path, "k.c").write_text("""
        #include "k.h"
        int shift(int32_t *x) { return k_copy_cpu(1, 1, 1, x, x + 1, NULL); }
        int far(int8_t *x, int8_t *out) { return k_fetch_cpu(1, 1, 1, x, out, 1 << 15, 1 << 16, NULL); }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "k.c", *files[1:], "-o", "k.so"], cwd=tmp_path, check=True)
    library, x, out = ctypes.CDLL(str(tmp_path / "k.so")), counting(), aligned(1, np.int8)
    assert library.shift(x.ctypes) == 0 and x.tolist() == SHIFTED
    assert library.far(huge.ctypes, out.ctypes) == 0 and out[0] == 7


def test_a_source_can_promise_separate_and_small_arrays():
    types = {"x": "*i8", "out": "*i8", "row": "i32", "stride": "i32"}
    promises = [["tile.noalias", 1], ["tile.large", 0]]
    source = ASTSource(fetch, types, attrs={"x": promises, "out": promises})
    assert source.generalized().arguments == source.arguments


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", None)
    sim.activate("sm_90")


def test_device_views_know_their_storage(gpu):
    class Exported:
        def __init__(self, array, base=None):
            self.__cuda_array_interface__, self.base = array.__cuda_array_interface__, base

    x, managed = cuda.to_device(counting()), cuda.managed_array(N + 1, np.int32)
    whole = as_buffer(x).extent
    assert as_buffer(x[1:2]).storage == whole
    assert as_buffer(Exported(x[1:2], Exported(x))).storage == whole
    assert as_buffer(cuda.as_cuda_array(Exported(x))[1:2]).storage == whole
    assert as_buffer(managed[1:2]).storage == as_buffer(managed).extent


@tegula.jit
def add_optional(x, extra, out, n):
    offsets = tl.arange(0, 16)
    tl.store(out + offsets, tl.load(x + offsets) + tl.load(extra + offsets, offsets < n))


@pytest.mark.parametrize("empty", [np.empty(0, np.int32), counting()[:0], torch.empty(0, dtype=torch.int32)])
def test_an_empty_host_array_beside_device_arrays(gpu, empty):
    x = cuda.to_device(counting()[:16])
    for _ in range(2):
        out = cuda.device_array(16, np.int32)
        add_optional[(1,)](x, empty, out, 0)[(1,)](x, empty, out, 0)
        assert out.copy_to_host().tolist() == list(range(16))
    with pytest.raises(tegula.ArgumentError, match=r"`extra` .* is on the host"):
        add_optional[(1,)](x, counting(), out, 0)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_pinned_host_arrays_beside_device_arrays(gpu, wrap):
    x, extra, out = cuda.to_device(counting()[:16]), *(cuda.pinned_array(16, np.int32) for _ in range(2))
    for value in (1, 2):
        extra[:] = value
        add_optional[(1,)](x, wrap(extra), wrap(out), 16)[(1,)](x, wrap(extra), wrap(out), 16)
        cuda.synchronize()
        assert out.tolist() == list(range(value, value + 16))
    with pytest.raises(tegula.ArgumentError, match=r"`extra` .* is on the host"):
        add_optional[(1,)](x, wrap(extra.copy()), wrap(out), 16)


def test_merging_ranges():
    spans = [(8, 9), (0, 4), (3, 3), (2, 6), (1, 2), (6, 8), (20, 20)]
    assert byte_ranges.merge(spans) == [(0, 6), (6, 8), (8, 9)]
