"""What Inductor's lowerings need before their templates run on host tensors.

PyTorch wrote the templates for GPUs, and sends host tensors to C++ or takes them only in part. This holds
wherever the alias is installed and `cpu_backend` is "triton", and so with `backend="tegula"` too.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.device_interface import get_interface_for_device, register_interface_for_device
from torch._inductor import config, select_algorithm
from torch._inductor.codegen.common import register_device_op_overrides
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.lowering import cat, lowerings, register_lowering
from torch._inductor.scheduler import ForeachKernelSchedulerNode

from tegula import settings
from tegula.errors import SettingError
from tegula.frameworks.torch.inductor import flex_attention, tiles
from tegula.frameworks.torch_patches import without_cpu_case

aten, higher_order = torch.ops.aten, torch.ops.higher_order

_usual_convolution = lowerings[aten.convolution.default]
_usual_grouping = ForeachKernelSchedulerNode._default_group_nodes_for_combo_kernels
_usual_timing = TritonScheduling.benchmark_combo_kernel
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def _convolution(x: Any, weight: Any, bias: Any, *args: Any, **kwargs: Any) -> Any:
    """The templates have no bias, and PyTorch adds it to them only on a GPU."""
    if bias is None or not tiles.is_on_host(x) or not (config.max_autotune or config.max_autotune_gemm):
        return _usual_convolution(x, weight, bias, *args, **kwargs)
    result = _usual_convolution(x, weight, None, *args, **kwargs)
    column = [*bias.get_size(), *[1] * (len(weight.get_size()) - 2)]
    return lowerings[aten.add](result, lowerings[aten.view](bias, column))


# PyTorch fuses no `cat` of host tensors into its users, because its C++ would not vectorise the masks.
_FUSING_CAT: dict[Any, Any] = {}
register_lowering(aten.cat.default, lowering_dict=_FUSING_CAT)(without_cpu_case(cat.__wrapped__))


def _without_timing(choices: Sequence[Any]) -> Sequence[Any]:
    """ATen would always beat a simulated kernel, so there the first template is taken."""
    templates = [each for each in choices if isinstance(each, select_algorithm.TritonTemplateCaller)]
    is_untimed = templates and templates[0].layout.device.type == "cpu" and not tiles.can_be_timed()
    return templates[:1] if is_untimed else choices


class _HostOperations(CpuDeviceOpOverrides):
    def import_get_raw_stream_as(self, name: str) -> str:
        """PyTorch's takes two lines, which breaks the indentation of the modules that time a fusion."""
        return f"{name} = lambda device: 0"


class _HostInterface(get_interface_for_device("cpu")):  # type: ignore[misc]
    device = contextlib.nullcontext  # Timing a fusion enters the device, which PyTorch's CPU cannot do.


def _combinable_nodes(scheduler: Any) -> Any:
    """PyTorch keeps host tensors out of combo kernels, which its C++ cannot write."""
    return (without_cpu_case(_usual_grouping) if config.cpu_backend == "triton" else _usual_grouping)(
        scheduler
    )


def _time_combo_kernel(*args: Any) -> Any:
    """PyTorch then empties the GPU's cache, which is an error if it was built for none."""
    if torch.accelerator.is_available():
        return _usual_timing(*args)
    with mock.patch.object(torch.accelerator, "empty_cache", lambda: None):
        return _usual_timing(*args)


TritonScheduling.benchmark_combo_kernel = _time_combo_kernel
select_algorithm.add_preprocessing_fn(_without_timing)
register_device_op_overrides("cpu", _HostOperations())
register_interface_for_device("cpu", _HostInterface)
if ForeachKernelSchedulerNode.group_algorithm_for_combo_kernels is _usual_grouping:
    ForeachKernelSchedulerNode.set_group_algorithm_for_combo_kernels(_combinable_nodes)
tiles.register_matmul_heuristics()


def _pass_scalars_by_address(graph: Any) -> None:
    """A kernel gets a host tensor with no axes by value, as a GPU needs. Templates load it all the same."""
    is_scalar = type(graph).is_unspec_arg

    def is_passed_by_value(name: str) -> bool:
        return getattr(graph.current_device, "type", None) != "cpu" and bool(is_scalar(graph, name))

    graph.is_unspec_arg = is_passed_by_value


@contextlib.contextmanager
def in_use(graph: Any) -> Iterator[None]:
    _pass_scalars_by_address(graph)
    ours = {
        **_FUSING_CAT,
        aten.convolution.default: _convolution,
        higher_order.flex_attention: flex_attention.forward,
        higher_order.flex_attention_backward: flex_attention.backward,
    }
    # Inductor cannot mix its C++ templates with these kernels.
    backends = [
        name for name in config.max_autotune_gemm_backends.split(",") if name.strip().upper() != "CPP"
    ]
    with (
        mock.patch.dict(lowerings, ours),
        config.patch(max_autotune_gemm_backends=",".join(backends)),
        tiles.for_convolutions(),
    ):
        yield
    if graph.cpp_wrapper and set(graph.device_types) == {"cpu"}:
        raise SettingError(
            "AOTInductor and `cpp_wrapper` launch Tegula's kernels only on a GPU. For host tensors, leave "
            'the wrapper in Python, or use Inductor\'s own C++ with cpu_backend="cpp"'
        )


def cache_key() -> tuple[Any, ...]:
    """All of ours that decides which kernels Inductor writes for a graph."""
    return hashlib.sha256(_SOURCES).hexdigest(), str(settings.target), tiles.thread_count()
