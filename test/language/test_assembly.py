"""Inline PTX on the CPU and the interpreter, against the simulator, which shares no code with them."""

import functools
import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import NUMPY_TYPES, check, comparable, evaluate, kernel_of, sample

COUNT = 256
# A case is an instruction whose operands are spelt as types, such as `add.s32 u32, u32, u32`. The first is
# the result. `n` is a small number, and `h2` and `b2` are pairs of fp16 and bf16.
OPERANDS = {
    "u16": ("uint16", "h"),
    "u32": ("uint32", "r"),
    "u64": ("uint64", "l"),
    "n": ("uint32", "r"),
    "h": ("float16", "h"),
    "b": ("bfloat16", "h"),
    "f": ("float32", "f"),
    "d": ("float64", "d"),
    "h2": ("uint32", "r"),
    "b2": ("uint32", "r"),
}
HALVES = {"h2": "float16", "b2": "bfloat16"}
OPERAND = re.compile(rf"(?<![\w.])({'|'.join(OPERANDS)})\b(?!\.)")


def forms(*patterns):
    """Every choice among the alternatives in angle brackets."""
    return [
        "".join(choice)
        for pattern in patterns
        for choice in itertools.product(*(part.split("|") for part in re.split(r"[<>]", pattern)))
    ]


def through_predicate(*tests):
    return [f"{{ .reg .pred p; {test}; selp.u32 OUT, 1, 0, p; }} // u32" for test in tests]


