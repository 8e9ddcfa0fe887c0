"""The checks of `torch.compile` that take too long for CI. `make test-libraries` runs them."""

import os
import sys

import pytest

TARGETS = os.environ.get("LIBRARY_TARGETS", "cpu sim:sm_90").split()


@pytest.mark.parametrize("name", ["check_templates.py", "check_llama.py"])
def test_on_each_target(aliased_checks, name):
    """They share Inductor's disk caches, which must not serve one target's graphs to the next."""
    for target in TARGETS:
        aliased_checks(sys.executable, name, TEGULA_TARGET=target, TORCHINDUCTOR_COMPILE_THREADS="1")


def test_aot_inductor(aliased_checks):
    variables = {"TEGULA_TARGET": "sim:sm_90", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    aliased_checks(sys.executable, "check_aot_inductor.py", **variables)
