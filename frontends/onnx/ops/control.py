"""Branches and loops."""

from collections.abc import Sequence
from typing import Any

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import Size, maximum
from meshloom.frontends.composites.shapes import concat, flip, moved
from meshloom.frontends.graph import Value
from meshloom.frontends.onnx.draft import TooLargeError
from meshloom.frontends.onnx.table import MAX_STEPS, Body, Call, Datum, axis_of, expect, rule


def stacked(parts: Sequence[Value], axis: int) -> Value:
    expect(parts, "it has nothing to stack, and so no shape")
    expect(len({(x.rank, x.dtype) for x in parts}) == 1, "what it stacks differs in rank or type")
    axis = axis_of(parts[0].rank + 1, axis)
    return concat([x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def at(x: Value, axis: int, position: Size) -> Value:
    return x.slice(axis, position, 1).reshape((*x.shape[:axis], *x.shape[axis + 1 :]))


def _is_alike(a: Datum, b: Datum) -> bool:
    return isinstance(a, Value) and isinstance(b, Value) and a.ssa.type == b.ssa.type


@rule("If")
def branch(
    call: Call, condition: Value, *, then_branch: Body, else_branch: Body
) -> tuple[Any, ...]:
    """If the inputs decide and the branches' shapes agree, both run. Else one is chosen now."""
    failure = None
    if call.graph.depends_on_inputs(condition):
        try:
            pairs = list(zip(then_branch(), else_branch(), strict=True))
            if all(_is_alike(*pair) for pair in pairs):
                return tuple(a.where(condition.reshape(()), b) for a, b in pairs)
        except TooLargeError:
            raise
        except ModelError as error:
            failure = error
    try:
        is_true = call.integer(condition)
    except ModelError as error:
        raise failure or error from None
    return tuple(then_branch() if is_true else else_branch())


@rule("Loop")
def loop(
    call: Call, count: Value | None = None, condition: Value | None = None, *state: Any, body: Body
) -> tuple[Any, ...]:
    """Without a condition as its input, it ignores the one that the body gives."""
    graph, true = call.graph, call.graph.tensor(1, DType.BOOL)

    def always(at: Size, before: list[Value]) -> tuple[list[Value], list[Value]]:
        going, *results = body(graph.tensor(at, DType.I64), true, *before)
        expect(call.folder.number(going), "it may end early")
        expect(all(isinstance(each, Value) for each in results), "it gives a sequence")
        return results[: len(state)], results[len(state) :]

    if count is not None and (condition is None or call.folder.number(condition)):
        length = graph.assumptions.simplify(maximum(call.size(count), 0))
        if found := call.rolled(length, state, always):
            return tuple(found)
    most = MAX_STEPS + 1 if count is None else call.integer(count)
    going, steps = true if condition is None else condition, list[Any]()
    while len(steps) < most and (condition is None or call.integer(going)):
        call.steps(most if condition is None else len(steps) + 1)
        going, *results = body(graph.tensor(len(steps), DType.I64), going, *state)
        state = tuple(results[: len(state)])
        steps.append(results[len(state) :])
    columns = range(body.output_count - 1 - len(state))
    return *state, *(stacked([step[column] for step in steps], 0) for column in columns)


@rule("Scan")
def scan(
    call: Call,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    expect(call.version > 8, "its form in opset 8 is not supported")
    expect(0 < num_scan_inputs <= len(inputs), f"num_scan_inputs cannot be {num_scan_inputs}")
    state, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    given = zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)
    axes = [axis_of(x.rank, axis) for x, axis in given]
    count, backwards = scanned[0].shape[axes[0]], scan_input_directions or [0] * len(axes)
    for x, axis in zip(scanned, axes, strict=True):
        call.graph.assumptions.require_equal(x.shape[axis], count)

    def step(n: Size, before: list[Value]) -> tuple[list[Value], list[Value]]:
        sources = zip(scanned, axes, backwards, strict=True)
        items = (at(x, axis, count - 1 - n if back else n) for x, axis, back in sources)
        results = body(*before, *items)
        return results[: len(state)], results[len(state) :]

    found = call.repeated(count, state, step)
    zeros = [0] * len(outputs := found[len(state) :])
    ways = zip(outputs, scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return *found[: len(state)], *(
        moved(flip(x, 0) if back else x, 0, axis_of(x.rank, axis)) for x, axis, back in ways
    )
