"""The ops as PyTorch operators."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tegula
from ops.op_cases import MAIN
from tegula import ops


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen[operator] = args
        return operator(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
def test_opcheck(name, device):
    with Calls() as calls:
        results = MAIN[name].ours(*MAIN[name].inputs(torch.float32, device))
        sum(each.sum() for each in (results if isinstance(results, tuple) else [results])).backward()
    for suffix in ("", "_backward"):
        operator = getattr(torch.ops.tegula, name + suffix).default
        arguments = [
            each.detach().requires_grad_(each.requires_grad and not suffix) if torch.is_tensor(each) else each
            for each in calls.seen[operator]
        ]
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_a_graph_that_was_exported_for_inference_has_gradients():
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return MAIN["matmul"].ours(*inputs)

    inputs = MAIN["matmul"].inputs(torch.float32)
    with torch.no_grad():
        exported = torch.export.export(Layer(), tuple(each.detach() for each in inputs)).module()
    torch.testing.assert_close(
        *(torch.autograd.grad(each(*inputs).sum(), inputs) for each in (exported, Layer()))
    )


@pytest.mark.slow
def test_one_graph_serves_every_length(device):
    def block(x, weight, square):
        normal, x = ops.rms_norm(x, weight, x)
        heads = ops.matmul(normal, square, weight, "silu").unflatten(-1, (2, 16)).transpose(1, 2)
        mixed = ops.attention(heads, heads, heads, causal=True).transpose(1, 2).flatten(2)
        return ops.softmax(ops.dropout(ops.swiglu(mixed, x), 0.1, seed=3))

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in ((35, "default"), (37, "fail_on_recompile")):
        inputs = [
            torch.randn(shape, device=device, requires_grad=True)
            for shape in ((3, length, 32), (32,), (32, 32))
        ]
        with torch.compiler.set_stance(stance):
            found, expected = compiled(*inputs), block(*inputs)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(each, inputs, each.detach()) for each in (found, expected))
        )


def test_autocast(device):
    a, b, bias = MAIN["matmul"].inputs(torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        out = ops.matmul(a, b, bias, "gelu_tanh")
    out.sum().backward()
    assert (out.dtype, b.grad.dtype) == (torch.bfloat16, torch.float32)


def test_dropout_follows_the_global_seed(device):
    def draws():
        torch.manual_seed(0)
        return [ops.dropout(torch.ones(3, 700, device=device)) for _ in range(2)]

    (first, second), (again, _) = draws(), draws()
    assert torch.equal(first, again) and not torch.equal(first, second)


def test_repeated_calls_follow_each_layout(device):
    rows = torch.randn(3, 6, 40, device=device)
    for pick in [lambda x: x, lambda x: x[:, :20], lambda x: x[:, ::2], lambda x: x[:3]] * 2:
        gate, up, bias = pick(rows[0].normal_()), pick(rows[1]), pick(rows[2])[0]
        torch.testing.assert_close(ops.swiglu(gate, up), torch.nn.functional.silu(gate) * up)
        for form in "none", "tanh":
            expected = torch.nn.functional.gelu(gate + bias, approximate=form)
            torch.testing.assert_close(ops.gelu(gate, bias, form), expected)


@pytest.mark.parametrize("name", MAIN)
def test_a_replay_takes_new_values_and_checks_nothing_again(name, device, monkeypatch):
    case, checks = MAIN[name], []
    monkeypatch.setattr(ops.arrays, "_spell", lambda x, spell=ops.arrays._spell: checks.append(x) or spell(x))
    calls = [[torch.randn(shape, device=device) for shape in case.shapes] for _ in range(4)]
    with torch.no_grad():
        results = [(checks.clear(), case.ours(*inputs))[1] for inputs in calls]
    assert not checks
    for found, inputs in zip(results, calls, strict=True):
        by_operator = case.ours(*(each.requires_grad_() for each in inputs))
        torch.testing.assert_close(found, by_operator, rtol=0, atol=0, check_stride=True)


def test_a_replay_tells_apart_inputs_that_were_once_the_same(device):
    gate, up = torch.randn(2, 3, 41, device=device)
    for other in (gate, gate, gate, up, up.neg_()._neg_view()):
        torch.testing.assert_close(ops.swiglu(gate, other), torch.nn.functional.silu(gate) * other)


def test_a_replay_is_not_used_for_an_address_that_tma_cannot_take(gpu, device, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", "cuda" if device == "cpu" else None)
    monkeypatch.setattr(ops.kernels.matmul, "_persistent_programs", lambda a, b: 2 * ops.arrays.suits_tma(a))
    memory, b = torch.randn(129 * 64, device=device).half(), torch.randn(64, 256, device=device).half()
    for start in (0, 8, 16, 1):
        a = memory[start : start + 128 * 64].view(128, 64)
        torch.testing.assert_close(ops.matmul(a, b), (a.float() @ b.float()).half(), rtol=2e-3, atol=2e-3)


def test_whatever_observes_operators_sees_a_call_without_gradients():
    x = torch.randn(2, 8)
    with Calls() as calls:
        ops.swiglu(x, x)
    assert torch.ops.tegula.swiglu.default in calls.seen
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.swiglu(x, x)
    assert "tegula::swiglu" in {event.name for event in profile.events()}
