"""What only makes sense on an NVIDIA GPU, and `libdevice` under its other name."""

from __future__ import annotations

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language.dtypes import dtype, int32, int64
from tegula.language.extra.cuda import libdevice
from tegula.language.tiles import emit, emit_effect, tensor
from tegula.language.tracing import builtin, tracer
from tegula.targets import WARP_SIZE

__all__ = [
    "gdc_launch_dependents",
    "gdc_wait",
    "globaltimer",
    "libdevice",
    "num_threads",
    "num_warps",
    "smid",
]


def _read_register(name: str, type: dtype) -> tensor:
    if not (target := tracer().target).is_gpu:
        raise CompilationError(f"{name} reads a register of NVIDIA GPUs, but the target is {target}")
    text, constraints = f"mov.u{type.int_bitwidth} $0, %{name};", "=l" if type == int64 else "=r"
    return emit(dialects.InlineAsmOp, [], type, (), text=text, constraints=constraints, is_pure=False, pack=1)


@builtin
def globaltimer() -> tensor:
    """The GPU's clock, or on other targets the host's, in nanoseconds."""
    if not tracer().target.is_gpu:
        return emit(dialects.ClockOp, [], int64, ())
    return _read_register("globaltimer", int64)


@builtin
def smid() -> tensor:
    """The number of the multiprocessor that runs this program."""
    return _read_register("smid", int32)


@builtin
def num_warps() -> int:
    """The launch's `num_warps`, as a compile-time number."""
    return int(tracer().options.num_warps)


@builtin
def num_threads() -> int:
    """The threads of one program on a GPU, as a compile-time number."""
    return WARP_SIZE * num_warps()


@builtin
def gdc_wait() -> None:
    """Waits until the kernel before this one has ended. Only a launch with `launch_pdl` starts sooner."""
    if tracer().target.overlaps_launches and tracer().options.launch_pdl:
        emit_effect(dialects.AwaitPreviousOp, [])


@builtin
def gdc_launch_dependents() -> None:
    """Lets the next kernel start, if it has `launch_pdl`, once every program has called this or ended."""
    if tracer().target.overlaps_launches:
        emit_effect(dialects.AllowNextOp, [])
