"""Sorting, selection and searching. Each finds positions first, and then looks up their values."""

from meshloom.core.bounds import is_nonnegative
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size
from meshloom.dialects.relax.rules import resized
from meshloom.frontends.composites.arithmetic import is_nan
from meshloom.frontends.graph import Value

_SHORT_ROW = 256
"""Up to here, a sort is one launch."""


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


def _position_of_rank(x: Value, axis: int, rank: Value) -> Value:
    """In a stable sort of each row."""
    graph = x.graph
    if is_nonnegative(_SHORT_ROW - x.shape[axis]):
        return graph.emit("take_along", graph.emit("argsort", x, axis=axis), rank, axis=axis)

    def count(mask: Value) -> Value:
        return graph.emit("sum", mask.cast(DType.I64), axes=(axis,), keepdims=True)

    signs = graph.emit("compare_to_rank", x, rank, axis=axis)
    ties = graph.emit("cumsum", signs.equals(0).cast(DType.I64), axis=axis)
    return count(ties <= rank - count(signs < 0))


def median(x: Value, axis: int, skip_nan: bool) -> tuple[Value, Value]:
    """The lower median and its position, with `axis` kept. Unless skipped, the first NaN wins."""
    graph, length = x.graph, x.shape[axis]
    graph.assumptions.require(length - 1)
    numbers = graph.emit("sum", (~is_nan(x)).cast(DType.I64), axes=(axis,), keepdims=True)
    middle = (numbers - 1).apply("maximum", 0).apply("floor_divide", 2)
    rank = middle if skip_nan else numbers.where(numbers < length, middle)
    position = _position_of_rank(x, axis, rank)
    return graph.emit("take_along", x, position, axis=axis), position
