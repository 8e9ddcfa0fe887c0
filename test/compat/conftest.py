"""The alias lasts as long as its process, so these tests start children."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def python_without_triton(tmp_path_factory):
    """An environment with all our packages but Triton."""
    root = tmp_path_factory.mktemp("no-triton")
    venv.create(root, symlinks=True)
    (packages,) = root.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] != "triton":
            (packages / entry.name).symlink_to(entry)
    return str(root / "bin" / "python")


@pytest.fixture(params=["with_triton", "without_triton"])
def python(request):
    return (
        sys.executable if request.param == "with_triton" else request.getfixturevalue("python_without_triton")
    )


@pytest.fixture
def child(tmp_path):
    def run(*command, status=0, folder=tmp_path, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        environment |= {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), **variables}
        done = subprocess.run(
            list(map(str, command)),
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def aliased_checks(child):
    """Runs a file of aliased/ under `pytest --as-triton`, which fails if it selects no check."""

    def run(python, name, *options, **variables):
        path = Path(__file__).parent / "aliased" / name
        plugins = "-p", "pytest_tegula", "-p", "no:cacheprovider", "--noconftest"
        command = python, "-m", "pytest", "-q", "--tb=short", *plugins, "--as-triton", path, *options
        return child(*command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **variables)

    return run
