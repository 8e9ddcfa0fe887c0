"""FlagGems' operators against PyTorch's."""

import os

import pytest
import torch
import torch.nn.functional as F

os.environ["GEMS_VENDOR"] = "nvidia"  # Or it runs nvidia-smi, and finds no vendor.

import flag_gems as gems


def floats(*shape, dtype=torch.float32):
    return lambda: torch.randn(shape).to(dtype)


def indices(limit, *shape):
    return lambda: torch.randint(limit, shape)


ROWS, HALVES = floats(37, 150), floats(80, 96, dtype=torch.float16)

# name: the library's function, PyTorch's, and what makes each argument
CASES = {
    "add": (gems.add, torch.add, floats(5, 1, 33), floats(7, 33)),
    "mul_transposed": (lambda a, b: gems.mul(a.T, b), lambda a, b: a.T * b, ROWS, floats(150, 37)),
    "gelu": (gems.gelu, F.gelu, ROWS),
    "silu": (gems.silu, F.silu, floats(999, dtype=torch.bfloat16)),
    "pow": (lambda x: gems.pow_tensor_scalar(x.abs(), 1.7), lambda x: x.abs() ** 1.7, ROWS),
    "floor_divide": (lambda x: gems.floor_divide(x - 50, 7), lambda x: (x - 50) // 7, indices(100, 300)),
    "masked_fill": (lambda x: gems.masked_fill(x, x > 0, 2.0), lambda x: x.masked_fill(x > 0, 2.0), ROWS),
    "sum": (gems.sum, torch.sum, ROWS),
    "mean": (lambda x: gems.mean_dim(x, [0]), lambda x: x.mean(0), ROWS),
    "var_mean": (lambda x: gems.var_mean(x, [1]), lambda x: torch.var_mean(x, 1), ROWS),
    "argmax": (lambda x: gems.argmax(x, 1), lambda x: x.argmax(1), ROWS),
    "cumsum": (lambda x: gems.cumsum(x, 1), lambda x: x.cumsum(1), ROWS),
    "softmax": (lambda x: gems.softmax(x, 1), lambda x: x.softmax(1), ROWS),
    "log_softmax": (lambda x: gems.log_softmax(x, 0), lambda x: x.log_softmax(0), ROWS),
    "layer_norm": (
        lambda x, w, b: gems.layer_norm(x, [150], w, b)[0],
        lambda x, w, b: F.layer_norm(x, [150], w, b),
        *(ROWS, floats(150), floats(150)),
    ),
    "rms_norm": (
        lambda x, w: gems.rms_norm(x, [150], w, 1e-5),
        lambda x, w: F.rms_norm(x, [150], w, 1e-5),
        *(ROWS, floats(150)),
    ),
    "mm": (gems.mm, torch.mm, HALVES, floats(96, 72, dtype=torch.float16)),
    "bmm": (gems.bmm, torch.bmm, floats(3, 20, 50), floats(3, 50, 33)),
    "addmm": (gems.addmm, torch.addmm, floats(33), floats(20, 50), floats(50, 33)),
    "embedding": (gems.embedding, lambda table, rows: table[rows], ROWS, indices(37, 4, 9)),
    "gather": (lambda x, at: gems.gather(x, 1, at), lambda x, at: x.gather(1, at), ROWS, indices(150, 37, 5)),
    "cat": (lambda *parts: gems.cat(parts, 1), lambda *parts: torch.cat(parts, 1), ROWS, floats(37, 3)),
    "triu": (gems.triu, torch.triu, ROWS),
    "topk": (lambda x: gems.topk(x, 5), lambda x: tuple(x.topk(5)), floats(3, 150)),
    "sort": (gems.sort, lambda x: tuple(x.sort()), floats(3, 150)),
    "nonzero": (lambda x: gems.nonzero(x > 1), lambda x: (x > 1).nonzero(), ROWS),
}


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    library, reference, *makers = CASES[name]
    for _ in range(2):  # The second call launches the compiled kernel that the library has kept.
        inputs = [make() for make in makers]
        tolerance = 2e-2 if inputs[0].itemsize == 2 else 1e-4
        torch.testing.assert_close(library(*inputs), reference(*inputs), atol=tolerance, rtol=tolerance)
