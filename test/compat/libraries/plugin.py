"""The pytest plugin of `make test-libraries`."""

import os
import random
import tempfile

import pytest
import torch

from compat.libraries import absent_gpu


def pytest_addoption(parser):
    parser.addoption(
        "--configs", type=int, default=1, help="how many of each tuner's configs to try; 0 for all"
    )
    parser.addoption("--config-seed", default="0", help="chooses them")


def pytest_configure(config):
    import torch._dynamo

    from tegula.tuning import Autotuner

    # What a library remembers of its tuning would hide the search, and belongs to one target.
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    os.environ["FLAGGEMS_CACHE_DIR"] = scratch.name

    absent_gpu.describe()
    torch.compiler.set_stance("force_eager")  # For libraries' helpers, which Inductor would turn into C++.
    pruned, count = Autotuner.prune_configs, config.getoption("configs")

    def sampled(self, kwargs):
        configs = list(pruned(self, kwargs))
        draw = random.Random(self.__name__ + config.getoption("config_seed"))
        return draw.sample(configs, min(count, len(configs)))

    if count:
        Autotuner.prune_configs = sampled


@pytest.fixture(autouse=True)
def kernels_run_on_the_target():
    """A library that fell back on PyTorch would match it too."""
    from tegula import hooks

    torch.manual_seed(0)
    launches = []
    hooks.before_launch.add(launches.append)
    yield
    hooks.before_launch.remove(launches.append)
    assert launches, f"no kernel ran on {os.environ.get('TEGULA_TARGET')}"
