"""A pytest plug-in: every test runs the simulator with global races checked, in an order of its own."""

import re
import zlib

import pytest

from bench.gpu_check.selection import runs_on_gpu
from tegula import sim

# What makes the code for each differ from that for sm_80 and sm_90, which get every test.
_DIFFERENCES = {
    "sim:sm_89": re.compile(r"fp8|float8|e4m3|e5m2|scaled|shared|stages", re.IGNORECASE),
    "sim:sm_100": re.compile(r"dot|matmul|attention|product|scaled|gather|scatter", re.IGNORECASE),
    "sim:sm_120": re.compile(r"scaled|stages", re.IGNORECASE),
}
_SHARE_OF_THE_REST = 16


def _hash(item):
    return zlib.crc32(item.nodeid.encode())


def pytest_addoption(parser):
    parser.addoption("--sim-order", help="one order for every test: forward, reverse or random:SEED")


def pytest_configure(config):
    config.addinivalue_line("markers", "racy: its kernels race in global memory on purpose")


def _is_left_out(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if not (differs := _DIFFERENCES.get(parameters.get("target"))):
        return False
    code = item.function.__code__
    literals = [each for each in code.co_consts if isinstance(each, (str, tuple))]
    mentioned = repr((item.name, parameters, code.co_names, literals))
    return not differs.search(mentioned) and _hash(item) // 4 % _SHARE_OF_THE_REST != 0


def pytest_collection_modifyitems(config, items):
    """Unless `--targets` names them, those chips get the tests that concern them and a share of the rest."""
    if not any(argument.startswith("--targets") for argument in config.invocation_params.args):
        config.hook.pytest_deselected(items=list(filter(_is_left_out, items)))
        items[:] = [item for item in items if not _is_left_out(item)]


@pytest.fixture(autouse=True)
def _strict_simulator(request, monkeypatch):
    if runs_on_gpu(request.config):
        yield
        return
    seed, choice = divmod(_hash(request.node), 4)
    order = request.config.getoption("sim_order") or {0: "forward", 1: "reverse"}.get(
        choice, f"random:{seed}"
    )
    races = not request.node.get_closest_marker("racy")
    request.node.add_report_section("setup", "simulator", f"--sim-order={order}")
    monkeypatch.setenv("TEGULA_SIM_ORDER", order)
    monkeypatch.setenv("TEGULA_SIM_GLOBAL_RACES", str(int(races)))
    with sim.checking_global_races(races), sim.running_in_order(order):
        yield
