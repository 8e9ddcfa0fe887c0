"""`torch.compile(backend="tegula")` on the CPU, beside eager PyTorch and Inductor's C++ code generator.

Usage: python -m bench.inductor [part of a case's name ...]
"""

import sys

import tegula.compat
from bench import harness


def cases():
    import torch
    import torch.nn.functional as F
    from torch import nn

    def rope(x, cos, sin):
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

    rand = torch.randn
    rows, table = torch.randint(5000, (2048,)), rand(5000, 768)
    net = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.SiLU(), nn.AdaptiveAvgPool2d(1)),
    )
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, activation="gelu", batch_first=True)
    # name: (function, inputs). Where an input needs a gradient, the backward pass is timed too.
    return {
        "bias and GELU": (lambda x, b: F.gelu(x + b), [rand(1024, 3072), rand(3072)]),
        "SwiGLU": (lambda a, b: F.silu(a) * b, [rand(1024, 2048), rand(1024, 2048)]),
        "rotary embedding": (rope, [rand(4, 12, 512, 64), rand(512, 64), rand(512, 64)]),
        "softmax": (lambda x: (x * 0.125).softmax(-1), [rand(4096, 512)]),
        "layer norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), [rand(2048, 768), *rand(2, 768)]),
        "column sums": (lambda x, y: (x * y).sum(0), [rand(2048, 768), rand(2048, 768)]),
        "total": (lambda x: x.square().sum(), [rand(4_000_000)]),
        "transpose": (lambda x: x.t().contiguous(), [rand(1024, 2048)]),
        "embedding": (lambda rows, x: table[rows] + x, [rows, rand(2048, 768)]),
        "argmax": (lambda x: x.argmax(1), [rand(256, 8192)]),
        "cumsum": (lambda x: x.cumsum(1), [rand(1024, 1024)]),
        "cross entropy, training": (
            lambda x: F.cross_entropy(x, rows[:512]),
            [rand(512, 5003).requires_grad_()],
        ),
        "convolutional net, training": (net, [rand(16, 3, 64, 64).requires_grad_()]),
        "transformer layer, training": (layer, [rand(8, 128, 256).requires_grad_()]),
    }


def step(function, inputs):
    import torch

    if not inputs[0].requires_grad:
        return lambda: function(*inputs)
    leaves = [inputs[0], *getattr(function, "parameters", list)()]
    upstream = torch.ones_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), leaves, upstream)


def main():
    harness.give_peers_their_best()
    tegula.compat.install()
    import torch

    harness.print_machine()
    results = {"eager": [], "Inductor C++": []}
    for name, (function, inputs) in cases().items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        ours = step(torch.compile(function, backend="tegula", dynamic=False), inputs)
        peers = step(function, inputs), step(torch.compile(function, dynamic=False), inputs)
        torch.testing.assert_close(ours(), peers[0](), atol=1e-2, rtol=1e-2)
        for (peer, found), theirs in zip(results.items(), peers, strict=True):
            found.append(harness.compare(name, ours, {peer: theirs}, rounds=3))
    for found in results.values():
        harness.geometric_mean("all", found)


if __name__ == "__main__":
    main()
