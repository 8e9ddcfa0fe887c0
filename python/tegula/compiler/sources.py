"""What can be compiled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tegula.errors import ArgumentError, CompilationError
from tegula.frontend.dependencies import Dependencies
from tegula.frontend.signature import Argument, Constant, Group, Runtime, Signature
from tegula.language.dtypes import parse_type, spell_type
from tegula.language.source import SourceFunction

if TYPE_CHECKING:
    from tegula import ir

_Path = tuple[int, ...]


class ASTSource:
    """A jit function with the types of its arguments.

    `signature` maps each parameter to a type such as "*fp32" or "i32", a tuple of types, or "constexpr".
    `constexprs` and `attrs` are keyed by a parameter's name, or by a path of positions such as `(2,)`.
    An attribute is `["tt.divisibility", 16]`, or `["tile.noalias", 1]` for a pointer that overlaps no other.
    """

    def __init__(
        self,
        fn: SourceFunction,
        signature: Mapping[str, Any],
        constexprs: Mapping[Any, Any] | None = None,
        attrs: Mapping[Any, Any] | None = None,
    ) -> None:
        if not isinstance(fn, SourceFunction):
            raise ArgumentError(f"ASTSource takes a @jit function, not {fn!r}")
        self.fn = fn
        self.name = fn.__name__
        self.signature = dict(signature)
        self.constants = {self._path(key): value for key, value in (constexprs or {}).items()}
        self.attrs = {self._path(key): dict(value) for key, value in (attrs or {}).items()}
        for name in signature:
            self._path(name)
        self._alias_groups = 0
        self.arguments: Signature = {
            name: self._describe(name, signature.get(name, "constexpr"), (position,))
            for position, name in enumerate(fn.arg_names)
        }

    def _path(self, key: str | int | _Path) -> _Path:
        if isinstance(key, str):
            if key not in self.fn.arg_names:
                raise ArgumentError(f"{self.name} has no parameter `{key}`")
            return (self.fn.arg_names.index(key),)
        return (key,) if isinstance(key, int) else tuple(key)

    def _describe(self, name: str, given: Any, path: _Path) -> Argument:
        if isinstance(given, (Constant, Runtime, Group)):
            return given
        if path in self.constants:
            return Constant(self.constants[path])
        if isinstance(given, (tuple, list)):
            items = tuple(self._describe(name, item, (*path, i)) for i, item in enumerate(given))
            return Group(type(given), items)
        if given == "constexpr":
            parameter = self.fn.signature.parameters[name]
            if parameter.default is parameter.empty:
                raise ArgumentError(
                    f"`{name}` of {self.name} needs a type in the signature, or a constexpr value"
                )
            return Constant(parameter.default)
        try:
            spelled = spell_type(parse_type(str(given)))
        except CompilationError:
            raise ArgumentError(f"`{name}` of {self.name} has the unknown type {given!r}") from None
        facts = self.attrs.get(path, {})
        self._alias_groups += 1
        group = (self._alias_groups if facts.get("tile.noalias") else 0) if spelled[0] == "*" else None
        return Runtime(spelled, facts.get("tt.divisibility", 1), alias_group=group)

    def hash(self) -> str:
        """Covers the source, all that it reaches, and the arguments."""
        return Dependencies(self.fn, dict(self.arguments)).digest

    def build(self, target: str, debug: bool) -> ir.Module:
        from tegula.frontend.kernel import build_kernel

        return build_kernel(self.fn, self.arguments, target, debug)
