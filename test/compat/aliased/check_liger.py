"""The unmodified liger-kernel package against PyTorch, forward and backward."""

import os

import pytest
import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger

from tegula.runtime.interception import interceptor

TOLERANCES = {torch.float32: {"atol": 2e-5, "rtol": 1e-4}, torch.bfloat16: {"atol": 3e-2, "rtol": 3e-2}}


@pytest.fixture(params=TOLERANCES, ids=["fp32", "bf16"])
def compare(request):
    """The reference runs in fp32, on the same rounded inputs."""

    def run(ours, reference, *shapes):
        torch.manual_seed(0)
        inputs = [torch.randn(shape).to(request.param) for shape in shapes]
        results = []
        for function, dtype in ((ours, request.param), (reference, torch.float32)):
            leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
            outputs = function(*(each.clone() for each in leaves))  # Liger works in place.
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            values = [each.detach().float().clone() for each in outputs]
            torch.manual_seed(1)
            upstream = [torch.randn(each.shape).to(request.param).to(each.dtype) for each in outputs]
            results.append(values + [each.float() for each in torch.autograd.grad(outputs, leaves, upstream)])
        for found, expected in zip(*results, strict=True):
            scale = expected.abs().max().clamp(min=1e-3)
            torch.testing.assert_close(found / scale, expected / scale, **TOLERANCES[request.param])

    return run


@pytest.fixture(autouse=True)
def kernels_ran_on_the_target():
    targets = []

    def launch(kernel, grid, /, *args, **kwargs):
        targets.append(kernel.run(*args, grid=grid, warmup=False, **kwargs).metadata.target)

    token = interceptor.set(launch)
    yield
    interceptor.reset(token)
    assert set(targets) == {os.environ.get("TEGULA_TARGET", "cpu").replace("sim", "cuda")}


@pytest.mark.parametrize(("offset", "casting"), [(0.0, "llama"), (1.0, "gemma")])
def test_rms_norm(compare, offset, casting):
    compare(
        lambda x, w: liger.liger_rms_norm(x, w, 1e-6, offset, casting),
        lambda x, w: F.rms_norm(x, w.shape, w + offset, 1e-6),
        (2, 5, 123),
        (123,),
    )


def test_layer_norm(compare):
    compare(
        lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        (2, 5, 200),
        (200,),
        (200,),
    )


def test_rope(compare):
    angles = torch.outer(torch.arange(7.0), 0.8 ** torch.arange(12.0)).repeat(1, 2)[None]
    cos, sin = angles.cos(), angles.sin()

    def rotate(x):
        return x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin

    compare(
        lambda q, k: liger.liger_rope(q, k, cos.to(q.dtype), sin.to(q.dtype)),
        lambda q, k: (rotate(q), rotate(k)),
        (2, 6, 7, 24),
        (2, 3, 7, 24),
    )


def test_swiglu(compare):
    compare(liger.liger_swiglu, lambda a, b: F.silu(a) * b, (2, 5, 300), (2, 5, 300))


def test_geglu(compare):
    compare(liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, (2, 5, 300), (2, 5, 300))


def test_softmax(compare):
    compare(liger.liger_softmax, lambda x: x.softmax(-1), (9, 77))


LABELS = torch.tensor([3, 0, -100, 499, 17, 250, -100, 8, 8])


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "reduction": "sum"}], ids=["mean", "smoothed"]
)
def test_cross_entropy(compare, options):
    compare(
        lambda x: liger.liger_cross_entropy(x, LABELS, **options),
        lambda x: F.cross_entropy(x, LABELS, **options),
        (9, 500),
    )


def test_fused_linear_cross_entropy(compare):
    compare(
        lambda x, w, b: liger.liger_fused_linear_cross_entropy(x, w / 8, LABELS, b),
        lambda x, w, b: F.cross_entropy(F.linear(x, w / 8, b), LABELS),
        (9, 40),
        (500, 40),
        (500,),
    )
