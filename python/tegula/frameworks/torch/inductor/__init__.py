"""`torch.compile(model, backend="tegula")`: Inductor writes the kernels, and Tegula compiles them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils._triton import has_triton_package

from tegula import compat, settings
from tegula.errors import ToolchainError

_OPTIONS = {
    "cpu_backend": "triton",
    # That launcher loads Triton's cubins itself, and passes them Triton's hidden arguments.
    "use_static_cuda_launcher": False,
}


def compile_graph(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """The Dynamo back end. `mode` and `options` are Inductor's."""
    if not (compat.is_installed() and has_triton_package()):
        raise ToolchainError(
            'backend="tegula" needs tegula.compat.install() to be called before torch.compile or '
            "`import torch._dynamo`, which look for Triton once and remember the answer. "
            "Call it at the top of the program, or start the program with `tegula run --as-triton`"
        )
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    from tegula.frameworks.torch.inductor import cpu_kernels

    # Inductor's own wrapper expands the mode and checks the options.
    asked = torch._TorchCompileInductorWrapper(mode, options, dynamic=None).config
    chosen = dict(_OPTIONS)
    if settings.target is not None:
        chosen["compile_threads"] = 1  # Workers would not see a target that was set in this process.
    compile_part = compile_fx_inner
    if _runs_on_cpu(graph):
        chosen |= cpu_kernels.OPTIONS
        compile_part = cpu_kernels.in_use()(compile_part)
    return compile_fx(graph, inputs, inner_compile=compile_part, config_patches=chosen | asked)


def _runs_on_cpu(graph: torch.fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes])
    on_host = all(value.device.type == "cpu" for value in values if isinstance(value, torch.Tensor))
    return on_host and settings.target in (None, "cpu", "interpret")
