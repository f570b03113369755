"""Sorting, selection and searching. Each finds positions first, and then looks up their values."""

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size
from meshloom.dialects.relax.rules import resized
from meshloom.frontends.composites.arithmetic import is_nan
from meshloom.frontends.graph import Value


def first(x: Value, axis: int, count: Size, largest: bool) -> tuple[Value, Value]:
    """The `count` largest or smallest in order, and their positions."""
    x.graph.assumptions.require(x.shape[axis] - count)
    if count == x.shape[axis]:
        positions = x.graph.emit("argsort", x, axis=axis, descending=largest)
    else:
        shape = resized(x.shape, axis, count)
        positions = x.graph.emit("topk", x, shape=shape, axis=axis, largest=largest)
    return x.graph.emit("take_along", x, positions, axis=axis), positions


def insertion_points(rows: Value, values: Value, after_equals: bool) -> Value:
    """Where each value would go in its sorted row, or in the only row. NaN is the greatest."""
    return rows.graph.emit("searchsorted", rows, values, after_equals=after_equals)


def median(x: Value, axis: int, skip_nan: bool) -> tuple[Value, Value]:
    """The lower median and its position, with `axis` kept. Unless skipped, the first NaN wins."""
    graph, length = x.graph, x.shape[axis]
    graph.assumptions.require(length - 1)
    numbers = graph.emit("sum", (~is_nan(x)).cast(DType.I64), axes=(axis,), keepdims=True)
    middle = (numbers - 1).apply("maximum", 0).apply("floor_divide", 2)
    rank = middle if skip_nan else numbers.where(numbers < length, middle)
    position = graph.emit("take_along", graph.emit("argsort", x, axis=axis), rank, axis=axis)
    return graph.emit("take_along", x, position, axis=axis), position
