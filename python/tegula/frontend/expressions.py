"""Evaluates expressions. The syntax is handled here; typing rules are in `tegula.language`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tegula.errors import CompilationError
from tegula.frontend.calls import at_compile_time, attribute, check_called_by_name, special_method
from tegula.frontend.control_flow import branch
from tegula.frontend.frames import Frame, plain
from tegula.frontend.inspection import pause
from tegula.frontend.limits import checked_size
from tegula.language import loops, operators
from tegula.language.aggregates import with_fields
from tegula.language.casts import to_tensor
from tegula.language.constants import rebuild_sequence
from tegula.language.extensions import call_extension
from tegula.language.indexing import with_item
from tegula.language.tiles import Undefined, describe, static_value, tensor
from tegula.language.tracing import tracer

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: lambda a, b: static_value(a) is static_value(b),
    ast.IsNot: lambda a, b: static_value(a) is not static_value(b),
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}
_UNARY: dict[type, tuple[str, Callable[[Any], Any]]] = {
    ast.USub: ("__neg__", operator.neg),
    ast.UAdd: ("__pos__", operator.pos),
    ast.Invert: ("__invert__", operator.invert),
    ast.Not: ("__not__", lambda x: operators.unary("not", x) if isinstance(x, tensor) else not x),
}


def evaluate(node: ast.expr, frame: Frame) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):  # The most common node makes no operation, so it needs no location.
        try:
            return frame.read(node.id)
        except CompilationError as error:
            frame.blame(node, error)
            raise
    with frame.at(node):
        rule = _RULES.get(type(node))
        if rule is None:
            raise CompilationError(f"a kernel cannot hold this kind of expression ({type(node).__name__})")
        return rule(node, frame)


_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def _overloaded(left: Any, right: Any, name: str, reflected: str) -> Any:
    """What a user's class makes of an operator, or else `NotImplemented`."""
    sides = [(left, right, name), (right, left, reflected)]
    if type(right) is not type(left) and isinstance(right, type(left)):
        sides.reverse()
    for owner, other, each in sides:
        method = special_method(owner, each)
        if method is not None and (result := tracer().call(method, (other,), {})) is not NotImplemented:
            return result
    return NotImplemented


def _apply_unary(node: ast.UnaryOp, frame: Frame) -> Any:
    value, (name, function) = evaluate(node.operand, frame), _UNARY[type(node.op)]
    method = special_method(value, name)
    return at_compile_time(function, value) if method is None else tracer().call(method, (), {})


def apply_binary(op: ast.AST, left: Any, right: Any) -> Any:
    if isinstance(op, (ast.Eq, ast.NotEq)) and (left is None or right is None):
        return (left is right) == isinstance(op, ast.Eq)
    name = _BINARY[type(op)].__name__.strip("_")
    result = _overloaded(left, right, f"__{name}__", f"__{_MIRRORED.get(name, 'r' + name)}__")
    if result is not NotImplemented:
        return result
    if isinstance(left, (tuple, str)) or isinstance(right, (tuple, str)):
        left, right = static_value(left), static_value(right)
    return at_compile_time(_BINARY[type(op)], left, right)


def _connect(word: str, operands: Sequence[Callable[[], Any]]) -> Any:
    """`and` or `or`: constants short-circuit as in Python, and run-time values combine per element."""
    combined = value = None
    method = f"logical_{word}"
    for operand in operands:
        value = operand()
        if isinstance(static_value(value), tensor) or special_method(value, method):
            result = value if combined is None else _overloaded(combined, value, method, method)
            combined = operators.binary(word, combined, value) if result is NotImplemented else result
        elif bool(value) == (word == "or"):
            return value
    return value if combined is None else combined


def _boolean(node: ast.BoolOp, frame: Frame) -> Any:
    operands = [lambda value=value: evaluate(value, frame) for value in node.values]
    return _connect("and" if isinstance(node.op, ast.And) else "or", operands)


