"""`pytest --as-triton`. It lives outside `tegula`, so a run without the option imports nothing of ours."""

from __future__ import annotations

import pytest

_HELP = "make `import triton` give Tegula"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tegula").addoption("--as-triton", action="store_true", help=_HELP)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import Triton, so this comes before them."""
    if early_config.known_args_namespace.as_triton:
        from tegula import TegulaError
        from tegula.compat.alias import install_for_children

        try:
            install_for_children()
        except TegulaError as error:
            raise pytest.UsageError(f"--as-triton: {error}") from None