CASES = {
    "integers": forms(
        "<add|sub|min|max|mul.lo|mul.hi>.<s|u>32 u32, u32, u32",
        "<add.sat.s32|sub.sat.s32|mul24.lo.s32|mul24.hi.s32|mul24.hi.u32> u32, u32, u32",
        "<add.s16x2|min.s16x2|max.u16x2|min.relu.s32> u32, u32, u32",
        "<mul.hi.s16|mul.lo.u16|max.s16> u16, u16, u16",
        "<mul.hi.s64|mul.hi.u64|sub.s64> u64, u64, u64",
        "mul.wide.<s|u>32 u64, u32, u32",
        "mad.wide.s16 u32, u16, u16, u32",
        "<mad.lo.s32|mad.hi.u32|mad24.lo.u32|sad.s32|sad.u32> u32, u32, u32, u32",
        "<dp4a.s32.u32|dp4a.u32.s32|dp2a.lo.s32.s32|dp2a.hi.u32.s32> u32, u32, u32, u32",
        "<div|rem>.<s|u>32 u32, u32, <7|-3>",
        "<abs|neg>.s32 u32, u32",
    ),
    "bits": forms(
        "<and|or|xor>.b32 u32, u32, u32",
        "<not|cnot|brev|popc|clz>.b32 u32, u32",
        "<popc.b64|clz.b64|bfind.s64|bfind.shiftamt.u64> u32, u64",
        "<bfind.u32|bfind.shiftamt.s32> u32, u32",
        "<shl.b32|shr.u32|shr.s32|szext.wrap.s32|szext.clamp.s32|szext.clamp.u32> u32, u32, n",
        "<shl.b16|shr.s16> u16, u16, n",
        "shr.s64 u64, u64, <n|70>",
        "shf.<l|r>.<clamp|wrap>.b32 u32, u32, u32, n",
        "bfe.<u|s>32 u32, u32, <n, n|4, 8|28, 8|3, 0>",
        "bfe.s64 u64, u64, n, n",
        "bfi.b32 u32, u32, u32, <n, n|8, 4>",
        "bmsk.<clamp|wrap>.b32 u32, n, n",
        "lop3.b32 u32, u32, u32, u32, <0|0xff|0x1e|0x96|0xe8|0x47>",
        "prmt.b32<|.f4e|.b4e|.rc8|.ecl|.ecr|.rc16> u32, u32, u32, u32",
        "prmt.b32 u32, u32, <u32|0>, <0x5746|0xB9A0U>",
    ),
    "floats": forms(
        "<add|mul|div>.<rn|rz|rm|rp>.f32 f, f, f",
        "<sub|add.ftz|mul.sat|mul.rn.ftz|copysign>.f32 f, f, f",
        "<min|max><|.NaN|.ftz|.xorsign.abs>.f32 f, f, f",
        "<fma.rn|fma.rz.ftz|mad.rn.sat>.f32 f, f, f, f",
        "<abs|neg.ftz|sqrt.rn|sqrt.rp|rcp.rn>.f32 f, f",
        "mul.f32 f, f, <0f3FB8AA3B|-8.|1.5e-05|1.05|0d3FF8000000000000>",
        "<add.rm|div.rn|max>.f64 d, d, d",
        "<add|mul.rn|sub.sat|add.ftz|min|max.NaN>.f16 h, h, h",
        "<add|mul|max>.f16x2 h2, h2, h2",
        "<sub.rn|mul|min>.bf16x2 b2, b2, b2",
        "fma.rn<|.relu>.f16x2 h2, h2, h2, h2",
        "fma.rn.bf16 b, b, b, b",
        "<neg|abs>.bf16x2 b2, b2",
    ),
    "comparisons": [
        *forms(
            "set.<eq|ne|lt|ge|equ|neu|ltu|leu|gtu|geu|num|nan|le.ftz>.u32.f32 u32, f, f",
            "set.<lt.f32.s32|hs.f32.u32|lo.f32.u32> f, u32, u32",
            "set.gt.u32.f16x2 u32, h2, h2",
            "set.leu.f16x2.f16x2 h2, h2, h2",
            "slct.u32.<f32 u32, u32, u32, f|s32 u32, u32, u32, u32>",
            "mov.b32 u32, <{u16, u16}|0x12345678|0f3F800000>",
            "mov.b64 u64, {<u32, u32|u16, u16, u16, u16>}",
        ),
        *through_predicate(
            *forms("testp.<finite|infinite|number|notanumber|normal|subnormal>.f32 p, f"),
            "setp.ge.s16 p, u16, u16",
            "setp.lt.f64 _|p, d, d",
            "setp.gt.bf16x2 _|p, b2, b2",
            "setp.lt.s32 p, u32, 0; setp.gtu.xor.f32 p, f, f, !p; not.pred p, p",
        ),
    ],
    "conversions": forms(
        "cvt.<rni|rzi|rmi|rpi>.<s32.f32 u32, f|f32.f32 f, f|u64.f64 u64, d>",
        "cvt.<rni.s8.f32 u32, f|rpi.ftz.u16.f32 u16, f|rzi.s32.f64 u32, d|rmi.s32.f16 u32, h>",
        "cvt.<rn|rz|rm|rp>.<f16.f32 h, f|f32.f64 f, d|f32.s32 f, u32|f32.u64 f, u64|f16.s32 h, u32>",
        "cvt.<rm.f64.s64 d, u64|rn.f32.s8 f, u32|rp.bf16.f16 b, h|rn.f16.bf16 h, b|rn.f16.f64 h, d>",
        "cvt.<f32.f16 f, h|f32.bf16 f, b|ftz.f64.f32 d, f|sat.f32.f32 f, f|rn.ftz.f32.f64 f, d>",
        "cvt.<|sat.><s8.s32|u8.s32|s16.u32|u32.s32> u32, u32",
        "cvt.<s64.s16 u64, u32|u64.u32 u64, u32|sat.s32.u64 u32, u64>",
        "cvt.<rn|rz.relu|rn.satfinite>.<f16x2.f32 h2|bf16x2.f32 b2>, f, f",
        "cvt.<rna|rna.satfinite|rn|rz.relu>.tf32.f32 f, f",
        "cvt.rn.satfinite<|.relu>.<e4m3|e5m2>x2.<f32 u16, f, f|f16x2 u16, h2>",
        "cvt.rn.f16x2.<e4m3|e5m2>x2 h2, u16",
        "cvt.pack.sat.<s16.s32 u32|u8.s32.b32 u32, u32>, u32, u32",
    ),
    "approximations": forms(
        "<ex2|lg2|tanh|rcp|sqrt|rsqrt|ex2.ftz|lg2.ftz|rcp.ftz>.approx.f32 f, f",
        "<sin|cos>.approx.f32 f, 0.75",
        "div.<full|approx>.f32 f, f, 3.0",
        "<tanh|ex2>.approx.<f16 h, h|f16x2 h2, h2>",
        "<tanh.approx|ex2.approx.ftz>.bf16x2 b2, b2",
    ),
}


