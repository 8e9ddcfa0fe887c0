"""How a kernel computes its addresses, as plain data: a launch reasons about them without MLIR."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

OUTSIDE = -1
"""In place of a loop: the kernel's body, which runs once for each program."""
LOAD, STORE, UPDATE = "load", "store", "update"


class Node(NamedTuple):
    """An integer, a mask, or a pointer as its distance from its argument. A loop stands for its index."""

    name: str
    """That of its operation, or "parameter", "loop" or "unknown"."""
    operands: Sequence[int]
    detail: Any
    bits: int
    shape: Sequence[int]
    loop: int
    """The node of the innermost loop around it."""


class Access(NamedTuple):
    argument: int
    kind: str
    pointer: int
    conditions: Sequence[tuple[int, bool]]
    """Its mask and the tests of the branches around it, each with the outcome for which it happens."""
    loop: int


class Survey(NamedTuple):
    nodes: Sequence[Node]
    """Each after those that it depends on."""
    loops: Sequence[int]
    """Their nodes, by their numbers."""
    accesses: Sequence[Access]
    """In the kernel's order."""
    scatters: bool
    """Whether the gradient needs scratch memory even without a loop."""
    synchronises: bool
    """Whether programs may wait for each other, and then read each other's stores."""

    @property
    def parameters(self) -> list[int]:
        """The positions of the integers that it depends on."""
        return [node.detail for node in self.nodes if node.name == "parameter"]

    def pack(self) -> bytes:
        return json.dumps(self).encode()

    @staticmethod
    def unpack(data: bytes) -> Survey:
        nodes, loops, accesses, *flags = json.loads(data)
        return Survey([Node(*each) for each in nodes], loops, [Access(*each) for each in accesses], *flags)
