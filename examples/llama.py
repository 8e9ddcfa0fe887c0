"""Generates text from a pretrained Llama-type model, with every kernel written in Tegula.

python -m examples.llama [--bits 16|8|4] [--model NAME] [--tokens COUNT] [prompt]
"""

import argparse
import math
import time
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
import transformers

from examples import llama_kernels as kernels

MODEL = "HuggingFaceTB/SmolLM2-135M"
CHUNK = 32  # The most tokens of a prompt in one step.
KEYS_AT_ONCE = 32


class Scaled(NamedTuple):
    """An operand of a projection. With 16-bit weights, nothing reads the scales."""

    values: np.ndarray
    scales: np.ndarray


def quantise(weight, bits, group):
    """Signed codes as (..., groups, group), and fp16 scales. A group's extreme gets the lowest code."""
    groups, limit = weight.float().unflatten(-1, (-1, group)), 1 << bits - 1
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = (torch.where(high > -low, high, low) / -limit).half()
    codes = (groups / scales).nan_to_num_(0).round_().clamp_(-limit, limit - 1)
    return codes.to(torch.int8), scales


def aligned(tensor):
    """A copy that starts on a cache line. NumPy asks for huge pages, which PyTorch does not."""
    data = tensor.contiguous().view(torch.uint8).numpy()
    room = np.empty(data.size + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: data.size].reshape(data.shape)
    copy[...] = data
    return copy.view(ml_dtypes.bfloat16 if tensor.dtype == torch.bfloat16 else tensor.numpy().dtype)


