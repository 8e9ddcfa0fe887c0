"""The example kernels on the CPU, each with its best config, beside NumPy and PyTorch.

Name some groups to run only those: python -m bench.kernels matmul attention
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import tegula
from bench.harness import compare, fastest, geometric_mean, give_peers_their_best, print_machine
from examples import add, attention, layer_norm, matmul, softmax
from tegula.backends.cpu.machine import find_machine

_RESULT_BLOCKS = (256, 128), (256, 256), (512, 128), (512, 192), (512, 256), (1024, 128), (2048, 128)
MATMUL_BLOCKS = [(m, n, k) for m, n in _RESULT_BLOCKS for k in (128, 256)]
ATTENTION_BLOCKS = [(64, 64), (128, 64), (128, 128), (256, 64), (256, 128), (256, 256), (512, 128)]

_rng = np.random.default_rng(0)


def random(*shape, dtype=np.float32):
    return _rng.standard_normal(shape, np.float32).astype(dtype)


def check(ours, theirs, tolerance=1e-4):
    ours, theirs = (np.asarray(x.float() if torch.is_tensor(x) else x, np.float32) for x in (ours, theirs))
    assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max(), "the results differ"


def evened(blocks, sizes):
    """The blocks, shrunk to divide the sizes into nearly equal parts: tiles need not be powers of two."""

    def shrink(block, size, unit):
        return tegula.cdiv(size, tegula.cdiv(size, block) * unit) * unit

    return sorted({tuple(map(shrink, block, sizes, (2, 16, 4))) for block in blocks})


def time_matmul(name, a, b, peer_name, peer, blocks, tolerance=1e-4):
    out = np.empty((a.shape[0], b.shape[1]), a.dtype)
    block = fastest(lambda block: matmul.matmul(a, b, out, block), blocks)
    matmul.matmul(a, b, out, block)
    check(out, peer(), tolerance)
    return compare(name, lambda: matmul.matmul(a, b, out, block), {peer_name: peer}, f"tiles {block}")


def fp32_matmul(m, n, k, transposed=False, blocks=None):
    blocks = blocks or evened(MATMUL_BLOCKS, (m, n, k))
    a, b, out = random(m, k), random(n, k).T if transposed else random(k, n), np.empty((m, n), np.float32)
    name = f"fp32 matmul {m}x{n}x{k}{', B transposed' * transposed}"
    return time_matmul(name, a, b, "OpenBLAS", lambda: np.matmul(a, b, out=out), blocks)


def bench_matmul():
    sizes = [(512,) * 3, (1024,) * 3, (2048,) * 3, (1000, 1100, 900)]
    results = [fp32_matmul(*size, transposed) for transposed in (False, True) for size in sizes]
    return [geometric_mean("fp32 matmul", results)]


def bench_gpu_tiles():
    results = [fp32_matmul(n, n, n, blocks=[(128, 128, 32)]) for n in (1024, 2048)]
    return [geometric_mean("fp32 matmul, 128x128x32 tiles", results)]


def bench_bf16():
    if "avx512bf16" not in find_machine(tegula.settings.cpu_features or "").features:
        print("bf16 matmul: left out, for want of bf16 instructions")
        return []

    def one(n):
        a, b = random(2, n, n, dtype=ml_dtypes.bfloat16)
        left, right = (torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) for x in (a, b))
        out, blocks = torch.empty_like(left), [(rows, cols, 2 * k) for rows, cols, k in MATMUL_BLOCKS]
        name = f"bf16 matmul {n}x{n}x{n}"
        return time_matmul(name, a, b, "PyTorch", lambda: torch.mm(left, right, out=out), blocks, 2e-2)

    return [geometric_mean("bf16 matmul", [one(1024), one(2048)])]


def beside_torch(name, ours, eager, *arrays):
    tensors, compiled = [torch.from_numpy(array) for array in arrays], torch.compile(eager)
    out = np.empty_like(arrays[0])
    ours(*arrays, out)
    check(out, compiled(*tensors))
    peers = {"PyTorch eager": lambda: eager(*tensors), "torch.compile": lambda: compiled(*tensors)}
    return compare(name, lambda: ours(*arrays, out), peers)


def bench_rows():
    def normalise(x, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias)

    x = random(4096, 4096)
    return [
        beside_torch("softmax 4096x4096", softmax.softmax, lambda x: torch.softmax(x, -1), x),
        beside_torch("layer norm 4096x4096", layer_norm.layer_norm, normalise, x, *random(2, 4096)),
    ]


def bench_attention():
    def one(length):
        q, k, v, out = random(4, 8, length, 64)
        tensors = [torch.from_numpy(x)[None] for x in (q, k, v)]
        block = fastest(lambda block: attention.attention(q, k, v, out, block), ATTENTION_BLOCKS)

        def peer():
            return F.scaled_dot_product_attention(*tensors, is_causal=True)[0]

        check(out, peer())
        name, peers = f"causal attention 8x{length}x64", {"PyTorch SDPA": peer}
        return compare(name, lambda: attention.attention(q, k, v, out, block), peers, f"tiles {block}")

    return [one(1024), one(4096)]


def bench_add():
    n, threads = 1 << 24, torch.get_num_threads()
    x, y, out = random(n), random(n), random(n)
    block = fastest(lambda block: add.add(x, y, out, block), [1024, 4096, 16384])
    check(out, x + y)
    # The add moves three arrays, so the copy reads and writes one and a half.
    target, source = random(3 * n // 2), random(3 * n // 2)
    parts = [np.array_split(array, threads) for array in (target, source)]
    tensors = [torch.from_numpy(array) for array in (target, source)]
    with ThreadPoolExecutor(threads) as pool:
        copies = {
            "threaded memcpy": lambda: list(pool.map(np.copyto, *parts)),
            "PyTorch copy": lambda: tensors[0].copy_(tensors[1]),
        }
        return [compare("add 16M, bytes moved", lambda: add.add(x, y, out, block), copies, f"tiles {block}")]


GROUPS = {
    "matmul": bench_matmul,
    "gpu-tiles": bench_gpu_tiles,
    "bf16": bench_bf16,
    "rows": bench_rows,
    "attention": bench_attention,
    "add": bench_add,
}


def run(groups=GROUPS):
    return [result for name in groups for result in GROUPS[name]()]


if __name__ == "__main__":
    give_peers_their_best()
    print_machine()
    run(sys.argv[1:] or GROUPS)
