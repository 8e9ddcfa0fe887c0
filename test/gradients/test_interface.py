"""A derived kernel is tuned, cached, inspected and exported like any other."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tegula
from kernel_tools import define

SOURCE = """
@tegula.jit
def chain(xs, out, n, steps, BLOCK: tl.constexpr = 8):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(xs[0] + i, i < n)
    for _ in range(steps):
        a = tl.sin(a) * tl.load(xs[1])
    tl.store(out + i, a, i < n)
"""
CONFIGS = [tegula.Config({"BLOCK": 8}), tegula.Config({"BLOCK": 32})]


def expected(x, w, steps):
    dx, dw = np.ones_like(x), np.zeros_like(x)
    for _ in range(steps):
        x, dx, dw = np.sin(x) * w, np.cos(x) * w * dx, np.cos(x) * w * dw + np.sin(x)
    return dx, dw.sum(keepdims=True)


def check(backward, size=20, to=np.array, back=np.asarray, **options):
    x, w = np.linspace(-1, 2, size), np.array([1.1])
    gradients = to(np.zeros(size)), to(np.zeros(1))
    grid = lambda meta: (tegula.cdiv(size, meta["BLOCK"]),)  # noqa: E731
    compiled = backward[grid](
        (to(x), to(w)), to(x), size, 3, grads={"xs": gradients, "out": to(np.ones(size))}, **options
    )
    for found, wanted in zip(gradients, expected(x, w, 3), strict=True):
        np.testing.assert_allclose(back(found), wanted)
    return compiled


@pytest.fixture
def chain():
    return define(SOURCE)["chain"]


def test_it_is_inspected_pickled_and_checked(chain):
    backward = tegula.grad(chain)
    compiled = check(backward)
    assert compiled.name == "chain_grad" and "math.cos" in compiled.asm["tile"]
    assert compiled in tegula.grad(chain).overloads.values() and check(backward) is compiled
    assert (
        backward.warmup((np.ones(1),) * 2, np.float64, 20, 3, grads={"out": np.float64}).name == "chain_grad"
    )
    check(pickle.loads(pickle.dumps(backward)), debug=True)


def test_device_arrays(chain, gpu):
    check(tegula.grad(chain), to=tegula.cuda.to_device, back=lambda array: array.copy_to_host())


def test_it_uses_the_forward_kernels_choices(chain):
    tuned = tegula.autotune(CONFIGS, key=["n"])(chain)
    assert check(tegula.grad(tuned)).src.constants[(4,)] == next(iter(tuned.cache.values())).kwargs["BLOCK"]
    guessed = tegula.heuristics({"BLOCK": lambda arguments: arguments["n"] // 5})(chain)
    assert check(tegula.grad(guessed)).src.constants[(4,)] == 4


def test_it_is_tuned_by_itself(chain):
    tuned = tegula.autotune(CONFIGS, key=["n"])(tegula.grad(chain))
    check(tuned)
    check(tuned)
    assert len(tuned.configs_timings) == 2


@pytest.mark.parametrize("what", ["plan", "launch"])
def test_an_export_serves_other_sizes(chain, what, tmp_path):
    x, backward = np.ones(20), tegula.grad(chain)
    grads = {"xs": (x.copy(), x.copy()), "out": x.copy()}
    item = check(backward) if what == "launch" else backward.plan((x, x.copy()), x.copy(), 20, 3, grads=grads)
    tegula.export(tmp_path / "chain.tgl", item, "cpu")
    loaded = tegula.load(tmp_path / "chain.tgl")["chain_grad"]
    x, w, dx, dw = np.linspace(-1, 2, 99), np.array([1.1]), np.zeros(99), np.zeros(1)
    (kernel,) = loaded.variants
    tape = np.empty(13 * kernel.metadata.backend["tape_bytes"], np.uint8)
    loaded[(13,)]((x, w), x.copy(), 99, 150, grads=(dx, dw, np.ones(99)), tape=tape, BLOCK=8)
    for found, wanted in zip((dx, dw), expected(x, w, 150), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12)


@pytest.mark.slow
def test_a_cached_gradient_needs_no_mlir(tmp_path):
    script = f"""
import sys, numpy as np, tegula, tegula.language as tl
assert "tegula.gradients" not in sys.modules
{SOURCE}
x, dx = np.ones(8), np.zeros(8)
tegula.grad(chain)[(1,)]((x, x), x.copy(), 8, 2, grads={{"xs[0]": dx, "out": x.copy()}})
print(dx.all(), "tegula.ir" in sys.modules)
"""
    (path := tmp_path / "script.py").write_text(script)
    outputs = [subprocess.run([sys.executable, path], capture_output=True, text=True) for _ in range(2)]
    assert [each.stdout or each.stderr for each in outputs] == ["True True\n", "True False\n"]


def test_a_warm_launch_sees_what_has_changed():
    names = define("""
    SCALE = 2.0

    @tegula.jit
    def copy(x, out, stride):
        i = tl.arange(0, 4)
        tl.store(out + tl.program_id(0) * 4 + i, SCALE * tl.load(x + tl.program_id(0) * stride + i))
    """)

    def gradient(stride, programs=2, dx=None):
        dx = np.zeros(8, np.float16) if dx is None else dx
        x, out = np.ones((2, 8), np.float16)
        tegula.grad(names["copy"], accumulate=False)[(programs,)](
            x, out, stride, grads={"x": dx, "out": out.copy()}
        )
        return dx.tolist()

    for _ in range(2):
        assert gradient(4) == [2] * 8
        assert gradient(2) == [2, 2, 4, 4, 2, 2, 0, 0]
        assert gradient(4, programs=1, dx=np.ones(8, np.float16)) == [2] * 4 + [0] * 4
        with pytest.raises(tegula.ArgumentError, match="strides"):
            gradient(4, dx=np.zeros(8, np.float16)[::-1])
    names["SCALE"] = 3.0
    assert gradient(4) == [3] * 8
