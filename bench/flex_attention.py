"""`flex_attention` on the CPU: `backend="tegula"` beside PyTorch's own compiled version, its C++ template.

Usage: python -m bench.flex_attention [part of a case's name ...]
"""

import sys

import tegula.compat
from bench import harness


def cases():
    import torch

    slopes = torch.exp2(-torch.arange(1, 9.0))
    documents, biases = torch.arange(1024) // 300, torch.randn(8, 1024)

    def causal(batch, head, row, key):
        return row >= key

    def window(batch, head, row, key):
        return (row >= key) & (row - key < 256)

    def alibi(score, batch, head, row, key):
        return score + slopes[head] * (key - row)

    def soft_cap(score, batch, head, row, key):
        return 30 * torch.tanh(score / 30)

    def same_document(batch, head, row, key):
        return (row >= key) & (documents[row] == documents[key])

    def relative(score, batch, head, row, key):
        return score + biases[head, key - row + 512]

    def cached(batch, head, row, key):
        return key < 4000

    # name: ((batch, heads, key heads, rows, keys, head size), dtype, score function, mask function)
    return {
        "no mask": ((1, 8, 8, 1024, 1024, 64), torch.float32, None, None),
        "causal": ((1, 8, 8, 1024, 1024, 64), torch.float32, None, causal),
        "causal, 1000 tokens, GQA": ((1, 8, 2, 1000, 1000, 128), torch.float32, None, causal),
        "causal, bf16": ((1, 8, 8, 1024, 1024, 64), torch.bfloat16, None, causal),
        "sliding window": ((1, 8, 8, 2048, 2048, 64), torch.float32, None, window),
        "ALiBi": ((1, 8, 8, 1024, 1024, 64), torch.float32, alibi, causal),
        "soft cap": ((1, 8, 8, 1024, 1024, 64), torch.float32, soft_cap, causal),
        "documents": ((1, 8, 8, 1024, 1024, 64), torch.float32, None, same_document),
        "bias table, fp16": ((1, 8, 8, 512, 512, 64), torch.float16, relative, None),
        "short, 64 tokens": ((2, 4, 4, 64, 64, 32), torch.float32, None, causal),
        "short, 16 rows": ((1, 8, 8, 16, 1024, 64), torch.float32, None, None),
        "decoding, short": ((1, 8, 8, 1, 200, 64), torch.float32, None, None),
        "decoding": ((4, 8, 8, 1, 2048, 64), torch.float32, None, None),
        "decoding, GQA, bf16": ((2, 32, 8, 1, 4096, 128), torch.bfloat16, None, cached),
    }


def calls(sizes, dtype, score, mask):
    """Ours and the peer's."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    batch, heads, key_heads, rows, keys, size = sizes
    q = torch.randn(batch, heads, rows, size).to(dtype)
    k, v = torch.randn(2, batch, key_heads, keys, size).to(dtype).unbind()
    k, v = k.clone(), v.clone()  # The peer would copy views of one tensor.
    blocks = mask and create_block_mask(mask, None, None, rows, keys, device="cpu")

    def call(backend):
        compiled = torch.compile(flex_attention, backend=backend, dynamic=False)
        return lambda: compiled(q, k, v, score, blocks, enable_gqa=True)

    torch.compiler.reset()
    ours, theirs = call("tegula"), call("inductor")
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(ours(), theirs(), atol=tolerance, rtol=tolerance)
    return ours, theirs


def main():
    harness.give_peers_their_best()
    tegula.compat.install()
    harness.print_machine()
    results = []
    for name, case in cases().items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            ours, theirs = calls(*case)
            results.append(harness.compare(name, ours, {"Inductor C++": theirs}, rounds=3))
    harness.geometric_mean("all", results)


if __name__ == "__main__":
    main()
