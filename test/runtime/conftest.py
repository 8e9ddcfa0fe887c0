import pytest

import tegula


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tegula.settings, "cache_dir", str(tmp_path / "cache"))
    return tegula.compiler.cache.cache_folder()
