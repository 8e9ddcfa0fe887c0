"""A Hugging Face Llama that Liger has patched trains under `torch.compile`, as the plain one does eagerly."""

import copy

import pytest
import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

from tegula import hooks

SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
LIGER_KERNELS = (
    "rms_norm_forward",
    "rms_norm_backward",
    "rope",
    "swiglu_forward",
    "swiglu_backward",
    "cross_entropy",
)


def train(model, forward, tokens):
    """The loss and the gradients of each of two steps."""
    optimiser, found = torch.optim.SGD(model.parameters(), lr=0.5), []
    for batch in tokens:
        optimiser.zero_grad()
        loss = forward(input_ids=batch, labels=batch).loss
        loss.backward()
        found.append((loss.detach(), {name: each.grad.clone() for name, each in model.named_parameters()}))
        optimiser.step()
    return found


@pytest.fixture(scope="module")
def unpatched():
    """Liger patches whole modules, so this runs first."""
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=101, num_hidden_layers=2, initializer_range=0.2, use_cache=False, **SIZES)
    model, tokens = LlamaForCausalLM(config), torch.randint(101, (2, 2, 13))
    trained = copy.deepcopy(model)
    return model, tokens, train(trained, trained, tokens)


@pytest.mark.parametrize("backend", ["tegula", "inductor"])
def test_training(unpatched, backend):
    model, tokens, expected = copy.deepcopy(unpatched)
    apply_liger_kernel_to_llama(model=model)
    torch.compiler.reset()
    launched = set()
    hooks.before_launch.add(record := lambda metadata: launched.add(metadata.get()["name"]))
    found = train(model, torch.compile(model, backend=backend), tokens)
    hooks.before_launch.remove(record)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)
    assert all(any(kernel in name for name in launched) for kernel in LIGER_KERNELS), launched
    assert any(name.startswith("triton_") for name in launched) == (backend == "tegula")
