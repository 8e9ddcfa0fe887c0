"""`custom_op(autograd=True)`, and `jax.grad` through `kernel_call`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tegula
import tegula.language as tl
from tegula import ops
from tegula.frameworks.jax import InOut, kernel_call
from tegula.frameworks.torch import custom_op


@tegula.jit
def gate_kernel(x, weight, out, width, stride, steps, BLOCK: tl.constexpr):
    cols, row = tl.arange(0, BLOCK), tl.program_id(0)
    a = tl.load(x + row * stride + cols, cols < width).to(tl.float32)
    for _ in range(steps):
        a = tl.sin(a) * tl.load(weight + cols, cols < width)
    tl.store(out + row * width + cols, a, cols < width)


def gate(x, weight, out=None):
    out = x.new_empty(x.shape) if out is None else out
    gate_kernel[(x.shape[0],)](x, weight, out, x.shape[1], x.stride(0), 2, BLOCK=16)
    return out


def eager_gate(x, weight, out=None):
    result = (x.clone().sin() * weight).sin() * weight
    return result if out is None else out.copy_(result)


def block(x, weights, scale, gate):
    """Views, buffers that are written again, and PyTorch's operations between launches."""
    first = gate(x[:, :5], weights[0])
    both = x.new_zeros(2, *first.shape)
    gate(first * scale, weights[1], both[1])
    gate(first, weights[1], both[0])
    gate(both[1].clone(), weights[0], first)
    first += 1
    return both.sum(0) @ first.T, gate(first, weights[0]).view(-1)


@custom_op("gradients::block", autograd=True)
def fused_block(
    x: torch.Tensor, weights: list[torch.Tensor], *, scale: float = 2.0
) -> tuple[torch.Tensor, torch.Tensor]:
    return block(x, weights, scale, gate)


@custom_op("gradients::twice", autograd=True, autocast=True)
def twice(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = ops.softmax(gate(x, weight)).clone()
    return gate(out, weight, out)


def gradients_of(function, *inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    results = function(*leaves)
    sum(
        (each.float() ** 2).sum() for each in (results if isinstance(results, tuple) else [results])
    ).backward()
    return [each.grad for each in leaves]


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_an_operator_of_several_launches(backend):
    torch.manual_seed(0)

    def ours(x, u, v):
        return fused_block(x * 2, [u, v], scale=0.5)

    run = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True) if backend else ours
    for rows in (3, 4):
        inputs = torch.randn(rows, 8), torch.randn(5), torch.randn(5)
        expected = gradients_of(lambda x, u, v: block(x * 2, [u, v], 0.5, eager_gate), *inputs)
        torch.testing.assert_close(gradients_of(run, *inputs), expected, atol=1e-3, rtol=1e-4)


def test_odd_inputs_and_unused_results():
    torch.manual_seed(0)
    row, weight = torch.randn(1, 20), torch.randn(5)
    for view in (lambda x: x.expand(4, 20), lambda x: x.view(2, 10)[:, 1:]):
        found, expected = (
            gradients_of(lambda x, w, f=f, view=view: f(view(x), [w, w])[1], row, weight)
            for f in (fused_block, lambda x, weights: block(x, weights, 2.0, eager_gate))
        )
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_and_work_in_place(compiled):
    torch.manual_seed(0)

    def ours(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            out = twice(x, weight)
        assert out.dtype == torch.bfloat16
        return out

    inputs = torch.randn(4, 6), torch.randn(6)
    found = gradients_of(
        torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours, *inputs
    )
    expected = gradients_of(lambda x, w: eager_gate(eager_gate(x, w).softmax(-1), w), *inputs)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.05)


def test_the_last_launch_does_not_run_again(monkeypatch):
    x = torch.randn(4, 6, requires_grad=True)
    loss, names = twice(x, torch.ones(6)).sum(), []
    tegula.hooks.before_launch.add(hook := lambda info: names.append(info.get()["name"]))
    try:
        loss.backward()
    finally:
        tegula.hooks.before_launch.remove(hook)
    assert names.count("gate_kernel") == 1 and names.count("gate_kernel_grad") == 2


def test_what_an_operator_cannot_do():
    @custom_op("gradients::noisy", autograd=True)
    def noisy(x: torch.Tensor, direct: bool) -> torch.Tensor:
        if not direct:
            return gate(x, torch.rand(4))
        gate_kernel.run(x, x, out := torch.empty_like(x), 4, 4, 2, BLOCK=16, grid=(1,), warmup=False)
        return out

    for direct, message in (
        (False, "draws random numbers"),
        (True, r"must launch gate_kernel as `kernel\[grid\]"),
    ):
        with pytest.raises(tegula.LaunchError, match=message):
            gradients_of(lambda x, direct=direct: noisy(x, direct), torch.ones(1, 4))
    with pytest.raises(tegula.ArgumentError, match="Write a clone of it"):

        @custom_op("gradients::mutating", autograd=True)
        def mutating(x: torch.Tensor) -> None: ...


def jax_gate(x, weight, out=None):
    out = jax.ShapeDtypeStruct(x.shape, x.dtype) if out is None else InOut(out)
    rows, width = x.shape
    return kernel_call(gate_kernel, x, weight, out, width, width, 2, BLOCK=16, grid=(rows,))


def jnp_gate(x, weight):
    return jnp.sin(jnp.sin(x) * weight) * weight


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, lambda f: jax.vmap(f, (0, None))], ids=["eager", "jit", "vmap"]
)
def test_jax_grad(wrap, rng, request):
    x, weight = rng.standard_normal((2, 40, 6), np.float32), rng.standard_normal(6, np.float32)
    x = x if "vmap" in request.node.name else x[0]
    found, expected = (
        wrap(jax.grad(lambda x, w, f=f: (f(f(x, w), w) ** 2).sum(), (0, 1)))(x, weight)
        for f in (jax_gate, jnp_gate)
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_jax_vjp_of_an_update_in_place(target, dtype, rng):
    x, weight, old, cotangent = (
        jnp.asarray(rng.standard_normal(s), dtype) for s in ((2, 6), 6, (3, 6), (3, 6))
    )
    found = jax.vjp(jax.jit(jax_gate), x, weight, old)[1](cotangent)
    wide = [each.astype(jnp.float32) for each in (x, weight, old, cotangent)]
    expected = jax.vjp(lambda x, w, old: old.at[:2].set(jnp_gate(x, w)), *wide[:3])[1](wide[3])
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        np.testing.assert_allclose(
            ours.astype(jnp.float32), theirs, 1e-2 if dtype == jnp.bfloat16 else 1e-4, 1e-5
        )


def test_a_transformer_trains_as_in_pytorch():
    from examples import transformer

    fused, eager = (transformer.train(ops, 12) for ops in (transformer.FUSED, transformer.EAGER))
    assert fused[-1] < 0.7 * fused[0]
    np.testing.assert_allclose(fused, eager, 1e-4)
