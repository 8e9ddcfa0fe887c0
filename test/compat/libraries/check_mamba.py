"""The Triton operators of mamba-ssm."""

import importlib
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from compat.libraries.comparing import assert_near, compare_with_gradients

TOKENS, HEADS, WIDTH, STATE = 83, 2, 32, 16


@pytest.fixture(scope="module")
def operators():
    # The package imports its CUDA extension, which only nvcc can build and no Triton operator uses.
    sys.modules["selective_scan_cuda"] = types.ModuleType("selective_scan_cuda")
    return lambda name: importlib.import_module(f"mamba_ssm.ops.triton.{name}")


def scan(x, dt, A, B, C, D, z, dt_bias, state):
    dt, outputs = F.softplus(dt + dt_bias), []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = state * torch.exp(step * A[:, None, None]) + step * x[:, t, :, :, None] * B[:, t, :, None]
        outputs.append((state * C[:, t, :, None]).sum(-1))
    return (torch.stack(outputs, 1) + x * D[:, None]) * F.silu(z), state


def scan_inputs(tokens, dtype):
    x, z = torch.randn(2, 1, tokens, HEADS, WIDTH).to(dtype)
    B, C = torch.randn(2, 1, tokens, 1, STATE).to(dtype)
    dt, A = torch.randn(1, tokens, HEADS) - 2, -torch.rand(HEADS)
    return [x, dt, A, B, C, torch.randn(HEADS), z, torch.randn(HEADS), torch.randn(1, HEADS, WIDTH, STATE)]


def test_chunk_scan(operators):
    def library(*args):
        function = operators("ssd_combined").mamba_chunk_scan_combined
        return function(*args[:5], 64, *args[5:], dt_softplus=True, return_final_states=True)

    compare_with_gradients(library, scan, scan_inputs(TOKENS, torch.float16), 1e-2)


def test_selective_state_update(operators):
    x, dt, A, B, C, D, z, bias, state = inputs = scan_inputs(1, torch.float32)
    expected, expected_state = scan(*inputs)
    dt, D, bias = (each[..., None].expand(*each.shape, WIDTH) for each in (dt[:, 0], D, bias))
    A = A[:, None, None].expand(HEADS, WIDTH, STATE)
    update = operators("selective_state_update").selective_state_update
    assert_near(update(state, x[:, 0], dt, A, B[:, 0], C[:, 0], D, z[:, 0], bias, True), expected[:, 0], 1e-5)
    assert_near(state, expected_state, 1e-5)


def test_layer_norm_with_a_residual(operators):
    compare_with_gradients(
        lambda *args: operators("layer_norm").layer_norm_fn(*args, prenorm=True),
        lambda x, w, b, residual: (F.layer_norm(x + residual, [100], w, b, 1e-6), x + residual),
        [torch.randn(37, 100), torch.randn(100), torch.randn(100), torch.randn(37, 100)],
        1e-4,
    )


def test_gated_rms_norm(operators):
    compare_with_gradients(
        lambda x, w, z: operators("layernorm_gated").rmsnorm_fn(x, w, None, z, 1e-6, 48, False),
        lambda x, w, z: F.rms_norm((x * F.silu(z)).view(-1, 2, 48), [48], eps=1e-6).view(-1, 96) * w,
        [torch.randn(37, 96), torch.randn(96), torch.randn(37, 96)],
        1e-4,
    )


def test_swiglu(operators):
    compare_with_gradients(
        operators("k_activations").swiglu,
        lambda x: F.silu(x[:, :70]) * x[:, 70:],
        [torch.randn(9, 140)],
        1e-5,
    )
