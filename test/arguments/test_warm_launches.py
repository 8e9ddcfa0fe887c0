"""The native launch path agrees with the Python one, and is really taken."""

import collections
import contextlib
import enum
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tegula
import tegula.language as tl
from kernel_tools.launching import add_source, aligned, new_add, operands, python_calls

Pair = collections.namedtuple("Pair", "first second")


class Mode(enum.Enum):
    PLAIN = 1
    OTHER = 2


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_warm_launch_runs_no_python(wrap, tmp_path):
    arrays, add, compiled = [wrap(each) for each in operands()], new_add(), tegula.compile(add_source())
    tuned = tegula.autotune([tegula.Config({"BLOCK": 16}, num_warps=2)], key=["n"])(new_add())
    bundled = tegula.load(*tegula.export(tmp_path / "add", compiled))["add_function"]
    for kernel, keywords in [
        (add, {"BLOCK": 16, "num_warps": 2}),
        (compiled, {}),
        (tuned, {}),
        (bundled, {}),
    ]:
        launch = kernel[(2,)]
        launch(*arrays, 32, **keywords), launch(*arrays, 32, **keywords)
        arrays[2][:] = 0
        with python_calls() as names:
            launch(*arrays, 32, **keywords)
        assert names == [] and arrays[2][31] == 33


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_a_warm_debug_launch_takes_the_bounds_of_its_own_arrays(wrap):
    launch = new_add()[(2,)]
    long, short, out = (wrap(np.ones(size, np.float32)) for size in (36, 28, 32))
    launch(long, long[4:], out, 32, 16, debug=True)
    with python_calls() as names:
        launch(long[4:], long, out, 32, 16, debug=True)
    assert names == [] and out[31] == 2
    launch(long, wrap(np.ones(32, np.float32)), out, 32, 16, debug=True)
    with pytest.raises(tegula.KernelFault, match="at element 28"):
        launch(long, short, out, 32, 16, debug=True)


def test_wrappers_nest_and_heuristics_run_every_time():
    seen = []

    def block(arguments):
        seen.append((arguments["n"], arguments["num_warps"]))
        return tegula.next_power_of_2(arguments["n"])

    kernel = tegula.heuristics({"BLOCK": block})(new_add())
    kernel = tegula.autotune([tegula.Config({}, num_warps=2)], key=[])(kernel)
    for n in (3, 30, 3, 30):
        x, y, out = operands()
        seen.clear()
        with python_calls() as names:
            compiled = kernel[(1,)](x, y, out, n)
        assert compiled.signature["BLOCK"].value == {3: 4, 30: 32}[n] and np.count_nonzero(out) == n
    assert seen == [(30, 2)] and "run" not in names


def record_function(out, array, other, value, pair=(0, 0), TAG: tl.constexpr = None):
    tl.store(out, array.to(tl.int64))
    tl.store(out + 1, other.to(tl.int64))
    for i, number in enumerate((value, pair[0], pair[1])):
        if isinstance(number, tl.tensor):
            wide = number.to(tl.float64).to(tl.int64, bitcast=True) if number.dtype.is_floating() else number
            tl.store(out + 2 + i, wide.to(tl.int64))


native, plain = tegula.jit(record_function), tegula.jit(record_function)
plain.add_pre_run_hook(lambda *args, **kwargs: None)  # A hook keeps every launch in Python.
MEMORY, OUT = aligned(256, np.uint8), aligned(5, np.int64)


def view(dtype, start, count, step, kind):
    array = MEMORY.view(dtype)[start:][:count][::step]
    array.flags.writeable = kind != "read-only"
    return torch.from_numpy(array) if kind == "tensor" and step > 0 and count else array


views = st.builds(
    view,
    st.sampled_from([np.float32, np.float32, np.int32]),
    st.sampled_from([0, 1, 4]),
    st.sampled_from([0, 1, 5]),
    st.sampled_from([1, 1, -1]),
    st.sampled_from(["array", "tensor", "read-only"]),
)
EDGES = [0, 1, 2, 16, -16, -1, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1, 2**63, 2**64 - 1, 2**64]
OTHERS = [True, False, 1.0, -0.0, 1e300, 0.1, np.int64(1), np.uint8(16), np.float32(2.5), np.True_]
CONSTANTS = [
    None,
    "a",
    "a" * 9,
    tl.float16,
    tl.int8,
    Mode.PLAIN,
    Mode.OTHER,
    tl.constexpr(1),
    tl.constexpr(2),
]
values = st.sampled_from([*EDGES, *OTHERS, *CONSTANTS, [1], {"a": 1}, {"a": 2}])
changes = st.one_of(
    st.fixed_dictionaries({"array": views, "other": views}),
    st.fixed_dictionaries({"value": values}),
    st.fixed_dictionaries({"pair": st.builds(Pair, values, st.just(3)) | st.tuples(st.just(3), values)}),
    st.fixed_dictionaries({"TAG": values}),
    st.fixed_dictionaries({"num_warps": st.sampled_from([2, 3, 4, None])}),
)


