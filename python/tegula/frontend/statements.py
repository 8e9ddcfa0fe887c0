"""Executes statements."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tegula.errors import CompilationError
from tegula.frontend.calls import at_compile_time, compile_time
from tegula.frontend.control_flow import branch, conditional_loop, truth, unless_skipped, unrolled_loop
from tegula.frontend.expressions import (
    apply_binary,
    assign,
    call_context_manager,
    discard,
    evaluate,
    iterate,
    run_time,
)
from tegula.frontend.frames import NO_JUMP, RESULT, SKIP, STOP, Frame, plain
from tegula.frontend.names import names_of
from tegula.frontend.ranges import range_loop
from tegula.language import loops
from tegula.language.debugging import device_assert
from tegula.language.extensions import among_wrapped
from tegula.language.source import is_constexpr_annotation
from tegula.language.tiles import tensor


def execute(statements: Sequence[ast.stmt], frame: Frame) -> None:
    for position, statement in enumerate(statements):
        with frame.at(statement):
            if frame.variables[SKIP] is not False:
                unless_skipped(frame, lambda rest=statements[position:]: execute(rest, frame))  # type: ignore[misc]
                return
            rule = _RULES.get(type(statement))
            if rule is None:
                raise CompilationError(
                    f"a kernel cannot hold this kind of statement ({type(statement).__name__})"
                )
            rule(statement, frame)


def _assign(node: ast.Assign, frame: Frame) -> None:
    value = evaluate(node.value, frame)
    for target in node.targets:
        # A number that goes into a tile or a field takes its type from there.
        is_part = isinstance(target, (ast.Subscript, ast.Attribute))
        assign(target, value if is_part else _as_declared(target, value, frame), frame)


def _as_declared(target: ast.expr, value: Any, frame: Frame) -> Any:
    if isinstance(target, ast.Name) and target.id in frame.declared_constants:
        frame.declared_constants.remove(target.id)
        return compile_time(value)
    parts = getattr(target, "elts", ())
    if frame.declared_constants and isinstance(value, tuple) and parts and len(parts) == len(value):
        return tuple(_as_declared(*pair, frame) for pair in zip(parts, value, strict=True))
    return run_time(value)


def _assign_annotated(node: ast.AnnAssign, frame: Frame) -> None:
    is_constant = is_constexpr_annotation(ast.unparse(node.annotation))
    if node.value is not None:
        assign(node.target, (compile_time if is_constant else run_time)(evaluate(node.value, frame)), frame)
    elif is_constant:
        frame.declared_constants.add(ast.unparse(node.target))


def _assign_augmented(node: ast.AugAssign, frame: Frame) -> None:
    value = apply_binary(node.op, evaluate(node.target, frame), evaluate(node.value, frame))
    assign(node.target, run_time(value), frame)


def _condition(node: ast.expr, frame: Frame) -> Any:
    value = evaluate(node, frame)
    with frame.at(node):
        return truth(value.condition if isinstance(value, loops.condition) else value)


def _assert(node: ast.Assert, frame: Frame) -> None:
    holds = evaluate(node.test, frame)
    message = evaluate(node.msg, frame) if node.msg else ast.unparse(node.test)
    device_assert(holds if isinstance(holds, tensor) else bool(holds), str(message))


def _if(node: ast.If, frame: Frame) -> None:
    condition = _condition(node.test, frame)
    frame.budget.decisions += isinstance(condition, bool)
    branch(frame, condition, lambda: execute(node.body, frame), lambda: execute(node.orelse, frame))


def _holds(statements: Sequence[ast.AST], jump: type) -> bool:
    """Whether a `break` or `return` in these statements can end the loop whose body they are."""
    return any(
        isinstance(node, jump)
        or (
            not (jump is not ast.Return and isinstance(node, (ast.For, ast.While)))
            and _holds(list(ast.iter_child_nodes(node)), jump)
        )
        for node in statements
        if not isinstance(node, ast.expr)
    )


def _refuse_else(node: ast.For | ast.While) -> None:
    if node.orelse:
        raise CompilationError("a loop in a kernel cannot have an `else`")


def _for(node: ast.For, frame: Frame) -> None:
    _refuse_else(node)
    source = evaluate(node.iter, frame)
    if isinstance(source, loops.range):
        if not isinstance(node.target, ast.Name):
            raise CompilationError("the variable of a loop over a range must be one name")
        ends_early = _holds(node.body, ast.Break) or _holds(node.body, ast.Return)
        assigned = names_of(node).assigned
        range_loop(
            frame, node, node.target.id, source, assigned, ends_early, lambda: execute(node.body, frame)
        )
        return

    def body(item: Any) -> None:
        assign(node.target, item, frame)
        execute(node.body, frame)

    with frame.at(node.iter):
        items = iterate(source, frame)
    unrolled_loop(frame, items, body)


def _while(node: ast.While, frame: Frame) -> None:
    _refuse_else(node)
    assigned = names_of(node).assigned
    conditional_loop(
        frame, node, assigned, lambda: _condition(node.test, frame), lambda: execute(node.body, frame)
    )
    endless = isinstance(node.test, ast.Constant) and node.test.value and not _holds(node.body, ast.Break)
    if endless and RESULT in frame.variables:
        frame.variables |= dict.fromkeys(NO_JUMP, True)


def _with(node: ast.With, frame: Frame) -> None:
    """Context managers are Python's, and run while the kernel compiles."""
    if any(_holds(node.body, jump) for jump in (ast.Return, ast.Break, ast.Continue)):
        raise CompilationError("a `with` in a kernel cannot hold a `return`, `break` or `continue`")
    managers = []
    for item in node.items:
        call = item.context_expr
        if not isinstance(call, ast.Call):
            raise CompilationError("a `with` in a kernel needs a call that makes a context manager")
        managers.append(manager := call_context_manager(call, frame))
        entered = plain(at_compile_time(among_wrapped, operator.methodcaller("__enter__"), manager))
        if item.optional_vars is not None:
            assign(item.optional_vars, entered, frame)
    execute(node.body, frame)
    for manager in reversed(managers):
        at_compile_time(among_wrapped, operator.methodcaller("__exit__", None, None, None), manager)


def leave_function(result: Any, frame: Frame) -> None:
    frame.variables |= {RESULT: result, **dict.fromkeys(NO_JUMP, True)}


_RULES: dict[type, Callable[[Any, Frame], object]] = {
    ast.Assign: _assign,
    ast.AnnAssign: _assign_annotated,
    ast.AugAssign: _assign_augmented,
    ast.Expr: lambda node, frame: discard(node.value, frame),
    ast.Assert: _assert,
    ast.Pass: lambda node, frame: None,
    ast.If: _if,
    ast.For: _for,
    ast.While: _while,
    ast.With: _with,
    ast.Break: lambda node, frame: frame.variables.update({SKIP: True, STOP: True}),
    ast.Continue: lambda node, frame: frame.variables.update({SKIP: True}),
    ast.Return: lambda node, frame: leave_function(node.value and evaluate(node.value, frame), frame),
}
