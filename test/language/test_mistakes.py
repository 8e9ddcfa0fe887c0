"""A mistake in a kernel is a CompilationError that points at it, and nothing else ever is raised."""

import inspect
import random
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import define, kernel_of
from kernel_tools.invalid_kernels import SETUP, compile_body, generate

pytestmark = pytest.mark.usefixtures("interpreter")


def test_the_report_has_the_call_chain_and_underlines_the_columns():
    cell = define("""
        @tegula.jit
        def inner(a):
        \tgröße = 1 + (a + tl.arange(0, 5))
        \treturn größe

        @tegula.jit
        def outer(out):
            tl.store(out, tl.sum(inner(tl.arange(0, 4))))
    """)
    with pytest.raises(tegula.CompilationError) as caught:
        cell["outer"][(1,)](np.zeros(1))
    file = cell["outer"].filename
    assert str(caught.value).splitlines() == [
        "shapes [4] and [5] do not broadcast: sizes must be equal or 1",
        f'  File "{file}", line 8, in outer',
        "    tl.store(out, tl.sum(inner(tl.arange(0, 4))))",
        "                         ^^^^^^^^^^^^^^^^^^^^^^",
        f'  File "{file}", line 3, in inner',
        "    größe = 1 + (a + tl.arange(0, 5))",
        "                 ^^^^^^^^^^^^^^^^^^^",
    ]
    compiler = {Path(inspect.getfile(tl)).parent, Path(inspect.getfile(tl)).parent.parent / "frontend"}
    assert not any(Path(frame.filename).parent in compiler for frame in traceback.extract_tb(caught.tb))


