"""The names of `tl` that kernels use both as values and as annotations, as in `n: tl.int64`.

A `tl.constexpr` parameter may hold anything, and no type of Python's is at once that and callable.
Type checkers do allow both of a name that a module's `__getattr__` supplies.
"""

from typing import Any

from tegula.language import constants, dtypes


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(constants if name in ("const", "constexpr") else dtypes, name)
