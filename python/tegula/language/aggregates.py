"""User-defined records. They also work on the host, where a mistake is one of Python's own errors."""

from __future__ import annotations

import contextlib
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from tegula.errors import CompilationError
from tegula.language import extensions
from tegula.language.casts import to_tensor
from tegula.language.constants import base_type, constexpr, unwrap
from tegula.language.groups import type_of_value
from tegula.language.source import ConstexprFunction, SourceFunction, is_constexpr_annotation
from tegula.language.tiles import Composite, Undefined, describe, static_value
from tegula.language.tracing import CONTEXT_KEYWORDS, active, tracer

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_options: Any) -> Callable[[Any], Any]:
        return lambda decorator: decorator


_Class = TypeVar("_Class", bound=type)
_OPEN = "__is_under_construction__"


@dataclass(frozen=True)
class aggregate_type(base_type):
    base_cls: type
    fields: list[tuple[str, Any]]

    def mangle(self) -> str:
        return f"{self.base_cls.__qualname__}<{', '.join(each.mangle() for _, each in self.fields)}>"


class Aggregate(Composite):
    """The base of every `@aggregate` class. An instance never changes once it is built.

    Python sees its constants wrapped in `constexpr`, and a kernel sees them plain. Stored tuning results hold
    digests that cover the names of its members, so new helpers are functions of this module.
    """

    __aggregate_fields__: ClassVar[dict[str, bool]]
    """Each field, and whether it is a constexpr."""
    __aggregate_hints__: ClassVar[dict[str, Any]]

    def __getattribute__(self, name: str) -> Any:
        if name == "type" and name not in self.__aggregate_fields__ and not hasattr(type(self), name):
            types = map(type_of_value, self.parts())
            return aggregate_type(type(self), list(zip(self.__aggregate_fields__, types, strict=True)))
        value = super().__getattribute__(name)
        if isinstance(value, Undefined):
            raise CompilationError(f"the field `{name}` cannot be used here: {value.reason}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__aggregate_fields__:
            raise AttributeError(f"{type(self).__name__} has no field `{name}`")
        if _OPEN not in vars(self):
            raise AttributeError(
                f"the aggregate {type(self).__name__} is immutable, so `{name}` cannot be assigned: "
                "tl.aggregate_replace makes a changed copy"
            )
        vars(self)[name] = _stored(_for_field(type(self), name, unwrap(value)))

    def __repr__(self) -> str:
        fields = (f"{name}={unwrap(value)}" for name, value in vars(self).items() if name != _OPEN)
        return f"{type(self).__name__}({', '.join(fields)})"

    def parts(self) -> tuple[Any, ...]:
        return tuple(unwrap(inspect.getattr_static(self, name, None)) for name in self.__aggregate_fields__)

    def with_parts(self, parts: Sequence[Any]) -> Aggregate:
        made = object.__new__(type(self))
        vars(made).update(zip(self.__aggregate_fields__, map(_stored, parts), strict=True))
        return made


def _stored(value: Any) -> Any:
    return value if isinstance(value, Undefined) else extensions.wrap(value)


def _takes(hint: Any, value: Any) -> bool | None:
    """None for an annotation that `isinstance` cannot test."""
    try:
        return isinstance(value, hint)
    except TypeError:
        return None


def _for_field(cls: type[Aggregate], name: str, value: Any) -> Any:
    """In a kernel a number becomes a run-time scalar, unless the field can hold a constant."""
    hint, is_constexpr = cls.__aggregate_hints__[name], cls.__aggregate_fields__[name]
    if is_constexpr or _takes(hint, constexpr(None)):
        return static_value(value) if is_constexpr else value
    if active.get(None) is not None:
        return to_tensor(value) if isinstance(value, (int, float)) else value
    if _takes(hint, value) is False:
        raise TypeError(f"the field `{name}` of {cls.__name__} needs a {hint}, but got {describe(value)}")
    return value


@contextlib.contextmanager
def _opened(instance: Aggregate) -> Iterator[None]:
    vars(instance)[_OPEN] = True
    try:
        yield
    finally:
        del vars(instance)[_OPEN]


@dataclass_transform(eq_default=False)
def aggregate(cls: _Class) -> _Class:
    """Makes a class with annotated fields usable in kernels. Its methods are jit functions or builtins."""
    annotations = {
        name: annotation
        for ancestor in reversed(cls.__mro__)
        if ancestor is not Aggregate
        for name, annotation in inspect.get_annotations(ancestor).items()
    }
    hints = annotations
    with contextlib.suppress(NameError, TypeError):  # Text that names a local class stays text.
        hints = typing.get_type_hints(cls)
    members = {
        "__aggregate_fields__": {name: is_constexpr_annotation(each) for name, each in annotations.items()},
        "__aggregate_hints__": hints,
        "__aggregate_defaults__": {name: getattr(cls, name) for name in annotations if hasattr(cls, name)},
        "__aggregate_init__": _own_init(cls),
        "__triton_aggregate__": True,
        "__triton_builtin__": True,
        "__init__": _initialise,
        **{name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    bases = (cls,) if issubclass(cls, Aggregate) else (cls, Aggregate)
    return type(Aggregate)(cls.__name__, bases, members)  # type: ignore[misc]


class _PythonConstructor(ConstexprFunction):
    """An `__init__` that is plain Python or a builtin. It takes its arguments as they come."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn)
        self.__wrapped__ = fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs, **extensions.context_for(self.__wrapped__))


def _own_init(cls: type) -> Any:
    """A subclass does not inherit an aggregate's constructor, which knows nothing of its fields."""
    found = inspect.getattr_static(cls, "__init__")
    if found is _initialise or found is object.__init__:
        return None
    return found if isinstance(found, SourceFunction) else _PythonConstructor(found)


def _initialise(self: Any, *args: Any, **kwargs: Any) -> None:
    cls, names = type(self), list(self.__aggregate_fields__)
    given = {name: value for name, value in kwargs.items() if name not in CONTEXT_KEYWORDS}
    custom = cls.__aggregate_init__
    if _OPEN in vars(self):
        raise TypeError(f"the constructor of {cls.__name__} cannot call another's: assign each field")
    with _opened(self):
        if isinstance(custom, ConstexprFunction):
            custom(self, *args, **given)
        elif custom is not None:
            blank = object.__new__(cls)
            vars(self).update(vars(tracer().call(custom, (blank, *args), given)))
        else:
            if len(args) > len(names) or given.keys() & set(names[: len(args)]):
                raise TypeError(f"{cls.__name__} takes one value for each of {', '.join(names)}")
            _assign(self, dict(zip(names, args, strict=False)) | given)
        for name in names:
            if name not in vars(self) and name not in cls.__aggregate_defaults__:
                error = TypeError if custom is None else AttributeError
                raise error(f"{cls.__name__} got no value for its field `{name}`")
            if name not in vars(self):
                setattr(self, name, cls.__aggregate_defaults__[name])


def _assign(instance: Aggregate, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name not in instance.__aggregate_fields__:
            raise TypeError(f"{type(instance).__name__} has no field `{name}`")
        setattr(instance, name, value)


def with_fields(instance: Aggregate, changes: Mapping[str, Any]) -> Any:
    """A copy, made with no constructor."""
    copy = object.__new__(type(instance))
    vars(copy).update(vars(instance))
    with _opened(copy):
        _assign(copy, changes)
    return copy


def _rebuilds(cls: Any, values: Mapping[str, Any]) -> bool:
    """Whether it has a constructor in Python that takes these fields by name."""
    custom = cls.__aggregate_init__
    if not isinstance(custom, ConstexprFunction):
        return False
    try:
        custom.signature.bind(None, **values, **dict.fromkeys(CONTEXT_KEYWORDS & {*custom.arg_names}))
    except TypeError:
        return False
    return True


@extensions.builtin
def aggregate_replace(instance: Any, **changes: Any) -> Any:
    """A copy of an aggregate with some fields changed. A constructor that takes all the fields runs again."""
    if not isinstance(instance, Aggregate):
        raise TypeError(f"aggregate_replace needs an aggregate, but found {describe(unwrap(instance))}")
    copy = with_fields(instance, changes)
    return type(instance)(**vars(copy)) if _rebuilds(type(instance), vars(copy)) else copy
