"""An example for each function of `tl`, in the order of the page. Each is a kernel that checks itself."""

import math

import tegula
import tegula.language as tl
from tools.reference.running import Example, Section, expect, tile


@tegula.jit
def multiply(a, b):
    return a * b


@tegula.jit
def decay(rate, total, next_rate, x):
    return rate * next_rate, total * next_rate + x


@tegula.jit
def halvings(n):
    count = 0
    while n % 2 == 0:
        n, count = n // 2, count + 1
    return count


@tegula.aggregate
class Span:
    start: tl.tensor
    length: tl.constexpr


example = Section("The grid")


@example("program_id")
def _():
    expect(tl.program_id(0), 0)  # The grid is (1,).


@example("num_programs")
def _():
    expect(tl.num_programs(0), 1)  # The grid is (1,).


@example("swizzle2d")
def _():
    i, j = tl.swizzle2d(0, tl.arange(0, 4), 4, 4, 2)  # The first four programs of a 4x4 grid
    expect(i, [0, 1, 0, 1])  # take a 2x2 square.
    expect(j, [0, 0, 1, 1])


example = Section("Making tiles")


@example("arange")
def _():
    expect(tl.arange(2, 5), [2, 3, 4])


@example("full")
def _():
    expect(tl.full((2, 2), 1.5, tl.float16), [[1.5, 1.5], [1.5, 1.5]])


@example("zeros")
def _():
    expect(tl.zeros((3,), tl.int8), [0, 0, 0])


@example("zeros_like")
def _():
    expect(tl.zeros_like(tile([[7, 8]])), [[0, 0]])