# The statement, what is underlined, and a part of the message.
MISTAKES = [
    ("y = missing + 1", "missing", "`missing` is not defined"),
    ("tl.lod(p)", "tl.lod", "did you mean `load`?"),
    ("tl.load(p, msk=m)", "tl.load(p, msk=m)", "unexpected keyword argument 'msk'"),
    ("tl.arange(0, n)", "tl.arange(0, n)", "annotate the parameter with tl.constexpr"),
    ("tl.load(x)", "tl.load(x)", "needs a pointer or a tile of pointers, but found a run-time fp32[8]"),
    ("tl.load(p, other=1)", "tl.load(p, other=1)", "`other` without a mask"),
    ("tl.store(p, x)", "tl.store(p, x)", "values of shape [8] for pointers of shape []"),
    ("tl.store(p.to(tl.pointer_type(tl.int8, const=True)), 1)", None, "tl.const pointer"),
    ("y = p + x", "p + x", "can only add or subtract integers"),
    ("y = i < p", "i < p", "a pointer compares only with a pointer of its type"),
    ("y = p == 0", "p == 0", "tl.load gives the value"),
    (
        "y = p >= p.to(tl.pi32_t)",
        "p >= p.to(tl.pi32_t)",
        "a pointer compares only with a pointer of its type",
    ),
    ("y = m and p", "m and p", "`and` needs numbers"),
    ("p.to(tl.int32)", None, "cannot cast pointer<fp32> to int32"),
    ("tl.store(p.to(tl.pi32_t), p)", None, "cannot cast pointer<fp32> to int32"),
    ("tl.full((4,), p, tl.uint8)", None, "cannot cast pointer<fp32> to uint8"),
    ("i[0] = p", "i[0]", "cannot cast pointer<fp32> to int32"),
    ("int(p)", None, "int needs numbers"),
    ("tl.device_assert(m, mask=p)", None, "a mask needs numbers"),
    ("tl.philox(1, i.to(tl.int64), p, 0, 0)", None, "philox needs numbers"),
    ("y = x // 2", "x // 2", "`//` needs integers"),
    ("y = i.to(tl.uint8) + 300", "i.to(tl.uint8) + 300", "300 is outside the range of uint8"),
    ("y = i % i.to(tl.uint32)", "i % i.to(tl.uint32)", "cannot mix signed and unsigned"),
    ("tl.exp(i)", None, "exp needs floats, but found int32"),
    ("x.to(tl.int8, bitcast=True)", None, "types of one width"),
    ("x.to(tl.float8e4b8)", None, "fp8e4b8 is not supported"),
    ("tl.dot(a, a)", None, "cannot multiply shapes [4, 8] and [4, 8]"),
    ("tl.dot(a.to(tl.uint8), a.T.to(tl.float8e5))", None, "one type, but found uint8 and fp8e5"),
    ("tl.dot_scaled(a, None, 'fp16', a.T, None, 'fp16')", None, "the format fp16 needs fp16 or its bits"),
    ("tl.dot_scaled(a.to(tl.int8), None, 'e2m1', a.T.to(tl.int8), None, 'e4m3')", None, "cannot multiply"),
    ("tl.dot_scaled(a.to(tl.int8), x, 'e4m3', a.T.to(tl.int8), a, 'e4m3')", None, "[4, a divisor of 8]"),
    ("tl.topk(x, 9)", None, "a k from 1 to 8"),
    ("tl.sum(x, 1)", None, "axis 1 does not exist"),
    ("x.reshape(3, 3)", None, "element counts differ"),
    ("x[8]", None, "index 8 is outside an axis of size 8"),
    ("x[n : n + 2]", None, "each part of a slice must be a compile-time integer"),
    ("x[i]", None, "use tl.gather"),
    ("if m: pass", "m", "use tl.where for tiles"),
    ("for k in range(0, 4, 0): pass", None, "must not be zero"),
    ("for k in x: pass", "x", "expected a range or a tuple"),
    ("if n > 2: y = 1\nz = y", "y", "assigned on only some of the paths"),
    ("for k in range(n): p = x\nz = p", "p", "no common type"),
    ("u, v = x", "u, v", "expected 2 values to unpack"),
    ("x.shape = 3", "x.shape", "can assign only to names"),
    ("import os", None, "cannot hold this kind of statement"),
    ("f = lambda: 1", "lambda: 1", "cannot hold this kind of expression"),
    ("open('file')", None, "a kernel cannot call `open`"),
    ("1 in tile_in_combiner", None, "not iterable"),
    ("y = 1 / 0", "1 / 0", "ZeroDivisionError"),
    ("tl.static_assert(x.numel == 4, 'need four')", None, "static assertion failed: need four"),
    ("tl.advance(block, (1,))", None, "the result of advance is not used"),
    ("tl.load(block, mask=m)", None, "takes boundary_check, and no mask"),
    ("tl.make_tensor_descriptor(p, [8, 8], [8, 2], [4, 4])", None, "last stride"),
    ("tl.atomic_add(p, 1, sem='strong')", None, "sem must be one of"),
    (
        "tl.inline_asm_elementwise('exit;', '=f,f', [x], tl.float32, True, 1)",
        None,
        "cannot run on the target",
    ),
    ("tl.tensor(p, tl.int32)", None, "needs the `.handle` of a int32"),
    ("tl.reduce(x, 0, tile_in_combiner)", None, "cannot compute on tiles"),
]


@tegula.jit
def tile_in_combiner(a, b):
    return a + tl.sum(b + tl.arange(0, 2))


@pytest.mark.parametrize(("statement", "underlined", "message"), MISTAKES, ids=[row[0] for row in MISTAKES])
def test_each_mistake_is_named_and_underlined(statement, underlined, message):
    with pytest.raises(tegula.CompilationError) as caught:
        kernel_of("p, n", SETUP + statement, tile_in_combiner=tile_in_combiner)[(1,)](
            np.zeros(64, np.float32), 5
        )
    assert message in caught.value.message
    span = caught.value.spans[0]
    assert span.text[span.start : span.end] == (underlined or statement)


