"""Run-time branches and loops: which variables they carry, and in what form."""

from __future__ import annotations

import ast
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.frontend.frames import NO_JUMP, RESULT, RETURNED, SKIP, STOP, Frame
from tegula.frontend.merging import (
    UNREAD,
    Form,
    flatten,
    form_of,
    join,
    rebuild,
    shared_constant,
    signature_of,
)
from tegula.frontend.names import names_of
from tegula.ir import Value
from tegula.language.casts import cast
from tegula.language.dtypes import int1
from tegula.language.shapes import reshape
from tegula.language.tiles import Undefined, static_value, tensor, value_type

Thunk = Callable[[], object]
LoopNode = ast.For | ast.While
_REMEMBERED_INPUTS = 8


def truth(value: Any) -> bool | tensor:
    """A condition, as a Python bool if it is known."""
    value = static_value(value)
    if not isinstance(value, tensor):
        return bool(value)
    if value.numel != 1:
        raise CompilationError(f"a condition must be a scalar, but is {value}: use tl.where for tiles")
    return cast(reshape(value, ()), int1)


def branch(frame: Frame, condition: Any, then: Thunk, otherwise: Thunk) -> None:
    """Runs one of two pieces of code. Of a known condition, the other is never looked at."""
    condition = truth(condition)
    if isinstance(condition, bool):
        (then if condition else otherwise)()
        return

    before, builder = frame.variables, frame.builder
    placeholder, *blocks = builder.open_branches()
    outcomes = []
    for block, run in zip(blocks, (then, otherwise), strict=True):
        frame.variables = dict(before)
        with builder.at(block):
            run()
        outcomes.append(frame.variables)

    merged: dict[str, Any] = {}
    forms: dict[str, Form] = {}
    yielded: tuple[list[Value], list[Value]] = [], []
    for name in outcomes[0] | outcomes[1]:
        if name in before and all(outcome.get(name) is before[name] for outcome in outcomes):
            merged[name] = before[name]
            continue
        values = [_value_at_exit(outcome, name) for outcome in outcomes]
        if not (live := [value for value in values if value is not UNREAD]):
            continue
        with builder.at(placeholder):
            known = shared_constant(live)
        if known is not None:
            merged[name] = known
            continue
        try:
            forms[name] = join(form_of(live[0]), form_of(live[-1]))
        except CompilationError as error:
            merged[name] = Undefined(error.message)
            continue
        for block, value, handles in zip(blocks, values, yielded, strict=True):
            with builder.at(block):
                handles += flatten(value, forms[name])
    results = iter(builder.close_branches(placeholder, condition.handle, yielded))
    frame.variables = merged | {name: rebuild(form, results) for name, form in forms.items()}


def _value_at_exit(variables: dict[str, Any], name: str) -> Any:
    if name.startswith("$"):
        return variables.get(name, UNREAD)
    if variables[RETURNED] is True:
        return UNREAD
    value = variables.get(name, Undefined("it is assigned on only some of the paths that lead here"))
    return UNREAD if variables[SKIP] is True and isinstance(value, Undefined) else value


def unless_skipped(frame: Frame, run: Thunk) -> None:
    """Runs code that an earlier `break`, `continue` or `return` may have jumped over."""

    def skipped() -> None:
        frame.variables |= {SKIP: True} if frame.loop_depth else dict.fromkeys(NO_JUMP, True)

    def reached() -> None:
        frame.variables |= NO_JUMP
        run()

    branch(frame, frame.variables[SKIP], skipped, reached)


def unrolled_loop(frame: Frame, items: Sequence[Any], body: Callable[[Any], None]) -> None:
    frame.loop_depth += 1
    for item in frame.budget.forecasting(items):
        frame.variables[SKIP] = frame.variables[STOP]
        if frame.variables[SKIP] is True:
            break
        unless_skipped(frame, lambda item=item: body(item))  # type: ignore[misc]
    frame.loop_depth -= 1
    _leave_loop(frame)


def _leave_loop(frame: Frame) -> None:
    frame.variables[SKIP] = frame.variables[STOP] = frame.variables[RETURNED]


