"""Conversions between every pair of types."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import INTEGERS, NUMPY_TYPES, cells, check, comparable, kernel_of, sample


def round_exactly(number, dtype, toward_zero=False):
    """The definition of rounding, on fractions."""
    limits = ml_dtypes.finfo(dtype)
    largest, saturates = float(limits.max), limits.bits == 8
    if number == 0 or not math.isfinite(number):
        return math.copysign(largest, number) if saturates and math.isinf(number) else float(number)
    exponent = abs(number).bit_length() - 1 if isinstance(number, int) else math.frexp(number)[1] - 1
    unit = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    rounded = (math.trunc if toward_zero else round)(Fraction(number) / unit) * unit
    if abs(rounded) > largest:
        return math.copysign(largest if saturates or toward_zero else math.inf, number)
    return float(rounded)


def converted(values, name, toward_zero=False):
    dtype, numbers = NUMPY_TYPES[name], comparable(values).tolist()
    if name == "int1":
        return np.array([number != 0 for number in numbers])
    if name not in INTEGERS:
        return np.array([round_exactly(number, dtype, toward_zero) for number in numbers]).astype(dtype)
    if values.dtype.kind in "iub":
        return values.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(
        [0 if math.isnan(number) else int(min(max(number, low), high)) for number in numbers], dtype
    )


def awkward(rng, name):
    """With ties, and values just past a tie that a second rounding would get wrong."""
    if name == "int1" or name in INTEGERS:
        near_ties = [(1 << top) + (1 << (top - digits)) + 1 for top in (30, 62) for digits in (8, 24)] + [
            2049,
            257,
        ]
        return np.concatenate([sample(rng, name, 40), np.array(near_ties).astype(NUMPY_TYPES[name])])
    ties = [1 + 2.0**-digits + nudge for digits in (3, 4, 8, 11, 24) for nudge in (0, 2.0**-20, 2.0**-40)]
    edges = [
        0,
        0.5,
        127.9,
        255.5,
        449,
        65519,
        65520,
        2**31,
        2**32,
        2**63,
        2**64,
        1e39,
        1e-7,
        1e-40,
        np.inf,
        np.nan,
    ]
    numbers = np.array(ties + edges + list(rng.standard_normal(20) * 10.0 ** rng.integers(-4, 6, 20)))
    with np.errstate(all="ignore"):
        return np.concatenate([numbers, -numbers]).astype(NUMPY_TYPES[name])


@pytest.mark.parametrize("source", NUMPY_TYPES)
def test_to_every_type(target, rng, source):
    x = awkward(rng, source)
    expected = {f"x.to(tl.{name})": converted(x, name) for name in NUMPY_TYPES if name != source}
    if "float" in source:
        narrower = [
            name for name, dtype in NUMPY_TYPES.items() if "float" in name and dtype(0).itemsize < x.itemsize
        ]
        expected |= {
            f"tl.cast(x, tl.{name}, 'rtz')": converted(x, name, toward_zero=True) for name in narrower
        }
    check(expected, {"x": x})


@tegula.jit
def convert(x, e4m3, e5m2):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(e4m3 + at, tl.load(x + at))
    tl.store(e5m2 + at, tl.load(x + at))


def test_every_fp16_value_to_fp8(target):
    x = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    results = [np.zeros(x.shape, dtype) for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)]
    convert[(64,)](x, *results)
    for found in results:
        largest = float(ml_dtypes.finfo(found.dtype).max)
        with np.errstate(invalid="ignore"):
            expected = np.clip(x, -largest, largest).astype(found.dtype)
        np.testing.assert_array_equal(
            found.view(np.uint8)[~np.isnan(x)], expected.view(np.uint8)[~np.isnan(x)]
        )
        assert np.isnan(found[np.isnan(x)]).all()
    assert results[1][x == 9] == 8
    assert results[0][x == np.float16(126.24)] == 128


def test_every_fp8_value_widens_exactly(target):
    inputs = {
        name: np.arange(256).astype(np.uint8).view(NUMPY_TYPES[name]) for name in ("float8e4nv", "float8e5")
    }
    wider = "float16", "bfloat16", "float32"
    with np.errstate(invalid="ignore"):
        expected = {
            f"{name}.to(tl.{wide})": x.astype(np.float32).astype(NUMPY_TYPES[wide])
            for name, x in inputs.items()
            for wide in wider
        }
    check(expected, inputs)


def test_bitcasts(target, rng):
    pairs = [("float8e5", "uint8"), ("bfloat16", "float16"), ("float32", "int32"), ("float64", "uint64")]
    inputs = {source: sample(rng, source, 11) for source, _ in pairs}
    expected = {f"{a}.to(tl.{b}, bitcast=True)": inputs[a].view(NUMPY_TYPES[b]) for a, b in pairs}
    expected |= {f"{a}.cast(tl.{b}, bitcast=True).cast(tl.{a}, bitcast=True)": inputs[a] for a, b in pairs}
    check(expected, inputs)


def test_constants_convert_like_run_time_values(target):
    expected = {
        "tl.full((3,), 300, tl.int8)": np.full(3, 44, np.int8),
        "tl.full((3,), -1, tl.uint64)": np.full(3, 2**64 - 1, np.uint64),
        "tl.full((3,), 1e9, tl.int16)": np.full(3, 32767, np.int16),
        "tl.full((3,), 1e9, tl.float8e4nv)": np.full(3, 448, ml_dtypes.float8_e4m3fn),
        "tl.zeros((3,), tl.float8e5)": np.zeros(3, ml_dtypes.float8_e5m2),
        "tl.full((3,), 0.1, tl.float64)": np.full(3, 0.1),
        "tl.full([2, 1], float('-inf'), tl.bfloat16)": np.full((2, 1), -np.inf, ml_dtypes.bfloat16),
        "tl.zeros_like(tl.full((3,), 0.5, tl.int1))": np.zeros(3, bool),
        "tl.cast(2.9, tl.int32) + tl.cast(True, tl.int32)": np.int32(3),
        "tl.to_tensor(2**31)": np.uint32(2**31),
    }
    check(expected, {})


@tegula.jit
def through_pointers(x, table, out):
    at = tl.arange(0, 6)
    tl.store(out + at, tl.load(x.to(tl.pointer_type(tl.uint8)) + at))
    tl.store(out + 6 + at, tl.load((x.to(tl.int64) + 4 * at).to(x.dtype)))
    tl.store(table + at, x + 5 - at)
    tl.debug_barrier()
    tl.store(out + 12 + at, tl.load(tl.load(table.to(tl.pointer_type(tl.pi32_t)) + at)))
    tl.store(cells(out + 18, (6,)), (x + at < x + 3) + 2 * (x + at == x + 4))


@pytest.mark.unrepeatable
def test_pointer_casts(resident):
    x, out = np.arange(6, dtype=np.int32) * 1000 + 1, resident(np.zeros((4, 6), np.int32))
    through_pointers[(1,)](resident(x), resident(np.zeros(6, np.int64)), out)
    out = out if isinstance(out, np.ndarray) else out.copy_to_host()
    np.testing.assert_array_equal(out, [x.view(np.uint8)[:6], x, x[::-1], [1, 1, 1, 0, 2, 0]])


def test_the_simulator_takes_host_arrays_for_any_address(monkeypatch):
    body = """
        start = x.to(tl.int64)
        tl.store((start + (y.to(tl.int64) - start)).to(x.dtype), tl.load(x))
        tl.inline_asm_elementwise("st.global.u32 [$1], 7; mov.b32 $0, 0;", "=r,l", [z], tl.int32, False, 1)
        if address != 0:
            tl.store(address.to(x.dtype), 9)
    """
    monkeypatch.setattr(tegula.settings, "target", "sim:sm_90")
    kernel, (x, y, z) = kernel_of("x, y, z, address: tl.int64", body), (np.int32([n]) for n in (5, 0, 0))
    kernel[(1,)](x, y, z, 0, num_warps=1)
    assert (x[0], y[0], z[0]) == (5, 5, 7)
    with pytest.raises(tegula.KernelFault, match="an address that was taken on the host"):
        kernel[(1,)](x, y, z, x.ctypes.data, num_warps=1)
    assert x[0] == 5
