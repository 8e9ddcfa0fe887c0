import re

import pytest

from tegula.cli import main


@pytest.mark.slow
def test_demo_checks_times_and_assembles_every_example(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    assert main(["demo", "--repeats", "1"]) == 0
    printed = capsys.readouterr().out
    for name in ("add", "softmax", "layer_norm", "matmul", "attention"):
        assert re.search(rf"{name} .* ms .*/s .* KB .* KB", printed), printed
