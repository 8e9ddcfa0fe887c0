"""`tegula.ops` against PyTorch in fp64, on every target."""

import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tegula
from ops.op_cases import MAIN, VARIANTS, attention, matmul
from tegula import ArgumentError, KernelFault, cuda, ops, sim

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def results_and_gradients(function, inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    # Exact in every type, so both sides get the same.
    weights = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in results]
    return *results, *torch.autograd.grad(results, inputs, weights)


def check(case, dtype, device="cpu"):
    inputs = case.inputs(dtype, device)
    found = results_and_gradients(case.ours, inputs)
    expected = results_and_gradients(
        case.reference, [each.detach().cpu().double().requires_grad_() for each in inputs]
    )
    assert all(each.dtype == dtype for each in found[1:])
    for ours, theirs in zip(found, expected, strict=True):
        bound = TOLERANCES[dtype]
        torch.testing.assert_close(
            ours.cpu().double(), theirs, rtol=bound, atol=bound * theirs.square().mean().sqrt().item()
        )


@pytest.mark.parametrize("name", [*MAIN, *VARIANTS])
def test_float32(target, device, name):
    check((MAIN | VARIANTS)[name], torch.float32, device)


@pytest.mark.parametrize("name", MAIN)
def test_bfloat16(target, device, name):
    check(MAIN[name], torch.bfloat16, device)


@pytest.mark.parametrize("name", ["matmul", "attention", "rms_norm"])
def test_float16(target, device, name):
    check(MAIN[name], torch.float16, device)


def test_the_large_tiles_of_attention(target, device):
    check(attention(2, 1, 70, 150, 48, causal=True), torch.bfloat16, device)


@pytest.mark.simulator
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_the_persistent_matmul_with_each_order_of_operands(arch, monkeypatch):
    """Its backward pass transposes each in turn."""
    monkeypatch.setattr(tegula.settings, "target", f"sim:{arch}")
    monkeypatch.setattr(cuda.Device, "MULTIPROCESSOR_COUNT", 2, raising=False)
    with sim.recording() as launches:
        check(matmul("gelu", (136,), 264, 272), torch.float16)
    assert [each.kernel for each in launches].count("persistent_matmul_kernel") == 3


def test_infinities_and_nan(target):
    x = torch.zeros(4, 77)
    x[0, :70], x[1], x[2, 3], x[3, 5] = -math.inf, -math.inf, math.nan, 1e30
    torch.testing.assert_close(ops.softmax(x), x.softmax(-1), equal_nan=True)
    # The first block of this row holds nothing finite.
    x, target = torch.zeros(1, 9000), torch.tensor([8999])
    x[0, :8500] = -math.inf
    torch.testing.assert_close(ops.cross_entropy(x, target), F.cross_entropy(x, target))
    x = torch.tensor([-1e4, -100, 0, 100, 1e4, math.nan])
    torch.testing.assert_close(ops.gelu(x, approximate="tanh"), F.gelu(x, approximate="tanh"), equal_nan=True)


@pytest.mark.parametrize("bad", [3, -1, 2**32])
def test_a_target_that_is_no_class_is_a_fault(target, bad):
    logits = np.ones((2, 3), np.float32)
    assert ops.cross_entropy(logits, np.array([0, bad]), ignore_index=bad) == pytest.approx(math.log(3))
    with pytest.raises(KernelFault, match=r"neither a class nor ignore_index|has printed the assertion"):
        ops.cross_entropy(logits, np.array([0, bad]))


def test_dropout_depends_on_the_seed_alone(target, monkeypatch):
    ones = np.ones(5000, np.float32)
    kept = ops.dropout(ones, 0.25, seed=5) != 0
    assert kept.mean() == pytest.approx(0.75, abs=0.03)
    assert (kept[:512] == kept[512:1024]).mean() == pytest.approx(0.625, abs=0.1)
    assert (kept == (ops.dropout(ones, 0.25, seed=6) != 0)).mean() == pytest.approx(0.625, abs=0.05)
    assert ops.dropout(ones, 0.0).all() and not ops.dropout(ones, 1.0).any()
    monkeypatch.setattr("tegula.settings.target", "interpret")
    np.testing.assert_array_equal(kept, ops.dropout(ones, 0.25, seed=5) != 0)


