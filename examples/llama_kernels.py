"""The kernels of a Llama decoder. `examples.llama` launches them.

Weights have 16, 8 or 4 bits. The last two come in groups along K, each with a scale, and multiply
activations that are rounded to int8 in the same groups. Byte j of a group of 4-bit weights holds its
elements j and j + GROUP / 2.

A core reads memory fastest in several long streams, so neighbouring rows lie in different *planes*. Weights
have the axes (plane, block of rows, group, row, bytes), and scales (block of rows, group, row, plane).
"""

import math

import tegula
import tegula.language as tl


@tegula.constexpr_function
def planes_of(rows):
    return math.gcd(rows, 8)


@tegula.jit
def store_activations(x, x_scales, first, values, BITS: tl.constexpr):
    """Stores whole groups, one in each row of `values`, from group `first` on. int8 has a scale and a sum."""
    groups = first + tl.arange(0, values.shape[0])
    if BITS < 16:
        scales = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / 127
        values = tl.floor(values * (1 / scales)[:, None] + 0.5)
        tl.store(x_scales + 2 * groups, scales)
        tl.store(x_scales + 2 * groups + 1, tl.sum(values, 1))
    tl.store(x + groups[:, None] * values.shape[1] + tl.arange(0, values.shape[1]), values)


@tegula.jit
def project(
    x, x_scales, w, w_scales, token, block, blocks,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One token times one of the weights' `blocks` of `BLOCK` rows."""
    PLANES: tl.constexpr = planes_of(BLOCK)
    ROWS: tl.constexpr = BLOCK // PLANES
    rows, planes = tl.arange(0, ROWS)[:, None], tl.arange(0, PLANES)
    x += token * K
    if BITS == 16:
        ks, tile = tl.arange(0, K), (planes * blocks + block) * ROWS + rows
        total = tl.sum(tl.load(w + tile[:, :, None] * K + ks).to(tl.float32) * tl.load(x + ks), 2)
    else:
        BYTES: tl.constexpr = GROUP * BITS // 8
        GROUPS: tl.constexpr = K // GROUP
        ks = tl.arange(0, BYTES)
        x_scales += token * GROUPS * 2
        total = tl.zeros([ROWS, PLANES], tl.float32)
        for group in range(GROUPS):
            tile = ((planes * blocks + block) * GROUPS + group) * ROWS + rows
            codes = tl.load(w + tile[:, :, None] * BYTES + ks).to(tl.int32)
            first = tl.load(x + group * GROUP + ks).to(tl.int32)
            if BITS == 8:
                sums = tl.sum(codes * first, 2).to(tl.float32)
            else:
                second = tl.load(x + group * GROUP + BYTES + ks).to(tl.int32)
                sums = tl.sum((codes & 15) * first + (codes >> 4) * second, 2).to(tl.float32)
                sums -= 8 * tl.load(x_scales + 2 * group + 1)
            scales = tl.load(w_scales + (block * GROUPS + group) * BLOCK + rows * PLANES + planes)
            total += sums * scales.to(tl.float32) * tl.load(x_scales + 2 * group)
    return total.reshape(BLOCK)


@tegula.jit
def normalise(
    hidden,
    weight,
    x,
    x_scales,
    token,
    EPS: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
):
    cols = tl.arange(0, K // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)
    values = tl.load(hidden + token * K + cols)
    values *= tl.rsqrt(tl.sum(tl.sum(values * values, 0)) / K + EPS) * tl.load(weight + cols)
    store_activations(x, x_scales, token * (K // GROUP), values, BITS)


@tegula.jit(do_not_specialize=["first"])
def embed_kernel(
    tokens, table, hidden, norm, y, y_scales, first,
    EPS: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    token, cols = tl.program_id(0), tl.arange(0, WIDTH)
    row = tl.load(tokens + first + token).to(tl.int64)
    tl.store(hidden + token * WIDTH + cols, tl.load(table + row * WIDTH + cols))
    normalise(hidden, norm, y, y_scales, token, EPS, WIDTH, BITS, GROUP)


@tegula.jit(do_not_specialize=["first"])
def qkv_kernel(
    x, x_scales, w, w_scales, angles, queries, cache, first,
    K: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, CONTEXT: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """One head. The heads of queries, keys and values follow each other."""
    HALF: tl.constexpr = DIM // 2
    token, head, cols = tl.program_id(0), tl.program_id(1), tl.arange(0, HALF)
    both = project(x, x_scales, w, w_scales, token, head, HEADS + 2 * KV_HEADS, K, BITS, GROUP, DIM)
    a, b = both[:HALF], both[HALF:]
    position = first + token
    if head < HEADS + KV_HEADS:
        cos, sin = tl.load(angles + position * DIM + cols), tl.load(angles + position * DIM + HALF + cols)
        a, b = a * cos - b * sin, b * cos + a * sin
    if head < HEADS:
        query = queries + (token * HEADS + head) * DIM + cols
        tl.store(query, a)
        tl.store(query + HALF, b)
    else:
        entry = cache + ((head - HEADS) * CONTEXT + position) * DIM + cols
        tl.store(entry, a)
        tl.store(entry + HALF, b)


@tegula.jit(do_not_specialize=["first"])
def attention_kernel(
    queries, cache, x, x_scales, first,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, CONTEXT: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The cache has whole blocks of finite numbers, so only the scores need a mask."""
    token, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    query = tl.load(queries + (token * HEADS + head) * DIM + dims) * DIM**-0.5
    keys = cache + head // (HEADS // KV_HEADS) * CONTEXT * DIM
    values = keys + KV_HEADS * CONTEXT * DIM
    largest, total, result = -float("inf"), 0.0, tl.zeros([DIM], tl.float32)
    for start in range(0, first + token + 1, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        at = positions[:, None] * DIM + dims
        scores = tl.sum(tl.load(keys + at).to(tl.float32) * query, 1)
        scores = tl.where(positions <= first + token, scores, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(scores))
        weights, decay = tl.exp(scores - largest), tl.exp(before - largest)
        total = total * decay + tl.sum(weights)
        result = result * decay + tl.sum(weights[:, None] * tl.load(values + at).to(tl.float32), 0)
    groups = (result * (1 / total)).reshape(DIM // GROUP, GROUP)
    store_activations(x, x_scales, (token * HEADS + head) * (DIM // GROUP), groups, BITS)


@tegula.jit
def gated_kernel(
    x, x_scales, w, w_scales, y, y_scales, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr
):
    """SwiGLU. Each block has rows of the gate, and then as many of the other weights."""
    token, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    both = project(x, x_scales, w, w_scales, token, block, blocks, K, BITS, GROUP, 2 * GROUP)
    gate, up = both[:GROUP], both[GROUP:]
    store_activations(y, y_scales, token * blocks + block, (gate * tl.sigmoid(gate) * up)[None, :], BITS)


@tegula.jit
def residual_kernel(
    x, x_scales, w, w_scales, hidden, finished, norm, y, y_scales,
    EPS: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds to `hidden`. The last of a token's programs to finish also normalises it, which saves a launch."""
    token, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    result = project(x, x_scales, w, w_scales, token, block, blocks, K, BITS, GROUP, BLOCK)
    own = hidden + token * WIDTH + block * BLOCK + tl.arange(0, BLOCK)
    tl.store(own, result + tl.load(own))
    if tl.atomic_add(finished + token, 1) == blocks - 1:
        tl.store(finished + token, 0)
        normalise(hidden, norm, y, y_scales, token, EPS, WIDTH, BITS, GROUP)


@tegula.jit(do_not_specialize=["token"])
def logits_kernel(
    x, x_scales, w, w_scales, logits, token,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block, blocks = tl.program_id(0), tl.num_programs(0)
    result = project(x, x_scales, w, w_scales, token, block, blocks, K, BITS, GROUP, BLOCK)
    tl.store(logits + block * BLOCK + tl.arange(0, BLOCK), result)


@tegula.jit(do_not_specialize=["position"])
def pick_kernel(logits, tokens, position, COUNT: tl.constexpr):
    tl.store(tokens + position, tl.argmax(tl.load(logits + tl.arange(0, COUNT)), 0))
