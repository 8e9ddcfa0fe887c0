"""The quick way to make thousands of operations that no Python code will look at again.

Values, blocks and locations go by their addresses, and so must belong to the current context.

    add = operation_forms()["llvm.add", "i32", ()]
    total = add.append(address_of(block), address_of(location), [address_of(a), address_of(b)], successors)

`append` inserts at the block's end, or before its terminator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tegula.ir.loader import dialects, mlir
from tegula.ir.types import make_type

_Key = tuple[str, str | None, tuple[tuple[str, str], ...]]
"""An operation's name, the type of its result if it has one, and its attributes, all in MLIR's spelling."""

address_of: Callable[[Any], int] = dialects.address_of


class _Forms(dict[_Key, Any]):
    def __missing__(self, key: _Key) -> Any:
        name, type, attributes = key
        parsed = mlir.Attribute.parse("{" + ", ".join(map(" = ".join, attributes)) + "}")
        return self.setdefault(key, dialects.OperationForm(name, make_type(type) if type else None, parsed))


def operation_forms() -> dict[_Key, Any]:
    """Those of the current context. Each is made when it is first looked up."""
    return vars(mlir.Context.current).setdefault("operation_forms", _Forms())
