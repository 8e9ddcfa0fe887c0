"""The names in a function or a loop. They are found in one walk, and kept with its syntax."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any, NamedTuple


class Names(NamedTuple):
    assigned: frozenset[str]
    """Those that its body may rebind, which `x[0] = ...` and `x.a = ...` do too."""
    paths: frozenset[tuple[str, ...]]
    """Each longest `a.b.c` in its body."""
    variables: list[str]
    """Those in its body and its heading, in order."""
    words: frozenset[str]
    """The attributes and strings in both."""


def _walk(roots: Iterable[Any]) -> list[Any]:
    """The names, attributes, subscripts and constants. `ast.walk` takes four times as long."""
    pending, found = list(roots), []
    for node in pending:
        kind = type(node)
        if kind is ast.Name or kind is ast.Constant:
            found.append(node)
        elif kind is list:
            pending += node
        elif isinstance(node, ast.AST):
            if kind is ast.Attribute or kind is ast.Subscript:
                found.append(node)
            for field in node._fields:
                pending.append(getattr(node, field, None))
    return found


def _paths(nodes: list[Any]) -> frozenset[tuple[str, ...]]:
    paths, prefixes = set(), {node.value for node in nodes if type(node) is ast.Attribute}
    for node in (each for each in nodes if each not in prefixes):
        attributes: tuple[str, ...] = ()
        while type(node) is ast.Attribute:
            attributes, node = (node.attr, *attributes), node.value
        if type(node) is ast.Name:
            paths.add((node.id, *attributes))
    return frozenset(paths)


def _assigned(nodes: list[Any]) -> frozenset[str]:
    names = set()
    for node in (each for each in nodes if type(each) is not ast.Constant and type(each.ctx) is ast.Store):
        while isinstance(node, (ast.Subscript, ast.Attribute)):
            node = node.value
        if isinstance(node, ast.Name):
            names.add(node.id)
    return frozenset(names)


def names_of(holder: ast.FunctionDef | ast.For | ast.While) -> Names:
    if "names" not in vars(holder):
        body = _walk(holder.body)
        every = body + _walk(value for field, value in ast.iter_fields(holder) if field != "body")
        words = [node.attr for node in every if type(node) is ast.Attribute]
        words += [node.value for node in every if type(node) is ast.Constant and type(node.value) is str]
        variables = sorted({node.id for node in every if type(node) is ast.Name})
        vars(holder)["names"] = Names(_assigned(body), _paths(body), variables, frozenset(words))
    return vars(holder)["names"]
