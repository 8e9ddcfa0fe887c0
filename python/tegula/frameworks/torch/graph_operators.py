"""The operators `torch.ops.tegula_graph`, which only traced launches use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tegula.frameworks import torch_patches
from tegula.frameworks.torch.storages import make_anchor

_library = torch.library.Library("tegula_graph", "DEF")


def _define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """Back ends trace through it."""
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.tegula_graph, name).default


def _define_opaque(schema: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags])
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"tegula_graph::{name}", fake, lib=_library)
    return getattr(torch.ops.tegula_graph, name).default


ONE = _define_composite("one() -> Tensor", lambda: torch.ones((), dtype=torch.float64, device="cpu"))
ANCHOR = _define_opaque("anchor(Tensor input) -> Tensor", make_anchor, lambda tensor: tensor.new_empty(0))


def with_integers_inverted(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Inductor fails an assertion if an operand is a written tensor's size less one, like `len(x[1:])`."""
    *others, integers, floats = operands
    return *others, [-1 - each for each in integers], floats


@functools.cache
def launch_operator(count: int, has_floats: bool, run: Callable[..., None]) -> Any:
    """Calls `run(key, *written, read, anchors, integers, floats)`, where `count` tensors are written.

    Those are no list, because parts of PyTorch overlook what is written in one.
    """
    written = "".join(f"Tensor(a{index}!) written{index}, " for index in range(count))
    suffix = f"{count}_with_floats" if has_floats else count
    rest = f"(str key, {written}Tensor[] read, Tensor[] anchors, SymInt[] integers, Tensor[] floats) -> ()"
    tags = [torch.Tag.cudagraph_unsafe] * has_floats  # A CUDA graph would replay the same floats.

    def run_opaque(*operands: Any) -> None:
        run(*with_integers_inverted(operands))

    opaque = _define_opaque(f"run_{suffix}{rest}", run_opaque, lambda *_: None, *tags)
    torch.fx.node.has_side_effect(opaque)  # A kernel that writes nothing may still print or assert.
    torch_patches.our_operators.add(opaque.name())

    def run_behind_autograd(key: str, *operands: Any) -> None:
        """As in eager mode, autograd sees new versions and no operation."""
        torch.autograd.graph.increment_version(operands[:count])
        with torch.no_grad():
            opaque(key, *with_integers_inverted(operands))

    return _define_composite(f"launch_{suffix}{rest}", run_behind_autograd)
