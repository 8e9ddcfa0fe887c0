"""Under AOTInductor, a launch becomes one of Inductor's own kernels, so that the model runs without Python.

Inductor writes the kernel's text out again, with one config for each way in which its decorators may
complete the launch. It times those while it compiles.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import ir
from torch._inductor.virtualized import V

from tegula.backends.interface import INERT_OPTIONS, OPTION_NAMES
from tegula.errors import LaunchError
from tegula.frameworks.torch.effects import Analysis, is_constant, layers_of
from tegula.frameworks.torch.graph_operators import with_integers_inverted
from tegula.frameworks.torch.launches import find_launch
from tegula.frameworks.torch.storages import View
from tegula.frameworks.torch.templates import SYMBOLIC_NUMBERS, Values, fill, parts_of
from tegula.language.constants import unwrap
from tegula.tuning import Autotuner, Config, autotune

_KEPT_OPTIONS = "num_warps", "num_stages"
_OPTIONS_FOR_SPEED = {*_KEPT_OPTIONS, *INERT_OPTIONS, "maxnreg", "num_ctas"}


def lower_launch(*operands: Any) -> None:
    key, *written, read, anchors, integers, floats = with_integers_inverted(operands)
    launch = find_launch(key)
    *decorators, function = layers_of(launch.kernel)

    def refuse(reason: str) -> LaunchError:
        return LaunchError(
            f"AOTInductor cannot take this launch of {function.__name__}: {reason}. To have Python make it, "
            "launch it in a tegula.frameworks.torch.custom_op"
        )

    if any(map(_needs_python, decorators)):
        raise refuse("its tuner has a hook or a pruner")
    if floats:
        raise refuse("it is given a float that changes")
    additions = _additions(launch)
    if anchors or additions is None:
        raise refuse("it is given a part of a storage that the graph does not hold")

    roots, values = [*written, *read], Values((), integers)
    views = launch.memory.arguments
    if any(isinstance(view, View) and view.dtype != roots[view.root].get_dtype() for view in views):
        raise refuse("it reads one storage as two types")
    tensors = [roots[x] if isinstance(x, int) else _view_of(roots[x.root], x, values) for x in views]
    args, kwargs = launch.arguments.fill(values._replace(tensors=tensors))
    given = dict(zip(function.arg_names, args, strict=False)) | kwargs
    defaults = {each.name: each.default for each in function.params if each.has_default}

    for name, value in (item for each in (given, *additions) for item in each.items()):
        if name in OPTION_NAMES - _OPTIONS_FOR_SPEED - set(function.arg_names) and value is not None:
            raise refuse(f"Inductor would drop the option {name}")
        if not is_constant(function, name) and parts_of(unwrap(value)) is not None:
            raise refuse(f"`{name}` is a tuple, a descriptor or a reinterpreted tensor")
    if any(isinstance(x, (torch.Tensor, *SYMBOLIC_NUMBERS)) for each in additions for x in each.values()):
        raise refuse("a heuristic gives a tensor, or a number that changes")

    varied = {name for each in additions for name in each}
    configs = [
        _config(function, given, {x: defaults[x] for x in varied & defaults.keys()} | each)
        for each in additions
    ]
    grids = [launch.grid_for(defaults | given | each, values) for each in additions]
    named = {name: unwrap(x) for name, x in (defaults | given).items() if name in function.arg_names}
    # PyTorch finds no Triton IR to learn the writes from. It then rightly assumes all, but warns at length.
    with mock.patch.object(logging.getLogger("torch._dynamo"), "disabled", True):
        ir.UserDefinedTritonKernel(
            kernel_idx=kernel_side_table.add_kernel(autotune(configs, key=[])(function)),
            grid=[(*grid, 1, 1)[:3] if isinstance(grid, (tuple, list)) else (grid, 1, 1) for grid in grids],
            tma_descriptor_metadata={},
            kernel_args={name: value for name, value in named.items() if name not in varied},
        )


def _needs_python(decorator: Any) -> bool:
    if not isinstance(decorator, Autotuner):
        return False
    prunes = decorator.early_config_prune or type(decorator).prune_configs is not Autotuner.prune_configs
    return bool(prunes or any(config.pre_hook for config in decorator.configs))


def _additions(launch: Any) -> list[dict[str, Any]] | None:
    """What the decorators may add to the launch that is being lowered. Its key stands for others too."""
    examples = torch.fx.map_arg(V.graph.current_node.args, lambda node: node.meta["val"])
    _, *written, read, _, integers, _ = with_integers_inverted(examples)
    with V.graph.fake_mode:
        tensors = launch.memory.in_place([*written, *read], values := Values((), integers))
    if tensors is None:
        return None
    return Analysis(launch.kernel, launch.arguments, values._replace(tensors=tensors), False).additions


def _view_of(root: Any, view: View, values: Values) -> Any:
    storage, layout = ir.as_storage_and_layout(ir.ExternKernel.realize_input(root))
    shape, strides, distance = (fill(each, values) for each in (view.shape, view.strides, view.distance))
    offset = layout.offset + distance // view.dtype.itemsize
    part = ir.FixedLayout(layout.device, view.dtype, list(shape), list(strides), offset)
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=part))


def _config(function: Any, given: Mapping[str, Any], added: Mapping[str, Any]) -> Config:
    options = {name: unwrap(x) for name, x in {**given, **added}.items() if name in _KEPT_OPTIONS}
    return Config({name: unwrap(x) for name, x in added.items() if name in function.arg_names}, **options)
