import collections
import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch

import tegula
import tegula.language as tl
from kernel_tools.launching import aligned, new_add, operands
from tegula.backends.interface import Buffer

add = new_add()


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class ForeignDevice(OnlyDLPack):
    def __dlpack_device__(self):
        return 10, 0


def read_only(array):
    array.flags.writeable = False
    return array


def fake_tensor():
    with torch._subclasses.FakeTensorMode():
        return torch.zeros(32)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, OnlyDLPack, OldDLPack])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.int64])
def test_arrays_are_passed_with_no_copy(wrap, dtype):
    for _ in range(3):  # The later launches are warm.
        x, y, out = operands(40, dtype)
        add[(3,)](wrap(x), wrap(y), wrap(out[3:]), 37, BLOCK=16)
        np.testing.assert_array_equal(out, [0, 0, 0, *(x + y)[:37]])


def test_bfloat16_is_one_type_in_every_framework():
    x, y, out = operands(32, ml_dtypes.bfloat16)
    tensors = [torch.from_numpy(each.view(np.int16)).view(torch.bfloat16) for each in (x, y)]
    kernel = add[(2,)](*tensors, out, 32, BLOCK=16)
    np.testing.assert_array_equal(out, x + y)
    assert add[(2,)](x, y, OnlyDLPack(tensors[0]), 32, BLOCK=16).signature["out"].type == "*bf16"
    assert add[(2,)](x, y, out, 32, BLOCK=16) is kernel


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2])
def test_scales_and_pairs_of_fp4_are_bytes(dtype, target):
    x, out = torch.arange(32, dtype=torch.uint8), torch.zeros(32, dtype=torch.uint8)
    for _ in range(2):  # The second launch is warm.
        kernel = add[(2,)](x.view(dtype), x.view(dtype), out.zero_().view(dtype), 32, BLOCK=16)
        assert kernel.signature["out"].type == "*u8" and torch.equal(out, 2 * x)


BAD_ARGUMENTS = {
    "list": (lambda: [0.0] * 32, "is a list: pass an array"),
    "dict": (dict, "is a dict"),
    "complex number": (lambda: 1j, "is a complex"),
    "date": (lambda: np.datetime64(5, "ns"), "is a datetime64"),
    "function": (lambda: operands, "decorate it"),
    "huge integer": (lambda: 2**64, "does not fit"),
    "swapped": (lambda: np.zeros(32, ">f4"), "byte-swapped"),
    "objects": (lambda: np.zeros(32, object), "type object"),
    "complex": (lambda: np.zeros(32, np.complex64), "type complex64"),
    "records": (lambda: np.zeros(32, "f4,f4"), "type void"),
    "masked": (lambda: np.ma.zeros(32, np.float32), "masked"),
    "misaligned": (lambda: aligned(129, np.uint8)[1:].view(np.float32), "not aligned"),
    "odd strides": (lambda: np.zeros(32, "f4,u1")["f0"], "strides"),
    "read-only": (lambda: read_only(aligned(32)), "read-only"),
    "read-only DLPack": (lambda: OnlyDLPack(read_only(aligned(32))), "read-only"),
    "foreign device": (lambda: ForeignDevice(aligned(32)), "DLPack type 10"),
    "on a GPU": (lambda: Buffer(256, "fp32", 0, (256, 384), (256, 384), False, None), "GPU 0.*the host"),
    "mock": (lambda: tegula.MockTensor(np.float32, device="cpu"), "MockTensor"),
    "meta": (lambda: torch.zeros(32, device="meta"), "no memory"),
    "fake": (fake_tensor, "no memory"),
    "sparse": (lambda: torch.zeros(32).to_sparse(), "sparse"),
    "negated": (lambda: torch._neg_view(torch.zeros(32)), "negated"),
    "complex tensor": (lambda: torch.zeros(32, dtype=torch.complex64), "complex64"),
}


@pytest.mark.parametrize(("make", "reason"), BAD_ARGUMENTS.values(), ids=BAD_ARGUMENTS)
def test_a_bad_argument_is_named_even_when_the_kernel_is_warm(make, reason):
    x, y, out = operands()
    for good in (out, torch.from_numpy(out), OnlyDLPack(out)) * 2:
        add[(2,)](x, y, good, 32, BLOCK=16)
    with pytest.raises(tegula.ArgumentError, match=f"argument `out` of add_function .*{reason}"):
        add[(2,)](x, y, make(), 32, BLOCK=16)


