"""Kernels of many kinds, written as they would be for a GPU. `bench.ordinary` times them."""

import tegula
import tegula.language as tl


@tegula.jit
def topk_kernel(x, out, N: tl.constexpr, K: tl.constexpr):
    row = tl.program_id(0)
    tl.store(out + row * K + tl.arange(0, K), tl.topk(tl.load(x + row * N + tl.arange(0, N)), K))


@tegula.jit
def sort_kernel(x, out, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + at, tl.sort(tl.load(x + at)))


@tegula.jit
def scatter_add_kernel(source, index, out, count, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    mask = (rows[:, None] < count) & (cols < width)
    targets = tl.load(index + rows, rows < count)
    values = tl.load(source + rows[:, None] * width + cols, mask)
    tl.atomic_add(out + targets[:, None] * width + cols, values, mask)


@tegula.jit
def histogram_kernel(source, index, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + tl.load(index + at, at < count), tl.load(source + at, at < count), at < count)


@tegula.jit
def depthwise_kernel(x, weight, out, count, C, H, W, SIDE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    w, h, plane = at % W, at // W % H, at // (W * H)
    total = tl.zeros([BLOCK], tl.float32)
    for i in range(SIDE):
        for j in range(SIDE):
            row, col = h + i - SIDE // 2, w + j - SIDE // 2
            inside = (at < count) & (row >= 0) & (row < H) & (col >= 0) & (col < W)
            pixels = tl.load(x + (plane * H + row) * W + col, inside, 0.0)
            total += pixels * tl.load(weight + (plane % C * SIDE + i) * SIDE + j, at < count, 0.0)
    tl.store(out + at, total, at < count)


@tegula.jit
def channels_last_kernel(x, weight, out, count, C, H, W, SIDE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    c, w, h, image = at % C, at // C % W, at // (C * W) % H, at // (C * W * H)
    total = tl.zeros([BLOCK], tl.float32)
    for i in range(SIDE):
        for j in range(SIDE):
            row, col = h + i - SIDE // 2, w + j - SIDE // 2
            inside = (at < count) & (row >= 0) & (row < H) & (col >= 0) & (col < W)
            pixels = tl.load(x + ((image * H + row) * W + col) * C + c, inside, 0.0)
            total += pixels * tl.load(weight + (i * SIDE + j) * C + c, at < count, 0.0)
    tl.store(out + at, total, at < count)


@tegula.jit
def int8_matmul_kernel(a, b, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, cols = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    total = tl.zeros([BM, BN], tl.int32)
    for first in range(0, K, BK):
        ks = first + tl.arange(0, BK)
        left = tl.load(a + rows[:, None] * K + ks, (rows[:, None] < M) & (ks < K), 0)
        total += tl.dot(left, tl.load(b + ks[:, None] * N + cols, (ks[:, None] < K) & (cols < N), 0))
    tl.store(out + rows[:, None] * N + cols, total, (rows[:, None] < M) & (cols < N))


@tegula.jit
def transpose_kernel(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows, cols = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    tile = tl.load(x + rows[:, None] * N + cols, (rows[:, None] < M) & (cols < N))
    tl.store(out + cols[:, None] * M + rows, tl.trans(tile), (cols[:, None] < N) & (rows < M))


@tegula.jit
def complex_product_kernel(x, y, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    a, b = tl.load(x + at).reshape(BLOCK, 2).split()
    c, d = tl.load(y + at).reshape(BLOCK, 2).split()
    tl.store(out + at, tl.interleave(a * c - b * d, a * d + b * c))


@tegula.jit
def int4_token_kernel(x, weight, scales, out, K, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """The weights are (N, K / 2) bytes. A group's first half is in the low nibbles."""
    cols, ks = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, GROUP // 2)
    total = tl.zeros([BLOCK], tl.float32)
    for group in range(K // GROUP):
        pairs = tl.load(weight + cols[:, None] * (K // 2) + group * (GROUP // 2) + ks).to(tl.int32)
        first = tl.load(x + group * GROUP + ks).to(tl.float32)
        second = tl.load(x + group * GROUP + GROUP // 2 + ks).to(tl.float32)
        products = (pairs & 15).to(tl.float32) * first + (pairs >> 4).to(tl.float32) * second
        scale = tl.load(scales + cols * (K // GROUP) + group).to(tl.float32)
        total += (tl.sum(products, 1) - 8 * tl.sum(first + second)) * scale
    tl.store(out + cols, total)


@tegula.jit(do_not_specialize=["M"])
def few_rows_kernel(a, b, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, cols = tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    total = tl.zeros([BM, BN], tl.float32)
    for first in range(0, K, BK):
        ks = first + tl.arange(0, BK)
        left = tl.load(a + rows[:, None] * K + ks, rows[:, None] < M, 0.0)
        total += tl.dot(left, tl.load(b + ks[:, None] * N + cols))
    tl.store(out + rows[:, None] * N + cols, total, rows[:, None] < M)


@tegula.jit
def window_kernel(x, weight, out, C, H, W, BH: tl.constexpr, BW: tl.constexpr):
    rows, cols = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.program_id(0) * BW + tl.arange(0, BW)
    plane, total = tl.program_id(2), tl.zeros([BH, BW], tl.float32)
    for i in range(3):
        for j in range(3):
            row, col = rows + i - 1, cols + j - 1
            inside = (row >= 0) & (row < H) & (col >= 0) & (col < W)
            total += tl.load(x + (plane * H + row) * W + col, inside, 0.0) * tl.load(
                weight + plane % C * 9 + i * 3 + j
            )
    tl.store(out + (plane * H + rows) * W + cols, total, (rows < H) & (cols < W))


@tegula.jit
def strided_product_kernel(x, y, out, BLOCK: tl.constexpr):
    at = 2 * (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    a, b, c, d = tl.load(x + at), tl.load(x + at + 1), tl.load(y + at), tl.load(y + at + 1)
    tl.store(out + at, a * c - b * d)
    tl.store(out + at + 1, a * d + b * c)


@tegula.jit
def int4_dot_kernel(x, weight, scales, out, M, N, K, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """The weights are (K / 8, N) words, as GPTQ packs them."""
    rows, ks = tl.arange(0, 16)[:, None], tl.arange(0, GROUP)
    cols, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros([16, BLOCK], tl.float32)
    for group in range(K // GROUP):
        words = tl.load(weight + (group * GROUP + ks)[:, None] // 8 * N + cols)
        values = ((words >> ks[:, None] % 8 * 4 & 15) - 8) * tl.load(scales + group * N + cols)
        total += tl.dot(tl.load(x + rows * K + group * GROUP + ks, rows < M, 0.0), values)
    tl.store(out + rows * N + cols, total, rows < M)


@tegula.jit
def looped_norm_kernel(x, weight, bias, out, N, BLOCK: tl.constexpr):
    start, steps = tl.program_id(0) * N, tl.arange(0, BLOCK)
    sums = squares = tl.zeros([BLOCK], tl.float32)
    for first in range(0, N, BLOCK):
        sums += tl.load(x + start + first + steps, first + steps < N, 0.0)
    mean = tl.sum(sums) / N
    for first in range(0, N, BLOCK):
        centred = tl.load(x + start + first + steps, first + steps < N, mean) - mean
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares) / N + 1e-5)
    for first in range(0, N, BLOCK):
        cols = first + steps
        normed = (tl.load(x + start + cols, cols < N) - mean) * scale
        tl.store(
            out + start + cols,
            normed * tl.load(weight + cols, cols < N) + tl.load(bias + cols, cols < N),
            cols < N,
        )
