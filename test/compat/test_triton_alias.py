"""`import triton` as Tegula: by `install()`, `tegula run` and pytest."""

import ast
import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import multiprocessing, subprocess, sys
import numpy as np
{install}
import triton
import triton.language as tl

@triton.jit
def double(x):
    tl.store(x + tl.arange(0, 3), 2 * tl.load(x + tl.arange(0, 3)))

def work():
    x = np.arange(3)
    return double[(1,)](x).metadata.target, x.tolist()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        home = pool.apply(eval, ["__import__('triton').jit.__module__"])
    print(repr((*work(), home.partition(".")[0], sys.argv[1:])))
    sys.exit(7)
"""
TEGULA = sys.executable, "-m", "tegula"


def test_nothing_of_tritons_surface_is_missing(child):
    output = child(sys.executable, "-m", "tools.triton_surface", folder=Path(__file__).parents[2])
    assert int(re.search(r"(\d+) names and members checked, 0 differences", output)[1]) > 2000


def test_module_paths(aliased_checks, python):
    aliased_checks(python, "check_modules.py")


def test_tritons_other_names(aliased_checks):
    aliased_checks(sys.executable, "check_names.py")


def test_install_and_tritons_variables(child, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT.format(install="import tegula.compat; tegula.compat.install()"))
    output = child(sys.executable, "job.py", status=7, TRITON_INTERPRET="1")
    assert ast.literal_eval(output) == ("interpret", [0, 2, 4], "tegula", [])


@pytest.mark.parametrize(
    ("words", "expected"), [(["my job.py"], "cpu"), (["--target", "interpret", "-m", "my job"], "interpret")]
)
def test_run_passes_arguments_and_status_through(child, tmp_path, words, expected):
    (tmp_path / "my job.py").write_text(SCRIPT.format(install=""))
    own = ["--help", "-m", "--", "a b; $c"]
    output = child(*TEGULA, "run", "--as-triton", *words, *own, status=7)
    assert ast.literal_eval(output) == (expected, [0, 2, 4], "tegula", own)


def test_run_needs_a_program(child):
    assert "needs a script" in child(*TEGULA, "run", "--as-triton", status=1)


def test_install_refuses_once_triton_is_imported(child):
    output = child(sys.executable, "-c", "import triton, tegula.compat; tegula.compat.install()", status=1)
    assert "Triton is already imported" in output


def test_the_pytest_plugin_imports_nothing_unless_asked(child, tmp_path):
    (tmp_path / "test_it.py").write_text("import sys\ndef test(): assert 'tegula' not in sys.modules")
    child(sys.executable, "-m", "pytest", "-p", "pytest_tegula", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_the_backend_says_when_install_came_too_late(child, python_without_triton):
    program = """
import importlib.util, torch._dynamo, tegula.compat
assert importlib.util.find_spec("triton") is None
tegula.compat.install()
torch.compile(lambda x: x + 1, backend="tegula")(torch.ones(1))
"""
    assert "install() to be called before" in child(python_without_triton, "-c", program, status=1)


@pytest.mark.parametrize("forced", ["cpu", "sim:sm_90"])
def test_liger_kernel(aliased_checks, forced):
    aliased_checks(sys.executable, "check_liger.py", TEGULA_TARGET=forced)


def test_inductor(aliased_checks, python):
    aliased_checks(python, "check_inductor.py", TORCHINDUCTOR_COMPILE_THREADS="1")


def test_inductor_on_the_simulator(aliased_checks):
    chosen = "-k", "embedding or index_add or triton_op"
    aliased_checks(sys.executable, "check_inductor.py", *chosen, TEGULA_TARGET="sim:sm_90")


def test_inductors_templates(aliased_checks):
    """`make test-libraries` runs them all, and on the simulator too."""
    chosen = "-k", "addmm or score_and_mask"
    aliased_checks(sys.executable, "check_templates.py", *chosen, TORCHINDUCTOR_COMPILE_THREADS="1")


def test_a_package_that_always_imports_gluon_still_loads(child, tmp_path):
    (tmp_path / "vllm.py").write_text("""
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))

@triton.heuristics({"N": lambda args: 8})
@gluon.jit(do_not_specialize=["x"])
def kernel(x, N: gl.constexpr):
    tma.store_wait(gl.arange(0, N, LAYOUT).to(gl.int32))
""")
    program = "import vllm; print('loaded'); vllm.kernel[(1,)](1)"
    (tmp_path / "job.py").write_text(program)
    output = child(*TEGULA, "run", "--as-triton", "job.py", status=1)
    assert output.startswith("loaded") and "kernel is written in Gluon" in output


def test_aot_inductor(aliased_checks):
    chosen = "-k", "not flex and not matmul"
    variables = {"TEGULA_TARGET": "sim:sm_90", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    aliased_checks(sys.executable, "check_aot_inductor.py", *chosen, **variables)