@example("to_tensor")
def _():
    expect(tl.to_tensor(-7) // 2, -3)  # Run-time integers truncate,
    expect(-7 // 2, -4)  # and constants floor.


@example("cast")
def _():
    expect(tl.cast(tile([-1.9, 300.0]), tl.int8), [-1, 127])
    expect(tile([1.0]).to(tl.int32, bitcast=True), [0x3F800000])


example = Section("Shapes")


@example("broadcast")
def _():
    rows, columns = tl.broadcast(tile([[1], [2]]), tile([7, 8]))
    expect(rows, [[1, 1], [2, 2]])
    expect(columns, [[7, 8], [7, 8]])


@example("broadcast_to")
def _():
    expect(tl.broadcast_to(tile([1, 2]), (2, 2)), [[1, 2], [1, 2]])


@example("expand_dims")
def _():
    expect(tl.expand_dims(tile([1, 2]), (0, 2)), [[[1], [2]]])


@example("unsqueeze")
def _():
    expect(tl.unsqueeze(tile([1, 2]), 1), [[1], [2]])


@example("squeeze")
def _():
    expect(tl.squeeze(tile([[1, 2]]), 0), [1, 2])


@example("reshape")
def _():
    expect(tl.reshape(tl.arange(0, 6), (2, 3)), [[0, 1, 2], [3, 4, 5]])


@example("view")
def _():
    expect(tl.view(tl.arange(0, 4), (2, 2)), [[0, 1], [2, 3]])


@example("ravel")
def _():
    expect(tl.ravel(tile([[1, 2], [3, 4]])), [1, 2, 3, 4])


@example("permute")
def _():
    x = tl.zeros((2, 3, 5), tl.int32)
    tl.static_assert(tl.permute(x, (2, 0, 1)).shape == (5, 2, 3))


@example("trans")
def _():
    expect(tl.trans(tile([[1, 2], [3, 4]])), [[1, 3], [2, 4]])  # Also spelt `x.T`.


example = Section(
    "Joining and picking",
    """A tile also takes [integers and slices](language.md#indexing) as indices.""",
)


@example("cat")
def _():
    expect(tl.cat(tile([1, 2]), tile([3])), [1, 2, 3])


@example("join")
def _():
    expect(tl.join(tile([1, 2]), tile([7, 8])), [[1, 7], [2, 8]])


@example("split")
def _():
    first, second = tl.split(tile([[1, 7], [2, 8]]))
    expect(first, [1, 2])
    expect(second, [7, 8])


@example("interleave")
def _():
    expect(tl.interleave(tile([1, 2]), tile([7, 8])), [1, 7, 2, 8])


@example("flip")
def _():
    expect(tl.flip(tile([1, 2, 3])), [3, 2, 1])


@example("gather")
def _():
    expect(tl.gather(tile([5, 6, 7]), tile([2, 2, 0, 1]), 0), [7, 7, 5, 6])


example = Section(
    "Memory",
    """`cache_modifier` and `eviction_policy` are hints for a GPU's caches, and change no result. See also
    the [rules of memory](language.md#memory).""",
)


@example("load")
def _(ints):
    i = tl.arange(6, 10)
    expect(tl.load(ints + i, mask=i < 8, other=-1), [16, 17, -1, -1])


@example("store")
def _(ints):
    i = tl.arange(0, 4)
    tl.store(ints + i, 0, mask=i % 2 == 1)
    expect(tl.load(ints + i), [10, 0, 12, 0])


@example("make_block_ptr")
def _(matrix):
    corner = tl.make_block_ptr(matrix, (4, 4), (4, 1), offsets=(3, 2), block_shape=(2, 2), order=(1, 0))
    expect(tl.load(corner, boundary_check=(0,)), [[14, 15], [0, 0]])


@example("advance")
def _(ints):
    pair = tl.make_block_ptr(ints, (8,), (1,), offsets=(0,), block_shape=(2,), order=(0,))
    expect(tl.load(tl.advance(pair, (3,))), [13, 14])


@example("make_tensor_descriptor")
def _(matrix):
    rows = tl.make_tensor_descriptor(matrix, shape=(4, 4), strides=(4, 1), block_shape=(2, 4))
    expect(rows.load((3, 0)), [[12, 13, 14, 15], [0, 0, 0, 0]])


@example("tensor_descriptor")
def _(matrix):
    row = tl.make_tensor_descriptor(matrix, (4, 4), (4, 1), block_shape=(1, 4))
    tl.static_assert(isinstance(row, tl.tensor_descriptor))
    row.atomic_add((0, 0), 100.0)
    expect(row.gather(tile([2, 0]), 0), [[8, 9, 10, 11], [100, 101, 102, 103]])


@example("load_tensor_descriptor")
def _(ints):
    quad = tl.make_tensor_descriptor(ints, (8,), (1,), (4,))
    expect(tl.load_tensor_descriptor(quad, (4,)), [14, 15, 16, 17])


@example("store_tensor_descriptor")
def _(ints):
    quad = tl.make_tensor_descriptor(ints, (6,), (1,), (4,))
    tl.store_tensor_descriptor(quad, (4,), tile([1, 2, 3, 4]))
    expect(tl.load(ints + tl.arange(4, 8)), [1, 2, 16, 17])


@example("debug_barrier")
def _(ints):
    i = tl.arange(0, 4)
    tl.store(ints + i, i)
    tl.debug_barrier()
    expect(tl.load(ints + 3 - i), [3, 2, 1, 0])


example = Section(
    "Atomics",
    """`sem` is the memory order: "acq_rel" (the default of an update), "acquire", "release" or "relaxed".
    `scope` is who must see that order: "gpu" (the default), "cta" for one program, or "sys" for the
    host too.""",
)


@example("atomic_add")
def _(ints):
    tl.atomic_add(ints + tile([0, 0, 1]), 5)  # Elements may share an address.
    expect(tl.load(ints + tl.arange(0, 2)), [20, 16])


@example("atomic_max")
def _(ints):
    expect(tl.atomic_max(ints, 50), 10)
    expect(tl.load(ints), 50)


@example("atomic_min")
def _(ints):
    expect(tl.atomic_min(ints, -5), 10)
    expect(tl.load(ints), -5)


@example("atomic_and")
def _(ints):
    expect(tl.atomic_and(ints, 0b0110), 0b1010)
    expect(tl.load(ints), 0b0010)


@example("atomic_or")
def _(ints):
    expect(tl.atomic_or(ints, 0b0110), 0b1010)
    expect(tl.load(ints), 0b1110)


@example("atomic_xor")
def _(ints):
    expect(tl.atomic_xor(ints, 0b0110), 0b1010)
    expect(tl.load(ints), 0b1100)


@example("atomic_xchg")
def _(ints):
    expect(tl.atomic_xchg(ints, 3), 10)
    expect(tl.load(ints), 3)


@example("atomic_cas")
def _(ints):
    pair = ints + tl.arange(0, 2)
    expect(tl.atomic_cas(pair, tile([10, 10]), tile([1, 2])), [10, 11])
    expect(tl.load(pair), [1, 11])


@example("atomic_load")
def _(ints):
    expect(tl.atomic_load(ints + 1), 11)


@example("atomic_store")
def _(ints):
    tl.atomic_store(ints, 1)
    expect(tl.load(ints), 1)


@example("atomic_poll")
def _(ints):
    expect(tl.atomic_poll(ints, 10), True)
    expect(tl.atomic_poll(ints, 99, timeout_ns=1000), False)


example = Section(
    "Arithmetic",
    """Operands broadcast, and meet in a [common type](language.md#result-types).""",
)


@example("add")
def _():
    expect(tl.add(tile([1, 127], tl.int8), 1, sanitize_overflow=False), [2, -128])


@example("sub")
def _():
    expect(tl.sub(tile([5, 1]), 3), [2, -2])


@example("mul")
def _():
    expect(tl.mul(tile([5, -1]), 3), [15, -3])


@example("fdiv")
def _():
    expect(tl.fdiv(tile([1.0, 3.0]), 4.0), [0.25, 0.75])


@example("div_rn")
def _():
    expect(tl.div_rn(tile([1.0, 2.0]), 3.0), [0.333, 0.667])


@example("cdiv")
def _():
    expect(tl.cdiv(tile([8, 9, -9]), 4), [2, 3, -2])


@example("floor_div")
def _():
    expect(tl.floor_div(tile([7, -7]), 2), [3, -4])
    expect(tile([7, -7]) // 2, [3, -3])


@example("floor_mod")
def _():
    expect(tl.floor_mod(tile([7, -7]), 3), [1, 2])
    expect(tile([7, -7]) % 3, [1, -1])


@example("fma")
def _():
    expect(tl.fma(tile([1.0, 2.0]), 3.0, 0.5), [3.5, 6.5])


@example("umulhi")
def _():
    expect(tl.umulhi(tile([1 << 30, 1 << 20]), 1 << 14), [4096, 4])


@example("abs")
def _():
    expect(tl.abs(tile([-2, 3])), [2, 3])


@example("maximum")
def _():
    expect(tl.maximum(tile([1.0, 5.0, float("nan")]), 2.0), [2, 5, 2])


@example("minimum")
def _():
    expect(tl.minimum(tile([1.0, 5.0, float("nan")]), 2.0), [1, 2, 2])


@example("clamp")
def _():
    expect(tl.clamp(tile([-3.0, 0.5, 3.0]), 0.0, 1.0), [0, 0.5, 1])


@example("PropagateNan")
def _():
    larger = tl.maximum(tile([1.0, float("nan")]), 2.0, tl.PropagateNan.ALL)
    expect(larger != larger, [False, True])


@example("where")
def _():
    x = tile([-1, 2, -3])
    expect(tl.where(x > 0, x, 0), [0, 2, 0])


example = Section(
    "Math",
    """These take floats. Those under 32 bits are computed in fp32, and returned in their own type. [Math
    functions](math.md) gives the errors.""",
)


@example("exp")
def _():
    expect(tl.exp(tile([0.0, 1.0])), [1, 2.718])


@example("exp2")
def _():
    expect(tl.exp2(tile([-1.0, 3.0])), [0.5, 8])


@example("log")
def _():
    expect(tl.log(tile([1.0, 2.0])), [0, 0.693])


@example("log2")
def _():
    expect(tl.log2(tile([0.5, 8.0])), [-1, 3])


@example("sin")
def _():
    expect(tl.sin(tile([0.0, math.pi / 6])), [0, 0.5])


@example("cos")
def _():
    expect(tl.cos(tile([0.0, math.pi / 3])), [1, 0.5])


@example("erf")
def _():
    expect(tl.erf(tile([0.0, 1.0])), [0, 0.843])


@example("sqrt")
def _():
    expect(tl.sqrt(tile([2.0, 9.0])), [1.414, 3])


@example("sqrt_rn")
def _():
    expect(tl.sqrt_rn(tile([9.0])) == 3, [True])


@example("rsqrt")
def _():
    expect(tl.rsqrt(tile([4.0, 0.25])), [0.5, 2])


@example("floor")
def _():
    expect(tl.floor(tile([-1.5, 1.5])), [-2, 1])


@example("ceil")
def _():
    expect(tl.ceil(tile([-1.5, 1.5])), [-1, 2])


@example("sigmoid")
def _():
    expect(tl.sigmoid(tile([0.0, 1.0])), [0.5, 0.731])


example = Section(
    "Dots",
    """`input_precision` is "tf32", "tf32x3", "bf16x3", "bf16x6" or "ieee", and
    [the NVIDIA page](nvidia.md#dots) says how each runs. `allow_tf32` chooses between "tf32" and "ieee".
    `lhs_k_pack=False` or `rhs_k_pack=False` says that "e2m1" is packed along the other axis.
    `fast_math` is ignored.""",
)


@example("dot")
def _():
    a, b = tile([[1.0, 2.0], [3.0, 4.0]]), tile([[10.0], [1.0]])
    expect(tl.dot(a, b), [[12], [34]])  # Also spelt `a @ b`.
    expect(tl.dot(a, b, acc=tile([[0.5], [0.5]])), [[12.5], [34.5]])


@example("dot_scaled")
def _():
    a, b = tl.full((1, 64), 1.0, tl.float8e4nv), tl.full((64, 1), 0.5, tl.bfloat16)
    scales = tile([[127, 129]], tl.uint8)  # 2**0 and 2**2, each for 32 elements along K.
    expect(tl.dot_scaled(a, scales, "e4m3", b, None, "bf16"), [[16 + 64]])


example = Section(
    "Reductions",
    """An `axis` of `None` reduces the whole tile, and `keep_dims` leaves each reduced axis with size 1.
    Ties take the lowest index, whatever `tie_break_left` says. A `combine_fn`, here and in scans, has
    [limits](language.md#functions).""",
)


@example("sum")
def _():
    x = tile([[1, 2], [3, 4]])
    expect(tl.sum(x), 10)
    expect(tl.sum(x, 1, keep_dims=True), [[3], [7]])


@example("max")
def _():
    value, index = tl.max(tile([3, 9, 9]), 0, return_indices=True)
    expect(value, 9)
    expect(index, 1)


@example("min")
def _():
    expect(tl.min(tile([[3, 1], [2, 9]]), 0), [2, 1])


@example("argmax")
def _():
    expect(tl.argmax(tile([3.0, float("nan"), 9.0, 9.0]), 0), 2)


@example("argmin")
def _():
    expect(tl.argmin(tile([[3, 1], [2, 9]]), 1), [1, 0])


@example("xor_sum")
def _():
    expect(tl.xor_sum(tile([0b011, 0b110]), 0), 0b101)


@example("reduce_or")
def _():
    expect(tl.reduce_or(tile([0b011, 0b110]), 0), 0b111)


@example("reduce")
def _():
    expect(tl.reduce(tile([2, 3, 4]), 0, multiply), 24)


@example("softmax")
def _():
    expect(tl.softmax(tile([[0.0, math.log(3)]]), 1), [[0.25, 0.75]])


@example("histogram")
def _():
    expect(tl.histogram(tile([2, 0, 2, 7]), 3), [1, 0, 2])


example = Section("Scans and sorting")


@example("cumsum")
def _():
    expect(tl.cumsum(tile([1, 2, 3])), [1, 3, 6])
    expect(tl.cumsum(tile([1, 2, 3]), reverse=True), [6, 5, 3])


@example("cumprod")
def _():
    expect(tl.cumprod(tile([2, 3, 4])), [2, 6, 24])


@example("associative_scan")
def _():
    _, h = tl.associative_scan((tile([0.5, 0.5, 0.5]), tile([8.0, 2.0, 1.0])), 0, decay)
    expect(h, [8, 6, 4])  # h[i] = 0.5 * h[i - 1] + x[i]


@example("sort")
def _():
    expect(tl.sort(tile([3, 1, 2]), descending=True), [3, 2, 1])


@example("topk")
def _():
    expect(tl.topk(tile([3, 9, 1, 7, 5]), 2), [9, 7])


@example("bitonic_merge")
def _():
    expect(tl.bitonic_merge(tile([1, 8, 5, 2])), [1, 2, 5, 8])


example = Section(
    "Random numbers",
    """A number depends only on its seed and its offset, by Philox, so every target gives the same
    integers.""",
)


@example("rand")
def _():
    x = tl.rand(42, tl.arange(0, 4096))
    expect(tl.abs(tl.sum(x) / 4096 - 0.5) < 0.02, True)


@example("randn")
def _():
    x = tl.randn(42, tl.arange(0, 4096))
    expect(tl.abs(tl.sum(x * x) / 4096 - 1) < 0.1, True)


@example("randint")
def _():
    x = tl.randint(42, tile([0, 1, 0]))
    expect(x == x[0], [True, False, True])


@example("rand4x")
def _():
    first, _, _, _ = tl.rand4x(42, tl.arange(0, 2))
    expect(first == tl.rand(42, tl.arange(0, 2)), [True, True])


@example("randn4x")
def _():
    a, b, c, d = tl.randn4x(42, tl.arange(0, 1024))
    expect(tl.abs(tl.sum(a * a + b * b + c * c + d * d) / 4096 - 1) < 0.1, True)


@example("randint4x")
def _():
    first, _, _, _ = tl.randint4x(42, tl.arange(0, 2))
    expect(first == tl.randint(42, tl.arange(0, 2)), [True, True])


@example("philox")
def _():
    zero = tile([0], tl.uint32)
    expect(tl.philox(0, zero, zero, zero, zero)[0], [0x6627E8D5])


@example("philox_impl")
def _():
    zero = tile([0], tl.uint32)
    expect(tl.philox_impl(zero, zero, zero, zero, zero, zero)[1], [0xE169C58D])


@example("uint_to_uniform_float")
def _():
    expect(tl.uint_to_uniform_float(tile([0, 1 << 30], tl.uint32)), [0, 0.5])


@example("pair_uniform_to_normal")
def _():
    a, b = tl.pair_uniform_to_normal(tile([math.exp(-2)]), tile([0.5]))
    expect(a, [-2])
    expect(b, [0])


example = Section("Your own elementwise code")


@example("map_elementwise")
def _():
    expect(tl.map_elementwise(halvings, tile([1, 6, 40])), [0, 1, 3])


@example("inline_asm_elementwise")
def _():
    bits = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [tile([7, 8])], tl.int32, True, 1)
    expect(bits, [3, 1])  # NVIDIA only: guard it with `tl.target_info.is_cuda()`.


example = Section(
    "Loops",
    """Python's own `range` and `while` [work too](language.md#control-flow). `num_stages` and `flatten`
    control a GPU's [pipelining](nvidia.md#pipelining).""",
)


@example("range")
def _(ints):
    total = 0
    for i in tl.range(0, 8, 2, num_stages=2):
        total += tl.load(ints + i)
    expect(total, 10 + 12 + 14 + 16)


@example("static_range")
def _():
    total = 0
    for size in tl.static_range(1, 4):
        total += tl.sum(tl.full((size,), 1, tl.int32))  # A shape needs a constant.
    expect(total, 6)


@example("condition")
def _(ints):
    n = tl.load(ints)
    while tl.condition(n < 100):
        n *= 2
    expect(n, 160)


example = Section(
    "Hints",
    """A hint changes no result while it is true, and a false one gives wrong results. Give a tile one
    number for each axis.""",
)


@example("multiple_of")
def _(ints):
    start = tl.multiple_of(tl.load(ints + 2) - 8, 4)  # A GPU may now load 16 bytes at once.
    expect(tl.load(ints + start + tl.arange(0, 4)), [14, 15, 16, 17])


@example("max_contiguous")
def _(ints):
    i = tl.max_contiguous(tile([6, 7, 0, 1]), 2)
    expect(tl.load(ints + i), [16, 17, 10, 11])


@example("max_constancy")
def _(ints):
    i = tl.max_constancy(tile([5, 5, 0, 0]), 2)
    expect(tl.load(ints + i), [15, 15, 10, 10])


@example("assume")
def _(ints):
    n = tl.load(ints)
    tl.assume(n > 0)
    expect(n // 4, 2)


@example("expect_zero")
def _(ints):
    i = tl.arange(6, 10)
    expect(tl.expect_zero(tl.load(ints + i, i < 8), mask=i >= 8), [16, 17, 0, 0])


example = Section("Gradients", """`tegula.grad` derives a kernel's backward pass.""")


@example("stop_gradient")
def _():
    x = tile([0.25, 1.75])
    expect(x + tl.stop_gradient(tl.floor(x) - x), [0, 1])  # It rounds, and has the gradient of `x`.


example = Section(
    "Debugging",
    """Python's `print`, `assert` and `breakpoint` [work too](language.md#debugging).""",
)


@example("static_print", prints="x is int32[2, 3]")
def _():
    tl.static_print("x is", tl.zeros((2, 3), tl.int32))


@example("static_assert")
def _(ints):
    tl.static_assert(ints.dtype.element_ty.is_int(), "this kernel needs integers")


@example("device_print", prints="pid (0, 0, 0) idx () first: 10")
def _(ints):
    tl.device_print("first", tl.load(ints))


@example("device_assert")
def _(ints):
    i = tl.arange(6, 10)
    tl.device_assert(tl.load(ints + i, i < 8) > 0, "a count is not positive", mask=i < 8)


example = Section(
    "Types and compile-time values",
    """[The language](language.md#values) lists the number types, such as `tl.float32`.""",
)


@example("tensor")
def _():
    x = tl.zeros((2, 3), tl.float16)
    tl.static_assert(isinstance(x, tl.tensor) and x.shape == (2, 3) and x.dtype == tl.float16)
    expect(tile([[7]]).item(), 7)


@example("dtype")
def _():
    half: tl.constexpr = tl.dtype("fp16")
    tl.static_assert(half == tl.float16 and half.is_floating() and half.primitive_bitwidth == 16)


@example("pointer_type")
def _(ints):
    expect(tl.load(ints.to(tl.pointer_type(tl.int8)) + 4), 11)


@example("block_type")
def _():
    tl.static_assert(tl.arange(0, 6).type == tl.block_type(tl.int32, (6,)))


@example("str_to_ty")
def _(ints):
    tl.static_assert(tl.str_to_ty("*i32") == ints.dtype)


@example("const")
def _(ints: tl.const):
    expect(tl.load(ints), 10)  # A store through `ints` would not compile.


@example("constexpr")
def _():
    size: tl.constexpr = 3
    expect(tl.arange(0, size), [0, 1, 2])


@example("constexpr_type")
def _(ints):
    tl.static_assert(not isinstance(ints.type, tl.constexpr_type))  # A pointer exists only at run time.


@example("tuple")
def _():
    pair = tl.tuple([tile([1, 2]), 5])
    expect(pair[0] * pair[1], [5, 10])


@example("tuple_type")
def _(ints):
    tl.static_assert((tl.load(ints), 5).type == tl.tuple_type([tl.int32, tl.constexpr_type(5)]))


@example("tensor_descriptor_type")
def _(matrix):
    rows = tl.make_tensor_descriptor(matrix, [4, 4], [4, 1], [2, 4])
    tl.static_assert(isinstance(rows.type, tl.tensor_descriptor_type))
    tl.static_assert(rows.type.block_type == tl.block_type(tl.float32, [2, 4]))


@example("slice")
def _():
    expect(tl.arange(0, 6)[tl.slice(1, 6, 2)], [1, 3, 5])


@example("aggregate_replace")
def _(ints):
    span = tl.aggregate_replace(Span(tl.load(ints), 4), start=tl.load(ints + 1))
    expect(span.start + span.length, 15)


example = Section(
    "The target",
    """These are compile-time values, and the host may ask for them too. Each example is for an H100.""",
)


@example("target_info.current_target", needs_nvidia=True)
def _():
    tl.static_assert(tl.target_info.current_target() == ("cuda", 90, 32))


@example("target_info.is_cuda", needs_nvidia=True)
def _():
    tl.static_assert(tl.target_info.is_cuda())


@example("target_info.cuda_capability_geq", needs_nvidia=True)
def _():
    tl.static_assert(tl.target_info.cuda_capability_geq(8, 9) and not tl.target_info.cuda_capability_geq(10))


@example("target_info.is_hip")
def _():
    tl.static_assert(not tl.target_info.is_hip())


@example("target_info.is_hip_cdna3")
def _():
    tl.static_assert(not tl.target_info.is_hip_cdna3())


@example("target_info.is_hip_cdna4")
def _():
    tl.static_assert(not tl.target_info.is_hip_cdna4())


@example("target_info.is_hip_gfx1250")
def _():
    tl.static_assert(not tl.target_info.is_hip_gfx1250())


example = Section(
    "CUDA's extras",
    """`smid` and `globaltimer` are errors off NVIDIA. The others work on every target.""",
)


@example("extra.cuda.num_warps")
def _():
    tl.static_assert(tl.extra.cuda.num_warps() == 4)


@example("extra.cuda.num_threads")
def _():
    tl.static_assert(tl.extra.cuda.num_threads() == 4 * 32)


@example("extra.cuda.smid", needs_nvidia=True)
def _():
    expect(tl.extra.cuda.smid() < 132, True)  # An H100 has that many.


@example("extra.cuda.globaltimer", needs_nvidia=True)
def _():
    start = tl.extra.cuda.globaltimer()
    expect(tl.extra.cuda.globaltimer() >= start, True)


@example("extra.cuda.gdc_wait")
def _(ints):
    tl.extra.cuda.gdc_wait()
    expect(tl.load(ints), 10)


@example("extra.cuda.gdc_launch_dependents")
def _(ints):
    tl.store(ints, 1)
    tl.extra.cuda.gdc_launch_dependents()
    expect(tl.load(ints), 1)


def _():
    expect(tl.extra.libdevice.hypot(tile([3.0, 5.0]), tile([4.0, 12.0])), [5, 13])
    expect(tl.extra.libdevice.popc(tile([7, 8])), [3, 1])


LIBDEVICE = Example("extra.libdevice", _, needs_nvidia=False, prints="")