def outcome(kernel, arguments, by_position):
    OUT[:] = 0
    positional = [arguments[name] for name in ("array", "other", "value")[:by_position]]
    keywords = dict(list(arguments.items())[by_position:])
    try:
        return kernel[(1,)](OUT, *positional, **keywords).hash, OUT.tolist()
    except tegula.TegulaError as error:
        return str(error)


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(changes, min_size=1, max_size=4), st.sampled_from([0, 3]))
def test_native_and_python_launches_agree(sequence, by_position):
    """Entries pile up over the examples, so a fingerprint that is too coarse finds another call's kernel."""
    floats = MEMORY.view(np.float32)
    for change in sequence:
        arguments = {"array": floats[:4], "other": floats[8:12], "value": 5} | change
        expected = outcome(plain, arguments, by_position)
        assert outcome(native, arguments, by_position) == expected
        assert outcome(native, arguments, by_position) == expected
    assert not plain._dispatcher._table


def test_every_class_of_value_keeps_its_own_kernel():
    floats = MEMORY.view(np.float32)
    for value in [*EDGES, *OTHERS, *CONSTANTS] * 2:
        arguments = {"array": floats[:4], "other": floats[8:12], "value": value}
        assert outcome(native, arguments, 3) == outcome(plain, arguments, 3)


@pytest.mark.parametrize(
    "dtype", [tl.int8, tl.uint8, tl.int16, tl.uint16, tl.uint32, tl.uint64, tl.float64, tl.int1]
)
def test_annotated_numbers_are_converted_and_checked_alike(dtype):
    def store(out, value: dtype):
        tl.store(out, value)

    def result(kernel, value):
        out = aligned(1, np.float64)
        with contextlib.suppress(tegula.ArgumentError):
            kernel[(1,)](out, value)
            return out[0]

    warm, cold = (tegula.jit(store, do_not_specialize=["value"]) for _ in range(2))
    cold.add_pre_run_hook(lambda *args: None)
    for value in [
        3,
        3,
        127,
        129,
        255,
        257,
        -3,
        -129,
        2**15 + 1,
        2**16 + 1,
        2**32 - 1,
        2**32 + 1,
        0.0,
        0.5,
        *EDGES,
    ]:
        assert result(warm, value) == result(cold, value)


def test_large_arrays_and_many_arguments():
    @tegula.jit
    def total(out, items):
        tl.store(out, sum([tl.load(item) for item in items]))

    out, items = aligned(1), tuple(aligned(1) + np.float32(i) for i in range(70))
    for _ in range(2):
        out[0] = 0
        total[(1,)](out, items)
        assert out[0] == sum(range(70))
    base = np.zeros(8, np.float32)
    for size in (4, 2**31 - 1, 2**31):
        kernel = total[(1,)](out, (np.lib.stride_tricks.as_strided(base, (size,), (4,)),))
        assert kernel.signature["items"].items[0].is_large == (size == 2**31)


def test_a_failed_check_is_raised_from_a_warm_launch():
    @tegula.jit
    def check(n):
        tl.device_assert(tl.program_id(0) < n, "too many programs")

    check[(3,)](3, assertions=True)
    with (
        python_calls() as names,
        pytest.raises(tegula.KernelFault, match=r"too many programs[^$]*\(3, 0, 0\)"),
    ):
        check[(4,)](3, assertions=True)
    assert "plan" not in names


def test_arguments_that_change_during_a_launch_are_not_remembered():
    add, (x, y, _) = new_add(), operands()
    out = torch.from_numpy(aligned(40))

    def grid(arguments):
        out.set_(out[1:])
        return (2,)

    assert add[grid](x, y, out, 32, 16).signature["out"].divisibility == 16
    assert add[(2,)](x, y, out, 32, 16).signature["out"].divisibility == 1


def test_a_keyword_only_parameter_stays_so():
    @tegula.jit
    def fill(out, *, VALUE: tl.constexpr):
        tl.store(out, VALUE)

    out = aligned(1)
    fill[(1,)](out, VALUE=1)
    with python_calls() as names:
        fill[(1,)](out, VALUE=1)
    assert "plan" not in names
    with pytest.raises(tegula.ArgumentError, match="too many"):
        fill[(1,)](out, 1)


def test_an_error_in_a_grid_function_is_the_caller_s():
    add, arrays = new_add(), operands()
    add[(2,)](*arrays, 32, 16)
    with pytest.raises(KeyError, match="SIZE"):
        add[lambda meta: (meta["SIZE"],)](*arrays, 32, 16)


def test_a_changed_setting_is_seen(monkeypatch):
    add, arrays = new_add(), operands()
    assert add[(2,)](*arrays, 32, 16).metadata.target == "cpu"
    monkeypatch.setattr(tegula.settings, "debug", True)
    assert add[(2,)](*arrays, 32, 16).metadata.debug
    monkeypatch.setattr(tegula.settings, "target", "interpret")
    assert add[(2,)](*arrays, 32, 16).metadata.target == "interpret"


def test_nothing_outlives_its_last_reference():
    add, (x, y, out) = new_add(), operands()
    kernel = add[(2,)](x, y, out, 32, 16)
    kernel[(2,)](x, y, out, 32)
    array, references = weakref.ref(out), [weakref.ref(add), weakref.ref(kernel)]
    del out
    assert array() is None
    del add, kernel
    gc.collect()
    assert [reference() for reference in references] == [None, None]
