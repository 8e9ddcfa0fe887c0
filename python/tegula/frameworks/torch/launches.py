"""A launch as a node of PyTorch's graphs: an operator that calls the kernel object itself.

The node holds a key, tensors and integers. The key finds all else in a table of this process, so a graph
from PyTorch's disk cache holds no kernel, and runs the one that was traced last for its key.
"""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tegula.arguments.binding import specialization_key
from tegula.arguments.grids import resolve_grid
from tegula.backends.interface import OPTION_NAMES
from tegula.errors import LaunchError
from tegula.frameworks.torch.effects import Analysis, is_constant, layers_of, specialize
from tegula.frameworks.torch.graph_operators import ONE, launch_operator
from tegula.frameworks.torch.protection import protect
from tegula.frameworks.torch.storages import Memory, RootOperands, TracedGraph, lay_out
from tegula.frameworks.torch.templates import (
    Arguments,
    Container,
    Slot,
    Values,
    assemble,
    fill,
    hint_of,
    map_leaves,
    parts_of,
    template_of,
)
from tegula.language.constants import constexpr

_TENSORS, _INTEGERS, _FLOATS = range(3)


@dataclass(frozen=True)
class _Launch:
    kernel: Any
    arguments: Arguments
    memory: Memory
    grids: tuple[tuple[dict[str, Any], Any], ...]
    """What the decorators may add to the launch, each with the template of its grid."""

    def run(self, tensors: list[torch.Tensor], values: Values) -> None:
        args, kwargs = self.arguments.fill((tensors, values.integers, values.floats))
        self.kernel[self._grid(values)](*args, **kwargs)

    def grid_for(self, arguments: Mapping[str, Any], values: Values) -> Any:
        return grid(arguments) if callable(grid := self._grid(values)) else grid

    def _grid(self, values: Values) -> Any:
        if len(self.grids) == 1 and not self.grids[0][0]:
            return fill(self.grids[0][1], values)

        def grid(arguments: Mapping[str, Any]) -> Any:
            for choice, sizes in self.grids:
                if all(arguments.get(name) == value for name, value in choice.items()):
                    return fill(sizes, values)
            raise LaunchError(
                f"{self.kernel.__name__} chose a config that it did not have when its launch was traced, so "
                "the graph has no grid for it. Call torch.compiler.reset()"
            )

        return grid


def _refuse_write(writer: Any, tensor: torch.Tensor) -> None:
    raise LaunchError(
        f"{writer.name} would write a tensor that it only read when its launch was traced. Trace it again"
    )


_launches: dict[str, _Launch] = {}


@functools.cache
def _own_source() -> bytes:
    """PyTorch's caches hold what our operators decompose into, and know nothing of Tegula's version."""
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def _register(launch: _Launch, analysis: Analysis, tag: str) -> str:
    """The same launch has the same key in every process, so PyTorch's caches work."""
    positional, keywords = launch.arguments.positional, launch.arguments.keywords
    slots = [_shape_of(each) for each in (*positional, *keywords.values())]
    grids = [grid for _, grid in launch.grids]
    described = analysis.dependencies.portable_digest, slots, list(keywords), launch.memory, grids
    digest = hashlib.sha256(_own_source() + repr(described).encode()).hexdigest()[:16]
    key = f"{tag}{launch.kernel.__name__}:{digest}"
    # Two kernels may read alike now, and differ in a global or a tuner.
    while not _is_same(_launches.setdefault(key, launch), launch):
        key += "'"
    return key


def _shape_of(template: Any) -> Any:
    if isinstance(template, Slot):
        return template
    return [_shape_of(item) for item in template.items] if isinstance(template, Container) else None


def _is_same(first: _Launch, second: _Launch) -> bool:
    one, other = (specialization_key((each.arguments.constants, each.grids)) for each in (first, second))
    return first.kernel is second.kernel and one == other and first.arguments == second.arguments


