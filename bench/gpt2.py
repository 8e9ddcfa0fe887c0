"""Pretrained GPT-2 on `tegula.ops` beside eager PyTorch and `torch.compile`. It downloads the model.

Name some groups to run only those: python -m bench.gpt2 tokens prefill training
"""

import copy
import functools
import sys

import torch
import transformers

from bench.harness import compare, give_peers_their_best, print_machine
from examples import gpt2

MODEL = "openai-community/gpt2"
PROMPTS = ["The quick brown fox", "In 1969, the first people", gpt2.TEXT]
LENGTH = 512


@functools.cache
def models():
    eager = transformers.GPT2LMHeadModel.from_pretrained(MODEL, attn_pdrop=0.0)
    # A copy of each, so that neither reads its weights from the mapped file.
    return gpt2.use_tegula(copy.deepcopy(eager)), copy.deepcopy(eager)


@functools.cache
def tokenize(text):
    return transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids


def long_input():
    return tokenize(gpt2.TEXT).repeat(1, LENGTH)[:, :LENGTH].contiguous()


def bench_tokens():
    for prompt in PROMPTS:
        ours, eager = (gpt2.greedy(model.eval(), tokenize(prompt), 40) for model in models())
        assert torch.equal(ours, eager), f"the greedy tokens after {prompt!r} differ"
    print(f"GPT-2: the same 40 greedy tokens as eager after each of {len(PROMPTS)} prompts")
    return []


@torch.no_grad()
def bench_prefill():
    (ours, eager), tokens = (model.eval() for model in models()), long_input()
    torch.testing.assert_close(ours(tokens).logits, eager(tokens).logits, atol=1e-2, rtol=1e-4)
    peers = {"PyTorch eager": eager, "torch.compile": torch.compile(eager)}
    name = f"GPT-2 prefill of {LENGTH} tokens"
    return [
        compare(name, lambda: ours(tokens), {peer: functools.partial(model, tokens)}, rounds=3)
        for peer, model in peers.items()
    ]


def bench_training():
    (ours, eager), tokens = (model.train() for model in models()), long_input()

    def step(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        return functools.partial(gpt2.train_step, model, optimizer, tokens)

    peers, our_step = {"PyTorch eager": eager, "torch.compile": torch.compile(eager)}, step(ours)
    name = f"GPT-2 training step on {LENGTH} tokens"
    return [compare(name, our_step, {peer: step(model)}, rounds=2) for peer, model in peers.items()]


GROUPS = {"tokens": bench_tokens, "prefill": bench_prefill, "training": bench_training}

if __name__ == "__main__":
    give_peers_their_best()
    print_machine()
    for group in sys.argv[1:] or GROUPS:
        GROUPS[group]()
