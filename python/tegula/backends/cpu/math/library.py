"""The body of each libdevice function."""

from __future__ import annotations

from collections.abc import Callable

from tegula.backends.cpu.math.lanes import Lanes

FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    "__nv_fdiv_rn": Lanes.__truediv__,
    "__nv_ddiv_rn": Lanes.__truediv__,
    "__nv_fsqrt_rn": Lanes.sqrt,
    "__nv_dsqrt_rn": Lanes.sqrt,
}
