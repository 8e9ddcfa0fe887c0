"""pyright and mypy accept kernels, and still catch a misspelling."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kernel_tools import define

ROOT = Path(__file__).parents[2]
IDIOMS = """
import tegula
import tegula.language as tl
from tegula.language.extra import libdevice

WIDTH: tl.constexpr = tl.constexpr(4)


@tegula.aggregate
class Total:
    value: tl.tensor
    weight: tl.constexpr = 1

    @tegula.jit
    def plus(self, x):
        return tl.aggregate_replace(self, value=self.value + x * self.weight)


@tegula.jit
def kernel(x_ptr: tl.const, out, n: tl.int64, BLOCK: tl.constexpr, KIND: tl.constexpr = tl.float32):
    HALF: tl.constexpr = BLOCK // 2
    HINT: tl.constexpr = "evict_last"
    tl.static_assert(isinstance(HALF, tl.constexpr) and not KIND.is_int(), "floats only")
    i = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n, other=0.0, eviction_policy=HINT).to(KIND)
    total, largest, seen = 0.0, float("-inf"), False
    first, last = tl.program_id(0), tl.load(x_ptr).to(tl.int32)
    spare = 0.0
    if n > 100:
        first, last, spare = 0, 1, tl.load(x_ptr)
    for j in tl.range(first, tl.cdiv(n, HALF), num_stages=2):
        total += tl.sum(x * j.to(tl.float32), axis=0)
        largest = tl.maximum(largest, x.max())
        seen = seen | (j == last)
    for k in tl.static_range(WIDTH):
        x[k] += abs(x[0]) * min(n, k)
    for _ in range(first, last):
        x = 0.5 * libdevice.tanh(x)
    square = (2 * i[:, None] == i[None, :]).to(x.dtype) + tl.zeros([BLOCK, x.shape[0]], KIND).T
    low, high = (1 - x).reshape(HALF, 2).split()
    block = tl.make_block_ptr(out, (n,), (1,), (0,), (BLOCK,), order=(0,))
    block = tl.advance(block, (0,))
    result = Total(tl.sum(low * high)).plus(total).value + tl.where(seen, largest, spare)
    tl.store(block, (square.sum(1) + result).to(block.dtype.element_ty), boundary_check=(0,))
"""
MISTAKES = """
import tegula
import tegula.language as tl


@tegula.jit
def kernel(p, BLOCK: tl.constexpr):
    x = tl.arange(0, BLOCK)
    tl.load(p, maks=None)  # Wrong.
    tl.lod(p)  # Wrong.
    tl.arange(BLOCK)  # Wrong.
    tl.range(BLOCK, num_stage=2)  # Wrong.
    x.sum(axs=0)  # Wrong.
    x.summ()  # Wrong.
    tl.load(p + x).to(tl.int32, bitcst=True)  # Wrong, as only pyright sees.
    tl.make_tensor_descriptor(p, [4], [1], [4]).load(offset=[0])  # Wrong.
"""


def report_of(folder, *command):
    done = subprocess.run([sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


# Neither checker is shown the installed packages, whose types would take it ten times as long to read.
def pyright(folder):
    (folder / "bare/lib/site-packages").mkdir(parents=True)
    settings = {"extraPaths": [str(ROOT / "python")], "venvPath": ".", "venv": "bare"}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    for found in json.loads(report_of(folder, "pyright", "--outputjson"))["generalDiagnostics"]:
        yield Path(found["file"]), found["range"]["start"]["line"] + 1, found["message"]


def mypy(folder):
    (folder / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT / 'python'}\nfollow_imports = silent\ncheck_untyped_defs = True\n"
        "no_site_packages = True\nignore_missing_imports = True\ncache_dir = /dev/null\n"
    )
    for found in map(json.loads, report_of(folder, "mypy", "--output=json", ".").splitlines()):
        if found["severity"] == "error":
            yield folder / found["file"], found["line"], found["message"]


def lines_of_kernels(path):
    functions = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef))
    kernels = (node for node in functions if any("jit" in ast.unparse(each) for each in node.decorator_list))
    return {line for node in kernels for line in range(node.decorator_list[0].lineno, node.end_lineno + 1)}


@pytest.mark.slow
@pytest.mark.parametrize("checker", [pyright, mypy])
def test_kernels_have_no_errors_but_for_their_mistakes(checker, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (idioms := tmp_path / "idioms.py").write_text(IDIOMS)
    (mistakes := tmp_path / "mistakes.py").write_text(MISTAKES)
    errors = list(checker(tmp_path))
    assert not [
        f"{path.name}:{line}: {message}"
        for path, line, message in errors
        if path == idioms or (path != mistakes and line in lines_of_kernels(path))
    ]
    mark = "# Wrong" if checker is pyright else "# Wrong."
    wrong = {number for number, line in enumerate(MISTAKES.split("\n"), 1) if mark in line}
    assert {line for path, line, _ in errors if path == mistakes} == wrong


def test_the_idioms_are_a_valid_kernel(interpreter):
    out = np.zeros(8, np.float32)
    define(IDIOMS)["kernel"][(1,)](np.zeros(8, np.float32), out, 8, BLOCK=8)
    assert out.tolist() == [5, 5, 5, 5, 4, 4, 4, 4]
