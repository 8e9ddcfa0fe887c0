"""GPT-2 from `transformers` on `tegula.ops`: it continues a prompt, then trains for a few steps.

python -m examples.gpt2 [model] [prompt]
"""

import sys
from types import MethodType

import torch
import transformers

from tegula import ops

TEXT = (
    "A tegula is a flat Roman roof tile with raised edges. Rows of them lay side by side, "
    "and a curved tile, the imbrex, covered each joint so that rain ran off the roof."
)
ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu": "gelu", "relu": "relu", "silu": "silu"}


def attention(module, query, key, value, attention_mask, scaling=None, dropout=0.0, **kwargs):
    if attention_mask is not None or dropout or module.is_cross_attention:
        raise ValueError("tegula.ops.attention is causal self-attention, with no mask and no dropout")
    return ops.attention(query, key, value, causal=True, scale=scaling).transpose(1, 2), None


def no_mask(attention_mask=None, **kwargs):
    """The kernel is causal by itself. Without this, `transformers` would ignore padding in silence."""
    if attention_mask is not None and not attention_mask.all():
        raise ValueError("this example takes no padded batches")


def projection(module, x):
    return ops.matmul(x, module.weight, module.bias)


def head(module, x):
    return ops.matmul(x, module.weight.T)


def layer_norm(module, x):
    return ops.layer_norm(x, module.weight, module.bias, module.eps)


def dropout(module, x):
    return ops.dropout(x, module.p) if module.training and module.p else x


def mlp(module, x):
    hidden = ops.matmul(x, module.c_fc.weight, module.c_fc.bias, module.fused_activation)
    return module.dropout(module.c_proj(hidden))


def next_token_loss(logits, labels, **kwargs):
    return ops.cross_entropy(logits, torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100))


def use_tegula(model):
    """Makes a `GPT2LMHeadModel` run on our ops. Its checkpoints stay as they are."""
    transformers.AttentionInterface.register("tegula", attention)
    transformers.AttentionMaskInterface.register("tegula", no_mask)
    model.set_attn_implementation("tegula")
    model.loss_function = next_token_loss
    forwards = {
        "Conv1D": projection,
        "Linear": head,
        "LayerNorm": layer_norm,
        "Dropout": dropout,
        "GPT2MLP": mlp,
    }
    for module in model.modules():
        if forward := forwards.get(type(module).__name__):
            module.forward = MethodType(forward, module)
    # Kernels need aligned weights, and those of a memory-mapped checkpoint may lie at any address.
    for parameter in model.parameters():
        if parameter.data_ptr() % 64:
            parameter.data = parameter.data.clone()
    for block in model.transformer.h:
        block.mlp.fused_activation = ACTIVATIONS[model.config.activation_function]
    return model


def greedy(model, tokens, count):
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)


def train_step(model, optimizer, tokens):
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    return loss.item()


def main(name="openai-community/gpt2", prompt="A tiled roof lasts for centuries, because"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = use_tegula(transformers.GPT2LMHeadModel.from_pretrained(name, attn_pdrop=0.0))
    print(tokenizer.decode(greedy(model, tokenizer(prompt, return_tensors="pt").input_ids, 30)[0]))

    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    for step in range(5):
        print(f"step {step}: loss {train_step(model, optimizer, tokens):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
