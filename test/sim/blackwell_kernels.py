"""Our own kernels for Blackwell and for clusters, for Triton to compile."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma


@triton.jit
def persistent_matmul(a, b, c, M, N, K, SPECIALISE: tl.constexpr):
    BM: tl.constexpr = c.block_shape[0]
    BN: tl.constexpr = c.block_shape[1]
    across = tl.cdiv(N, BN)
    tiles = tl.cdiv(M, BM) * across
    for tile in tl.range(
        tl.program_id(0), tiles, tl.num_programs(0), flatten=True, warp_specialize=SPECIALISE
    ):
        row, column = tile // across * BM, tile % across * BN
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, a.block_shape[1]):
            total = tl.dot(a.load([row, k]), b.load([column, k]).T, total)
        c.store([row, column], total.to(c.dtype))


@triton.jit
def attention_tma(q, k, v, out, length, scale, SPECIALISE: tl.constexpr):
    BM: tl.constexpr = q.block_shape[0]
    queries = q.load([tl.program_id(0) * BM, 0])
    peak = tl.full((BM,), -float("inf"), tl.float32)
    mass = tl.zeros((BM,), tl.float32)
    total = tl.zeros(q.block_shape, tl.float32)
    for start in tl.range(0, length, k.block_shape[0], warp_specialize=SPECIALISE):
        scores = tl.dot(queries, k.load([start, 0]).T) * scale
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = tl.dot(weights.to(v.dtype), v.load([start, 0]), total * fade[:, None])
        mass, peak = mass * fade + tl.sum(weights, 1), higher
    out.store([tl.program_id(0) * BM, 0], (total / mass[:, None]).to(out.dtype))


@triton.jit
def scaled_matmul(
    a, b, a_scales, b_scales, c, K, A: tl.constexpr, B: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr
):
    """One tile. Each operand has K last, and one scale for each GROUP of it."""
    BK: tl.constexpr = BLOCK[2]
    PA: tl.constexpr = 2 if A == "e2m1" else 1
    PB: tl.constexpr = 2 if B == "e2m1" else 1
    rows, columns = tl.arange(0, BLOCK[0]), tl.arange(0, BLOCK[1])
    total = tl.zeros((BLOCK[0], BLOCK[1]), tl.float32)
    for step in range(K // BK):
        groups = step * (BK // GROUP) + tl.arange(0, BK // GROUP)
        left = tl.load(a + rows[:, None] * (K // PA) + step * (BK // PA) + tl.arange(0, BK // PA))
        right = tl.load(b + columns[:, None] * (K // PB) + step * (BK // PB) + tl.arange(0, BK // PB))
        left_scales = tl.load(a_scales + rows[:, None] * (K // GROUP) + groups)
        right_scales = tl.load(b_scales + columns[:, None] * (K // GROUP) + groups)
        total = tl.dot_scaled(left, left_scales, A, right.T, right_scales, B, total)
    tl.store(c + rows[:, None] * BLOCK[1] + columns, total)


@triton.jit
def unpacked_scales(scales, step):
    """From blocks of 128 rows by 4 groups, laid out as tensor memory wants them."""
    DOWN: tl.constexpr = scales.block_shape[1]
    ALONG: tl.constexpr = scales.block_shape[2]
    blocks = scales.load([0, 0, step * ALONG, 0, 0]).reshape(DOWN, ALONG, 32, 4, 4)
    return blocks.trans(0, 3, 2, 1, 4).reshape(DOWN * 128, ALONG * 4)


@triton.jit
def scaled_matmul_tma(a, b, a_scales, b_scales, c, steps, A: tl.constexpr, B: tl.constexpr):
    total = tl.zeros(c.block_shape, tl.float32)
    for step in range(steps):
        left, right = a.load([0, step * a.block_shape[1]]), b.load([0, step * b.block_shape[1]])
        left_scales, right_scales = unpacked_scales(a_scales, step), unpacked_scales(b_scales, step)
        total = tl.dot_scaled(left, left_scales, A, right.T, right_scales, B, total)
    c.store([0, 0], total.to(c.dtype))


@triton.jit
def move_rows(x, out, sources, targets, column, ROWS: tl.constexpr):
    at = tl.arange(0, ROWS)
    out.scatter(x.gather(tl.load(sources + at), column) + 1, tl.load(targets + at), column)


@triton.jit
def elementwise(x, out, N: tl.constexpr):
    """What Blackwell has its own instructions for: wide accesses, pairs of fp32, and reductions."""
    at = tl.arange(0, N)
    values = tl.load(x + at)
    tl.store(out + at, values * tl.max(values, 0) + tl.min(tl.abs(values), 0) - tl.sum(values, 0))


@triton.jit
def add_one_after(x, out, N: tl.constexpr, WAITS: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    if WAITS:
        tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(out + at, tl.load(x + at) + 1)


@gluon.jit
def through_tensor_memory(
    x, out, SHAPE: gl.constexpr, ROWS: gl.constexpr, IN: gl.constexpr, OUT: gl.constexpr
):
    """Stores a tile by one shape of instruction, and loads it by another."""
    stride: gl.constexpr = 32 // x.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = blackwell.TensorMemoryLayout((ROWS, SHAPE[1]), stride)
    held = blackwell.allocate_tensor_memory(x.dtype.element_ty, SHAPE, layout)
    held.store(gl.load(x + offsets(SHAPE, held.get_reg_layout(instr_variant=IN))))
    loaded: gl.constexpr = held.get_reg_layout(instr_variant=OUT)
    gl.store(out + offsets(SHAPE, loaded), held.load(loaded))


@gluon.jit
def offsets(SHAPE: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, SHAPE[0], gl.SliceLayout(1, LAYOUT))
    return rows[:, None] * SHAPE[1] + gl.arange(0, SHAPE[1], gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def copy_to_tensor_memory(x, out, SHAPE: gl.constexpr, SWIZZLE: gl.constexpr):
    held = blackwell.allocate_tensor_memory(gl.int32, SHAPE, blackwell.TensorMemoryLayout(SHAPE, 1))
    at = offsets(SHAPE, held.get_reg_layout())
    staged = gl.allocate_shared_memory(gl.int32, SHAPE, gl.NVMMASharedLayout(SWIZZLE, 32), gl.load(x + at))
    done = mbarrier.allocate_mbarrier()
    mbarrier.init(done, 1)
    blackwell.fence_async_shared()
    blackwell.tcgen05_copy(staged, held)
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 0, deps=[staged])
    gl.store(out + at, held.load())


@gluon.jit
def matmul_by_cluster(a, b, c, K, LAYOUT: gl.constexpr, MULTICAST: gl.constexpr):
    left = gl.allocate_shared_memory(a.dtype, a.block_shape, a.layout)
    right = gl.allocate_shared_memory(b.dtype, b.block_shape, b.layout)
    total = blackwell.allocate_tensor_memory(gl.float32, [a.block_shape[0], b.block_shape[1]], LAYOUT)
    loaded, used = mbarrier.allocate_mbarrier(two_ctas=LAYOUT.two_ctas), mbarrier.allocate_mbarrier()
    mbarrier.init(loaded, 1)
    mbarrier.init(used, blackwell.tcgen05_mma_barrier_count([left, right], MULTICAST, LAYOUT.two_ctas))
    for step in range(K // a.block_shape[1]):
        mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [0, step * a.block_shape[1]], loaded, left, multicast=MULTICAST)
        tma.async_load(b, [step * a.block_shape[1], 0], loaded, right, multicast=MULTICAST)
        mbarrier.wait(loaded, step % 2, deps=[left, right])
        blackwell.tcgen05_mma(left, right, total, use_acc=step > 0, multicast=MULTICAST, mbarriers=[used])
        mbarrier.wait(used, step % 2, deps=[left, right])
    gl.barrier()
    mbarrier.invalidate(loaded)
    mbarrier.invalidate(used)
    gl.store(c + offsets(total.shape, total.get_reg_layout()), total.load())


@gluon.jit
def peaks_of_rows(x, out, SHAPE: gl.constexpr):
    held = blackwell.allocate_tensor_memory(gl.float32, SHAPE, blackwell.TensorMemoryLayout(SHAPE, 1))
    layout: gl.constexpr = held.get_reg_layout()
    held.store(gl.load(x + offsets(SHAPE, layout)))
    _, peaks = held.load_max(abs=True)
    gl.store(out + gl.arange(0, SHAPE[0], peaks.type.layout), peaks)


@gluon.jit
def bytes_through_shared_memory(x, out, STORED: gl.constexpr, LOADED: gl.constexpr):
    """The layouts make it worth Triton's while to transpose with stmatrix and ldmatrix."""
    by_columns: gl.constexpr = gl.SwizzledSharedLayout(16, 1, 1, [0, 1])
    staged = gl.allocate_shared_memory(gl.int8, [32, 32], by_columns, gl.load(x + offsets([32, 32], STORED)))
    gl.store(out + offsets([32, 32], LOADED), staged.load(LOADED))