def _compare(node: ast.Compare, frame: Frame) -> Any:
    values = [evaluate(node.left, frame)]

    def link(op: ast.cmpop, right: ast.expr) -> Any:
        values.append(evaluate(right, frame))
        return apply_binary(op, *values[-2:])

    return _connect(
        "and", [lambda pair=pair: link(*pair) for pair in zip(node.ops, node.comparators, strict=True)]
    )


def _conditional(node: ast.IfExp, frame: Frame) -> Any:
    def choose(arm: ast.expr) -> None:
        value = evaluate(arm, frame)
        frame.variables["$chosen"] = value

    condition = evaluate(node.test, frame)
    frame.budget.decisions += not isinstance(static_value(condition), tensor)
    branch(frame, condition, lambda: choose(node.body), lambda: choose(node.orelse))
    chosen = frame.variables.pop("$chosen")
    if isinstance(chosen, Undefined):
        raise CompilationError(f"the two sides of this expression do not agree: {chosen.reason}")
    return chosen


def _items(nodes: Sequence[ast.expr], frame: Frame) -> tuple[Any, ...]:
    items: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items += iterate(evaluate(node.value, frame), frame)
        else:
            items.append(evaluate(node, frame))
    return checked_size(tuple(items))


def iterate(value: Any, frame: Frame) -> Sequence[Any]:
    """The items of something that is unrolled at compile time."""
    if isinstance(value, (loops.range, loops.static_range)):
        value = at_compile_time(value.constants)
    elif not isinstance(value, tuple):
        raise CompilationError(f"expected a range or a tuple, but found {describe(value)}")
    frame.budget.unroll(
        max(0, -((value.start - value.stop) // value.step)) if isinstance(value, range) else len(value)
    )
    return value


def _parts_of(node: ast.Call, frame: Frame) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    function, args = evaluate(node.func, frame), _items(node.args, frame)
    kwargs: dict[str, Any] = {}
    for keyword in node.keywords:
        value = evaluate(keyword.value, frame)
        kwargs.update({keyword.arg: value} if keyword.arg else at_compile_time(dict, value))
    return function, args, kwargs


def call_context_manager(node: ast.Call, frame: Frame) -> Any:
    with frame.at(node):
        return at_compile_time(call_extension, *_parts_of(node, frame))


def _call(node: ast.Call, frame: Frame, is_used: bool = True) -> Any:
    function, args, kwargs = _parts_of(node, frame)
    if function is breakpoint:
        return pause(frame)
    if isinstance(node.func, ast.Name) and frame.is_bare_global(node.func.id):
        check_called_by_name(function)
    if not is_used and (advice := getattr(function, "must_use_result", False)):
        problem = f"the result of {function.__name__} is not used"
        raise CompilationError(f"{problem}: {advice}" if isinstance(advice, str) else problem)
    result = tracer().call(function, args, kwargs)
    if not is_used and getattr(function, "updates_argument", False) and node.args:
        name = getattr(node.args[0], "id", "")
        if isinstance(frame.variables.get(name), tensor):
            frame.variables[name] = result
    return result


def discard(node: ast.expr, frame: Frame) -> None:
    """An expression that stands as a statement."""
    if isinstance(node, ast.Call):
        with frame.at(node):
            _call(node, frame, is_used=False)
    else:
        evaluate(node, frame)


def run_time(value: Any) -> Any:
    """A number that is assigned to an unannotated name becomes a run-time scalar."""
    if isinstance(value, tuple):
        return rebuild_sequence(value, [run_time(item) for item in value])
    return to_tensor(value) if type(value) in (bool, int, float) else value


def _named(node: ast.NamedExpr, frame: Frame) -> Any:
    assign(node.target, value := run_time(evaluate(node.value, frame)), frame)
    return value


def _subscript(node: ast.Subscript, frame: Frame) -> Any:
    owner, index = evaluate(node.value, frame), evaluate(node.slice, frame)
    if (method := special_method(owner, "__getitem__")) is not None:
        return tracer().call(method, (index,), {})
    if isinstance(owner, tensor):
        return owner[index]
    if isinstance(owner, (int, float)):
        return to_tensor(owner)[index]
    return plain(at_compile_time(operator.getitem, owner, index))


def _slice(node: ast.Slice, frame: Frame) -> slice:
    return slice(*(part and evaluate(part, frame) for part in (node.lower, node.upper, node.step)))


def _comprehension(node: ast.ListComp | ast.GeneratorExp, frame: Frame) -> tuple[Any, ...]:
    outer, results = frame.variables, []
    frame.variables = dict(outer)

    def run(clauses: list[ast.comprehension]) -> None:
        if not clauses:
            results.append(evaluate(node.elt, frame))
            return
        for item in iterate(evaluate(clauses[0].iter, frame), frame):
            assign(clauses[0].target, item, frame)
            if all(evaluate(test, frame) for test in clauses[0].ifs):
                run(clauses[1:])

    run(node.generators)
    frame.variables = outer
    return checked_size(tuple(results))


def _formatted(node: ast.FormattedValue, frame: Frame) -> str:
    value = static_value(evaluate(node.value, frame))
    if node.conversion != -1:
        value = str(value) if node.conversion == ord("s") else repr(value)
    return at_compile_time(format, value, evaluate(node.format_spec, frame) if node.format_spec else "")


def assign(target: ast.expr, value: Any, frame: Frame) -> None:
    with frame.at(target):
        if isinstance(target, ast.Name):
            frame.variables[target.id] = value
        elif isinstance(target, (ast.Tuple, ast.List)):
            for part, item in zip(target.elts, _unpack(target.elts, value), strict=True):
                assign(part.value if isinstance(part, ast.Starred) else part, item, frame)
        elif isinstance(target, ast.Subscript):
            owner, index = evaluate(target.value, frame), evaluate(target.slice, frame)
            assign(target.value, _with_item(owner, index, value), frame)
        elif isinstance(target, ast.Attribute) and ast.unparse(target.value) == frame.under_construction:
            changed = at_compile_time(with_fields, evaluate(target.value, frame), {target.attr: value})
            assign(target.value, changed, frame)
        else:
            advice = ": tl.aggregate_replace makes a changed copy" * isinstance(target, ast.Attribute)
            raise CompilationError(
                f"a kernel can assign only to names, their items and tuples of those{advice}"
            )


def _unpack(targets: Sequence[ast.expr], value: Any) -> tuple[Any, ...]:
    if isinstance(value, (loops.range, loops.static_range)):
        value = at_compile_time(tuple, value)
    star = next((at for at, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    if isinstance(value, tuple) and star is not None and len(value) >= len(targets) - 1:
        end = len(value) - (len(targets) - 1 - star)
        return *value[:star], tuple(value[star:end]), *value[end:]
    if not isinstance(value, tuple) or len(value) != len(targets):
        raise CompilationError(f"expected {len(targets)} values to unpack, but found {describe(value)}")
    return value


def _with_item(owner: Any, index: Any, value: Any) -> Any:
    """Tiles and tuples are values, so assigning to a part makes a new one, for the same name."""
    if isinstance(owner, tensor):
        return with_item(owner, index, value)
    if not isinstance(owner, tuple):
        raise CompilationError(f"cannot assign to an item of {describe(owner)}")
    items = list(owner)
    at_compile_time(operator.setitem, items, index, run_time(value))
    return at_compile_time(rebuild_sequence, owner, items)


_RULES: dict[type, Callable[[Any, Frame], Any]] = {
    ast.Attribute: lambda node, frame: attribute(evaluate(node.value, frame), node.attr),
    ast.BinOp: lambda node, frame: apply_binary(
        node.op, evaluate(node.left, frame), evaluate(node.right, frame)
    ),
    ast.UnaryOp: _apply_unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _conditional,
    ast.Tuple: lambda node, frame: _items(node.elts, frame),
    ast.List: lambda node, frame: _items(node.elts, frame),
    ast.Call: _call,
    ast.NamedExpr: _named,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.ListComp: _comprehension,
    ast.GeneratorExp: _comprehension,
    ast.JoinedStr: lambda node, frame: checked_size("".join(evaluate(part, frame) for part in node.values)),
    ast.FormattedValue: _formatted,
}