def floats(rng, name):
    """Of every size, with special values, ties, and values that recur from one array to the next."""
    dtype = NUMPY_TYPES[name]
    info = ml_dtypes.finfo(dtype)
    special = [0.0, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal, 1.0, 0.5, 2.5]
    kinds = [
        rng.choice(np.array(special, np.float64), COUNT),
        rng.integers(0, 256, COUNT * info.bits // 8, np.uint8).view(dtype),
        rng.standard_normal(COUNT) * 4,
        rng.integers(0, 4096, COUNT) * 2.0 ** rng.integers(-16, 8, COUNT),
    ]
    picked = np.choose(rng.integers(0, len(kinds), COUNT), [kind.astype(np.float64) for kind in kinds])
    return (picked * rng.choice([-1, 1], COUNT)).astype(dtype)


def operand_values(rng, kind):
    if kind == "n":
        return rng.choice([*range(41), 63, 64, 255, 256, 260], COUNT).astype(np.uint32)
    if kind in HALVES:
        return np.stack([floats(rng, HALVES[kind]) for _ in range(2)], 1).view(np.uint32).ravel()
    name = OPERANDS[kind][0]
    if "float" in name:
        return floats(rng, name)
    return sample(rng, name[1:], COUNT).view(name)


def call_of(case):
    """The kind of its result, the names of its inputs, and the case as an expression."""
    text, _, result = case.partition(" // ")
    if not result:
        result, text = OPERAND.search(text)[0], OPERAND.sub("OUT", text, count=1) + ";"
    kinds, numbers = OPERAND.findall(text), itertools.count(1)
    text = OPERAND.sub(lambda _: f"${next(numbers)}", text).replace("OUT", "$0")
    constraints = "=" + ",".join(OPERANDS[kind][1] for kind in (result, *kinds))
    names = [f"{kind}_{position}" for position, kind in enumerate(kinds)]
    arguments = f"{text!r}, {constraints!r}, [{', '.join(names)}], tl.{OPERANDS[result][0]}, True, 1"
    return result, names, f"tl.inline_asm_elementwise({arguments}).broadcast_to({COUNT})"


def results_of(group, **options):
    calls, rng = [call_of(case) for case in CASES[group]], np.random.default_rng(0)
    names = sorted({name for _, used, _ in calls for name in used})
    like = {text: np.zeros(COUNT, NUMPY_TYPES[OPERANDS[kind][0]]) for kind, _, text in calls}
    with np.errstate(all="ignore"):
        found = evaluate(like, {name: operand_values(rng, name.split("_")[0]) for name in names}, **options)
    return [found[text].view(NUMPY_TYPES[HALVES.get(kind, OPERANDS[kind][0])]) for kind, _, text in calls]


@functools.cache
def simulated(group):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tegula.settings, "target", "sim:sm_90")
        return results_of(group)