def pack(matrices, bits, group, block):
    """A `Scaled` for each matrix."""
    stacked = torch.stack(matrices)
    if bits == 16:
        codes, scales = stacked.bfloat16()[:, :, None], None
    else:
        codes, scales = map(torch.stack, zip(*(quantise(each, bits, group) for each in stacked), strict=True))
    if bits == 4:
        first, second = (codes + 8).to(torch.uint8).chunk(2, -1)
        codes = first | second << 4
    planes = kernels.planes_of(block)
    codes = codes.unflatten(1, (-1, block // planes, planes)).permute(0, 3, 1, 4, 2, 5)
    if scales is None:
        return [Scaled(values, np.zeros(1, np.float16)) for values in aligned(codes)]
    scales = scales.unflatten(1, (-1, block)).transpose(2, 3)
    return list(map(Scaled, aligned(codes), aligned(scales)))


def rows_at_once(count, most):
    """The largest divisor of `count` that is no more than `most`."""
    return max(rows for rows in range(1, most + 1) if count % rows == 0)


def check_supported(config):
    if config.model_type != "llama" or config.hidden_act != "silu":
        raise ValueError(f"expected a Llama with SiLU, got {config.model_type} with {config.hidden_act}")
    if config.attention_bias or config.mlp_bias:
        raise ValueError("this example has no biases")
    if (kind := config.rope_parameters["rope_type"]) not in ("default", "linear", "llama3"):
        raise ValueError(f"this example has no rotary embedding of type {kind!r}")


class Llama:
    """The weights of a `LlamaForCausalLM` in 16, 8 or 4 `bits`, and a cache for `context` tokens."""

    @torch.no_grad()
    def __init__(self, model, bits=16, context=1024):
        if bits not in (16, 8, 4):
            raise ValueError(f"weights have 16, 8 or 4 bits, not {bits}")
        check_supported(config := model.config)
        self.config, self.bits, self.context = config, bits, context
        width, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        self.group = math.gcd(64, width, inner, dim)
        self.block, self.head_block = rows_at_once(width, 96), rows_at_once(config.vocab_size, 256)

        layers = model.model.layers

        def projections(*names, block=self.block, join=torch.cat):
            matrices = [join([layer.get_submodule(name).weight for name in names]) for layer in layers]
            return pack(matrices, bits, self.group, block)

        def in_turns(weights):
            return torch.cat([each.unflatten(0, (-1, self.group)) for each in weights], 1).flatten(0, 1)

        def norms(name):
            return [aligned(layer.get_submodule(name).weight.float()) for layer in layers]

        cached = -(-context // KEYS_AT_ONCE) * KEYS_AT_ONCE
        self.caches = aligned(
            torch.zeros(len(layers), 2, config.num_key_value_heads, cached, dim, dtype=torch.half)
        )
        self.first_norm, *next_norms = *norms("input_layernorm"), aligned(model.model.norm.weight.float())
        self.layers = list(
            zip(
                projections("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", block=dim),
                self.caches,
                projections("self_attn.o_proj"),
                norms("post_attention_layernorm"),
                projections("mlp.gate_proj", "mlp.up_proj", block=2 * self.group, join=in_turns),
                projections("mlp.down_proj"),
                next_norms,
                strict=True,
            )
        )
        self.table = aligned(model.model.embed_tokens.weight.bfloat16())
        (self.head,) = pack([model.lm_head.weight], bits, self.group, self.head_block)
        angles = torch.arange(context)[:, None] * model.model.rotary_emb.inv_freq.float()
        self.angles = aligned(torch.cat([angles.cos(), angles.sin()], 1))

        def activations(size):
            values = torch.zeros(CHUNK, size, dtype=torch.float32 if bits == 16 else torch.int8)
            return Scaled(aligned(values), aligned(torch.zeros(CHUNK, size // self.group, 2)))

        self.tokens, self.logits = np.zeros(context + 1, np.int32), aligned(torch.zeros(config.vocab_size))
        self.hidden, self.finished = aligned(torch.zeros(CHUNK, width)), np.zeros(CHUNK, np.int32)
        self.queries = aligned(torch.zeros(CHUNK, config.num_attention_heads * dim))
        self.normed, self.attended, self.gated = map(activations, (width, self.queries.shape[1], inner))

    def weight_bytes(self):
        """What each step reads, apart from the cache."""
        matrices = [self.head, *(part for layer in self.layers for part in layer if isinstance(part, Scaled))]
        return sum(array.nbytes for matrix in matrices for array in matrix)

    def run_layers(self, first, count):
        """Takes `count` of the tokens from position `first`, and leaves their last states in `normed`."""
        config, bits, group, block = self.config, self.bits, self.group, self.block
        width, inner, dim, eps = (
            config.hidden_size,
            config.intermediate_size,
            config.head_dim,
            config.rms_norm_eps,
        )
        heads, kv_heads, cached = (
            config.num_attention_heads,
            config.num_key_value_heads,
            self.caches.shape[-2],
        )
        hidden, queries, normed, attended, gated = (
            self.hidden,
            self.queries,
            self.normed,
            self.attended,
            self.gated,
        )
        qkv, attention = (
            kernels.qkv_kernel[count, heads + 2 * kv_heads],
            kernels.attention_kernel[count, heads],
        )
        swiglu, add = (
            kernels.gated_kernel[count, inner // group],
            kernels.residual_kernel[count, width // block],
        )
        sizes, state = (heads, kv_heads, dim, cached, bits, group), (hidden, self.finished)

        embedding = self.tokens, self.table, hidden, self.first_norm
        kernels.embed_kernel[(count,)](*embedding, *normed, first, eps, width, bits, group)
        for w_qkv, cache, w_out, norm, w_gated, w_down, next_norm in self.layers:
            qkv(*normed, *w_qkv, self.angles, queries, cache, first, width, *sizes)
            attention(queries, cache, *attended, first, *sizes, KEYS_AT_ONCE)
            add(*attended, *w_out, *state, norm, *normed, eps, width, heads * dim, bits, group, block)
            swiglu(*normed, *w_gated, *gated, width, bits, group)
            add(*gated, *w_down, *state, next_norm, *normed, eps, width, inner, bits, group, block)

    def pick(self, row, position):
        """Fills `logits` from one row of `normed`, and puts the likeliest token at `position`."""
        count, sizes = len(self.logits), (self.config.hidden_size, self.bits, self.group, self.head_block)
        kernels.logits_kernel[(count // self.head_block,)](*self.normed, *self.head, self.logits, row, *sizes)
        kernels.pick_kernel[(1,)](self.logits, self.tokens, position, count)
        return int(self.tokens[position])

    def generate(self, prompt, count):
        """Yields the `count` greedy tokens that follow those of `prompt`."""
        if not 0 < len(prompt) <= self.context - count:
            raise ValueError(
                f"{count} new tokens need a prompt of 1 to {self.context - count}, not of {len(prompt)}"
            )
        if not 0 <= min(prompt) <= max(prompt) < len(self.logits):
            raise ValueError(f"the prompt has a token outside the vocabulary of {len(self.logits)}")
        self.tokens[: len(prompt)], done = prompt, 0
        for position in range(len(prompt), len(prompt) + count):
            while done < position:
                step = min(CHUNK, position - done)
                self.run_layers(done, step)
                done += step
            yield self.pick(step - 1, position)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="A tiled roof lasts for centuries, because")
    parser.add_argument("--bits", type=int, choices=(16, 8, 4), default=16)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt).input_ids
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model = Llama(pretrained, options.bits, len(prompt) + options.tokens)

    times, tokens = [], []
    for token in model.generate(prompt, options.tokens):
        times.append(time.perf_counter())
        tokens.append(token)
        if token == tokenizer.eos_token_id:
            break
    print(tokenizer.decode(prompt + tokens, skip_special_tokens=True))
    if len(times) > 1:
        print(f"{1 / np.median(np.diff(times)):.0f} tokens a second")


if __name__ == "__main__":
    main()
