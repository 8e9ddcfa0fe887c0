"""One suite for every target: a test that takes `target` runs on each of them."""

import contextlib
import os

import pytest

import tegula
from bench.gpu_check.selection import runs_on_gpu

pytest_plugins = ["bench.gpu_check.selection", "forced_options", "simulator_checks"]

TARGETS = ["interpret", "cpu", "sim:sm_80", "sim:sm_89", "sim:sm_90", "sim:sm_100", "sim:sm_120"]


def pytest_addoption(parser):
    parser.addoption("--targets", default=",".join(TARGETS), help="where tests run, with commas; or cuda")
    parser.addoption(
        "--compile-cache", help="a folder to keep compiled kernels in, to share them between runs"
    )


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", metafunc.config.getoption("targets").split(","), indirect=True)


@pytest.fixture
def target(request, monkeypatch):
    """Forces the target, and gives its name. A GPU's name ends in its architecture, as in "cuda:sm_90"."""
    monkeypatch.setattr(tegula.settings, "target", request.param)
    if request.param != "cuda":
        return request.param
    from bench.gpu_check.device import architecture

    return f"cuda:{architecture()}"


@pytest.fixture
def device(request, monkeypatch):
    """Where PyTorch tensors belong, and JAX's default device: "cuda" on a real GPU, and otherwise "cpu"."""
    if not runs_on_gpu(request.config):
        yield "cpu"
        return
    from bench.gpu_check.device import is_stand_in

    if "target" in request.fixturenames:
        request.getfixturevalue("target")
    # An unforced target makes an error of a tensor that was left on the host.
    name, forced = ("cpu", "cuda") if is_stand_in() else ("cuda", None)
    monkeypatch.setattr(tegula.settings, "target", forced)
    jax = vars(request.module).get("jax")
    with jax.default_device(jax.devices(name)[0]) if jax else contextlib.nullcontext():
        yield name


@pytest.fixture
def gpu(request, monkeypatch):
    """For tests on device arrays: two simulated H100s, or the GPU of this run. Gives the architecture."""
    from tegula import cuda, sim

    monkeypatch.setattr(tegula.settings, "target", None)
    if runs_on_gpu(request.config):
        from bench.gpu_check.device import architecture

        cuda.select_device(0)
        yield architecture()
        return
    sim.activate("sm_90", devices=2)
    cuda.select_device(0)
    yield "sm_90"
    sim.activate("sm_90")
    cuda.select_device(0)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory, pytestconfig):
    """Tests and their child processes never touch the user's cache."""
    folder = pytestconfig.getoption("compile_cache") or tmp_path_factory.mktemp("cache")
    tegula.settings.cache_dir = os.environ["TEGULA_CACHE_DIR"] = str(folder)


@pytest.fixture(scope="session", autouse=True)
def _verified_passes():
    os.environ["TEGULA_VERIFY_PASSES"] = "1"
    tegula.settings.verify_passes = True


@pytest.fixture
def rng():
    import numpy as np

    return np.random.default_rng(0)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tegula.settings, "cache_dir", str(tmp_path / "cache"))
    return tegula.compiler.cache.cache_folder()
