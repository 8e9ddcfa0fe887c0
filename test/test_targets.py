"""Targets are parsed in one place, and what is NVIDIA's stays in its back end and its host API."""

import ast
import copy
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import tegula
from tegula.targets import Target, parse_target

PACKAGE = Path(tegula.__file__).parent
MAY_KNOW = "targets.py", "backends/nvidia/", "cuda/", "examples/", "compat/shims/nvidia.py"


@pytest.mark.parametrize(
    ("given", "name", "fields"),
    [
        ("cpu", "cpu", ("cpu", "", False, False, 0)),
        ("cpu:avx512", "cpu:avx512", ("cpu", "avx512", False, False, 0)),
        ("cuda", "cuda", ("cuda", "", True, False, 0)),
        ("cuda:sm_90a", "cuda:sm_90a", ("cuda", "sm_90a", True, False, 90)),
        ("sim:sm_89", "sim:sm_89", ("cuda", "sm_89", True, True, 89)),
        ("cudagraph:sm_90", "cudagraph:sm_90", ("cudagraph", "sm_90", False, False, 0)),
        (SimpleNamespace(backend="cuda", arch=120), "cuda:sm_120", ("cuda", "sm_120", True, False, 120)),
    ],
)
def test_a_target_is_parsed_and_equals_its_name(given, name, fields):
    parsed = parse_target(given)
    for each in (parsed, pickle.loads(pickle.dumps(parsed)), copy.deepcopy(parsed)):
        assert {each} == {name}
        assert (each.backend, each.architecture, each.is_gpu, each.is_simulated, each.capability) == fields


def test_a_target_is_frozen():
    with pytest.raises(AttributeError, match="cannot be changed"):
        Target("cpu").is_gpu = True


def _is_a_leak(node):
    if isinstance(node, ast.Constant):  # Prose may give an example.
        return isinstance(node.value, str) and bool(re.fullmatch(r"(cuda:|sim:)?sm_(\d+a?)?", node.value))
    if isinstance(node, ast.Attribute):
        is_text_method = node.attr in ("startswith", "endswith", "partition", "split", "removeprefix")
        takes_apart = is_text_method and re.search("target|forced", ast.unparse(node.value))
        return bool(takes_apart) or node.attr.lower().startswith("compute_capability")
    if isinstance(node, (ast.BinOp, ast.Assign)):
        operands = (node.left, node.right) if isinstance(node, ast.BinOp) else (*node.targets, node.value)
        texts = list(map(ast.unparse, operands))
        return "32" in texts and "warp" in " ".join(texts).lower()
    return False


@pytest.mark.parametrize(
    "line",
    [
        "32 * options.num_warps",
        "_WARP_SIZE = 32",
        "compile(source, 'cuda:sm_80')",
        "f'sm_{major}{minor}'",
        "gpu.compute_capability",
        "metadata.target.startswith('cuda')",
        "(settings.target or '').partition(':')",
    ],
)
def test_a_leak_is_seen(line):
    assert any(map(_is_a_leak, ast.walk(ast.parse(line))))


def test_nothing_else_takes_a_target_apart_or_names_a_warp_size_or_a_capability():
    files = [
        path for path in PACKAGE.rglob("*.py") if not str(path.relative_to(PACKAGE)).startswith(MAY_KNOW)
    ]
    nodes = ((path, node) for path in files for node in ast.walk(ast.parse(path.read_text())))
    assert len(files) > 200
    assert [f"{path}:{node.lineno}" for path, node in nodes if _is_a_leak(node)] == []