class _Slots:
    """Gives each node a slot."""

    def __init__(self, graph: TracedGraph) -> None:
        self._graph = graph
        self.nodes = Values([], [], [])
        self._known: dict[Any, Slot] = {}

    def template(self, value: Any, is_constant: bool = False) -> Any:
        return template_of(self._with_slots(value, is_constant))

    def _with_slots(self, value: Any, is_constant: bool) -> Any:
        if (parts := parts_of(value)) is not None:
            is_constant |= isinstance(value, constexpr)
            kind = tuple if isinstance(value, torch.Size) else type(value)
            return assemble(kind, [self._with_slots(part, is_constant) for part in parts])
        example = self._graph.example(value)
        if isinstance(example, torch.Tensor):
            return self._slot(_TENSORS, id(value), value)
        if isinstance(example, (torch.SymInt, torch.SymFloat)) and not is_constant:
            group = _INTEGERS if isinstance(example, torch.SymInt) else _FLOATS
            return self._slot(group, example.node.expr, value)
        return specialize(example)

    def _slot(self, group: int, identity: Any, node: Any) -> Slot:
        if (group, identity) not in self._known:
            nodes: Any = self.nodes[group]
            self._known[group, identity] = Slot(group, len(nodes))
            nodes.append(node)
        return self._known[group, identity]


def _grid_table(choices: Sequence[dict[str, Any]], grids: Sequence[Any]) -> tuple[Any, ...]:
    """Options such as `num_warps` tell choices apart only if some grid depends on them."""
    plain = [{name: x for name, x in choice.items() if name not in OPTION_NAMES} for choice in choices]
    if any(grid != grids[plain.index(choice)] for choice, grid in zip(plain, grids, strict=True)):
        plain = list(choices)
    return tuple((plain[at], grids[at]) for at in range(len(grids)) if plain.index(plain[at]) == at)


class TracedLaunch:
    """A launch that is analysed, and not yet in its graph. The arguments hold nodes."""

    def __init__(
        self,
        graph: TracedGraph,
        kernel: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        has_grid_function: bool,
    ) -> None:
        self._graph, self._kernel, self._slots = graph, kernel, _Slots(graph)
        self._function = function = layers_of(kernel)[-1]
        names = [*function.arg_names, *[""] * len(args)]
        self._arguments = Arguments(
            tuple(self._slots.template(x, is_constant(function, names[at])) for at, x in enumerate(args)),
            {name: self._slots.template(x, is_constant(function, name)) for name, x in kwargs.items()},
        )
        examples = Values(*([graph.example(node) for node in nodes] for nodes in self._slots.nodes))
        self.analysis = Analysis(kernel, self._arguments, examples, has_grid_function)

    def add_to_graph(self, grid_for: Callable[[dict[str, Any]], Any], tag: str = "") -> str:
        """`grid_for` is given the arguments that the caller did not give, and returns nodes or integers.

        The result is the launch's key.
        """
        graph, slots, effects = self._graph, self._slots, self.analysis.effects
        defaults = {
            each.name: each.default
            for each in self._function.params[len(self._arguments.positional) :]
            if each.has_default and each.name not in self._arguments.keywords
        }
        grids = [grid_for(defaults | choice) for choice in effects.choices]
        for grid in grids:
            resolve_grid(map_leaves(lambda x: hint_of(graph.example(x)), grid), self._function.__name__, {})
        table = _grid_table(effects.choices, [slots.template(grid) for grid in grids])
        memory, operands = lay_out(graph, slots.nodes.tensors, effects.written, slots.template)
        # A float that reaches an operator is compiled in, but one in a tensor is not.
        floats = [graph.call(operator.mul, graph.call(ONE), each) for each in slots.nodes.floats]
        key = _register(_Launch(self._kernel, self._arguments, memory, table), self.analysis, tag)
        launch = launch_operator(len(operands.written), has_floats=len(floats) > 0, run=_run)
        graph.call(
            launch, key, *operands.written, operands.read, operands.anchors, slots.nodes.integers, floats
        )
        return key


def find_launch(key: str) -> _Launch:
    if (launch := _launches.get(key)) is None:
        raise LaunchError(
            f"this graph launches {key}, which this process has not traced. To save a program and load it "
            "elsewhere, launch its kernels in a tegula.frameworks.torch.custom_op"
        )
    return launch


def _run(key: str, *operands: Any) -> None:
    *written, read, anchors, integers, floats = operands
    launch = find_launch(key)
    values = Values((), integers, floats and [each.item() for each in floats])
    with protect(read, written, _refuse_write):
        if (tensors := launch.memory.in_place(written + read, values)) is not None:
            launch.run(tensors, values)
        else:
            with launch.memory.lend(RootOperands(written, read, anchors), values) as tensors:
                launch.run(tensors, values)
