import pytest

import tegula
from tegula.backends.cpu.machine import find_machine

LEVELS = [level for level in ("sse4", "avx2", "avx512", "neon") if find_machine(level).runs_here()]


@pytest.fixture(params=[None, *LEVELS])
def level(request, monkeypatch):
    monkeypatch.setattr(tegula.settings, "cpu_features", request.param)
