"""Kernels under JAX's transformations, on XLA's CPU runtime."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.waiting import rotate
from tegula.frameworks.jax import InOut, kernel_call
from tegula.language.extra import libdevice

OFFSET = 1


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


@tegula.jit
def gate_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, libdevice.tanh(tl.load(x + i, i < n)) * tl.load(y + i, i < n), i < n)


@tegula.jit
def gate_backward_kernel(x, y, dout, dx, dy, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    t, d = libdevice.tanh(tl.load(x + i, i < n)), tl.load(dout + i, i < n)
    tl.store(dx + i, d * (1 - t * t) * tl.load(y + i, i < n), i < n)
    tl.store(dy + i, d * t, i < n)


def blocks(arguments):
    return (tegula.cdiv(arguments["n"], arguments["BLOCK"]),)


def plain_gate(x, y):
    return kernel_call(gate_kernel, x, y, like(x), x.size, BLOCK=32, grid=blocks)


gate = jax.custom_vjp(plain_gate)
gate.defvjp(
    lambda x, y: (plain_gate(x, y), (x, y)),
    lambda saved, d: kernel_call(gate_backward_kernel, *saved, d, like(d), like(d), d.size, 32, grid=blocks),
)


def reference(x, y):
    return jnp.tanh(x) * y


def close(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), found, wanted)


def normal(rng, *shape):
    return jnp.asarray(rng.normal(size=shape), jnp.float32)


def test_jit_makes_one_native_call(rng):
    x, y = normal(rng, 2, 100)
    close(jax.jit(gate)(x, y), reference(x, y))
    text = jax.jit(gate).lower(x, y).as_text()
    assert text.count("custom_call @tegula_cpu") == 1 and "callback" not in text


def test_per_example_gradients(target, rng):
    def gradients(f):
        return jax.jit(jax.vmap(jax.grad(lambda x, y: (f(x, y) ** 2).sum(), (0, 1)), (1, None)))

    x, y = normal(rng, 37, 3), normal(rng, 37)
    close(gradients(gate)(x, y), gradients(reference)(x, y))


def test_nested_vmap_shares_what_is_not_mapped(rng, device):
    def table(f):
        return jax.vmap(jax.vmap(f, (0, None)), (None, 0))

    x, y = normal(rng, 50, 1001), normal(rng, 7, 1001)
    close(table(gate)(x, y), table(reference)(x, y))
    assert "broadcast" not in str(jax.make_jaxpr(table(plain_gate))(x, y))


def test_eager_calls_scans_and_empty_arrays(rng, device):
    x, y = normal(rng, 2, 5, 16)
    close(gate(x, y), reference(x, y))
    with jax.disable_jit():
        close(gate(x, y), reference(x, y))
    close(*(jax.lax.scan(lambda c, row, f=f: (f(c, row), c), x[0], y) for f in (gate, reference)))
    assert gate(x[:0], y[:0]).shape == jax.vmap(gate)(x[:0], y[:0]).shape == (0, 16)


@tegula.jit
def add_reversed(total, x, scale, N: tl.constexpr):
    for i in range(N):
        tl.store(total + i, tl.load(total + i) + scale * tl.load(x + N - 1 - i))


def accumulate(total, x, scale=2.0):
    return kernel_call(add_reversed, InOut(total), x, scale, N=x.size, grid=(1,))


def test_in_place_arguments_stay_pure_unless_donated(target, rng):
    total, x = normal(rng, 2, 9)
    before = np.array(total)
    close(accumulate(total, x), before + 2 * x[::-1])
    close(total, before)
    close(jax.jit(lambda a: accumulate(*[a * 3] * 2))(x), 3 * x + 6 * x[::-1])
    close(
        jax.vmap(accumulate, (None, 0))(total, jnp.stack([x, -x])), before + 2 * jnp.stack([x, -x])[:, ::-1]
    )


def test_a_donated_buffer_is_updated_where_it_lies(rng, device):
    total, x = normal(rng, 64) * 1, normal(rng, 64)
    address, wanted = total.unsafe_buffer_pointer(), total + 2 * x[::-1]
    found = jax.jit(accumulate, donate_argnums=0)(total, x)
    close(found, wanted)
    assert found.unsafe_buffer_pointer() == address


@tegula.jit
def shifted_product(pair, out, factor, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.load(pair[0] + i) * tl.load(pair[1]) * factor + OFFSET)


def test_nothing_stale_is_reused(monkeypatch):
    def call(factor):
        x = jnp.full(4, 2**24 + 1)
        return kernel_call(shifted_product, (x, jnp.int32(1)), like(x), factor, 4, grid=1)[0]

    assert (call(1), call(1.0)) == (2**24 + 2, 2**24)
    monkeypatch.setitem(globals(), "OFFSET", 5)
    assert call(1) == 2**24 + 6


def test_denormals_survive_on_xlas_threads():
    x = np.full(8, 1e-40, np.float32)
    np.testing.assert_array_equal(jax.jit(gate)(x, np.ones(8, np.float32)), x)


@tegula.jit
def matmul_kernel(a, b, c, N: tl.constexpr):
    rows, k = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, N)
    product = tl.dot(tl.load(a + rows * N + k[None, :]), tl.load(b + k[:, None] * N + k[None, :]))
    tl.store(c + rows * N + k[None, :], product)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_items_of_a_batch_share_no_scratch(dtype, rng, device):
    a, b = jnp.asarray(rng.integers(-2, 3, (2, 40, 64, 64)), dtype)
    found = jax.vmap(lambda a, b: kernel_call(matmul_kernel, a, b, like(a), 64, grid=(4,)))(a, b)
    np.testing.assert_array_equal(found, a @ b)


def test_heuristics_and_tuning_happen_while_tracing(rng, device):
    tuned = tegula.autotune([tegula.Config({"BLOCK": size}) for size in (16, 64)], key=["n"])(gate_kernel)
    wrapped = tegula.heuristics({"n": lambda arguments: arguments["x"].size})(tuned)
    x, y = normal(rng, 2, 100)
    close(jax.jit(lambda x, y: kernel_call(wrapped, x, y, like(x), grid=blocks))(x, y), reference(x, y))
    assert len(tuned.cache) == 1


@tegula.jit
def checked(x, out):
    tl.device_assert(tl.load(x) > 0, "x must be positive")
    tl.store(out, 1)


def test_a_failed_check_names_its_line(device):
    def call(x):
        return kernel_call(checked, x, like(x), grid=(1,), debug=True)

    assert call(jnp.ones(1)) == 1
    with pytest.raises(Exception, match=r"x must be positive\s+at .*test_jax.py:\d+, in program"):
        jax.vmap(call)(jnp.array([[1.0], [-1.0]])).block_until_ready()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kernel_call(gate_kernel, x, x, x, 4, 4, grid=1), "has no result"),
        (lambda x: kernel_call(gate_kernel, like(x), x, x, 4, 4, grid=1), "may write argument `out`"),
        (lambda x: kernel_call(gate_kernel, x, x, like(x), 4, x.sum(), grid=1), "`BLOCK` .* is traced"),
        (lambda x: kernel_call(gate_kernel, x, x, like(x), 4, 4, grid=x.sum()), "the grid of gate_kernel"),
        (lambda x: kernel_call(gate_kernel, x, [1], like(x), 4, 4, grid=1), "`y` of gate_kernel is a list"),
        (lambda x: kernel_call(gate_kernel, x, x * 1j, like(x), 4, 4, grid=1), "complex64"),
        (lambda x: kernel_call(gate_kernel, x, jax.random.key(0), like(x), 4, 4, grid=1), "key_data"),
        (lambda x: kernel_call(reference, x, like(x), grid=1), "takes a @tegula.jit function"),
        (jax.grad(lambda x: jax.grad(lambda y: plain_gate(y, y).sum())(x).sum()), "only a first derivative"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tegula.ArgumentError, match=message):
        jax.jit(call)(jnp.ones(4))


def test_each_shard_gets_its_own_call(rng, device):
    x, y = normal(rng, 2, 64)
    mesh = jax.make_mesh((1,), ("devices",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(gate, mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices"))
    close(*(jax.jit(jax.grad(lambda x, f=f: f(x, y).sum()))(x) for f in (sharded, reference)))


@tegula.jit
def copy_kernel(x, out):
    tl.store(out, tl.load(x))


@tegula.jit
def copy_through_integers_kernel(x, out):
    copy_kernel(x.to(tl.int64).to(x.dtype), out.to(tl.int64).to(out.dtype))


@pytest.mark.parametrize("kernel", [copy_kernel, copy_through_integers_kernel])
@pytest.mark.parametrize("view", [lambda x: x, np.asarray, np.from_dlpack], ids=["jax", "numpy", "dlpack"])
def test_a_plain_launch_reads_an_immutable_array_and_never_writes_it(kernel, view):
    immutable, out = jnp.full(4, 3.0), np.zeros(4, np.float32)
    for _ in ("cold", "warm"):
        kernel[(1,)](view(immutable), out)
        with pytest.raises(tegula.ArgumentError, match=r"`out`.*read-only"):
            kernel[(1,)](out + 1, view(immutable))
    assert out.tolist() == [3, 0, 0, 0]
    assert immutable.tolist() == [3] * 4


def test_unknown_effects_do_not_hide_a_write_to_an_input():
    @tegula.jit
    def also_clears(x, out):
        copy_through_integers_kernel(x, out)
        tl.store(x, 0)

    x = jnp.ones(1)
    assert kernel_call(copy_through_integers_kernel, x, like(x), grid=1) == 1
    with pytest.raises(tegula.ArgumentError, match=r"`x`.*immutable"):
        kernel_call(also_clears, x, like(x), grid=1)
    with pytest.raises(tegula.ArgumentError, match=r"`out`.*immutable"):
        kernel_call(copy_through_integers_kernel, InOut(x), x, grid=1)
    assert x == 1


def test_a_grid_barrier_in_each_item_of_a_batch():
    def rotated(arrived):
        cells, out = (jax.ShapeDtypeStruct((size,), jnp.int32) for size in (18, 9))
        return kernel_call(rotate, InOut(arrived), cells, out, 2, grid=(9,))[-1]

    expected = np.roll(np.arange(9), -2)
    np.testing.assert_array_equal(jax.jit(rotated)(jnp.zeros(1, jnp.int32)), expected)
    batched, short = jax.jit(jax.vmap(rotated)), jax.jit(jax.vmap(accumulate))
    for size in [256, 1024, 4096] * 3:
        # The pool learns from programs of about 1 µs to claim several at once, which would strand these.
        short(*jnp.ones((2, 100, size))).block_until_ready()
        np.testing.assert_array_equal(batched(jnp.zeros((5, 1), jnp.int32)), [expected] * 5)


def test_an_eager_call_follows_what_compile_time_python_reads(monkeypatch):
    @tegula.constexpr_function
    def scale():
        return int(os.environ["SCALE"])

    @tegula.jit
    def fill(out):
        tl.store(out, scale())

    for value in (3, 5):
        monkeypatch.setenv("SCALE", str(value))
        assert kernel_call(fill, jax.ShapeDtypeStruct((1,), jnp.int32), grid=(1,))[0] == value


@tegula.jit
def affine_kernel(x, out, numbers, flip, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n) * numbers[0] + numbers[1]
    tl.store(out + i, tl.where(flip, -value, value), i < n)


@pytest.mark.parametrize("forced", [None, "interpret"])
def test_eager_calls_that_differ_in_scalars_share_a_program(forced, monkeypatch, caplog):
    monkeypatch.setattr(tegula.settings, "target", forced)
    x, zeros = jnp.arange(400.0), jnp.zeros(400)
    results = {}
    with jax.log_compiles():
        for step in range(40):
            a, b, flip, n = step / 4, -3 - 16 * step, step % 2 == 0, 3 + 10 * step
            call = affine_kernel, x, InOut(zeros), (a, b), flip, n
            results[a, b, flip, n] = kernel_call(*call, BLOCK=32, grid=blocks)
    # A bool is specialised on nothing, and these integers are never 1 or a multiple of 16.
    assert caplog.text.count("Finished XLA compilation") == 1
    for (a, b, flip, n), found in results.items():
        np.testing.assert_array_equal(found, (np.arange(400) * a + b) * (-1) ** flip * (np.arange(400) < n))


def test_mapped_eager_calls_take_their_own_scalars():
    x = jnp.arange(12.0).reshape(3, 4)
    for a in (2.0, 0.5):
        row = lambda x, a=a: kernel_call(affine_kernel, x, like(x), (a, 3), False, 4, 4, grid=1)  # noqa: E731
        np.testing.assert_array_equal(jax.vmap(row)(x), x * a + 3)
