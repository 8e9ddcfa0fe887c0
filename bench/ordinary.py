"""Kernels of the kinds that a CPU finds hard, each with the best of a few tiles, beside NumPy and PyTorch.

Name some to run only those: python -m bench.ordinary topk sort
"""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from bench import ordinary_kernels as kernels
from bench.harness import compare, fastest, give_peers_their_best, print_machine
from examples import add, attention, layer_norm, matmul, softmax
from examples.serving import quantised
from tegula import cdiv, ops, settings
from tegula.backends.cpu.machine import find_machine


class Case(NamedTuple):
    name: str
    launch: Callable
    """Takes one of `tiles`, and returns the result."""
    tiles: Sequence
    peer_name: str
    peer: Callable
    expected: Callable | None = None
    """By default, what the peer returns."""
    tolerance: float = 1e-5


def returning(out, launch):
    return lambda tile: (launch(tile), out)[1]


def topk():
    x, out = torch.randn(128, 32768), torch.empty(128, 32)
    launch = returning(out, lambda _: kernels.topk_kernel[(128,)](x, out, 32768, 32))
    yield Case("top 32 of 32768, 128 rows", launch, [()], "torch.topk", lambda: torch.topk(x, 32).values)


def sort():
    threads = torch.get_num_threads()

    def one(size, pool):
        x = torch.randn(2**20 // size, size).numpy()
        out, theirs = np.empty_like(x), np.empty_like(x)

        def sort_part(source, target):
            target[...] = source
            target.sort()

        def peer():
            list(pool.map(sort_part, np.array_split(x, threads), np.array_split(theirs, threads)))
            return theirs

        launch = returning(out, lambda _: kernels.sort_kernel[(len(x),)](x, out, size))
        return Case(f"sort {len(x)} rows of {size}", launch, [()], "threaded NumPy", peer)

    with ThreadPoolExecutor(threads) as pool:
        yield from (one(size, pool) for size in (64, 1024, 32768))


def scatter_add():
    count, width, height = 65536, 128, 8192
    source, index = torch.randn(count, width), torch.randint(height, (count,))
    out, theirs = torch.empty(2, height, width)

    def launch(rows):
        kernels.scatter_add_kernel[(cdiv(count, rows),)](
            source, index, out.zero_(), count, width, rows, width
        )
        return out

    name = f"scatter-add {count} rows of {width}"
    yield Case(name, launch, [1, 16, 64], "index_add_", lambda: theirs.zero_().index_add_(0, index, source))


def histogram():
    def one(bins, dtype):
        source, index = torch.randint(9, (1 << 20,)).to(dtype), torch.randint(bins, (1 << 20,))
        out, theirs = torch.empty(2, bins, dtype=dtype)

        def launch(block):
            kernels.histogram_kernel[(len(index) // block,)](source, index, out.zero_(), len(index), block)
            return out

        name = f"scatter-add into {bins} of {str(dtype).removeprefix('torch.')}"
        return Case(
            name, launch, [1024, 4096], "index_add_", lambda: theirs.zero_().index_add_(0, index, source)
        )

    yield from (one(bins, dtype) for dtype in (torch.int32, torch.float32) for bins in (256, 100_000))


def depthwise():
    def one(channels, size, side, layout=torch.contiguous_format):
        x, weight = torch.randn(8, channels, size, size), torch.randn(channels, 1, side, side)
        x, is_last = x.contiguous(memory_format=layout), layout == torch.channels_last
        kernel = kernels.channels_last_kernel if is_last else kernels.depthwise_kernel
        taps, out = weight.permute(2, 3, 1, 0).contiguous() if is_last else weight, torch.empty_like(x)

        def launch(block):
            kernel[(cdiv(x.numel(), block),)](x, taps, out, x.numel(), *x.shape[1:], side, block)
            return out

        name = f"depthwise {side}x{side} on 8x{channels}x{size}x{size}{', channels last' * is_last}"
        peer = partial(F.conv2d, x, weight, padding=side // 2, groups=channels)
        return Case(name, launch, [1024, 4096], "conv2d", peer)

    yield from (one(64, 56, 3), one(64, 56, 7), one(512, 14, 3), one(64, 56, 3, torch.channels_last))

    x, weight, out = torch.randn(8, 64, 56, 56), torch.randn(64, 1, 3, 3), torch.empty(8, 64, 56, 56)

    def launch(tile):
        kernels.window_kernel[cdiv(56, tile[1]), cdiv(56, tile[0]), 512](x, weight, out, 64, 56, 56, *tile)
        return out

    peer = partial(F.conv2d, x, weight, padding=1, groups=64)
    yield Case("depthwise 3x3 on 8x64x56x56, in 2-D tiles", launch, [(8, 64), (32, 64)], "conv2d", peer)


def looped_norm():
    x, (weight, bias), out = torch.randn(4096, 4096), torch.randn(2, 4096), torch.empty(4096, 4096)
    launch = returning(out, lambda n: kernels.looped_norm_kernel[(4096,)](x, weight, bias, out, 4096, n))
    peer = partial(F.layer_norm, x, (4096,), weight, bias)
    yield Case("layer norm 4096x4096, in three loops", launch, [512, 1024, 4096], "PyTorch eager", peer)


def int8_matmul():
    # Without VNNI, PyTorch falls back to a plain loop, which would take seconds for the larger size.
    n = 1024 if "avx512vnni" in find_machine(settings.cpu_features or "").features else 256
    (a, b), out = torch.randint(-128, 128, (2, n, n), dtype=torch.int8), torch.empty(n, n, dtype=torch.int32)

    def launch(tile):
        kernels.int8_matmul_kernel[cdiv(n, tile[1]), cdiv(n, tile[0])](a, b, out, n, n, n, *tile)
        return out

    tiles = [(128, 128, 128), (256, 256, 256), (512, 128, 512)]
    yield Case(f"int8 matmul {n}x{n}x{n}", launch, tiles, "torch._int_mm", lambda: torch._int_mm(a, b))


def transpose():
    def one(n, dtype=torch.float32):
        x, out, copy = torch.randn(3, n, n).mul(30).to(dtype)

        def launch(tile):
            kernels.transpose_kernel[cdiv(n, tile[0]), cdiv(n, tile[1])](x, out, n, n, *tile)
            return out

        name = f"transpose {n}x{n} of {str(dtype).removeprefix('torch.')}"
        tiles = [(32, 32), (64, 64), (128, 64), (128, 128), (256, 256)]
        return Case(name, launch, tiles, "a plain copy", lambda: copy.copy_(x), lambda: x.T)

    yield from map(one, (4096, 3000, 1024))
    yield from (one(4096, dtype) for dtype in (torch.bfloat16, torch.int8))


def pairs():
    x, y, out, theirs = torch.randn(4, 1 << 17, dtype=torch.complex64)
    floats = [torch.view_as_real(each) for each in (x, y, out)]
    launch = returning(floats[2], lambda n: kernels.complex_product_kernel[(len(x) // n,)](*floats, n))

    def peer():
        return torch.view_as_real(torch.mul(x, y, out=theirs))

    yield Case("complex product by split and interleave", launch, [256, 1024], "torch.mul", peer)
    launch = returning(floats[2], lambda n: kernels.strided_product_kernel[(len(x) // n,)](*floats, n))
    yield Case("complex product by strides of two", launch, [256, 1024], "torch.mul", peer)


def int4_token():
    n, k, group = 4096, 4096, 128
    x, codes = torch.randn(1, k).bfloat16(), torch.randint(16, (n, k), dtype=torch.int32)
    scales, out = (torch.rand(n, k // group) / 8).bfloat16(), torch.empty(1, n, dtype=torch.bfloat16)
    halves = codes.view(n, -1, 2, group // 2)
    weight = (halves[:, :, 0] | halves[:, :, 1] << 4).to(torch.uint8)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()

    def launch(block):
        kernels.int4_token_kernel[(n // block,)](x, weight, scales, out, k, group, block)
        return out

    def peer():
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, group, scales_and_zeros)

    yield Case(f"one token through int4 {n}x{k}", launch, [8, 32], "PyTorch's packed", peer, tolerance=2e-2)

    words = (codes.view(n, -1, 8) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32).T.contiguous()
    operands = x.float(), words, scales.T.float().contiguous(), out, 1, n, k, group
    launch = returning(out, lambda block: kernels.int4_dot_kernel[(n // block,)](*operands, block))
    yield Case("the same by a padded dot", launch, [64, 256], "PyTorch's packed", peer, tolerance=2e-2)


def int4_along_n():
    def runner(axis):
        problem = quantised.w4(np.random.default_rng(0), False, 16, axis)
        launch = problem.kernel[problem.grid]
        return returning(problem.arguments[3], lambda _: launch(*problem.arguments, **problem.options))

    along_k = runner(0)
    yield Case("int4 unpacked along N", runner(1), [()], "along K", lambda: along_k(()), tolerance=2e-3)


def live_rows():
    a, b, out = torch.randn(16, 1024).numpy(), torch.randn(1024, 256).numpy(), np.empty((16, 256), np.float32)

    def multiply(count):
        kernels.few_rows_kernel[(256 // 64,)](a, b, out, count, 256, 1024, 16, 64, 128)
        return out[:1]

    yield Case("a dot with one live row", lambda _: multiply(1), [()], "sixteen", lambda: multiply(16))


def small_ops():
    gate, up = torch.randn(2, 1, 576)
    cases = {
        "swiglu": (lambda _: ops.swiglu(gate, up), lambda: F.silu(gate) * up),
        "rms_norm": (
            lambda _, w=up[0]: ops.rms_norm(gate, w),
            lambda w=up[0]: F.rms_norm(gate, (576,), w, 1e-6),
        ),
    }
    for name, (ours, peer) in cases.items():
        yield Case(f"ops.{name} on one row of 576", ours, [()], "PyTorch eager", peer)


def debug():
    (x, y, out), (q, k, v, heads) = torch.randn(3, 512, 1000).numpy(), torch.randn(4, 2, 512, 64).numpy()
    image = np.empty_like(x)
    launches = {
        "add": (partial(add.add, x.ravel(), y.ravel(), out.ravel()), out),
        "softmax": (partial(softmax.softmax, x, out), out),
        "layer norm": (partial(layer_norm.layer_norm, x, y[0], y[1], out), out),
        "matmul": (partial(matmul.matmul, x, y.T, out[:, :512]), out[:, :512]),
        "attention": (partial(attention.attention, q, k, v, heads), heads),
        "depthwise": (
            partial(kernels.depthwise_kernel[(125,)], x, y, image, x.size, 64, 40, 50, 3, 4096),
            image,
        ),
    }

    def one(name, launch, result):
        run = returning(result, lambda checked: launch(debug=checked))
        return Case(f"{name}, as a debug build", lambda _: run(True), [()], "unchecked", lambda: run(False))

    yield from (one(name, *launch) for name, launch in launches.items())


GROUPS = {
    group.__name__.replace("_", "-"): group
    for group in (
        topk, sort, scatter_add, histogram, depthwise, looped_norm, int8_matmul, transpose, pairs,
        int4_token, int4_along_n, live_rows, small_ops, debug,
    )
}  # fmt: skip


def check(case, tile):
    ours = torch.as_tensor(case.launch(tile)).to(torch.float64, copy=True)
    theirs = torch.as_tensor((case.expected or case.peer)()).double()
    assert (ours - theirs).abs().max() <= case.tolerance * theirs.abs().max(), f"{case.name} differs"


def measure(case):
    tile = fastest(case.launch, case.tiles)
    check(case, tile)
    return compare(
        case.name, lambda: case.launch(tile), {case.peer_name: case.peer}, f"tiles {tile}" if tile else ""
    )


def run(groups=GROUPS):
    torch.manual_seed(0)
    return [measure(case) for name in groups for case in GROUPS[name]()]


if __name__ == "__main__":
    give_peers_their_best()
    print_machine()
    run(sys.argv[1:] or GROUPS)
