"""The module paths that real code uses."""

import importlib
import importlib.metadata
import importlib.util
import operator
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import tegula
import tegula.compat


@triton.jit
def bits_kernel(x, out, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    integer: tl.constexpr = tl.core.get_int_dtype(values.dtype.primitive_bitwidth, signed=True)
    tl.device_assert(values >= 0, "negative")
    tl.store(out + tl.arange(0, N), values.to(integer, bitcast=True) >> tl.standard._log2(N))


def arrays():
    return np.arange(8, dtype=np.float32), np.zeros(8, np.int32)


def test_importing_triton_loads_no_framework_and_no_mlir():
    assert not {"torch", "mlir"} & sys.modules.keys()


def test_versions():
    assert triton.__version__ == importlib.metadata.version("triton") == tegula.compat.TRITON_VERSION
    assert tegula.__version__ != triton.__version__
    assert importlib.util.find_spec("triton") is not None


@pytest.mark.parametrize(
    ("path", "name", "ours"),
    [
        ("triton", "jit", "jit"),
        ("triton", "autotune", "autotune"),
        ("triton", "TritonError", "TegulaError"),
        ("triton.language", "load", "language.load"),
        ("triton.language.core", "dtype", "language.dtype"),
        ("triton.language.math", "rsqrt", "language.rsqrt"),
        ("triton.language.standard", "sigmoid", "language.sigmoid"),
        ("triton.language.random", "randn", "language.randn"),
        ("triton.language.extra.libdevice", "tanh", "language.extra.libdevice.tanh"),
        ("triton.language.extra.cuda.libdevice", "tanh", "language.extra.libdevice.tanh"),
        ("triton.runtime.jit", "JITFunction", "JITFunction"),
        ("triton.runtime.autotuner", "Config", "Config"),
        ("triton.runtime.errors", "OutOfResources", "OutOfResources"),
        ("triton.compiler", "ASTSource", "compiler.ASTSource"),
        ("triton.compiler.compiler", "CompiledKernel", "compiler.CompiledKernel"),
        ("triton.compiler.errors", "CompilationError", "CompilationError"),
        ("triton.testing", "do_bench", "testing.do_bench"),
        ("triton.tools.tensor_descriptor", "TensorDescriptor", "TensorDescriptor"),
    ],
)
def test_paths_lead_to_our_own_objects(path, name, ours):
    expected = operator.attrgetter(ours)(tegula)
    assert getattr(importlib.import_module(path), name) is expected
    assert operator.attrgetter(f"{path}.{name}".removeprefix("triton."))(triton) is expected


@pytest.mark.parametrize(
    "path",
    [
        "triton._C",
        "triton.experimental.gluon",
        "triton.ops",
        "triton.language.extra.cann",
        "triton.tools.experimental_descriptor",
    ],
)
def test_what_we_lack_is_plainly_absent(path):
    assert importlib.util.find_spec(path) is None
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(path)


def test_a_kernel_runs_and_pickles():
    x, out = arrays()
    pickle.loads(pickle.dumps(bits_kernel))[(1,)](x, out, 8)
    np.testing.assert_array_equal(out, x.view(np.int32) >> 3)


def test_the_driver_describes_the_target(monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", "cpu")
    monkeypatch.setattr(tegula.settings, "num_threads", 3)
    assert driver.active.get_current_target().backend == "cpu"
    assert driver.active.utils.get_device_properties(0)["multiprocessor_count"] == 3
    assert isinstance(driver.active, triton.backends.backends["cpu"].driver)


def test_the_driver_describes_a_simulated_gpu(monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", "sim:sm_90")
    assert driver.active.get_current_target() == GPUTarget("cuda", 90, 32)
    assert driver.active.utils.get_device_properties(0)["max_shared_mem"] == 227 * 1024
    assert triton.testing.get_dram_gbps() == pytest.approx(3350, rel=0.01)
    source = triton.compiler.ASTSource(bits_kernel, {"x": "*fp32", "out": "*i32", "N": "constexpr"}, {"N": 8})
    assert ".target sm_90" in triton.compile(source).asm["ptx"]


def test_compile_keeps_assertions_for_inductor():
    source = triton.compiler.ASTSource(bits_kernel, {"x": "*fp32", "out": "*i32", "N": "constexpr"}, {"N": 8})
    kernel = triton.compile(source, GPUTarget("cpu", "", 32), {"debug": True, "sanitize_overflow": False})
    x, out = arrays()
    with pytest.raises(tegula.KernelFault, match="negative"):
        kernel.run(1, 1, 1, 0, kernel.function, kernel.packed_metadata, None, None, None, -x, out, 8)
    with pytest.raises(tegula.SettingError, match="hip"):
        triton.compiler.make_backend(GPUTarget("hip", "gfx942", 64))


def test_knobs_are_our_settings_and_hooks():
    knobs, seen = triton.knobs, []
    with knobs.runtime.scope():
        knobs.runtime.interpret = True
        knobs.runtime.launch_enter_hook = lambda info: seen.append(info.get()["name"])
        assert bits_kernel[(1,)](*arrays(), 8).metadata.target == "interpret"
    assert bits_kernel[(1,)](*arrays(), 8).metadata.target == "cpu"
    assert seen == ["bits_kernel"]
    with knobs.nvidia.scope(), pytest.warns(UserWarning, match="no effect"):
        knobs.nvidia.dump_nvptx = True
    assert knobs.nvidia.dump_nvptx is False


@triton.jit
def rounding_kernel(x, out):
    """Stores a tf32 or IEEE dot, then a fused or rounded `a * a - b`."""
    tile = tl.load(x + tl.zeros((16, 16), tl.int32))
    tl.store(out, tl.max(tl.dot(tile, tl.full((16, 16), 1, tl.float32), allow_tf32=True)))
    tl.store(out + 1, tl.load(x) * tl.load(x) - tl.load(x + 1))


def rounding(**options):
    """Whether the dot is exact and the sum fused, after enough launches that the next is warm."""
    x, out = tegula.cuda.to_device(np.float32([1 + 2**-12, 1 + 2**-11])), tegula.cuda.device_array(2, "f4")
    for _ in range(2):
        rounding_kernel[(1,)](x, out, **options)
    dot, residue = out.copy_to_host()
    return dot != 16, residue != 0


def test_variables_and_knobs_that_change_results(monkeypatch):
    tegula.sim.activate("sm_80")
    assert rounding() == (False, True)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert rounding() == (True, True) and triton.knobs.language.fp32_default == "ieee"
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert rounding() == (True, False) and rounding(enable_fp_fusion=True) == (True, True)
    monkeypatch.undo()
    assert rounding() == (False, True)
    with triton.knobs.language.scope():
        triton.knobs.language.fp32_default = "ieee"
        triton.knobs.language.force_disable_fp_fusion = True
        assert rounding(enable_fp_fusion=True) == (True, False)
        assert os.environ["TRITON_F32_DEFAULT"] == "ieee"
    assert rounding() == (False, True) and "TRITON_F32_DEFAULT" not in os.environ


def test_other_variables_have_their_effect_or_warn_once(monkeypatch, tmp_path):
    monkeypatch.setattr(tegula.settings, "cache_dir", None)
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor",
        "TRITON_CACHE_DIR": tmp_path / "cache",
        "TRITON_KERNEL_DUMP": 1,
        "TRITON_DUMP_DIR": tmp_path / "dump",
        "TRITON_OVERRIDE_ARCH": "sm80",
        "TRITON_DISABLE_LINE_INFO": 0,
        "TRITON_PTXAS_PATH": tmp_path / "absent",
    }
    with monkeypatch.context() as patch, pytest.warns(tegula.errors.NoEffectWarning) as caught:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        for _ in range(2):
            triton.jit(bits_kernel.fn)[(1,)](*arrays(), 8)
    assert [str(each.message).split()[0] for each in caught] == ["TRITON_OVERRIDE_ARCH", "Triton's"]
    assert list(tmp_path.glob("cache/*/*.kernel")) and list(tmp_path.glob("dump/bits_kernel*"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    triton.knobs.refresh_knobs()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    triton.knobs.refresh_knobs()
    assert tegula.settings.cache_dir is tegula.settings.dump_dir is tegula.settings.ptxas_path is None


def test_cache_manager(monkeypatch, tmp_path):
    monkeypatch.setattr(tegula.settings, "cache_dir", str(tmp_path))
    manager = triton.runtime.cache.get_cache_manager("key")
    assert manager.get_file("a") is None
    manager.put_group("group", {"a": manager.put("text", "a", binary=False), "gone": "gone"})
    ((name, path),) = triton.runtime.cache.get_cache_manager("key").get_group("group").items()
    assert (name, Path(path).read_text()) == ("a", "text")
    assert Path(path).is_relative_to(tmp_path)
    with pytest.raises(tegula.ArgumentError, match="must not be a path"):
        manager.put(b"", "../a")
