"""Python that a kernel calls while it compiles: builtins written for Triton, and external functions."""

import collections
import contextlib

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import check, kernel_of
from tegula.compat.shims import language as core

X = np.arange(6, dtype=np.float32)


@tegula.jit
def square(x):
    return x * x


@core.builtin
def by_functions(x, element, *sizes, _semantic=None):
    folded = tl.reshape(x, sizes, _semantic=_semantic).to(element, _semantic=_semantic)
    assert folded.shape[0].value == sizes[0].value and element.value.is_int() and element.is_int()
    return folded.__add__(folded.numel, _semantic=_semantic), tl.constexpr(len(folded.shape.values))


@core.builtin
def by_semantic(x, limit, _semantic=None, _generator=None):
    squared = _generator.call_JitFunction(square, [x], kwargs={})
    shifted = _semantic.lshr(_semantic.minus(_semantic.cast(x, tl.int32)), 28)
    return _semantic.where(_semantic.less_than(x, limit), squared, shifted)


@core.builtin
def by_handles(x, y, _semantic=None):
    x, y = core.binary_op_type_legalization(core._unwrap_if_constexpr(x), y, _semantic)
    return tl.tensor(_semantic.builder.create_fmul(x.handle, y.handle), x.type)


@core.builtin
def stop(message, _semantic=None):
    _semantic.builder.create_assert(_semantic.to_tensor(False).handle, message.value)


@core.extern
def external(symbol, result, *args, is_pure=True, _semantic=None):
    table = {tuple(each.dtype for each in args): (symbol.value, result.value)}
    return core.extern_elementwise("", "", list(args), table, is_pure, _semantic=_semantic)


NAMES = {each.__name__: each for each in (by_functions, by_semantic, by_handles, stop, external)}


def test_builtins_written_for_triton(target):
    expected = {
        "by_functions(x, tl.int16, 2, 3)[0]": X.reshape(2, 3).astype(np.int16) + 6,
        "tl.arange(0, by_functions(x, tl.int16, 2, 3)[1])": np.arange(2, dtype=np.int32),
        "by_semantic(x, 3)": np.where(X < 3, X * X, 15),
        "by_handles(2, x)": 2 * X,
        "tl.sort(-x, descending=core.CONSTEXPR_0)": -X[::-1],
        "external('__nv_fmodf', tl.float32, x, tl.to_tensor(4.0))": X % 4,
        "tl.extra.libdevice.fmod(x, arg1=4.0)": X % 4,
        "tl.reduce(x, 0, core._sum_combine) + core.sort_impl(x, 2, descending=True)": np.float32([20, 19]),
        "core._reduce_with_indices(x % 3, 0, core._argmax_combine_tie_break_left)[1]": np.int32(2),
    }
    check(expected, {"x": X}, names=NAMES | {"core": core})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("by_handles(i, i)", "asked for arith.mulf"),
        ("external('__nv_expf', tl.float32, i)", "__nv_expf takes \\(f32\\)"),
        ("external('mine', tl.float32, i)", "has no function mine"),
        ("external('a b', tl.float32, i)", "not the name of a function"),
        ("np.sum(i)", "cannot"),
        ("plain(1)", "neither a @jit function"),
    ],
)
def test_mistakes(interpreter, call, message):
    with pytest.raises(tegula.CompilationError, match=message):
        kernel_of("i", call, **NAMES, np=np, plain=lambda n: n)[(1,)](5)


def test_a_builtin_can_assert_in_every_build(monkeypatch):
    kernel = kernel_of("n", "if n > 3:\n    stop('too many')", stop=stop)
    for target in ("interpret", "cpu"):
        monkeypatch.setattr(tegula.settings, "target", target)
        kernel[(1,)](3)
        with pytest.raises(tegula.KernelFault, match="too many"):
            kernel[(1,)](4)


def test_functions_of_extern_libs(monkeypatch, tmp_path):
    (library := tmp_path / "own.ll").write_text("""
        define i32 @triple(i32 %x) { %y = mul i32 %x, 3 ret i32 %y }
        define i32 @put(ptr addrspace(1) %p, i32 %x) { store i32 %x, ptr addrspace(1) %p ret i32 0 }
    """)
    body = """
        i = tl.arange(0, 128)
        external("put", tl.int32, out + i, external("triple", tl.int32, i), is_pure=False)
    """
    kernel = kernel_of("out", body, external=external)
    monkeypatch.setattr(tegula.settings, "target", "sim:sm_90")
    kernel[(1,)](out := np.zeros(128, np.int32), extern_libs={"own": library})
    np.testing.assert_array_equal(out, 3 * np.arange(128))
    with pytest.raises(tegula.CompilationError, match="nor extern_libs has the function"):
        kernel[(1,)](out)


def test_a_function_that_is_wrapped_or_passed_is_called(interpreter):
    scale = [2]
    names = {"WRAPPED": tl.constexpr(lambda n: n.value * scale[0]), "JIT": tl.constexpr(square)}
    kernel = kernel_of("out, F: tl.constexpr", "tl.store(out, WRAPPED(3) + JIT(10) + F(4, 6))", **names)
    kernel[(1,)](out := np.zeros(1, np.int32), lambda a, b: a * b)
    assert out[0] == 130
    scale[0] = 3
    kernel[(1,)](out, lambda a, b: a + b)
    assert out[0] == 119


def test_context_managers_run_while_it_compiles(interpreter):
    events = []

    @core.builtin
    @contextlib.contextmanager
    def scope(name, _semantic=None):
        events.append(name.value)
        yield _semantic.program_id(0) + 7
        events.append("left")

    body = "with scope('entered') as n:\n    tl.store(out, n)"
    kernel_of("out", body, scope=scope)[(1,)](out := np.zeros(1))
    assert out[0] == 7 and events[:2] == ["entered", "left"]


def test_the_types_of_tuples_constants_and_descriptors(interpreter):
    body = """
        SIZE: tl.constexpr
        SIZE, count = 4, 4
        tl.static_assert((SIZE, count).type == tl.tuple_type([tl.constexpr_type(4), tl.int32]))
        pair = tl.tuple([n, p], Pair(n, p).type)
        tl.static_assert(pair.high.type == pair.type[1] and pair.type.fields == ("low", "high"))
        tl.static_assert(pair.type != (n, p).type and (n, p).type == tl.str_to_ty(("i32", "*fp32"), None))
        descriptor = tl.make_tensor_descriptor(p, [8], [1], [4])
        tl.static_assert(descriptor.type == tl.str_to_ty("tensordesc<fp32[4]>"))
        tl.static_assert(isinstance(descriptor.type, tl.tensor_descriptor_type))
        tl.store(p, 1)
    """
    kernel = kernel_of("p, n", body, Pair=collections.namedtuple("Pair", "low high"))
    kernel[(1,)](out := np.zeros(8, np.float32), 5)
    assert out[0] == 1


def test_the_host_can_ask_about_the_target(target):
    assert tl.target_info.is_cuda() == ("sm_" in target)
    assert tl.target_info.cuda_capability_geq(9) == target.endswith(("sm_90", "sm_100", "sm_120"))
