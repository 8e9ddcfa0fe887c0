"""A jit function, as something to compile."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tegula.backends.interface import Options
from tegula.compiler.identity import digest_of
from tegula.errors import ArgumentError, CompilationError
from tegula.frontend.dependencies import Dependencies
from tegula.frontend.signature import (
    Argument,
    Constant,
    Group,
    Runtime,
    Signature,
    leaves,
    map_runtime,
    spell_argument,
    with_bounds,
)
from tegula.language.constants import unwrap
from tegula.language.dtypes import dtype, parse_type, spell_type
from tegula.language.host import DescriptorParts
from tegula.language.source import SourceFunction
from tegula.targets import Target

if TYPE_CHECKING:
    from tegula import ir

_Path = tuple[int, ...]
_DESCRIPTOR = re.compile(r"tensordesc<(?P<element>\w+)\[(?P<block>\d+(, *\d+)*)\]>")


class ASTSource:
    """A jit function with the types of its arguments.

    `signature` maps each parameter to a type such as "*fp32" or "i32", a tuple of types, or "constexpr".
    `constexprs` and `attrs` are keyed by a parameter's name, or by a path of positions such as `(2,)`.
    An attribute is `["tt.divisibility", 16]`, `["tile.noalias", 1]` for a pointer that overlaps no other,
    or `["tile.large", 1]` for a storage of 2**31 elements or more, and with 0 for one that never has so many.
    """

    ext = "tile"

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
        self.constants = {self._path(key): unwrap(value) for key, value in (constexprs or {}).items()}
        self.attrs = {self._path(key): dict(value) for key, value in (attrs or {}).items()}
        types = {self._path(key): given for key, given in signature.items()}
        self._alias_groups = 0
        self.arguments: Signature = {
            name: self._describe(name, types.get((position,), "constexpr"), (position,))
            for position, name in enumerate(fn.arg_names)
        }
        self.signature = {name: spell_argument(argument) for name, argument in self.arguments.items()}
        for path, leaf in leaves(self.arguments):
            if isinstance(leaf, Constant) or leaf.is_one:
                self.constants[path] = leaf.value if isinstance(leaf, Constant) else 1
            elif leaf.divisibility > 1:
                self.attrs.setdefault(path, {"tt.divisibility": leaf.divisibility})
        if callable(namer := getattr(fn, "repr", None)):
            named = {fn.arg_names[path[0]]: value for path, value in self.constants.items() if len(path) == 1}
            self.name = str(namer(SimpleNamespace(constants=named, signature=self.signature)))

    def _path(self, key: str | int | _Path) -> _Path:
        if isinstance(key, str):
            if key not in self.fn.arg_names:
                raise ArgumentError(f"{self.name} has no parameter `{key}`")
            return (self.fn.arg_names.index(key),)
        path = (key,) if isinstance(key, int) else tuple(key)
        if not path or path[0] not in range(len(self.fn.arg_names)):
            raise ArgumentError(f"{self.name} has no parameter at position {key}")
        return path

    def _describe(self, name: str, given: Any, path: _Path) -> Argument:
        if isinstance(given, (Constant, Runtime, Group)):
            return given
        if path in self.constants:
            return Constant(self.constants[path])
        if isinstance(given, (tuple, list)):
            items = tuple(self._describe(name, item, (*path, i)) for i, item in enumerate(given))
            return Group(type(given) if isinstance(given, tuple) else tuple, items)
        if given == "constexpr":
            parameter = self.fn.signature.parameters[name]
            if parameter.default is parameter.empty:
                raise ArgumentError(
                    f"`{name}` of {self.name} needs a type in the signature, or a constexpr value"
                )
            return Constant(parameter.default)
        if match := _DESCRIPTOR.fullmatch(str(given)):
            block = tuple(int(size) for size in match["block"].split(","))
            base = self._describe(name, "*" + match["element"], (*path, 0))._replace(divisibility=16)  # type: ignore[call-arg]
            sizes, strides = (Group(tuple, (Runtime(each),) * len(block)) for each in ("i32", "i64"))
            return Group(DescriptorParts, (base, sizes, strides, *map(Constant, (block, "zero", False))))
        try:
            spelled = spell_type(given if isinstance(given, dtype) else parse_type(str(given)))
        except CompilationError:
            raise ArgumentError(f"`{name}` of {self.name} has the unknown type {given!r}") from None
        facts = self.attrs.get(path, {})
        self._alias_groups += 1
        group = (self._alias_groups if facts.get("tile.noalias") else 0) if spelled[0] == "*" else None
        divisibility = facts.get("tt.divisibility", 1)
        if not isinstance(divisibility, int) or divisibility < 1:
            raise ArgumentError(f"`{name}` of {self.name} cannot be a multiple of {divisibility!r}")
        power_of_two = divisibility & -divisibility if spelled[0] in "*iu" else 1
        return Runtime(spelled, power_of_two, alias_group=group, is_large=bool(facts.get("tile.large")))

    def generalized(self, large: bool = True) -> ASTSource:
        """For arrays that overlap in any way and may be `large`, unless `attrs` promise otherwise."""
        paths = (path for path, leaf in leaves(self.arguments) if isinstance(leaf, Runtime))

        def relax(argument: Runtime) -> Runtime:
            promised = self.attrs.get(next(paths), {})
            if not argument.type.startswith("*"):
                return argument
            is_large = argument.is_large or bool(promised.get("tile.large", large))
            group = argument.alias_group if promised.get("tile.noalias") else 0
            return argument._replace(alias_group=group, is_large=is_large)

        source = copy.copy(self)
        source.arguments = map_runtime(self.arguments, relax)
        return source

    def hash(self, dependencies: Dependencies | None = None) -> str:
        """Covers the source, all that it reaches, and the arguments."""
        return digest_of(self.name, (dependencies or self.dependencies()).digest)

    def dependencies(self) -> Dependencies:
        return Dependencies(self.fn, tuple(self.arguments.items()))

    def signature_for(self, target: Target, options: Options) -> Signature:
        """The interpreter knows its arrays' bounds; other debug builds take them as parameters."""
        return with_bounds(self.arguments) if options.debug and target != "interpret" else self.arguments

    def build(self, target: Target, options: Options) -> ir.Module:
        from tegula import ir
        from tegula.frontend.kernel import build_kernel, symbol_name

        build = getattr(type(self.fn), "build_module", build_kernel)  # A derived kernel has its own way.
        module = build(self.fn, self.signature_for(target, options), target, options)
        ir.set_attribute(ir.kernel_of(module), "sym_name", symbol_name(self.name))
        return module
