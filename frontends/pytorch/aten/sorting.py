"""Sorting, selection and searching."""

import math

from meshloom.core.sizes import Size
from meshloom.frontends.composites import indexing, sorting
from meshloom.frontends.composites.arithmetic import is_nan
from meshloom.frontends.composites.losses import total
from meshloom.frontends.graph import Operand, Value
from meshloom.frontends.pytorch.table import Call, axis_of, common_type, rule


def _first(x: Value, dim: int, count: Size, largest: bool) -> list[Value]:
    """Values and positions. A scalar counts as a row of one element."""
    return list(sorting.first(x.reshape(x.shape or (1,)), axis_of(x, dim), count, largest))


@rule("topk", ignores=["sorted"])
def topk(call: Call, x: Value, k: Size, dim: int, largest: bool) -> list[Value]:
    return [each.reshape(call.shape) for each in _first(x, dim, k, largest)]


@rule("sort", ignores=["stable"])
def sort(call: Call, x: Value, dim: int, descending: bool) -> list[Value]:
    return topk(call, x, x.shape[dim] if x.rank else 1, dim, descending)


@rule("argsort", ignores=["stable"])
def argsort(call: Call, x: Value, dim: int, descending: bool) -> Value:
    return sort(call, x, dim, descending)[1]


@rule("kthvalue", ignores=["keepdim"])
def kth_smallest(call: Call, x: Value, k: Size, dim: int) -> list[Value]:
    call.graph.assumptions.require(k - 1)
    found = _first(x, dim, k, largest=False)
    return [each.slice(axis_of(x, dim), k - 1, 1).reshape(call.shape) for each in found]


def _median(op: str, skip_nan: bool) -> None:
    @rule(op, ignores=["keepdim"])
    def convert(call: Call, x: Value, dim: int | None = None) -> list[Value] | Value:
        if dim is None and 0 in x.shape:
            return call.typed(math.nan if x.dtype.is_float else x.dtype.limits[0])
        rows = x if dim is not None and x.rank else x.flatten()
        found = sorting.median(rows, axis_of(rows, dim or 0), skip_nan)
        value, position = (each.reshape(call.shape) for each in found)
        if dim is not None:
            return [value, position]

        def mean_of_equals() -> Value:
            is_equal = rows.equals(value) | (is_nan(rows) & is_nan(value))
            return total(rows.where(is_equal, 0)) / total(rows.like(is_equal))

        return value.with_gradient_of(mean_of_equals)


_median("median", skip_nan=False)
_median("nanmedian", skip_nan=True)


@rule("searchsorted", ignores=["out_int32"])
def search(
    call: Call,
    sorted_sequence: Value,
    x: Operand,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    rows, dtype = sorted_sequence, common_type(sorted_sequence, x)
    if sorter is not None:
        rows = indexing.gather(rows, rows.rank - 1, sorter)
    values, after = call.graph.tensor(x, dtype), right or side == "right"
    return call.typed(sorting.insertion_points(rows.cast(dtype), values, after))


@rule("bucketize", ignores=["out_int32"])
def bucketize(call: Call, x: Operand, boundaries: Value, right: bool) -> Value:
    return search(call, boundaries, x, right)
