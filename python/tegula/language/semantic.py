"""What a user's builtin gets as `_semantic` and `_generator`: the language, under Triton's names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tegula.language as tl
from tegula import dialects
from tegula.errors import CompilationError
from tegula.language import casts, extensions, operators, promotion, shapes
from tegula.language.constants import unwrap
from tegula.language.dtypes import dtype as DType
from tegula.language.tiles import constant_text, emit_effect
from tegula.language.tracing import tracer

if TYPE_CHECKING:
    from tegula.ir import Value


class IncompatibleTypeErrorImpl(TypeError):
    def __init__(self, type_a: DType, type_b: DType) -> None:
        self.type_a, self.type_b, self.message = type_a, type_b, f"{type_a} and {type_b} do not go together"
        super().__init__(self.message)


class Generator:
    """The front end, as far as a builtin needs it."""

    @property
    def semantic(self) -> TritonSemantic:
        return TritonSemantic()

    @property
    def builder(self) -> Builder:
        return Builder()

    def call_JitFunction(
        self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], caller_context: Any = None
    ) -> Any:
        keywords = {name: unwrap(value) for name, value in kwargs.items()}
        return extensions.wrap(tracer().call(unwrap(fn), unwrap(args), keywords))


_OPERATIONS: dict[str, type[dialects.Operation]] = {
    **{kind.function: kind for kind in dialects.MathFunction.__subclasses__()},
    **{"add": dialects.AddIOp, "sub": dialects.SubIOp, "mul": dialects.MulIOp, "umulhi": dialects.MulHiOp},
    **{
        "sdiv": dialects.DivSIOp,
        "udiv": dialects.DivUIOp,
        "srem": dialects.RemSIOp,
        "urem": dialects.RemUIOp,
    },
    **{"fadd": dialects.AddFOp, "fsub": dialects.SubFOp, "fmul": dialects.MulFOp, "fdiv": dialects.DivFOp},
    **{"frem": dialects.RemFOp, "fneg": dialects.NegFOp, "fabs": dialects.AbsFOp, "fma": dialects.FmaOp},
    **{"and": dialects.AndIOp, "or": dialects.OrIOp, "xor": dialects.XOrIOp, "iabs": dialects.AbsIOp},
    **{"shl": dialects.ShLIOp, "lshr": dialects.ShRUIOp, "ashr": dialects.ShRSIOp},
    **{"maxsi": dialects.MaxSIOp, "maxui": dialects.MaxUIOp, "minsi": dialects.MinSIOp},
    **{"minui": dialects.MinUIOp, "maxnumf": dialects.MaxNumFOp, "minnumf": dialects.MinNumFOp},
    **{"maximumf": dialects.MaximumFOp, "minimumf": dialects.MinimumFOp},
}


class Builder:
    """Works on tensors' handles. It has elementwise operations such as `create_fadd`, and `get_int32`."""

    @property
    def options(self) -> Any:
        return tracer().options

    def __getattr__(self, name: str) -> Callable[..., Any]:
        verb, _, subject = name.partition("_")
        if verb == "create" and subject in _OPERATIONS:
            return functools.partial(_elementwise, _OPERATIONS[subject])
        if verb == "get" and DType.is_dtype(subject):
            return lambda number: casts.filled(unwrap(number), DType(subject)).handle
        raise AttributeError(
            f"the builder has no `{name}`, since Tegula's IR is not Triton's: call tl's functions instead"
        )

    def create_assert(self, condition: Value, message: str) -> None:
        """Unlike `tl.device_assert`, it is kept in every build."""
        emit_effect(
            dialects.AssertOp, [tl.tensor(condition, tl.int1)], message=constant_text(message, "text")
        )

    def create_barrier(self) -> None:
        tl.debug_barrier()

    def create_select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return _verified(tracer().builder.select(condition, if_true, if_false))

    def create_bitcast(self, value: Value, type: Any) -> Value:
        return _verified(tracer().builder.op(dialects.BitcastOp, value, type=type))

    def create_splat(self, type: Any, value: Value) -> Value:
        return _verified(tracer().builder.op(dialects.SplatOp, value, type=type))


def _elementwise(kind: type[dialects.Operation], *handles: Value) -> Value:
    tracer().count_operation()
    return _verified(tracer().builder.op(kind, *handles))