def counted_loop(
    frame: Frame,
    node: LoopNode,
    assigned: Iterable[str],
    bounds: Sequence[tensor],
    body: Callable[[tensor], None],
    attributes: dict[str, Any],
) -> None:
    """An `scf.for` from a lower to an upper bound, by a positive step."""
    builder = frame.builder

    def build(initial: list[Value], enter: Callable[[Any], None]) -> dialects.Loop:
        types = [value.type for value in initial]
        loop = builder.create(
            dialects.ForOp, [b.handle for b in bounds] + initial, types, attributes, regions=1
        )
        block = builder.add_block(loop.regions[0], [bounds[0].handle.type, *types])
        with builder.at(block):
            index, *carried = block.arguments
            enter(carried)
            body(tensor(index, value_type(bounds[0].dtype, ())))
        return loop

    _build_loop(frame, node, assigned, build)


def conditional_loop(
    frame: Frame, node: LoopNode, assigned: Iterable[str], test: Callable[[], Any], body: Thunk
) -> None:
    """An `scf.while`, which also ends on `break` and `return`."""
    builder = frame.builder

    def decide(goes_on: Callable[[], Any]) -> None:
        frame.variables["$test"] = truth(goes_on())

    def build(initial: list[Value], enter: Callable[[Any], None]) -> dialects.Loop:
        types = [value.type for value in initial]
        loop = builder.create(dialects.WhileOp, initial, types, regions=2)
        before, after = (builder.add_block(region, types) for region in loop.regions)
        with builder.at(before):
            enter(before.arguments)
            # After a `break` the test must not run: it may have effects.
            branch(frame, frame.variables[STOP], lambda: decide(bool), lambda: decide(test))
            builder.create(
                dialects.ConditionOp, [cast(frame.variables["$test"], int1).handle, *before.arguments]
            )
        with builder.at(after):
            enter(after.arguments)
            frame.variables |= NO_JUMP
            body()
        return loop

    _build_loop(frame, node, assigned, build)


def _build_loop(
    frame: Frame,
    node: LoopNode,
    assigned: Iterable[str],
    build: Callable[[list[Value], Callable[[Any], None]], dialects.Loop],
) -> None:
    """Builds a loop again and again, until what its body hands on has the form that it started with.

    With `acc = 0` before it and `acc += tile` inside, the first try carries an int32 scalar and finds
    an fp32 tile. The second starts from a tile of zeros, and is kept. A loop that is met again with
    inputs of the same forms starts from what it found before, or nested loops would multiply their tries.
    """
    before = frame.variables
    names = [*sorted(assigned), STOP, RETURNED]
    only_inside = Undefined("it is first assigned inside a loop, which may not run")
    lost = {name: before.get(name, only_inside) for name in names}
    forms = {name: form_of(lost.pop(name)) for name in names if not isinstance(lost[name], Undefined)}
    inputs = (
        frame.function,
        [signature_of(before.get(name)) for name in (*names_of(node).variables, STOP, RETURNED, RESULT)],
    )
    known = frame.budget.loop_types.setdefault(node, deque(maxlen=_REMEMBERED_INPUTS))
    forms, lost = next(
        ((dict(kept), dict(gone)) for key, kept, gone in known if key == inputs), (forms, lost)
    )

    def enter(handles: Iterable[Value]) -> None:
        remaining = iter(handles)
        frame.variables = before | lost | {name: rebuild(form, remaining) for name, form in forms.items()}

    def carried(read: Callable[[str], Any]) -> list[Value]:
        return [handle for name, form in forms.items() for handle in flatten(read(name), form)]

    frame.loop_depth += 1
    for tries in itertools.count():
        with frame.budget.attempt(is_repeat=tries > 0) as refund:
            loop = build(carried(lambda name: before.get(name, UNREAD)), enter)
        after = frame.variables
        widened = {}
        for name in {**forms, **({RESULT: None} if RESULT in after and RESULT not in lost else {})}:
            value = _value_at_exit(after, name)
            try:
                found = forms[name] if value is UNREAD else form_of(value)
                widened[name] = join(forms.get(name, found), found)
            except CompilationError as error:
                lost[name] = Undefined(f"it changes in a loop, and {error.message}")
        if widened == forms:
            break
        forms = widened
        loop.erase()
        refund()
    if tries:
        known.append((inputs, forms, lost))
    frame.loop_depth -= 1

    with frame.builder.at(loop.body):
        frame.builder.create(dialects.YieldOp, carried(lambda name: _value_at_exit(after, name)))
    enter(loop.results)
    _leave_loop(frame)
