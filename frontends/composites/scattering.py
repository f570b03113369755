"""Replacing a part of a tensor, or combining values into it. The result is a new tensor."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size, has_variables, product
from meshloom.dialects.relax.rules import resized
from meshloom.frontends.composites.indexing import cropped, merged
from meshloom.frontends.composites.recurrence import overwritten
from meshloom.frontends.graph import Value

Combiner: TypeAlias = Literal["sum", "prod", "min", "max"] | None
"""How values that meet in one place are combined. With `None`, one replaces what was there."""


def replace_slice(x: Value, values: Value, axis: int, start: Size, step: int = 1) -> Value:
    graph, length, size = x.graph, values.shape[axis], x.shape[axis]
    if length == 0:
        return x
    graph.assumptions.require(size - start)
    if step == 1 and has_variables(start):
        graph.assumptions.require(size - start - length)
        return overwritten(x, values.fit(resized(x.shape, axis, length)), axis, start)
    if step == 1:
        rest = size - start - length
        before = [x.slice(axis, 0, start)] if start != 0 else []
        after = [x.slice(axis, start + length, rest)] if rest != 0 else []
        middle = values.fit(resized(x.shape, axis, length))
        return graph.emit("concat", *before, middle, *after, axis=axis)
    offset = graph.emit("arange", shape=(size,), dtype=DType.I64, start=-start)
    index = offset.apply("floor_divide", step).apply("maximum", 0).apply("minimum", length - 1)
    is_written = (index * step).equals(offset).reshape((size, *(1,) * (x.rank - axis - 1)))
    return graph.emit("take", values, index, axis=axis).where(is_written, x)


def _scattered(x: Value, axis: int, indices: Value, values: Value, combiner: Combiner) -> Value:
    operator = f"scatter_{combiner}" if combiner else "scatter"
    return x.graph.emit(operator, x, indices, values, axis=axis)


def scatter(x: Value, axis: int, indices: Value, values: Value, combiner: Combiner = None) -> Value:
    """The inverse of `gather`. `indices` may have fewer rows than `x` and than `values`."""
    corner = cropped(x, indices, but=axis)
    result = _scattered(corner, axis, indices, cropped(values, indices), combiner)
    for dim in reversed([dim for dim in range(x.rank) if corner.shape[dim] != x.shape[dim]]):
        around = x
        for outer in range(dim):
            around = around.slice(outer, 0, result.shape[outer])
        result = replace_slice(around, result, dim, 0)
    return result


def put_jointly(
    x: Value, axis: int, indices: Sequence[Value], values: Value, combiner: Combiner = None
) -> Value:
    """The inverse of `take_jointly`. `values` broadcast to the shape that it would give."""
    table, flat = merged(x, axis, indices)
    count, before, after = product(flat.shape), table.shape[:axis], table.shape[axis + 1 :]
    values = values.broadcast((*before, *flat.shape, *after)).reshape((*before, count, *after))
    places = flat.reshape(resized((1,) * table.rank, axis, count))
    return _scattered(table, axis, places, values, combiner).reshape(x.shape)


def ordinals(mask: Value) -> Value:
    """For each true element, how many come before it. Zero for the others."""
    flat = mask.cast(DType.I64).flatten()
    return (mask.graph.emit("cumsum", flat, axis=0).reshape(mask.shape) - 1).where(mask, 0)
