import pytest

import tegula


@pytest.fixture
def interpreter(monkeypatch):
    """For what the front end alone decides, and for what only the interpreter does."""
    monkeypatch.setattr(tegula.settings, "target", "interpret")
