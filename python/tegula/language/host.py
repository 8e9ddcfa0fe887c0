"""Integer arithmetic for sizing launches. It also works on constants in kernels."""

from __future__ import annotations

import operator

from tegula.language.tracing import builtin


@builtin
def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least `n`; 0 for 0."""
    return 1 << (operator.index(n) - 1).bit_length() if n > 0 else 0
