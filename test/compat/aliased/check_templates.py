"""Inductor's Triton templates on host tensors, against eager PyTorch and attention that is written out."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from tegula.compiler import CompiledKernel

TARGET = os.environ.get("TEGULA_TARGET", "cpu")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# With ATen among the candidates, the timings would decide what is tested.
ONLY_TEMPLATES = {
    "max_autotune": True,
    "max_autotune_gemm_backends": "TRITON",
    "max_autotune_conv_backends": "TRITON",
    "benchmark_epilogue_fusion": False,
    "test_configs.max_mm_configs": 1,
}
LAUNCHED = []
"""One list for all checks, since Inductor keeps the launchers of earlier ones."""


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The names of the kernels that ran, all on the chosen target."""
    torch.manual_seed(0)
    torch.compiler.reset()
    LAUNCHED.clear()

    def run(kernel):
        launch = original.fget(kernel)
        assert kernel.metadata.target == TARGET.replace("sim", "cuda")
        return lambda *args: (LAUNCHED.append(kernel.name), launch(*args))

    original = CompiledKernel.run
    monkeypatch.setattr(CompiledKernel, "run", property(run))
    return LAUNCHED


def compiled(function, through_alias=False, dynamic=False, **options):
    how = {"options": options | {"cpu_backend": "triton"}} if through_alias else {"options": options or None}
    backend = "inductor" if through_alias else "tegula"
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic, **how)


def templates_in(names):
    return [name for name in names if name.startswith("triton_tem_")]


def assert_close(found, expected, dtype=torch.float32):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


PRODUCTS = {
    "mm": (lambda a, b: (a @ b).relu(), [(70, 50), (50, 90)], torch.float32),
    "addmm": (lambda x, w, b: F.linear(x, w, b).relu(), [(300, 40), (72, 40), (72,)], torch.float16),
    "bmm": (lambda a, b: (a @ b.mT).relu(), [(3, 33, 32), (3, 20, 32)], torch.bfloat16),
    "two": (lambda a, b, c, d: (a @ b + c @ d).relu(), [(30, 20), (20, 40)] * 2, torch.float32),
    "baddbmm": (lambda c, a, b: c.baddbmm(a, b).relu(), [(2, 1, 9), (2, 5, 7), (2, 7, 9)], torch.float32),
}


@pytest.mark.parametrize(
    ("name", "through_alias"),
    [("mm", True), ("addmm", False), ("bmm", False), ("baddbmm", True), ("two", False)],
)
def test_product_with_its_epilogue(launched, name, through_alias):
    function, shapes, dtype = PRODUCTS[name]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    found = compiled(function, through_alias, **ONLY_TEMPLATES)(*inputs)
    assert_close(found, function(*(each.float() for each in inputs)), dtype)
    (kernel,) = launched
    assert kernel.startswith("triton_tem_") and "relu" in kernel


def test_product_of_dynamic_shapes(launched):
    function = compiled(lambda a, b: a @ b + 1, dynamic=True, **ONLY_TEMPLATES)
    for rows, depth, columns in (20, 24, 40), (75, 130, 9):
        a, b = torch.randn(rows, depth), torch.randn(depth, columns)
        assert_close(function(a, b), a @ b + 1)
    assert len(templates_in(launched)) == len(launched) == 2


@pytest.mark.parametrize("through_alias", [False, True])
def test_convolution_with_bias_and_epilogue(launched, through_alias):
    def function(x, weight, bias):
        return F.conv2d(x, weight, bias, stride=1 + through_alias, padding=1, groups=1 + through_alias).relu()

    inputs = torch.randn(2, 6, 9, 11), torch.randn(20, 6 // (1 + through_alias), 3, 3) / 4, torch.randn(20)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_close(compiled(function, through_alias, **ONLY_TEMPLATES)(*inputs), function(*inputs))
    (kernel,) = templates_in(launched)
    assert "relu" in kernel


@pytest.mark.parametrize("backend", ["tegula", "inductor"])
def test_max_autotune_tries_templates(launched, backend):
    def function(x, w):
        return (x @ w).sigmoid()

    x, w = torch.randn(80, 32), torch.randn(32, 48)
    with torch._inductor.config.patch(cpu_backend="triton", autotune_local_cache=False):
        assert_close(torch.compile(function, backend=backend, mode="max-autotune")(x, w), function(x, w))
    # The CPU times them beside ATen. The simulator takes one untimed.
    assert "triton_mm" in launched if TARGET == "cpu" else templates_in(launched) == launched != []


def causal(batch, head, row, key):
    return row >= key


def written_out(q, k, v, score_mod=None, mask_mod=None):
    """The result, and each row's log-sum-exp and greatest score."""
    q, k, v = q.double(), *(each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *indices) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*indices), -torch.inf) if mask_mod else scores
    return scores.softmax(-1).nan_to_num() @ v, scores.logsumexp(-1), scores.amax(-1)


def attention_inputs(rows, keys, heads=(2, 2), depth=16, width=16, dtype=torch.float32, batch=1):
    shapes = (heads[0], rows, depth), (heads[1], keys, depth), (heads[1], keys, width)
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def attend(q, k, v, score_mod=None, mask_mod=None, block=128, how=(), **options):
    sizes = q.shape[0], None, q.shape[2], k.shape[2]
    mask = mask_mod and create_block_mask(mask_mod, *sizes, device="cpu", BLOCK_SIZE=block)
    return compiled(flex_attention, **dict(how))(q, k, v, score_mod, mask, enable_gqa=True, **options)


