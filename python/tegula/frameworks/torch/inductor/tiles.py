"""The tiles that Inductor tries for its matmul and convolution templates, on host tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.choices import InductorChoices
from torch._inductor.kernel.bmm import bmm_template
from torch._inductor.kernel.mm import mm_template
from torch._inductor.kernel.mm_plus_mm import mm_plus_mm_template
from torch._inductor.template_heuristics import triton as heuristics
from torch._inductor.template_heuristics.registry import register_template_heuristic
from torch._inductor.virtualized import V

from tegula import settings
from tegula.targets import forces_gpu

_CPU_MATMUL = (256, 192, 128), (256, 256, 128), (512, 128, 128), (128, 128, 128), (64, 64, 128)
_CPU_CONVOLUTION = (256, 64, 64), (64, 64, 64), (64, 256, 128)
_GPU_TILE = 64, 64, 32
_VECTOR = 16


def is_on_host(node: Any) -> bool:
    return bool(node.get_device().type == "cpu")


def can_be_timed() -> bool:
    """Not on the simulator or the interpreter, nor where each launch copies its tensors to a GPU."""
    return settings.target in (None, "cpu")


def thread_count() -> int:
    return settings.num_threads or torch.get_num_threads()


def hint(size: sympy.Expr) -> int:
    return int(V.graph.sizevars.optimization_hint(size))


def is_static(size: sympy.Expr) -> bool:
    return bool(sympy.sympify(V.graph.sizevars.simplify(size)).is_Integer)


def power_of_two_from(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()


def _fitted(size: sympy.Expr, most: int, step: int) -> int:
    """A block that divides a known `size` if one is near `most`: edges take the templates' slow path."""
    count = hint(size)
    if not forces_gpu() and is_static(size):
        if count <= most:
            return max(count, 1)
        exact = (block for block in range(most, most // 3, -step) if count % block == 0)
        return next(exact, most)
    return min(most, max(power_of_two_from(count), _VECTOR))


class _HostTiles(heuristics.CPUConfigHeuristic):
    """PyTorch's own are a GPU's, halved."""

    def preprocess_mm_configs(self, m: Any, n: Any, k: Any, op_name: str = "mm", **options: Any) -> Any:
        is_convolution = op_name == "conv"
        largest: Sequence[tuple[int, int, int]]
        largest = [_GPU_TILE] if forces_gpu() else _CPU_CONVOLUTION if is_convolution else _CPU_MATMUL
        if op_name == "mm_plus_mm":  # PyTorch drops those of its tiles that span all of K.
            half = max(power_of_two_from(hint(k)) // 2, _VECTOR)
            largest = [(rows, columns, min(depth, half)) for rows, columns, depth in largest]
        kind = heuristics.ConvConfig if is_convolution else heuristics.GemmConfig
        fitted = dict.fromkeys(
            (_fitted(m, rows, 1), _fitted(n, columns, _VECTOR), _fitted(k, depth, 2))
            for rows, columns, depth in largest
        )
        configs = list(self._finalize_mm_configs([kind(*tile, num_stages=3, num_warps=4) for tile in fitted]))
        for each in configs:
            each.num_warps = 4  # PyTorch lowers it with the tile's size, to zero for the smallest.
        return configs


def register_matmul_heuristics() -> None:
    for templates, operator, usual in (
        ((mm_template, bmm_template), None, heuristics.CPUMMTemplateConfigHeuristic),
        ((mm_template,), "addmm", heuristics.CPUAddmmTemplateConfigHeuristic),
        ((bmm_template,), "baddbmm", heuristics.CPUAddmmTemplateConfigHeuristic),
        ((mm_template,), "int_mm", heuristics.CPUInt8MMTemplateConfigHeuristic),
        ((mm_plus_mm_template,), None, heuristics.CPUMMPlusMMTemplateConfigHeuristic),
    ):
        ours = type(usual.__name__, (usual, _HostTiles), {})
        for template in templates:
            register_template_heuristic(template.uid, "cpu", op_name=operator)(ours)


class _Choices(InductorChoices):
    def get_config_heuristics(self, device_type: str | None = "cuda") -> Any:
        return _HostTiles() if device_type == "cpu" else super().get_config_heuristics(device_type)


@contextlib.contextmanager
def for_convolutions() -> Iterator[None]:
    """Unless the program has choices of its own."""
    with V.set_choices_handler(_Choices() if type(V.choices) is InductorChoices else V.choices):
        yield
