"""`torch.compile(backend="tegula")` against eager PyTorch."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from torch.library import triton_op, wrap_triton
from triton.language.extra.libdevice import tanh

import tegula
from kernel_tools import torch_programs
from tegula import hooks
from tegula.compiler import CompiledKernel
from tegula.frameworks.torch import custom_op

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def launched():
    """The names of the kernels that Tegula ran. Every check must have run some."""
    torch.manual_seed(0)
    torch.compiler.reset()
    names = []

    def record(metadata):
        names.append(metadata.get()["name"])

    hooks.before_launch.add(record)
    yield names
    hooks.before_launch.remove(record)
    assert names


@pytest.fixture(autouse=True)
def ran_on_the_chosen_target(monkeypatch):
    """At each launch, since a kernel may have been compiled by an earlier check or in another process."""
    targets, launch_bound = set(), CompiledKernel.launch_bound

    def record(kernel, *args):
        targets.add(kernel.metadata.target)
        launch_bound(kernel, *args)

    monkeypatch.setattr(CompiledKernel, "launch_bound", record)
    yield
    assert targets == {os.environ.get("TEGULA_TARGET", "cpu").replace("sim", "cuda")}


def compiled(function, **options):
    return torch.compile(function, backend="tegula", fullgraph=True, **options)


def compare(function, *inputs, **options):
    torch.testing.assert_close(compiled(function, **options)(*inputs), function(*inputs), **CLOSE)


def compare_training(model, x, launched):
    twin = copy.deepcopy(model)
    found, expected = compiled(model)(x), twin(x)
    torch.testing.assert_close(found, expected, **CLOSE)
    forward = len(launched)
    upstream = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(output, [x, *each.parameters()], upstream)
        for output, each in ((found, model), (expected, twin))
    ]
    torch.testing.assert_close(*gradients, **CLOSE)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **CLOSE)
    assert len(launched) > forward > 0


def test_transformer_layer(launched):
    layer = nn.TransformerEncoderLayer(48, 4, 80, dropout=0.0, activation="gelu", batch_first=True)
    compare_training(layer, torch.randn(2, 19, 48, requires_grad=True), launched)


def test_convolutional_net(launched):
    net = nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 8, 3), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    compare_training(net, torch.randn(3, 3, 12, 12, requires_grad=True), launched)


def test_sort():
    compare(lambda x: torch.sort(x, dim=-1, descending=True, stable=True), torch.randint(9, (5, 21)).float())


def test_cumsum():
    compare(lambda x, n: (x.cumsum(1), n.cumsum(0)), torch.randn(5, 3000), torch.randint(9, (70, 3)))


def test_argmax():
    x = torch.randint(50, (7, 1500)).float()
    x[2, 900] = float("nan")
    compare(lambda x: (x.argmax(1), x.argmin(0)), x)


def test_embedding_and_its_bounds_check():
    table, rows = torch.randn(30, 20), torch.randint(30, (4, 9))
    lookup = compiled(lambda rows: F.embedding(rows, table) * 2)
    torch.testing.assert_close(lookup(rows), table[rows] * 2)
    rows[1, 1] = 30
    with pytest.raises(tegula.KernelFault, match="index out of bounds"):
        lookup(rows)


def test_index_add():
    inputs = torch.randn(10, 33), torch.randint(10, (200,)), torch.randn(200, 33)
    compare(lambda x, rows, values: x.index_add(0, rows, values.sin()), *inputs)


def test_reductions_along_every_kind_of_axis():
    compare(
        lambda x, tall: (
            x.sum((0, 2)),
            x.argmax(1),
            x.softmax(-1),
            x.mT.contiguous(),
            tall.var(0),
            tall.sum(),
        ),
        torch.randn(4, 6, 17, 23).permute(0, 3, 1, 2),
        torch.randn(9001, 7),
    )


def test_a_cat_joins_the_kernel_that_uses_it():
    from torch._inductor.utils import run_and_get_code

    def function(x, sin):
        return x + torch.cat([-x[..., 11:], x[..., :11]], -1) * sin

    x, sin = torch.randn(3, 7, 24), torch.randn(7, 24)
    result, (code,) = run_and_get_code(compiled(function), x, sin)
    torch.testing.assert_close(result, function(x, sin))
    assert code.count("@triton.jit") == 1


def test_kernels_whose_arrays_overlap():
    def function(x):
        x.add_(1)
        joined = torch.cat([x.sin(), x.cos()], 1)
        return torch.cat([joined, joined.tanh()[:, :5]], 1), torch._foreach_mul([x, joined], 2.0)

    x, y = torch.randn(9, 13).expand(2, 9, 13).clone()
    torch.testing.assert_close((compiled(function)(x), x), (function(y), y))


def test_dynamic_shapes():
    function = compiled(lambda x: (x * 2).softmax(-1), dynamic=True)
    for x in (torch.randn(5, 37), torch.randn(16, 1111)):
        torch.testing.assert_close(function(x), (x * 2).softmax(-1))


def test_dropout():
    kept = compiled(lambda x: F.dropout(x, 0.25))(torch.ones(20_000))
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
    assert kept.mean().item() == pytest.approx(1, abs=0.03)


GAIN = 1.5
WIDE: tl.constexpr = tl.constexpr(tl.float64)


@triton.jit
def squash(x):
    return tanh(x.to(WIDE)) * GAIN


@triton.jit
def squash_kernel(x, out, n, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, squash(tl.load(x + i, i < n)).to(TYPE), i < n)


tuned_kernel = triton.autotune([triton.Config({"BLOCK": size}) for size in (48, 128)], key=["n"])(
    squash_kernel
)


def launch(kernel, x, **constants):
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), tl.float32, **constants)
    return out


@pytest.mark.parametrize("tuned", [False, True])
def test_raw_launch(launched, tuned):
    def function(x):
        return (launch(tuned_kernel, x) if tuned else launch(squash_kernel, x, BLOCK=64, num_warps=2)) + x

    x = torch.randn(300)
    torch.testing.assert_close(compiled(function, dynamic=tuned)(x), x.tanh() * GAIN + x)
    assert "squash_kernel" in launched
    assert x._version == 0, "PyTorch was told that the kernel writes its input"


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [
        ("tuning_and_heuristics", False),
        ("inputs_side_by_side", True),
        ("old_values_that_are_used_later", False),
        ("inputs_that_are_parts_of_a_storage", True),
    ],
)
def test_launches_see_memory_as_in_eager_mode(name, dynamic):
    torch_programs.compare(name, "cpu", backend="tegula", dynamic=dynamic)


def test_a_launch_that_only_checks_is_kept():
    @tegula.jit(debug=True)
    def check(x):
        tl.device_assert(tl.load(x) > 0, "negative")

    with pytest.raises(tegula.KernelFault, match="negative"):
        compiled(lambda x: (check[(1,)](x * 2), x + 1)[1])(-torch.ones(1, requires_grad=True))


def test_triton_op(launched):
    @triton_op("check::squash", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return launch(wrap_triton(squash_kernel), x, BLOCK=32)

    def keep(ctx, inputs, output):
        ctx.save_for_backward(output)

    op.register_autograd(
        lambda ctx, grad: grad * (GAIN - ctx.saved_tensors[0] ** 2 / GAIN), setup_context=keep
    )
    x = torch.randn(100, requires_grad=True)
    found, expected = compiled(lambda x: op(x).sum())(x), (x.tanh() * GAIN).sum()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (found, expected)))
    assert "squash_kernel" in launched


def test_custom_op_that_mutates():
    @custom_op("check::squash_", mutates_args=["x"])
    def op(x: torch.Tensor) -> None:
        squash_kernel[(1,)](x, x, x.numel(), tl.float32, 64)

    def function(x):
        op(y := x + 1)
        return y * 2

    x = torch.randn(50)
    torch.testing.assert_close(compiled(function)(x), (x + 1).tanh() * GAIN * 2)


def test_compile_workers():
    from torch._inductor.async_compile import AsyncCompile

    compiled_here = []
    hooks.compile_listener.add(listener := lambda **report: compiled_here.append(report))
    with torch._inductor.config.patch(compile_threads=2):
        AsyncCompile.wait_pool_ready(600)
        compare(lambda x: (x.cos() + 3).var(1), torch.randn(6, 90))
    hooks.compile_listener.remove(listener)
    assert not compiled_here
