"""Each case runs on one target, and only some of the costly ones do. `make test-gradients` runs them all."""

import re
import zlib
from pathlib import Path

_TURNS = "interpret", "cpu", "sim:sm_80", "cpu", "interpret", "cpu", "sim:sm_90"
_COSTLY = re.compile(r"test_real_kernels|test_shifts|transformer|inductor|test_jax_grad\[(eager|vmap)")
_SHARE_OF_COSTLY = 4


def _is_left_out(item):
    if item.path.parent != Path(__file__).parent:
        return False
    target = item.callspec.params.get("target", "") if hasattr(item, "callspec") else ""
    share, turn = divmod(zlib.crc32(item.name.replace(target, "").encode()), len(_TURNS))
    is_sampled_out = _COSTLY.search(item.nodeid) and share % _SHARE_OF_COSTLY
    return bool(is_sampled_out or (target and target != _TURNS[turn]))


def pytest_collection_modifyitems(config, items):
    if not any(argument.startswith("--targets") for argument in config.invocation_params.args):
        config.hook.pytest_deselected(items=list(filter(_is_left_out, items)))
        items[:] = [item for item in items if not _is_left_out(item)]
