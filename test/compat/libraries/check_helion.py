"""Helion writes a Triton kernel for each config that its search tries."""

import helion
import helion.language as hl
import pytest
import torch
import torch.nn.functional as F

from compat.libraries.comparing import assert_near


def add(x, y):
    out = torch.empty_like(x)
    for tile in hl.tile(x.size()):
        out[tile] = x[tile] + y[tile]
    return out


def softmax(x):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        out[rows, :] = torch.softmax(x[rows, :], dim=1)
    return out


def layer_norm(x, weight):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        centred = x[rows, :] - x[rows, :].mean(-1, keepdim=True)
        out[rows, :] = centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + 1e-5) * weight[:]
    return out


def matmul(a, b):
    out = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for inner in hl.tile(a.size(1)):
            total = torch.addmm(total, a[rows, inner], b[inner, columns])
        out[rows, columns] = total
    return out


def attention(q, k, v):
    width = hl.specialize(q.size(2))
    out = torch.empty_like(q)
    for heads, rows in hl.tile([q.size(0), q.size(1)]):
        peak = hl.full([heads, rows], float("-inf"), dtype=torch.float32)
        mass = hl.zeros([heads, rows], dtype=torch.float32)
        total = hl.zeros([heads, rows, width], dtype=torch.float32)
        for keys in hl.tile(k.size(1)):
            scores = torch.bmm(q[heads, rows, :], k[heads, keys, :].transpose(1, 2)).float() * 0.125
            higher = torch.maximum(peak, scores.amax(-1))
            weights, fade = torch.exp(scores - higher[:, :, None]), torch.exp(peak - higher)
            mass = mass * fade + weights.sum(-1)
            total = torch.baddbmm(total * fade[:, :, None], weights.to(v.dtype), v[heads, keys, :])
            peak = higher
        out[heads, rows, :] = (total / mass[:, :, None]).to(out.dtype)
    return out


# function: its reference, the type of its arguments, and their shapes
CASES = {
    add: (torch.add, torch.float32, (37, 100), (37, 100)),
    softmax: (lambda x: x.softmax(1), torch.float32, (37, 100)),
    layer_norm: (lambda x, w: F.layer_norm(x, [100], w), torch.float32, (37, 100), (100,)),
    matmul: (torch.mm, torch.float16, (72, 96), (96, 80)),
    attention: (F.scaled_dot_product_attention, torch.float16, *[(2, 64, 64)] * 3),
}


@pytest.mark.parametrize("function", CASES, ids=lambda each: each.__name__)
def test_kernel_after_a_short_search(function):
    reference, dtype, *shapes = CASES[function]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    expected, tolerance = reference(*(each.float() for each in inputs)), 1e-2 if dtype.itemsize == 2 else 1e-5
    searches = []

    def search(bound, args, **_):  # Helion's own wraps this in a cache, which refuses host tensors.
        searches.append(helion.autotuner.RandomSearch(bound, args, count=4))
        return searches[0]

    kernel = helion.kernel(
        function,
        autotuner_fn=search,
        autotune_random_seed=0,
        autotune_config_overrides={"pid_type": "flat"},  # It cannot size a persistent grid for the host.
        autotune_benchmark_subprocess=function is add,  # Starting one takes most of the time.
        autotune_benchmark_timeout=600,  # That start counts, and a busy machine exceeds the usual 30 s.
    )
    assert_near(kernel(*inputs), expected, tolerance)
    # The search drops a config whose result is wrong, so each is checked here.
    for config in searches[0].configs:
        assert_near(helion.kernel(function, config=config)(*inputs), expected, tolerance, str(config))