@pytest.mark.parametrize(
    ("args", "kwargs", "named"),
    [
        ((), {"BLOCK": 16}, "'n'"),
        ((32,), {}, "'BLOCK'"),
        ((32,), {"BLOK": 16}, "no parameter `BLOK`"),
        ((32,), {"BLOCK": 16, "warps": 2}, "no parameter `warps`"),
        ((32, 16), {"BLOCK": 16}, "multiple values for argument 'BLOCK'"),
        ((32, 16, 0), {}, "too many"),
        ((32,), {"BLOCK": {16}}, "`BLOCK` .* cannot be a constexpr"),
        ((32,), {"BLOCK": np.array([16])}, "`BLOCK` .* is an array"),
    ],
)
def test_a_wrong_call_is_explained(args, kwargs, named):
    arrays = operands()
    add[(2,)](*arrays, 32, BLOCK=16), add[(2,)](*arrays, 32, 16)
    with pytest.raises(tegula.ArgumentError, match=named):
        add[(2,)](*arrays, *args, **kwargs)


@pytest.mark.parametrize("grid", [(), (1, 1, 1, 1), (-1,), (1.0,), None, "1", (2**31,), lambda _: None])
def test_a_bad_grid_is_refused(grid):
    arrays = operands()
    add[(2,)](*arrays, 32, BLOCK=16)
    with pytest.raises(tegula.ArgumentError, match="the grid of add_function"):
        add[grid](*arrays, 32, BLOCK=16)


@pytest.mark.parametrize("grid", [2, [2], (np.int64(2), 1), lambda meta: (meta["n"] // meta["BLOCK"],)])
def test_forms_of_a_grid(grid):
    for _ in range(2):
        x, y, out = operands()
        add[grid](x, y, out, 32, BLOCK=16)
        np.testing.assert_array_equal(out, x + y)


@pytest.mark.parametrize("grid", [(0,), (4, 0), (1, 1, 0)])
def test_an_empty_grid_does_nothing(grid, target):
    x, y, out = operands()
    add[(1,)](x, y, aligned(32), 32, BLOCK=16)
    add[grid](x, y, out, 32, BLOCK=16)
    assert not out.any()


def test_read_only_and_empty_arrays_may_be_read(target):
    x, y, out = operands()
    add[(2,)](read_only(x), read_only(y), out, 32, BLOCK=16)
    np.testing.assert_array_equal(out, x + y)
    add[(1,)](x[:0], np.zeros(0, np.float32), out, 0, BLOCK=16)


def test_annotations_decide_a_number_s_type(target):
    @tegula.jit
    def store(out, small: tl.int8, wide: tl.float64, half: tl.float16, flag: bool):
        for i, value in enumerate((small, wide, half, flag)):
            tl.store(out + i, value)

    out = np.zeros(4)
    store[(1,)](out, -5, 0.1, 0.1, 7)
    np.testing.assert_array_equal(out, [-5, 0.1, np.float16(0.1), 1])
    with pytest.raises(tegula.ArgumentError, match=r"`small` .* is 131, which does not fit in int8"):
        store[(1,)](out, 131, 0.1, 0.1, 7)


def test_an_adapter_passes_a_user_s_own_type(target):
    @dataclasses.dataclass
    class Scaled:
        data: np.ndarray
        scale: float

    Parts = collections.namedtuple("Parts", "data scale")

    @tegula.jit
    def apply(item):
        tl.store(item.data, tl.load(item.data) * item.scale)

    value = Scaled(np.ones(1, np.float32), 3.0)
    tegula.register_adapter(Scaled, lambda each: Parts(each.data, each.scale))
    apply[(1,)](value), apply[(1,)](value)
    assert value.data[0] == 9
    tegula.register_adapter(Scaled, None)
    with pytest.raises(tegula.ArgumentError, match="is a Scaled"):
        apply[(1,)](value)
    with pytest.raises(tegula.ArgumentError, match="class of your own"):
        tegula.register_adapter(int, float)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_reinterpret_changes_the_element_type(wrap):
    x, y, out = operands(32, np.float16)
    wrapped = [tegula.reinterpret(wrap(each.view(np.int16)), tl.float16) for each in (x, y, out)]
    add[(2,)](*wrapped, 32, BLOCK=16)
    np.testing.assert_array_equal(out, x + y)
    assert tuple(wrapped[0].shape) == (32,)
    assert tegula.reinterpret(wrapped[0], wrapped[0].base.dtype) is wrapped[0].base
