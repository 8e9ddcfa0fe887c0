"""One suite for every target: a test that takes `target` runs on each of them."""

import os

import pytest

import tegula

TARGETS = ["interpret", "cpu", "sim:sm_80", "sim:sm_90"]


def pytest_addoption(parser):
    parser.addoption("--targets", default=",".join(TARGETS), help="where kernel tests run, with commas")


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", metafunc.config.getoption("targets").split(","), indirect=True)


@pytest.fixture
def target(request, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", request.param)
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests and their child processes never touch the user's cache."""
    tegula.settings.cache_dir = os.environ["TEGULA_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def rng():
    import numpy as np

    return np.random.default_rng(0)
