"""Run-time values, and the checks that every builtin makes of its arguments."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeAlias, TypeVar

from tegula.dialects import Operation
from tegula.errors import CompilationError
from tegula.language import dtypes
from tegula.language.constants import base_value, constexpr
from tegula.language.dtypes import dtype as DType
from tegula.language.tracing import builtin, is_builtin, tracer

if TYPE_CHECKING:
    from tegula.language.methods import TensorMethods
else:

    class TensorMethods: ...


MAX_TILE_ELEMENTS = 1 << 20
MAX_TILE_AXES = 20
MAX_CONSTANT_SIZE = 1 << 16

Shape = tuple[int, ...]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _operator(symbol: str, reflected: bool = False) -> Callable[[tensor, Any], MaybeScalar]:
    def apply(self: tensor, other: Any) -> tensor:
        from tegula.language.operators import binary

        return binary(symbol, other, self) if reflected else binary(symbol, self, other)

    return builtin(apply)


def _unary_operator(symbol: str) -> Callable[[tensor], MaybeScalar]:
    def apply(self: tensor) -> tensor:
        from tegula.language.operators import unary

        return unary(symbol, self)

    return builtin(apply)


class tensor(TensorMethods, base_value):
    """A scalar or a tile that exists at run time.

    `known` is a scalar's value where the compiler knows it, as after `n = 4`. Such a scalar has
    run-time types and arithmetic, yet serves wherever a constant is required.
    """

    def __init__(self, handle: Any, type: DType, known: Any = None) -> None:
        self.handle = handle
        self.type = type
        self.dtype = type.scalar
        self.shape: Shape = getattr(type, "shape", ())
        self.numel = math.prod(self.shape)
        self.known = known

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"

    __repr__ = __str__

    def __bool__(self) -> bool:
        if self.known is None:
            raise CompilationError(f"expected a compile-time condition, but found a run-time {self}")
        return bool(self.known)

    def __index__(self) -> int:
        return constant_int(self, "this value")

    @builtin
    def __getitem__(self, slices: Any) -> MaybeScalar:
        from tegula.language.indexing import subscript

        return subscript(self, slices)

    @property
    def T(self) -> tensor | Any:
        return self.trans()

    if TYPE_CHECKING:  # The front end gives these their meaning.

        def __setitem__(self, slices: Any, value: Any) -> None: ...
        def __abs__(self) -> MaybeScalar: ...

    __iter__ = None
    __hash__ = object.__hash__
    __array_ufunc__ = None
    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __pow__, __rpow__ = _operator("**"), _operator("**", True)
    __matmul__, __rmatmul__ = _operator("@"), _operator("@", True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__: ClassVar[Callable[[Any, Any], MaybeScalar]] = _operator("==")
    __ne__: ClassVar[Callable[[Any, Any], MaybeScalar]] = _operator("!=")
    __rlt__, __rle__, __rgt__, __rge__, __req__, __rne__ = __gt__, __ge__, __lt__, __le__, __eq__, __ne__
    __neg__, __pos__, __invert__ = _unary_operator("-"), _unary_operator("+"), _unary_operator("~")
    __not__ = _unary_operator("not")
    logical_and, logical_or = _operator("and"), _operator("or")


# mypy gives a variable one type, so after `total = 0.0` it would refuse `total = tl.sum(x)` if that were a
# tensor. It alone takes this branch.
MYPY = False
if MYPY:
    MaybeScalar: TypeAlias = Any
else:
    MaybeScalar: TypeAlias = tensor


class Composite(base_value, abc.ABC):
    """A value with parts, such as a block pointer. Loops and branches carry it part by part."""

    @abc.abstractmethod
    def parts(self) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def with_parts(self, parts: Sequence[Any]) -> Composite: ...


@dataclass(frozen=True)
class Undefined:
    """A variable or a field with no single meaning after control flow. Only reading it is an error."""

    reason: str


def method(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result | Any]:
    """A builtin that is also a method of tensors."""
    made = function if is_builtin(function) else builtin(function)
    setattr(tensor, function.__name__, made)
    return made


_block_type = functools.lru_cache(maxsize=1024)(dtypes.block_type)


def value_type(dtype: DType, shape: Sequence[int]) -> DType:
    return _block_type(dtype, tuple(shape)) if shape else dtype


def ir_type(dtype: DType, shape: Sequence[int] = ()) -> Any:
    import tegula.ir

    _check_limits(shape)
    return tegula.ir.make_type(dtypes.ir_name(dtype), shape)


def _check_limits(shape: Sequence[int]) -> None:
    if len(shape) > MAX_TILE_AXES:
        raise CompilationError(f"a tile has {len(shape)} axes, and the limit is {MAX_TILE_AXES}")
    if math.prod(shape) > MAX_TILE_ELEMENTS:
        raise CompilationError(
            f"a tile of shape {list(shape)} has {math.prod(shape)} elements, "
            f"and the limit is {MAX_TILE_ELEMENTS}"
        )


def check_constant_size(size: int) -> None:
    if size > MAX_CONSTANT_SIZE:
        raise CompilationError(
            f"this constant would pass the limit of {MAX_CONSTANT_SIZE} bits, characters or items"
        )


def emit(
    kind: type[Operation], operands: Sequence[tensor], dtype: DType, shape: Sequence[int], /, **attrs: Any
) -> tensor:
    """Adds an operation with one result to the kernel."""
    handles = [operand.handle for operand in operands]
    tracer().count_operation()
    op = tracer().builder.create(kind, handles, [ir_type(dtype, shape)], attrs)
    return tensor(op.result, value_type(dtype, shape))


def emit_effect(kind: type[Operation], operands: Sequence[tensor], /, **attrs: Any) -> None:
    """Adds an operation with no result to the kernel."""
    tracer().count_operation()
    tracer().builder.create(kind, [operand.handle for operand in operands], (), attrs)


def describe(value: Any) -> str:
    """What was found, for an error message."""
    if isinstance(value, tensor):
        return f"a run-time {value}"
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    return "None" if value is None else f"the {type(value).__name__} {value!r}"[:200]


def static_value(value: Any) -> Any:
    """`value`, or the number in it if it is a scalar that the compiler knows."""
    if isinstance(value, tensor):
        return value if value.known is None else value.known
    return value.value if isinstance(value, constexpr) else value


def constant_int(value: Any, role: str) -> int:
    if not isinstance(number := static_value(value), int):
        hint = " (annotate the parameter with tl.constexpr)" * isinstance(number, tensor)
        raise CompilationError(f"{role} must be a compile-time integer{hint}, but is {describe(value)}")
    return int(number)


def constant_ints(values: Any, role: str) -> tuple[int, ...]:
    """Integers given as `f(2, 3)`, `f((2, 3))` or `f(2)`."""
    if not isinstance(values, (tuple, list)):
        values = (values,)
    elif len(values) == 1 and isinstance(values[0], (tuple, list)):
        values = values[0]
    return tuple(constant_int(value, role) for value in values)


def constant_shape(sizes: Any) -> Shape:
    shape = constant_ints(sizes, "each size of a shape")
    if any(size < 1 for size in shape):
        raise CompilationError(f"the sizes of a tile must be positive, but are {list(shape)}")
    _check_limits(shape)
    return shape


def constant_axis(axis: Any, rank: int) -> int:
    number = constant_int(axis, "an axis")
    if not -rank <= number < rank:
        raise CompilationError(f"axis {number} does not exist in a value with {rank} axes")
    return number % rank


def constant_choice(value: Any, role: str, choices: Sequence[Any]) -> Any:
    if isinstance(value := static_value(value), tensor) or value not in choices:
        raise CompilationError(
            f"{role} must be one of {', '.join(map(repr, choices))}, but is {describe(value)}"
        )
    return value


def constant_flag(value: Any, role: str) -> bool:
    if not isinstance(flag := static_value(value), (int, type(None))):
        raise CompilationError(f"{role} must be True or False at compile time, but is {describe(value)}")
    return bool(flag)


def constant_text(value: Any, role: str) -> str:
    if not isinstance(value, str):
        raise CompilationError(f"{role} must be a string, but is {describe(value)}")
    return value.encode(errors="backslashreplace").decode()


def constant_dtype(value: Any, role: str = "dtype") -> DType:
    if not isinstance(value, DType) or value == dtypes.void:
        raise CompilationError(f"{role} must be a type such as tl.float32, but is {describe(value)}")
    dtypes.ir_name(value.scalar)
    return value.scalar
