"""The target that `tl.target_info` describes outside a kernel, where no arrays say where code runs."""

from __future__ import annotations

from tegula.language import target_info
from tegula.targets import CPU, Target, forced_target


def default_target() -> Target:
    if (forced := forced_target()) is not None and forced != "cuda":
        return forced
    from tegula import cuda

    return cuda.get_current_device().target if forced or cuda.is_available() else CPU


target_info.find_default.append(default_target)
