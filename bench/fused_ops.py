"""The fused forward ops of `tegula.ops` on CPU tensors, beside `torch.compile` of the same formulas.

Both sides allocate their results. Name some ops to run only those: python -m bench.fused_ops swiglu
"""

import sys

import torch
import torch.nn.functional as F

from bench.harness import compare, geometric_mean, give_peers_their_best, print_machine
from tegula import ops

ROWS, WIDTH, CLASSES = 2048, 4096, 32000
MATRIX = ROWS, WIDTH


def rms_norm(x, weight, residual):
    summed = x + residual
    return F.rms_norm(summed, weight.shape, weight, 1e-6), summed


# name: (ours, the formula, the shapes of the arguments)
CASES = {
    "rms_norm": (ops.rms_norm, rms_norm, [MATRIX, (WIDTH,), MATRIX]),
    "swiglu": (ops.swiglu, lambda gate, up: F.silu(gate) * up, [MATRIX, MATRIX]),
    "gelu": (ops.gelu, lambda x, bias: F.gelu(x + bias), [MATRIX, (WIDTH,)]),
    "cross_entropy": (
        ops.cross_entropy,
        lambda x, target: F.cross_entropy(x.float(), target),
        [(512, CLASSES)],
    ),
}


def time_op(name, dtype):
    ours, formula, shapes = CASES[name]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    if name == "cross_entropy":
        inputs.append(torch.randint(CLASSES, shapes[0][:1]))
    compiled = torch.compile(formula, dynamic=False)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(ours(*inputs), compiled(*inputs), atol=tolerance, rtol=tolerance)
    label = f"{name} {'x'.join(map(str, shapes[0]))} {str(dtype).removeprefix('torch.')}"
    return compare(label, lambda: ours(*inputs), {"torch.compile": lambda: compiled(*inputs)})


def bench_fused_ops(names=tuple(CASES)):
    torch.manual_seed(0)
    results = [time_op(name, dtype) for name in names for dtype in (torch.float32, torch.bfloat16)]
    return [geometric_mean("fused ops, fp32 and bf16", results)]


if __name__ == "__main__":
    give_peers_their_best()
    print_machine()
    bench_fused_ops(sys.argv[1:] or CASES)