def _verified(result: Value) -> Value:
    """No typing rule stands between a builtin and the IR, so a mistake in it is caught here."""
    from tegula import ir

    op = ir.made_by(result, ir.Operation)
    try:
        op.raw.verify()
    except ir.mlir.MLIRError:
        types = ", ".join(str(each.type) for each in op.operands)
        raise CompilationError(
            f"a builtin asked for {op.NAME} on ({types}), which it does not take"
        ) from None
    return result


def _operator(symbol: str) -> Callable[..., tl.tensor]:
    def apply(self: TritonSemantic, input: Any, other: Any) -> tl.tensor:
        return operators.binary(symbol, input, other)

    return apply


def _unary(symbol: str) -> Callable[..., tl.tensor]:
    def apply(self: TritonSemantic, input: Any) -> tl.tensor:
        return operators.unary(symbol, tl.to_tensor(input))

    return apply


def _shift_right(signed: bool) -> Callable[..., tl.tensor]:
    def apply(self: TritonSemantic, input: Any, other: Any) -> tl.tensor:
        x, n = promotion.meet(promotion.operation_type(input, other), input, other)
        read_as = tl.dtypes.integer_type(casts.to_integers(x, "what is shifted").dtype.int_bitwidth, signed)
        return (x.to(read_as) >> n.to(read_as)).to(x.dtype)

    return apply