@pytest.mark.parametrize("name", ["matmul", "rms_norm", "gelu"])
def test_numpy_gradients_match_autograd(name):
    op = getattr(ops, name)
    inputs = MAIN[name].inputs(torch.bfloat16)
    results = op(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    expected = torch.autograd.grad(results, inputs, results)

    def to_numpy(tensor):
        return tensor.detach().float().numpy().astype(ml_dtypes.bfloat16)

    _, pullback = ops.vjp(op, *map(to_numpy, inputs))
    for found, wanted in zip(pullback(*map(to_numpy, results)).values(), expected, strict=True):
        np.testing.assert_array_equal(found, to_numpy(wanted))


def test_reversed_and_broadcast_arrays(rng):
    x = rng.standard_normal((6, 90), np.float32)
    for view in (x[::-2], x[:, ::-1], np.broadcast_to(x[0], (3, 90))):
        np.testing.assert_array_equal(ops.layer_norm(view), ops.layer_norm(view.copy()))
        np.testing.assert_array_equal(ops.swiglu(view, view), ops.swiglu(view.copy(), view.copy()))
    np.testing.assert_allclose(ops.matmul(x[::-1], x.T[:, ::2]), x[::-1] @ x.T[:, ::2], atol=1e-4)


def test_empty_arrays():
    x, weight = torch.ones(0, 8, requires_grad=True), torch.ones(8, requires_grad=True)
    square = torch.ones(8, 8, requires_grad=True)
    out = ops.matmul(ops.softmax(ops.gelu(ops.layer_norm(x, weight), weight)), square, weight)
    out.sum().backward()
    assert out.shape == (0, 8) and not weight.grad.any() and not square.grad.any()
    assert ops.matmul(torch.ones(2, 0), torch.ones(0, 8), weight).eq(1).all()
    assert ops.cross_entropy(x, torch.ones(0, dtype=torch.int64)).isnan()


def test_numpy_needs_no_torch():
    script = "import sys, numpy, tegula; tegula.ops.softmax(numpy.ones(77, 'f')); "
    script += "exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def floats(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.softmax([1.0]), "is a list"),
        (lambda: ops.softmax(np.ones(3)), "is float64"),
        (lambda: ops.softmax(floats(3), 1), "no axis 1"),
        (lambda: ops.swiglu(floats(3), torch.ones(3)), "same framework"),
        (lambda: ops.swiglu(floats(3), floats(4)), r"`up` of swiglu must have the shape \(3,\)"),
        (lambda: ops.swiglu(floats(3), None), "`up`"),
        (lambda: ops.layer_norm(floats(2, 3), floats(2)), "`weight`"),
        (lambda: ops.rms_norm(floats(2, 3), None, floats(3)), "`residual`"),
        (lambda: ops.matmul(floats(2, 3), floats(4, 5)), r"shape \(3, 5\)"),
        (lambda: ops.matmul(floats(2, 3), floats(3, 5).astype("f2")), "one element type"),
        (lambda: ops.matmul(floats(2, 3), floats(3, 5), activation="tanh"), "one of"),
        (lambda: ops.attention(floats(1, 3, 4, 8), floats(1, 2, 4, 8), floats(1, 2, 4, 8)), "cannot share"),
        (lambda: ops.attention(floats(1, 1, 4, 8), *[floats(1, 1, 3, 8)] * 2, causal=True), "no key"),
        (lambda: ops.rotary_embedding(floats(1, 1, 4, 8), floats(4, 8), floats(4, 8)), "P from 1 to 4"),
        (lambda: ops.cross_entropy(floats(2, 3), floats(2)), "int32 or int64"),
        (lambda: ops.dropout(floats(3), 1.5), "from 0 to 1"),
        (lambda: ops.vjp(ops.softmax, torch.ones(77)), "tensors have autograd"),
        (lambda: ops.vjp(ops.softmax, floats(77))[1](floats(3)), r"shape \(77,\)"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ArgumentError, match=message):
        mistake()


@pytest.mark.parametrize("causal", [False, True])
def test_attention_at_random_lengths(causal, rng):
    for _ in range(8):
        # Odd lengths above one block share their compiled kernels.
        queries = 65 + 2 * int(rng.integers(70))
        check(attention(2, 1, queries, queries + 2 * int(rng.integers(70)), 16, causal), torch.float32)
