"""The Llama example, with a tiny random model."""

import copy

import pytest
import torch


def tiny_model(**changes):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 160}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.LlamaConfig(**sizes | heads | changes, initializer_range=0.1)
    model = transformers.LlamaForCausalLM(config).eval()
    for parameter in model.parameters():
        parameter.data = (
            (parameter if parameter.ndim == 2 else torch.rand_like(parameter) + 0.5).bfloat16().float()
        )
    return model


@pytest.mark.slow
@pytest.mark.parametrize("bits, tolerance", [(16, 2e-3), (8, 6e-2), (4, 6e-2)])
@torch.no_grad()
def test_its_logits_are_those_of_transformers_with_the_same_weights(bits, tolerance):
    from examples import llama

    model = tiny_model()
    ours, reference = llama.Llama(model, bits, context=45), copy.deepcopy(model)
    for linear in (each for each in reference.modules() if isinstance(each, torch.nn.Linear) and bits < 16):
        codes, scales = llama.quantise(linear.weight, bits, ours.group)
        assert ((codes * scales.float()).flatten(1) - linear.weight).abs().max() <= 1.1 * scales.abs().max()
        linear.weight.copy_((codes * scales.float()).flatten(1))

    prompt = torch.randint(160, (llama.CHUNK + 7,)).tolist()
    tokens, logits = zip(
        *((token, torch.tensor(ours.logits)) for token in ours.generate(prompt, 6)), strict=True
    )
    found = torch.stack(logits)
    expected = reference(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    assert (found - expected).norm() < tolerance * expected.norm()
    assert list(tokens) == found.argmax(1).tolist()


@pytest.mark.slow
def test_it_refuses_what_it_cannot_compute():
    from examples import llama

    with pytest.raises(ValueError, match="no biases"):
        llama.Llama(tiny_model(mlp_bias=True))
    model = llama.Llama(tiny_model(), context=8)
    with pytest.raises(ValueError, match="a prompt of 1 to 4, not of 5"):
        next(model.generate([1] * 5, 4))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        next(model.generate([160], 1))