@pytest.mark.parametrize(
    ("text", "constraints", "message"),
    [
        ("mov.b32 $0, $1;", "=r", "1 outputs and then 1 inputs"),
        ("mov.b32 $0, $1;", "=r,{r1}", "cannot read the constraints"),
        ("mov.b32 $0, $1;", "=r,&r", "cannot read the constraints"),
        ("mov.b32 $0, $1;", "=r,~{memory},r", "cannot read the constraints"),
        ("mov.b32 $0, $2;", "=r,r", "has only 2 operands"),
        ("mov.b32 $0, $1;", "=r,n", "needs a constant argument"),
        ("mov.b32 $0, $1;", "=r,3", "an output that does not exist"),
        ("mov.b32 $0, $x;", "=r,r", "a `$` that is no operand"),
        ("mov.b32 $0, ${1:z};", "=r,r", "a `$` that is no operand"),
    ],
)
def test_assembly_that_llvm_would_abort_on(text, constraints, message):
    with pytest.raises(tegula.CompilationError) as caught:
        compile_body(f"tl.inline_asm_elementwise({text!r}, {constraints!r}, [i], tl.int32, True, 1)")
    assert message in caught.value.message


def test_must_use_result():
    checked = tegula.must_use_result("keep it")(kernel_of("n", "return n"))
    with pytest.raises(tegula.CompilationError, match="result of kernel is not used: keep it"):
        kernel_of("n", "checked(n)", checked=checked)[(1,)](2)


def test_the_language_works_only_in_kernels():
    with pytest.raises(tegula.CompilationError, match=r"only inside a @tegula\.jit kernel"):
        tl.arange(0, 4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_generated_mistakes(seed):
    chooser, refused = random.Random(seed), 0
    for _ in range(250):
        body = generate(chooser)
        try:
            compile_body(body)
        except tegula.CompilationError as error:
            assert error.spans, body
            refused += 1
    assert 100 < refused < 250


PAST_A_LIMIT = {
    "tl.arange(0, 2**30)": "1048576",
    "tl.zeros((2**40, 2**40), tl.int8)": "1048576",
    "tl.arange(0, 2048)[:, None] + tl.arange(0, 2048)": "1048576",
    "tl.zeros((1,) * 1000, tl.int8)": "limit is 20",
    "for k in tl.static_range(10**30): pass": "16384",
    "for j in tl.static_range(10**4):\n    for k in tl.static_range(10**4): pass": "16384",
    "y = [k for k in range(10**12)]": "16384",
    "for k in tl.static_range(10**4): i = tl.sort(tl.randint(n, i) ** i)": "100000",
    "deep(n)": "48",
    "wide(40)": "16384",
    "y: tl.constexpr = 9 ** 9 ** 9": "65536",
    "y: tl.constexpr = 1 << 10**12": "65536",
    "y: tl.constexpr = pow(9, 10**12)": "65536",
    "y = (0,) * 10**12": "65536",
    "y = f'{1:99999999999}'": "65536",
    "y = 'a'.ljust(10**12)": "65536",
    "t = (1, 2)\nfor k in tl.static_range(99): t = (t, t)": "65536",
    "t: tl.constexpr = (1, 2)\nfor k in tl.static_range(99): t: tl.constexpr = t + t": "65536",
    "y = sum(range(10**30))": "65536",
    "tl.rand(1, i, 10**9)": "64",
    "".join(f"{' ' * k}v{k} = 0\n{' ' * k}for _ in range(n):\n" for k in range(19))
    + f"{' ' * 19}v18 += x + {' + '.join(f'v{k}' for k in range(18))}\n"
    + "".join(f"{' ' * (k + 1)}v{k} += x\n" for k in reversed(range(18))): "more than 6",
}
UNDER_A_CAP = """
import resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
import tegula
from kernel_tools import define
from kernel_tools.invalid_kernels import compile_body
helpers = define('''
    @tegula.jit
    def deep(n): return deep(n + 1)
    @tegula.jit
    def wide(n): return wide(n - 1) + wide(n - 1) if n else 1
''')
for body, limit in {cases!r}.items():
    start = time.process_time()
    try:
        compile_body(body, deep=helpers["deep"], wide=helpers["wide"])
        sys.exit(f"compiled: {{body}}")
    except tegula.CompilationError as error:
        assert limit in error.message, (body, error.message)
    assert time.process_time() - start < 30, body
"""


@pytest.mark.slow
def test_each_limit_is_refused_quickly_in_4_gb(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Each of its threads reserves address space.
    script = f"import sys; sys.path[:] = {sys.path!r}" + UNDER_A_CAP.format(cases=PAST_A_LIMIT)
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr[-2000:]
