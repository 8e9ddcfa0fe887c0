"""The derived gradient of every forward kernel of `examples` and `tegula.ops`, against PyTorch's autograd."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tegula
from examples import (
    add,
    attention,
    descriptor_attention,
    descriptor_matmul,
    layer_norm,
    matmul,
    scaled_matmul,
    serving,
    softmax,
)
from examples import persistent_matmul as persistent
from tegula import sim
from tegula.frameworks.torch.recording import pull_back
from tegula.ops.kernels import activations, cross_entropy, dropout, norms, rotary, rows
from tegula.ops.kernels import attention as ops_attention
from tegula.ops.kernels import matmul as ops_matmul
from tegula.ops.kernels import softmax as ops_softmax
from tegula.runtime.interception import interceptor


def assert_near(found, expected, tolerance, name):
    error = (torch.as_tensor(found).double() - expected).abs().max() / expected.abs().max()
    assert error <= tolerance, f"the gradient of {name} is off by {error:.2g} of its largest element"


def causal(q, k, v, scale=None, is_causal=True):
    group, (queries, keys) = q.shape[-3] // k.shape[-3], (q.shape[-2], k.shape[-2])
    scores = q @ k.repeat_interleave(group, -3).mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        scores = scores.masked_fill(~torch.ones(queries, keys, dtype=bool).tril(keys - queries), -math.inf)
    return scores.softmax(-1) @ v.repeat_interleave(group, -3), scores.logsumexp(-1) / math.log(2)


def rotate(x, cos, sin, interleaved=False):
    pairs = cos.shape[-1]
    a, b = (
        (x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2])
        if interleaved
        else x[..., : 2 * pairs].chunk(2, -1)
    )
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., 2 * pairs :]], -1)


def linear(a, b, bias):
    return F.gelu(a @ b + bias)


TARGETS = torch.tensor([3, -100, 8999, 0, 4500])
SEED = torch.tensor([5])
OPS = {
    "softmax": (lambda x: ops_softmax.forward(x, -1), lambda x: x.softmax(-1), (5, 70)),
    "softmax of long rows": (lambda x: ops_softmax.forward(x, -1), lambda x: x.softmax(-1), (2, 70_000)),
    "layer_norm": (
        lambda *x: norms.layer_norm_forward(*x, 1e-5),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        *((9, 70), (70,), (70,)),
    ),
    "layer_norm of long rows": (
        lambda *x: norms.layer_norm_forward(*x, 1e-5),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        *((2, 9000), (9000,), (9000,)),
    ),
    "rms_norm": (
        lambda *x: norms.rms_norm_forward(*x, 1e-6),
        lambda x, w, r: (F.rms_norm(x + r, w.shape, w, 1e-6), x + r),
        *((9, 70), (70,), (9, 70)),
    ),
    "gelu": (lambda *x: activations.gelu_forward(*x, "none"), lambda x, b: F.gelu(x + b), (9, 70), (70,)),
    "gelu_tanh": (
        lambda x: activations.gelu_forward(x, None, "tanh"),
        lambda x: F.gelu(x, approximate="tanh"),
        (9, 70),
    ),
    "swiglu": (activations.swiglu_forward, lambda gate, up: F.silu(gate) * up, (9, 70), (9, 70)),
    "cross_entropy": (
        lambda x: cross_entropy.forward(x, TARGETS, -100, "mean", 0.1),
        lambda x: F.cross_entropy(x, TARGETS, label_smoothing=0.1),
        (5, 9000),
    ),
    "column_sum": (lambda x: rows.column_sum(x, x[0].detach()), lambda x: x.sum(0), (70, 40)),
    "dropout": (
        lambda x: dropout.forward(x, SEED, 0.3),
        lambda x: x * dropout.forward(torch.ones(x.shape), SEED, 0.3)[0],
        (9, 300),
    ),
    "rotary": (lambda *x: rotary.forward(*x, False), rotate, (2, 2, 19, 24), (19, 8), (19, 8)),
    "interleaved rotary": (
        lambda *x: rotary.forward(*x, True),
        lambda *x: rotate(*x, True),
        (1, 2, 19, 16),
        (19, 8),
        (19, 8),
    ),
    "matmul": (lambda *x: ops_matmul.forward(*x, "gelu", False), linear, (70, 150), (150, 90), (90,)),
    "vector_matrix": (lambda *x: ops_matmul.forward(*x, "gelu", False), linear, (2, 150), (150, 90), (90,)),
    "attention": (
        lambda *x: ops_attention.forward(*x, True, None),
        causal,
        (1, 2, 70, 16),
        *[(1, 1, 150, 16)] * 2,
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_ops(target, name):
    torch.manual_seed(0)
    ours, formula, *shapes = OPS[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    results = formula(*exact)
    results = results if isinstance(results, tuple) else (results,)
    incoming = [torch.randn(each.shape) for each in results]

    def run():
        found = ours(*inputs)
        return found[: len(results)] if isinstance(found, tuple) else found

    found = pull_back(name, run, inputs, incoming)
    for place, expected in enumerate(
        torch.autograd.grad(results, exact, [each.double() for each in incoming])
    ):
        assert_near(found[place], expected, 2e-5, f"input {place}")


def as_torch(array):
    is_float = array.dtype.kind not in "iu"
    return torch.tensor(array.astype(np.float64 if is_float else np.int64), requires_grad=is_float)


def check_launch(kernel, grid, args, options, formula, tolerance):
    """`formula` takes the arguments by name, and returns the arrays that the kernel writes."""
    named, rng = dict(zip(kernel.arg_names, args, strict=False)) | options, np.random.default_rng(1)
    arrays = {
        name: getattr(x, "base", x) if isinstance(x, tegula.TensorDescriptor) else x
        for name, x in named.items()
    }
    tensors = {name: as_torch(x) for name, x in arrays.items() if isinstance(x, np.ndarray)}
    results = formula(**named | tensors)
    floats = [name for name, each in tensors.items() if each.requires_grad]
    # The fp16 operands of a dot round its incoming gradient, so that is made exact in fp16 and bf16.
    incoming = {
        name: rng.integers(-16, 17, arrays[name].shape) / 8 * np.isfinite(x.detach().numpy())
        for name, x in results.items()
    }
    grads = {
        name: np.asarray(incoming.get(name, np.zeros(arrays[name].shape)), np.float32) for name in floats
    }
    compiled = tegula.grad(kernel)[grid](*args, **options, grads=grads)
    loss = sum((x.nan_to_num(neginf=0) * torch.tensor(incoming[name])).sum() for name, x in results.items())
    expected = torch.autograd.grad(loss, [tensors[name] for name in floats], allow_unused=True)
    # A gradient that the kernel never reads back is left as it is.
    checked = {
        name: x
        for name, x in zip(floats, expected, strict=True)
        if (x is not None and "cache" not in name) or name not in results
    }
    assert checked
    for name, gradient in checked.items():
        assert_near(grads[name], gradient, tolerance, name)
    return compiled


def launch_of(function, *args, **kwargs):
    launches = []
    token = interceptor.set(
        lambda kernel, grid, *args, **kwargs: launches.append((kernel, grid, args, kwargs))
    )
    try:
        function(*args, **kwargs)
    finally:
        interceptor.reset(token)
    return launches[0]


def descriptor_formula(q_view, k_view, v_view, length, **_):
    out, lse = causal(*(each.view(-1, length, each.shape[-1]) for each in (q_view, k_view, v_view)))
    return {"out_view": out.flatten(0, 1), "lse_ptr": lse}


def grouped_formula(a_ptr, b_ptr, ends_ptr, **_):
    return {
        "c_ptr": torch.cat(
            [a @ b.T for a, b in zip(a_ptr.tensor_split(ends_ptr[:-1].tolist()), b_ptr, strict=True)]
        )
    }


def product_formula(a_ptr, b_ptr, **_):
    return {"c_ptr": a_ptr @ b_ptr}


EXAMPLES = {
    "add": (add.add, lambda x_ptr, y_ptr, **_: {"out_ptr": x_ptr + y_ptr}, [(5000,)] * 3),
    "softmax": (softmax.softmax, lambda x_ptr, **_: {"out_ptr": x_ptr.softmax(1)}, [(5, 70)] * 2),
    "layer_norm": (
        layer_norm.layer_norm,
        lambda x_ptr, weight_ptr, bias_ptr, **_: {
            "out_ptr": F.layer_norm(x_ptr, (70,), weight_ptr, bias_ptr)
        },
        [(5, 70), (70,), (70,), (5, 70)],
    ),
    "matmul": (matmul.matmul, product_formula, [(150, 70), (70, 90), (150, 90)]),
    "descriptor_matmul": (
        descriptor_matmul.descriptor_matmul,
        product_formula,
        [(150, 72), (72, 96), (150, 96)],
    ),
    "persistent_matmul": (
        functools.partial(persistent.matmul, programs=2, block=(64, 64, 32)),
        lambda a, b, **_: {"c": a @ b.T},
        [(150, 72), (96, 72), (150, 96)],
    ),
    "grouped_matmul": (
        functools.partial(
            persistent.grouped_matmul, ends=np.int32([70, 75, 150]), programs=2, block=(64, 64, 32)
        ),
        grouped_formula,
        [(150, 72), (3, 96, 72), (150, 96)],
    ),
    "attention": (
        attention.attention,
        lambda q_ptr, k_ptr, v_ptr, **_: {"out_ptr": causal(q_ptr, k_ptr, v_ptr)[0]},
        [(2, 150, 32)] * 4,
    ),
    "descriptor_attention": (
        functools.partial(descriptor_attention.attention, lse=np.zeros((2, 128), np.float32), block=(64, 64)),
        descriptor_formula,
        [(2, 128, 32)] * 4,
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(target, name, rng):
    function, formula, shapes = EXAMPLES[name]
    arrays = [rng.standard_normal(shape).astype(np.float16) for shape in shapes]
    compiled = check_launch(*launch_of(function, *arrays), formula, 3e-3)
    if target.startswith("sim") and ("matmul" in name or "attention" in name):
        assert "mma" in compiled.asm["ptx"]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", ["matmul", "attention"])
def test_every_dot_runs_on_tensor_cores(name, architecture, rng, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", f"sim:{architecture}")
    function, formula, shapes = EXAMPLES[name]
    arrays = [rng.standard_normal(shape).astype(np.float16) for shape in shapes]
    with sim.recording() as launches:
        compiled = check_launch(*launch_of(function, *arrays), formula, 3e-3)
    assert "tile.dot" not in compiled.asm["tilegpu"] and "mma" in compiled.asm["tilegpu"]
    assert any("mma" in kind or "tensor" in kind for kind in sim.Profile(launches).total.instructions)


def decode(q_ptr, k_cache, v_cache, page_table, lengths, scale, GROUP, BLOCK_N, SPLITS, **_):
    parts, log_sums = (
        torch.zeros(*q_ptr.shape[:2], SPLITS, q_ptr.shape[2]).double(),
        torch.zeros(*q_ptr.shape[:2], SPLITS).double(),
    )
    log_sums -= math.inf
    for sequence, length in enumerate(lengths.tolist()):
        k, v = (
            each[page_table[sequence]].flatten(0, 1)[:length].transpose(0, 1) for each in (k_cache, v_cache)
        )
        step = math.ceil(length / (SPLITS * BLOCK_N)) * BLOCK_N
        for split, first in enumerate(range(0, length, step)):
            own = slice(first, first + step)
            out, lse = causal(q_ptr[sequence, :, None], k[:, own], v[:, own], scale, is_causal=False)
            parts[sequence, :, split], log_sums[sequence, :, split] = out[:, 0], lse[:, 0] * math.log(2)
    return {"part_ptr": parts, "log_sum_ptr": log_sums}


def prefill(q_ptr, k_ptr, v_ptr, starts, scale, **_):
    pieces = (slice(*pair) for pair in itertools.pairwise(starts.tolist()))
    outs = [causal(*(x[own].transpose(0, 1) for x in (q_ptr, k_ptr, v_ptr)), scale)[0] for own in pieces]
    return {"out_ptr": torch.cat(outs, 1).transpose(0, 1)}


def norm_rope(
    qkv_ptr, weight_ptr, cos_sin_ptr, positions, slots, k_cache, v_cache, eps, Q_HEADS, KV_HEADS, **_
):
    heads, values = qkv_ptr.split([Q_HEADS + KV_HEADS, KV_HEADS], 1)
    turned = rotate(
        F.rms_norm(heads, weight_ptr.shape, weight_ptr, eps), *cos_sin_ptr[positions, None].chunk(2, -1)
    )
    caches = k_cache.index_put((slots,), turned[:, Q_HEADS:]), v_cache.index_put((slots,), values)
    return {"qkv_ptr": torch.cat([turned, values], 1), "k_cache": caches[0], "v_cache": caches[1]}


def eight_bits(a_ptr, b_ptr, scale_ptr, **_):
    return {"c_ptr": a_ptr @ b_ptr.double().T * scale_ptr}


def four_bits(axis, a_ptr, b_ptr, scale_ptr, GROUP, **_):
    nibbles = torch.stack([b_ptr >> 4 * place & 15 for place in range(8)], axis + 1).flatten(axis, axis + 1)
    return {"c_ptr": a_ptr @ ((nibbles - 8) * scale_ptr.repeat_interleave(GROUP, 0))}


def experts(a_ptr, b_ptr, gate_ptr, sorted_choices, block_experts, choices, TOP_K, BLOCK_M, **_):
    places = sorted_choices.argsort(stable=True)[:choices]
    weights = b_ptr[block_experts[places // BLOCK_M]]
    return {"c_ptr": (weights @ a_ptr.repeat_interleave(TOP_K, 0)[..., None])[..., 0] * gate_ptr[:, None]}


def scaled(x, scales):
    """Integer values are pairs of fp4, and integer scales are exponents."""
    if not x.is_floating_point():
        codes = torch.stack([x & 15, x >> 4], -1).flatten(1)
        x = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()[codes & 7] * (1 - codes // 8 * 2)
    scales = scales if scales.is_floating_point() else 2.0 ** (scales - 127)
    return x * torch.kron(scales, torch.ones(x.shape[0] // scales.shape[0], x.shape[1] // scales.shape[1]))


def block_scaled(a_ptr, b_ptr, b_scales, a_scales=None, **_):
    return {"c_ptr": (a_ptr if a_scales is None else scaled(a_ptr, a_scales)) @ scaled(b_ptr, b_scales).T}


@pytest.mark.parametrize(
    "name", ["mxfp8", "nvfp4"]
)  # The first has no float scales, and the second only those.
def test_scaled_matmul(target, name, rng):
    a, b = (scaled_matmul.quantise(rng.standard_normal((size, 256)), name) for size in (150, 128))
    launch = launch_of(scaled_matmul.matmul, a, b, np.zeros((150, 128), np.float16), 2, swizzle=False)

    def formula(a, b, a_scales, b_scales, **_):
        return {"c": scaled(a, a_scales) @ scaled(b, b_scales).T}

    check_launch(*launch, formula, 2e-2)


def test_the_persistent_matmul_of_ops(target, rng):
    a, b, bias, out = (
        rng.standard_normal(shape).astype(np.float16) for shape in ((150, 72), (96, 72), 96, (150, 96))
    )
    args = a, b, bias, out, None, 150, 96, 72, 72, 1, 1, 72, "gelu", True, True, 64, 64, 32, 8

    def formula(a_ptr, b_ptr, bias_ptr, **_):
        return {"out_ptr": linear(a_ptr, b_ptr.T, bias_ptr)}

    check_launch(ops_matmul.persistent_matmul_kernel, (2,), args, {}, formula, 3e-3)


SERVING = {
    "paged_decode": decode,
    "merge_splits": lambda part_ptr, log_sum_ptr, **_: {
        "out_ptr": (log_sum_ptr.softmax(1)[..., None] * part_ptr).sum(1)
    },
    "varlen_prefill": prefill,
    "norm_rope_cache": norm_rope,
    **dict.fromkeys(["w8a16", "gemv8"], eight_bits),
    "w4_gptq": functools.partial(four_bits, 0),
    "w4_awq": functools.partial(four_bits, 1),
    "fused_moe": experts,
    **dict.fromkeys(["fp8_block", "mxfp8", "mxfp4", "nvfp4"], block_scaled),
}


@pytest.mark.parametrize(
    "name", [name for name in serving.PROBLEMS if name != "sample"]
)  # That writes only integers.
def test_serving(target, name, rng):
    problem = serving.PROBLEMS[name](rng, False)
    (formula,) = (formula for start, formula in SERVING.items() if name.startswith(start))
    check_launch(problem.kernel, problem.grid, problem.arguments, problem.options, formula, 2e-2)