@pytest.fixture(params=["interpret", "cpu"])
def host(request, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", request.param)
    return request.param


@pytest.mark.parametrize("group", CASES)
def test_instructions_agree_with_the_simulator(host, group):
    wrong = []
    # No shift, sum or quotient of the translation may fail a debug check.
    results = results_of(group, debug=host == "interpret")
    for case, found, wanted in zip(CASES[group], results, simulated(group), strict=True):
        with np.errstate(all="ignore"):
            a, b = comparable(found), comparable(wanted)
        if group == "approximations":
            error = max(2.0**-10, 2 * float(ml_dtypes.finfo(found.dtype).eps))
            same = np.isclose(a, b, rtol=error, atol=2.0**-21 * ("lg2" in case) + 1e-44, equal_nan=True)
        else:
            same = ((a == b) & (np.signbit(a) == np.signbit(b))) | ((a != a) & (b != b))
        if not same.all():
            wrong.append(f"{case}: {a[~same][:3]} for {b[~same][:3]}")
    assert not wrong, "\n".join(wrong)


def assembly(text, constraints, arguments, types, pack=1):
    return f"tl.inline_asm_elementwise({text!r}, {constraints!r}, [{arguments}], {types}, True, {pack})"


def test_scopes_predicates_branches_and_carries(target):
    rng = np.random.default_rng(1)
    a, b = sample(rng, "uint64", 48), sample(rng, "uint64", 48)
    x = np.linspace(-6, 6, 48, dtype=np.float32)
    long_sum = """{
        .reg .b32 a<2>, b<2>;  // The halves.
        mov.b64 {a0, a1}, $1;  mov.b64 {b0, b1}, ${2};
        OP.cc.u32 a0, a0, b0;  /* carries; or borrows */  OPc.u32 a1, a1, b1;
        mov.b64 $0, {a0, a1};
    }"""
    shadowed = """{
        .reg .f32 t; .reg .pred %p;
        mov.f32 t, $1;
        { .reg .f32 t; mov.f32 t, 100.0; }
        setp.gt.f32 %p, t, 0.0;
        @%p mov.f32 $0, t;
        @!%p mul.f32 $0, t, 0.25;
    }"""
    branching = """{
        .reg .pred p;
        mov.s32 $0, 1;
        setp.lt.f32 p, $1, -2.0;  @p bra $$DONE${:uid};
        setp.lt.f32 p, $1, 2.0;   @p bra MIDDLE${:uid};
        add.s32 $0, $0, 10;
        MIDDLE${:uid}: add.s32 $0, $0, 100;
        $$DONE${:uid}:
    }"""
    expected = {
        assembly(long_sum.replace("OP", "add"), "=l,l,l", "a, b", "tl.uint64"): a + b,
        assembly(long_sum.replace("OP", "sub"), "=l,l,l", "a, b", "tl.uint64"): a - b,
        assembly(shadowed, "=r,r", "x", "tl.float32"): np.where(x > 0, x, x / 4),
        assembly(branching, "=&r,f", "x", "tl.int32"): np.int32(np.select([x < -2, x < 2], [1, 101], 111)),
        assembly("shl.b64 $0, $0, $2;", "=l,0,n", "a, 3", "tl.uint64"): a << 3,
        assembly("setp.lt.f32 $0, $1, $2;", "=b,f,f", "x, 1.0", "tl.int1"): x < 1,
        assembly("add.u64 $0, $1, 8;", "=l,l", "x_pointer", "x_pointer.dtype").join(("tl.load(", ")")): x[2],
    }
    check(expected, {"a": a, "b": b, "x": x})


@pytest.mark.parametrize("shape", [(), (7,), (3, 5), (4, 16)])
def test_packs_and_several_results(target, shape):
    rng = np.random.default_rng(2)
    a, x = np.uint8(rng.integers(0, 256, shape)), np.float32(rng.standard_normal(shape) * 100)
    widen = "{ .reg .b8 t<4>; mov.b32 {t0, t1, t2, t3}, $8;"
    for k in range(4):
        widen += (
            f"cvt.u32.u8 ${k}, t{k}; cvt.rn.f32.s32 ${4 + k}, ${k}; max.f32 ${4 + k}, ${4 + k}, ${9 + k};"
        )
    both = assembly(widen + "}", "=r," * 8 + "r,r,r,r,r", "a, x", "(tl.int32, tl.float32)", 4)
    expected = {
        "whole": np.int32(a),
        "larger": np.maximum(np.float32(a), x),
        assembly("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", "x", "tl.float16", 2): np.float16(x),
        assembly("xor.b32 $0, $1, $2;", "=r,r,r", "a, tl.cast(15, tl.uint8)", "tl.uint8", 4): a ^ 15,
        assembly("not.b16 $0, $1;", "=h,h", "a", "tl.uint8", 2): ~a,
        assembly("not.b32 $0, $1;", "=r,r", "a", "tl.uint8", 3): ~a,
    }
    check(expected, {"a": a, "x": x}, setup=f"whole, larger = {both}")


def test_a_pack_is_of_neighbours_in_a_row(host):
    a = np.arange(64, dtype=np.uint8).reshape(4, 16)
    reverse = assembly("prmt.b32 $0, $1, 0, 0x0123;", "=r,r", "a", "tl.uint8", 4)
    check({reverse: a.reshape(16, 4)[:, ::-1].reshape(4, 16)}, {"a": a})


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("e2m1", ml_dtypes.float4_e2m1fn), ("e2m3", ml_dtypes.float6_e2m3fn), ("e3m2", ml_dtypes.float6_e3m2fn)],
)
def test_floats_of_four_and_six_bits(host, name, dtype):
    info = ml_dtypes.finfo(dtype)
    x = np.float32([*np.arange(-32, 32, 1 / 64), -0.0, 1e-30, np.inf, -np.inf, np.nan, -np.nan])
    rounded = np.clip(np.where(np.isnan(x), np.inf, x), -float(info.max), float(info.max)).astype(dtype)
    pair = f"{{ .reg .b{8 if name == 'e2m1' else 16} t; cvt.rn.satfinite.{name}x2.f32 t, "
    expected = {
        assembly(
            f"{pair} $2, $1; cvt.rn.f16x2.{name}x2 $0, t; }}", "=r,f,f", "x", "tl.float16", 2
        ): np.float16(rounded),
        assembly(f"{pair} 0.0, $1; cvt.u16.u8 $0, t; }}", "=h,f", "x", "tl.uint8"): rounded.view(np.uint8),
    }
    check(expected, {"x": x})