def test_attention_with_score_and_mask_functions(launched):
    slopes, documents = torch.rand(4), torch.arange(200) // 90

    def alibi(score, batch, head, row, key):
        return score - slopes[head] * (row - key)

    def mask(batch, head, row, key):
        return (row >= key) & (documents[row] == documents[key]) & (row != 5)

    inputs = *attention_inputs(200, 200, heads=(4, 2), depth=24, width=8), alibi, mask
    found, more = attend(*inputs, block=32, return_aux=AuxRequest(lse=True, max_scores=True))
    assert_close((found, more.lse, more.max_scores), written_out(*inputs))
    assert len(templates_in(launched)) == 1


@pytest.mark.parametrize(("dtype", "through_alias"), [(torch.float32, False), (torch.float16, True)])
def test_attention_backward(launched, monkeypatch, dtype, through_alias):
    if dtype == torch.float16:  # As Inductor does on a GPU, which makes the loads wide and pipelined.
        monkeypatch.setattr("torch._inductor.graph.should_assume_input_aligned", lambda tensor: True)
    bias = torch.randn(4, 150, requires_grad=True)

    def capped(score, batch, head, row, key):
        return 5 * torch.tanh(score / 5) + bias[head, key]

    leaves = [each.requires_grad_() for each in attention_inputs(150, 150, heads=(4, 2), dtype=dtype)]
    found = attend(*leaves, capped, causal, block=64, how={"through_alias": through_alias})
    expected = written_out(*leaves, capped, causal)[0]
    upstream = torch.randn_like(found)
    gradients = [torch.autograd.grad(each, [*leaves, bias], upstream.to(each)) for each in (found, expected)]
    assert_close((found, gradients[0]), (expected, gradients[1]), dtype)
    assert len(templates_in(launched)) == 2


def test_attention_with_a_mask_for_each_head_and_a_gradient_of_its_statistics():
    def mask(batch, head, row, key):
        return key <= row + 30 * head + 50 * batch

    leaves = [each.requires_grad_() for each in attention_inputs(100, 260, heads=(4, 2), batch=2)]
    blocks = create_block_mask(mask, 2, 4, 100, 260, device="cpu", BLOCK_SIZE=(64, 32))
    found, more = compiled(flex_attention)(
        *leaves, block_mask=blocks, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    results = (found, more.lse), written_out(*leaves, None, mask)[:2]
    assert_close(*(torch.autograd.grad((out.sum(-1) * lse).sum(), leaves) for out, lse in results))


@pytest.mark.parametrize(
    ("rows", "heads", "dtype"), [(1, (4, 1), torch.float32), (3, (2, 2), torch.bfloat16)]
)
def test_decoding(launched, rows, heads, dtype):
    position = torch.tensor(560)

    def window(batch, head, row, key):
        return (key <= position + row) & (position - key < 400)

    inputs = *attention_inputs(rows, 600, heads, depth=32, width=32, dtype=dtype), None, window
    options = {"BACKEND": "TRITON_DECODE"} if heads[0] == heads[1] else None
    assert_close(attend(*inputs, kernel_options=options), written_out(*inputs)[0], dtype)
    assert len(launched) > len(templates_in(launched)) == 1, "the splits are joined by a kernel of their own"


@pytest.mark.parametrize("rows", [1, 3])
def test_decoding_of_few_keys_is_one_kernel_on_the_cpu(launched, rows):
    inputs = *attention_inputs(rows, 200), None, lambda batch, head, row, key: key < 170 + row
    assert_close(attend(*inputs), written_out(*inputs)[0])
    assert TARGET != "cpu" or len(launched) == 1


def test_attention_of_dynamic_shapes(launched):
    function = compiled(flex_attention, dynamic=True)
    for rows, keys, batch in (130, 70, 2), (161, 200, 3):
        inputs = attention_inputs(rows, keys, batch=batch)
        assert_close(function(*inputs), written_out(*inputs)[0])
    assert len(templates_in(launched)) == 2


@pytest.mark.parametrize("through_alias", [False, True])
def test_combo_kernels(launched, through_alias):
    def function(a, b, c, d):
        return a.sin(), b + 1, c.sum(1), d.amax(1)

    inputs = torch.randn(100), torch.randn(7, 33), torch.randn(9, 40), torch.randn(20, 50)
    options = {"combo_kernels": True, "combo_kernels_autotune": 0, "combo_kernel_allow_mixed_sizes": 2}
    assert_close(compiled(function, through_alias, **options)(*inputs), function(*inputs))
    assert 0 < len(set(launched)) < len(inputs)


def test_combo_kernels_are_timed_on_request(launched):
    inputs = torch.randn(100), torch.randn(7, 33)
    function = compiled(lambda a, b: (a.cos(), b * 3), combo_kernels=True, benchmark_combo_kernel=True)
    assert_close(function(*inputs), (inputs[0].cos(), inputs[1] * 3))
    assert len(launched) > len(inputs)


def test_a_cpp_wrapper_is_refused_for_host_tensors():
    with pytest.raises(Exception, match="launch Tegula's kernels only on a GPU"):
        compiled(torch.sin, cpp_wrapper=True)(torch.ones(3))


def test_reduce_overhead(launched):
    function = torch.compile(lambda x: x.softmax(1), backend="tegula", mode="reduce-overhead")
    for x in torch.randn(3, 5, 30):
        assert_close(function(x), x.softmax(1))
    assert launched


def test_an_exported_program(launched, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.ReLU()).requires_grad_(False)
    x = torch.randn(40, 16)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    assert_close(compiled(torch.export.load(tmp_path / "model.pt2").module(), **ONLY_TEMPLATES)(x), model(x))
    assert len(templates_in(launched)) == 1
