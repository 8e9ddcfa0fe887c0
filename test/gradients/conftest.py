"""The pass is the same for every target, so each case runs on one of them. `make test-gradients` runs all."""

import zlib
from pathlib import Path

_TURNS = "interpret", "cpu", "sim:sm_80", "cpu", "interpret", "cpu", "sim:sm_90"


def _is_left_out(item):
    parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    if item.path.parent != Path(__file__).parent or (target := parameters.pop("target", None)) is None:
        return False
    case = item.name.replace(target, "")
    return target != _TURNS[zlib.crc32(case.encode()) % len(_TURNS)]


def pytest_collection_modifyitems(config, items):
    if not any(argument.startswith("--targets") for argument in config.invocation_params.args):
        config.hook.pytest_deselected(items=list(filter(_is_left_out, items)))
        items[:] = [item for item in items if not _is_left_out(item)]