def _atomic(update: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, ptr, val, mask, sem, scope: update(ptr, val, mask, sem, scope)


def _on_descriptor(name: str) -> Callable[..., Any]:
    return lambda self, desc, value, offsets: getattr(desc, name)(offsets, value)


def _among_wrapped_values(cls: Any) -> Any:
    def adapt(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = extensions.call_from_extension(method, args, kwargs)
            return extensions.wrap(result) if isinstance(result, (tl.tensor, tuple)) else result

        return call

    for name, member in list(vars(cls).items()):
        if callable(member) and not name.startswith("_") and not isinstance(member, type):
            setattr(cls, name, adapt(member))
    return cls


def _hints(policy: Any) -> dict[str, str]:
    return {name: getattr(policy, name, "") for name in ("cache_modifier", "eviction_policy")}


@_among_wrapped_values
class TritonSemantic:
    """Each method is the function or operator of `tl` that means the same."""

    tensor, lang = tl.tensor, tl

    def __init__(self, builder: Any = None) -> None:
        self.builder = builder or Builder()

    truediv, floordiv, mod = _operator("/"), _operator("//"), _operator("%")
    and_, or_, xor_, shl = _operator("&"), _operator("|"), _operator("^"), _operator("<<")
    logical_and, logical_or = _operator("and"), _operator("or")
    less_than, less_equal, equal = _operator("<"), _operator("<="), _operator("==")
    greater_than, greater_equal, not_equal = _operator(">"), _operator(">="), _operator("!=")
    plus, minus, invert, not_ = _unary("+"), _unary("-"), _unary("~"), _unary("not")
    ashr, lshr = _shift_right(signed=True), _shift_right(signed=False)
    atomic_add, atomic_max, atomic_min = map(_atomic, (tl.atomic_add, tl.atomic_max, tl.atomic_min))
    atomic_and, atomic_or, atomic_xor = map(_atomic, (tl.atomic_and, tl.atomic_or, tl.atomic_xor))
    atomic_xchg, atomic_store = map(_atomic, (tl.atomic_xchg, tl.atomic_store))
    descriptor_store, descriptor_atomic_add = _on_descriptor("store"), _on_descriptor("atomic_add")
    descriptor_atomic_max, descriptor_atomic_min = map(_on_descriptor, ("atomic_max", "atomic_min"))
    descriptor_atomic_and, descriptor_atomic_or = map(_on_descriptor, ("atomic_and", "atomic_or"))
    descriptor_atomic_xor = _on_descriptor("atomic_xor")

    def make_tensor(self, handle: Value, type: DType) -> tl.tensor:
        return tl.tensor(handle, type)

    def wrap_tensor(self, x: Value, scalar_ty: DType, ret_shape: Any) -> tl.tensor:
        return tl.tensor(x, tl.block_type(scalar_ty, ret_shape) if ret_shape else scalar_ty)

    def to_tensor(self, x: Any, check_type: bool = True) -> Any:
        return tl.to_tensor(x) if check_type or isinstance(x, (int, float)) else x

    def to_inline_asm_operand(self, arg: Any) -> tl.tensor:
        return tl.to_tensor(arg)

    def to_tensor_type(self, x: Any) -> DType:
        return (
            x if isinstance(x, DType) else casts.type_of(x.value if isinstance(x, tl.constexpr_type) else x)
        )

    def integer_promote_impl(self, a_ty: DType, b_ty: DType) -> DType:
        return promotion.common_type(a_ty, b_ty)

    def computation_type_impl(
        self, a_ty: DType, a_is_scalar: bool, b_ty: DType, b_is_scalar: bool, div_or_mod: bool
    ) -> DType:
        literal, other = (a_ty, b_ty) if a_is_scalar else (b_ty, a_ty)
        yields = a_is_scalar != b_is_scalar and literal.kind().value <= other.kind().value
        found = other if yields else promotion.common_type(a_ty, b_ty)
        return promotion.common_type(found, tl.float32) if div_or_mod and found.is_floating() else found

    def binary_op_type_checking_impl(
        self,
        lhs: Any,
        rhs: Any,
        allow_lhs_ptr: bool = False,
        allow_rhs_ptr: bool = False,
        arithmetic_check: bool = True,
        div_or_mod: bool = False,
    ) -> Any:
        for side, is_allowed in ((lhs, allow_lhs_ptr), (rhs, allow_rhs_ptr)):
            if not is_allowed and casts.type_of(side).is_ptr():
                casts.to_numbers(side, "this operation")
        if not arithmetic_check or casts.type_of(lhs).is_ptr() or casts.type_of(rhs).is_ptr():
            return tl.broadcast(lhs, rhs)
        found = promotion.operation_type(lhs, rhs)
        widens = div_or_mod and found.is_floating()
        return tuple(promotion.meet(promotion.common_type(found, tl.float32) if widens else found, lhs, rhs))

    def bitwise_op_type_checking_impl(self, input: Any, other: Any) -> Any:
        return tuple(
            casts.to_integers(x, "an operand") for x in self.binary_op_type_checking_impl(input, other)
        )

    def ternary_op_type_checking_impl(self, a: Any, b: Any, c: Any) -> Any:
        return tuple(promotion.meet(promotion.operation_type(a, b, c), a, b, c))

    def program_id(self, axis: int) -> tl.tensor:
        return tl.program_id(axis)

    def num_programs(self, axis: int) -> tl.tensor:
        return tl.num_programs(axis)

    def add(self, input: Any, other: Any, sanitize_overflow: bool) -> tl.tensor:
        return tl.add(input, other, sanitize_overflow)

    def sub(self, input: Any, other: Any, sanitize_overflow: bool) -> tl.tensor:
        return tl.sub(input, other, sanitize_overflow)

    def mul(self, input: Any, other: Any, sanitize_overflow: bool) -> tl.tensor:
        return tl.mul(input, other, sanitize_overflow)

    def fdiv(self, input: Any, other: Any, ieee_rounding: bool, approx: bool = False) -> tl.tensor:
        return tl.fdiv(input, other, ieee_rounding, approx)

    def minimum(self, x: Any, y: Any, propagate_nan: tl.PropagateNan) -> tl.tensor:
        return tl.minimum(x, y, propagate_nan)

    def maximum(self, x: Any, y: Any, propagate_nan: tl.PropagateNan) -> tl.tensor:
        return tl.maximum(x, y, propagate_nan)

    def clamp(self, x: Any, min: Any, max: Any, propagate_nan: tl.PropagateNan) -> tl.tensor:
        return tl.clamp(x, min, max, propagate_nan)

    def where(self, condition: Any, x: Any, y: Any) -> tl.tensor:
        return tl.where(condition, x, y)

    def arange(self, start: int, end: int, *, ret_ty: Any = None) -> tl.tensor:
        return tl.arange(start, end)

    def scalar_constant(self, value: Any, dtype: DType) -> tl.tensor:
        return tl.full((), value, dtype)

    make_scalar = scalar_constant

    def full(self, shape: Any, value: Any, dtype: DType) -> tl.tensor:
        return tl.full(shape, value, dtype)

    def splat(self, value: Any, shape: Any) -> tl.tensor:
        return tl.broadcast_to(value, shape)

    def unsplat(self, value: Any) -> tl.tensor:
        return shapes.item(value)

    def reshape(self, input: Any, dst_shape: Any, can_reorder: bool) -> tl.tensor:
        return tl.reshape(input, dst_shape)

    def expand_dims(self, input: Any, axis: int) -> tl.tensor:
        return tl.expand_dims(input, axis)

    def cat(self, lhs: Any, rhs: Any, can_reorder: bool) -> tl.tensor:
        return tl.cat(lhs, rhs)

    def join(self, a: Any, b: Any) -> tl.tensor:
        return tl.join(a, b)

    def split(self, a: Any) -> Any:
        return tl.split(a)

    def permute(self, input: Any, dims: Any) -> tl.tensor:
        return tl.permute(input, dims)

    def broadcast_impl_shape(self, input: Any, shape: Any) -> tl.tensor:
        return tl.broadcast_to(input, shape)

    def broadcast_impl_value(self, lhs: Any, rhs: Any) -> Any:
        return tl.broadcast(lhs, rhs)

    def broadcast_tensors(self, *inputs: Any) -> Any:
        return tuple(shapes.broadcast_all(*map(tl.to_tensor, inputs))) if inputs else ()

    def gather(self, src: Any, index: Any, axis: int) -> tl.tensor:
        return tl.gather(src, index, axis)

    def histogram(self, input: Any, num_bins: int, mask: Any) -> tl.tensor:
        return tl.histogram(input, num_bins, mask)

    def bitcast(self, input: Any, dst_ty: DType) -> tl.tensor:
        return tl.cast(input, dst_ty, bitcast=True)

    def cast(self, input: Any, dst_ty: DType, fp_downcast_rounding: str | None = None) -> tl.tensor:
        return tl.cast(input, dst_ty, fp_downcast_rounding)

    def load(self, ptr: Any, mask: Any, other: Any, cache_policy: Any, is_volatile: bool) -> tl.tensor:
        return tl.load(ptr, mask, other, volatile=is_volatile, **_hints(cache_policy))

    def store(self, ptr: Any, val: Any, mask: Any, cache_policy: Any) -> None:
        tl.store(ptr, val, mask, **_hints(cache_policy))

    def atomic_load(self, ptr: Any, mask: Any, sem: str, scope: str) -> tl.tensor:
        return tl.atomic_load(ptr, mask, sem, scope)

    def atomic_cas(self, ptr: Any, cmp: Any, val: Any, sem: str, scope: str) -> tl.tensor:
        return tl.atomic_cas(ptr, cmp, val, sem, scope)

    def atomic_poll(self, ptr: Any, expected: Any, sem: str, scope: str, timeout_ns: Any) -> tl.tensor:
        return tl.atomic_poll(ptr, expected, sem, scope, timeout_ns)

    def make_tensor_descriptor(
        self, base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
    ) -> tl.tensor_descriptor:
        return tl.make_tensor_descriptor(base, shape, strides, block_shape, padding_option)

    def descriptor_load(self, desc: Any, offsets: Any, cache_policy: Any) -> tl.tensor:
        return tl.load_tensor_descriptor(desc, offsets)

    def descriptor_gather(
        self, desc: Any, x_offsets: Any, y_offset: Any, cache_modifier: str, eviction_policy: str
    ) -> tl.tensor:
        return desc.gather(x_offsets, y_offset)

    def descriptor_scatter(self, desc: Any, value: Any, x_offsets: Any, y_offset: Any) -> None:
        desc.scatter(value, x_offsets, y_offset)

    def dot(
        self, lhs: Any, rhs: Any, acc: Any, input_precision: Any, max_num_imprecise_acc: Any, out_dtype: Any
    ) -> tl.tensor:
        return tl.dot(lhs, rhs, acc, input_precision, None, max_num_imprecise_acc, out_dtype)

    def dot_scaled(self, *args: Any, **kwargs: Any) -> tl.tensor:
        return tl.dot_scaled(*args, **kwargs)

    def multiple_of(self, x: Any, values: Any) -> tl.tensor:
        return tl.multiple_of(x, values)

    def max_contiguous(self, x: Any, values: Any) -> tl.tensor:
        return tl.max_contiguous(x, values)

    def max_constancy(self, x: Any, values: Any) -> tl.tensor:
        return tl.max_constancy(x, values)

    def assume(self, cond: Any) -> None:
        tl.assume(cond)

    def debug_barrier(self) -> None:
        tl.debug_barrier()

    def grid_dependency_wait(self) -> None:
        tl.extra.cuda.gdc_wait()

    def grid_dependency_launch_dependents(self) -> None:
        tl.extra.cuda.gdc_launch_dependents()

    def device_print(self, prefix: str, args: Any, hex: bool) -> None:
        tl.device_print(prefix, *args, hex=hex)

    def device_assert(self, cond: Any, msg: str, mask: Any) -> None:
        tl.device_assert(cond, msg, mask)
