"""A pytest plug-in: `--options num_ctas=2,specialize_warps=1` gives them to every compile that names none."""

import pytest

from tegula.backends.interface import Options


def parse_options(text):
    return {name: int(value) for name, value in (each.split("=") for each in text.split(","))}


def pytest_addoption(parser):
    parser.addoption(
        "--options", type=parse_options, default={}, help="defaults of compile options, with commas"
    )


@pytest.fixture(autouse=True)
def _forced_options(pytestconfig, monkeypatch):
    if forced := pytestconfig.getoption("options"):
        resolve = Options.resolve
        monkeypatch.setattr(Options, "resolve", lambda given: resolve(forced | dict(given)))
