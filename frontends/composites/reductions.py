"""Reductions, statistics and scans."""

import math

from meshloom.core.sizes import Size, product
from meshloom.frontends.composites.arithmetic import is_nan
from meshloom.frontends.graph import Value


def count(x: Value, axes: tuple[int, ...]) -> Size:
    return product(x.shape[axis] for axis in axes)


def reduce(operator: str, x: Value, axes: tuple[int, ...], keepdims: bool = False) -> Value:
    return x.graph.emit(operator, x, axes=axes, keepdims=keepdims)


def variance_and_mean(
    x: Value, axes: tuple[int, ...], correction: float = 0, keepdims: bool = False
) -> tuple[Value, Value]:
    x = x.wide
    mean = reduce("mean", x, axes, keepdims=True)
    freedom = (x.like(count(x, axes)) - correction).apply("relu")
    variance = reduce("sum", (x - mean).apply("square"), axes, keepdims) / freedom
    return variance, mean.reshape(variance.shape)


def flat_at_zero(x: Value) -> Value:
    """No gradient passes where it is zero. A root of it has an infinite slope there."""
    return x.with_gradient_of(lambda: x.where(~x.equals(0), 0))


def vector_norm(x: Value, order: float, axes: tuple[int, ...], keepdims: bool = False) -> Value:
    x = x.wide
    if order == 2:
        return flat_at_zero(reduce("sum", x.apply("square"), axes, keepdims)).apply("sqrt")
    if order == 0:
        return reduce("sum", x.like(x.apply("not_equal", 0)), axes, keepdims)
    if operator := {1: "sum", math.inf: "max", -math.inf: "min"}.get(order):
        return reduce(operator, abs(x), axes, keepdims)
    powers = reduce("sum", abs(x).apply("power", order), axes, keepdims)
    return flat_at_zero(powers).apply("power", 1 / order)


def running_extreme(operator: str, x: Value, axis: int) -> tuple[Value, Value]:
    """`cummin` or `cummax`, and the last position at which each value stands."""
    graph = x.graph
    best = graph.emit(operator, x, axis=axis)
    found = graph.positions(x.shape, axis).where(x.equals(best) | is_nan(x), 0)
    at = graph.emit("cummax", found, axis=axis)
    return best.with_gradient_of(lambda: graph.emit("take_along", x, at, axis=axis)), at
