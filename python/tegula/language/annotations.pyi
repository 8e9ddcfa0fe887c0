# mypy takes these names for types only if their module is outside the package's cycle of imports.
from typing import Any

def __getattr__(name: str) -> Any: ...
