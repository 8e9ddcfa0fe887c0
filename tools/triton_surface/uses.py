"""What libraries take from Triton, read from their source."""

import ast
import collections
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_IMPORTS_TRITON = re.compile(rb"(import|from) triton\b")
_SKIPPED_FOLDERS = ("triton", "tegula", "test", "tests", "__pycache__")


@dataclass
class Uses:
    paths: dict[str, set[str]] = field(default_factory=lambda: collections.defaultdict(set))
    """The libraries that mention each dotted path, such as `triton.runtime._allocation._allocator`."""
    members: set[str] = field(default_factory=set)
    """Private attributes of objects whose type the source does not tell."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Uses, (dict(self.paths), self.members)


def scan(folders: list[Path]) -> Uses:
    found = Uses()
    for folder in folders:
        for library, file in _sources(folder):
            if _IMPORTS_TRITON.search(text := file.read_bytes()):
                try:
                    nodes = list(ast.walk(ast.parse(text)))
                except SyntaxError:  # A template, or a file for a later Python.
                    continue
                for path in _paths(nodes):
                    found.paths[path].add(library)
                found.members |= _private_members(nodes)
    return found


def _sources(root: Path) -> Iterator[tuple[str, Path]]:
    for folder, subfolders, files in os.walk(root):
        parts = Path(folder).relative_to(root).parts
        # A library may have a folder of its own named `triton`.
        skipped = _SKIPPED_FOLDERS[1:] if parts else _SKIPPED_FOLDERS
        subfolders[:] = [name for name in subfolders if name not in skipped]
        yield from (
            (parts[0] if parts else name, Path(folder, name)) for name in files if name.endswith(".py")
        )


def _paths(nodes: list[ast.AST]) -> Iterator[str]:
    bound: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                if each.name.partition(".")[0] == "triton":
                    yield each.name
                    bound[each.asname or "triton"] = each.name if each.asname else "triton"
        elif isinstance(node, ast.ImportFrom) and not node.level and f"{node.module}.".startswith("triton."):
            bound |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
            yield from (f"{node.module}.{each.name}" for each in node.names)
    for node in nodes:
        names = []
        while isinstance(node, ast.Attribute):
            names.append(node.attr)
            node = node.value
        if names and isinstance(node, ast.Name) and node.id in bound:
            yield ".".join([bound[node.id], *reversed(names)])


def _private_members(nodes: list[ast.AST]) -> set[str]:
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return {node.attr for node in attributes if node.attr.startswith("_")} - own
