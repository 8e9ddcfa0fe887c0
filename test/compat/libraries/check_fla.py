"""fla-core's operators and their gradients, against recurrences that take one token at a time."""

import pytest
import torch
import torch.nn.functional as F
from fla.modules.causal_conv1d.ops import causal_conv1d
from fla.modules.fused_cross_entropy.ops import cross_entropy_loss
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.attn import parallel_attn
from fla.ops.delta_rule import chunk_delta_rule
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla, fused_recurrent_gla
from fla.ops.hgrn import chunk_hgrn
from fla.ops.kda import chunk_kda
from fla.ops.retention import chunk_retention
from fla.ops.simple_gla import chunk_simple_gla

from compat.libraries.comparing import compare_with_gradients

TOKENS, HEADS, WIDTH = 83, 2, 64
TOLERANCE = 2e-2


def qkv():
    q, k, v = torch.randn(3, 1, TOKENS, HEADS, WIDTH)
    return [q.bfloat16(), F.normalize(k, dim=-1).bfloat16(), v.bfloat16()]


def log_decay(*width):
    return F.logsigmoid(torch.randn(1, TOKENS, HEADS, *width)) / 8


def strength():
    return torch.rand(1, TOKENS, HEADS).bfloat16()


def first_state():
    return torch.randn(1, HEADS, WIDTH, WIDTH)


def recur(q, k, v, g=None, beta=None, state=None):
    """The outputs and the last state. `g` decays the state's rows, and `beta` makes it the delta rule."""
    state = q.new_zeros(1, HEADS, WIDTH, WIDTH) if state is None else state
    outputs = []
    for t in range(q.shape[1]):
        if g is not None:
            state = state * g[:, t].exp().reshape(1, HEADS, -1, 1)
        new = v[:, t]
        if beta is not None:
            new = beta[:, t, :, None] * (new - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * new[:, :, None]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t] * WIDTH**-0.5, state))
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize(
    ("operator", "decay"),
    [(chunk_gla, [WIDTH]), (fused_recurrent_gla, [WIDTH]), (chunk_simple_gla, [])],
    ids=["chunk_gla", "fused_recurrent_gla", "chunk_simple_gla"],
)
def test_gated_linear_attention(operator, decay):
    compare_with_gradients(
        lambda q, k, v, g, state: operator(q, k, v, g, initial_state=state, output_final_state=True),
        lambda q, k, v, g, state: recur(q, k, v, g, state=state),
        [*qkv(), log_decay(*decay), first_state()],
        TOLERANCE,
    )


def test_chunk_retention_of_packed_sequences():
    g = torch.log(1 - 2.0 ** (-5 - torch.arange(HEADS))).expand(1, TOKENS, HEADS)

    def reference(*qkv):
        return torch.cat(
            [recur(*(x[:, part] for x in qkv), g)[0] for part in (slice(13), slice(13, None))], 1
        )

    ends = torch.tensor([0, 13, TOKENS])
    compare_with_gradients(lambda *qkv: chunk_retention(*qkv, cu_seqlens=ends), reference, qkv(), TOLERANCE)


def test_chunk_delta_rule():
    compare_with_gradients(
        lambda *args: chunk_delta_rule(*args, output_final_state=True),
        lambda q, k, v, beta: recur(q, k, v, beta=beta),
        [*qkv(), strength()],
        TOLERANCE,
    )


@pytest.mark.parametrize(
    ("operator", "decay"), [(chunk_gated_delta_rule, []), (chunk_kda, [WIDTH])], ids=["by_head", "kda"]
)
def test_gated_delta_rule(operator, decay):
    compare_with_gradients(
        lambda *args: operator(*args[:-1], initial_state=args[-1], output_final_state=True),
        recur,
        [*qkv(), log_decay(*decay), strength(), first_state()],
        TOLERANCE,
    )


def test_chunk_hgrn():
    def reference(x, g):
        states = [torch.zeros_like(x[:, 0])]
        for t in range(x.shape[1]):
            states.append(g[:, t].exp() * states[-1] + x[:, t])
        return torch.stack(states[1:], 1)

    compare_with_gradients(chunk_hgrn, reference, [torch.randn(2, 150, 40), -torch.rand(2, 150, 40)], 1e-4)


def test_parallel_attn():
    def reference(*qkv):
        by_head = [each.transpose(1, 2) for each in qkv]
        return F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)

    compare_with_gradients(parallel_attn, reference, qkv(), TOLERANCE)


def test_causal_conv1d():
    def reference(x, weight, bias):
        return F.silu(F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], bias, groups=48)).mT

    inputs = [torch.randn(2, 70, 48), torch.randn(48, 4), torch.randn(48)]
    compare_with_gradients(lambda *args: causal_conv1d(*args, activation="silu"), reference, inputs, 1e-4)


def test_rms_norm_gated():
    compare_with_gradients(
        lambda x, gate, weight: rms_norm_gated(x, gate, weight, None),
        lambda x, gate, weight: F.rms_norm(x, [100], weight, 1e-6) * F.silu(gate),
        [torch.randn(37, 100), torch.randn(37, 100), torch.randn(100)],
        1e-4,
    )


def test_cross_entropy():
    labels = torch.tensor([3, 0, -100, 499, 17])
    compare_with_gradients(
        lambda x: cross_entropy_loss(x, labels, label_smoothing=0.1)[0],
        lambda x: F.cross_entropy(x, labels, label_smoothing=0.1, reduction="none"),
        [torch.randn(5, 500)],
        1e-4,
    )