def test_scales(host):
    x = np.float32([0, 2.0**-130, 2.0**-127, 1.5 * 2.0**-127, 0.75, 1, 1.01, -4, 3e38, np.inf, np.nan])
    codes = np.arange(256, dtype=np.uint8)
    expected = {
        assembly("cvt.rp.satfinite.ue8m0x2.f32 $0, 0.0, $1;", "=h,r", "x", "tl.uint8"): np.uint8(
            [0, 0, 0, 1, 127, 127, 128, 129, 254, 254, 255]
        ),
        assembly("cvt.rz.ue8m0x2.f32 $0, 0.0, $1;", "=h,r", "x", "tl.uint8"): np.uint8(
            [0, 0, 0, 0, 126, 127, 127, 129, 254, 255, 255]
        ),
        assembly("cvt.rn.bf16x2.ue8m0x2 $0, $1;", "=r,h", "codes", "tl.bfloat16", 2): codes.view(
            ml_dtypes.float8_e8m0fnu
        ).astype(ml_dtypes.bfloat16),
    }
    check(expected, {"x": x, "codes": codes})


def test_forms_that_the_simulator_lacks(host):
    a, b, c = (sample(np.random.default_rng(seed), "int32", 32) for seed in range(3))
    inputs, limits = {"a": a, "b": b, "c": c}, np.iinfo(np.int32)
    expected = {
        "lop3.b32 $0, $1, $2, $3, (0xF0 & 0xCC) ^ ~0xAA & 0377;": (a & b) ^ ~c,
        "add.s32 $0, $1, (1 << 4) - -7 / 2;": a + 19,
        "mad.hi.sat.s32 $0, $1, $2, $3;": np.int32(
            np.clip((np.int64(a) * b >> 32) + c, limits.min, limits.max)
        ),
    }
    check({assembly(text, "=r,r,r,r", "a, b, c", "tl.int32"): x for text, x in expected.items()}, inputs)


def test_a_named_rounding_is_never_fused(host):
    x = np.random.default_rng(3).standard_normal(64).astype(np.float32)
    check({assembly("mul.rn.f32 $0, $1, $1;", "=f,f", "x", "tl.float32") + " - 1": x * x - 1}, {"x": x})


def test_hints_barriers_and_combiners(host):
    larger = kernel_of("a, b", "return " + assembly("max.s32 $0, $1, $2;", "=r,r,r", "a, b", "tl.int32"))
    wait = "tl.inline_asm_elementwise('griddepcontrol.wait; bar.sync 0; // $0', '=r', [], tl.int32, False, 1)"
    i = np.int32([3, -9, 8, 1])
    check({"tl.reduce(i, 0, larger)": i.max()}, {"i": i}, setup=wait, names={"larger": larger})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ld.global.u32 $0, [$1];", "ld is not among the instructions"),
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "shfl is not among the instructions"),
        ("bar.red.popc.u32 $0, 0, 1;", "bar is not among the instructions"),
        ("mov.u32 $0, %laneid;", "the special ones exist only on a GPU"),
        ("mov.u32 $0, t;", "`t` is no declared register"),
        ("cvt.rs.f16x2.f32 $0, $1, $1, $1;", "cvt needs one of .rn"),
        ("add.oob.u32 $0, $1, $1;", "no translation with .oob"),
        ("add.u64 $0, $1, $1;", "`$1` has 32 bits, where 64 are needed"),
        ("add.u32 $0, $1;", "too few operands"),
        ("not.b32 $0, $1, $1;", "too many operands"),
        ("add.f32 $0, $1, 1;", "does not suit the type"),
        ("add.u32 $0, $1, 1 +;", "neither a register nor a constant"),
        ("lop3.b32 $0, $1, $1, $1, $1;", "must be a constant"),
        ("not.b32 $0, $1", "ends with `;`"),
        (".shared .b32 t;", "the only directive"),
        ("bra BACK;", "can only go forward"),
    ],
)
def test_other_assembly_is_refused_by_its_line(interpreter, text, message):
    call = assembly(f"BACK: mov.b32 $0, 0;\n{text}", "=r,r", "n", "tl.int32")
    with pytest.raises(tegula.CompilationError) as caught:
        kernel_of("n", call)[(1,)](5)
    assert f"`{text}`" in caught.value.message and message in caught.value.message
    assert "inline_asm_elementwise" in caught.value.spans[0].text


def test_assembly_may_need_newer_ptx_than_our_own_code():
    @tegula.jit
    def narrow(x):
        text = "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f16x2 pair, $1; cvt.u32.u8 $0, pair; }"  # PTX 9.1
        tl.store(x, tl.inline_asm_elementwise(text, "=r,r", [tl.load(x)], tl.uint32, True, 1))

    kernel = tegula.compile(tegula.compiler.ASTSource(narrow, {"x": "*u32"}), "cuda:sm_100")
    assert "E2M1" in kernel.asm["sass"]
