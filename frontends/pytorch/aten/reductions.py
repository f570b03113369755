"""Reductions, statistics and scans."""

from collections.abc import Sequence
from typing import TypeAlias

from meshloom.core.dtypes import DType
from meshloom.dialects.relax.rules import resized
from meshloom.frontends.composites import reductions
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.table import Call, axis_of, rule

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Value, dim: Dims) -> tuple[int, ...]:
    """No dimension means all of them."""
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(sorted(axis_of(x, d) for d in dims) if dims and x.rank else range(x.rank))


def _reduce(operator: str, x: Value, dim: Dims, keepdim: bool) -> Value:
    return reductions.reduce(operator, x, _axes(x, dim), keepdim)


def _accumulation(operator: str) -> None:
    @rule(operator, ignores=["dtype"])
    def convert(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return _reduce(operator, call.typed(x), dim, keepdim)


def _extremes(operator: str) -> None:
    def reduce(operator: str, x: Value, dim: Dims, keepdim: bool) -> Value:
        x.graph.assumptions.require(reductions.count(x, _axes(x, dim)) - 1)
        return _reduce(operator, x, dim, keepdim)

    @rule(f"a{operator}", f"{operator}.default")
    def value(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return reduce(operator, x, dim, keepdim)

    @rule(f"arg{operator}")
    def position(call: Call, x: Value, dim: Dims, keepdim: bool) -> Value:
        return reduce(f"arg{operator}", x, dim, keepdim)

    @rule(f"{operator}.dim")
    def both(call: Call, x: Value, dim: int, keepdim: bool) -> list[Value]:
        """Of equal extremes, only the one at the position gets a gradient."""
        extreme, at = value(call, x, dim, keepdim), position(call, x, dim, keepdim)

        def picked() -> Value:
            rows, axis = x.reshape(x.shape or (1,)), axis_of(x, dim)
            places = at.reshape(resized(rows.shape, axis, 1))
            return call.graph.emit("take_along", rows, places, axis=axis).reshape(extreme.shape)

        return [extreme.with_gradient_of(picked), at]


def _quantifier(op: str, operator: str) -> None:
    @rule(op)
    def convert(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        """Unlike the other reductions, these take an empty list for no dimension."""
        truth = x.cast(DType.BOOL)
        if isinstance(dim, Sequence) and not dim:
            return call.typed(truth)
        return call.typed(_reduce(operator, truth, dim, keepdim))


for _name in ("sum", "prod", "mean"):
    _accumulation(_name)
_extremes("max")
_extremes("min")
_quantifier("any", "max")
_quantifier("all", "min")


def _scan(operator: str) -> None:
    @rule(operator, ignores=["dtype"])
    def convert(call: Call, x: Value, dim: int) -> Value | list[Value]:
        rows, axis = call.typed(x).reshape(x.shape or (1,)), axis_of(x, dim)
        if len(call.results) == 1:
            return call.graph.emit(operator, rows, axis=axis).reshape(x.shape)
        return [each.reshape(x.shape) for each in reductions.running_extreme(operator, rows, axis)]


for _name in ("cumsum", "cumprod", "cummin", "cummax", "logcumsumexp"):
    _scan(_name)


@rule("logsumexp", "special_logsumexp")
def logsumexp(call: Call, x: Value, dim: Dims, keepdim: bool) -> Value:
    return _reduce("logsumexp", call.typed(x), dim, keepdim)


def _spread(op: str, is_root: bool) -> None:
    @rule(op, f"{op}_mean")
    def convert(
        call: Call,
        x: Value,
        dim: Dims = None,
        unbiased: bool = True,
        correction: float | None = None,
        keepdim: bool = False,
    ) -> list[Value] | Value:
        lost = unbiased if correction is None else correction
        variance, mean = reductions.variance_and_mean(call.wide(x), _axes(x, dim), lost, keepdim)
        spread = reductions.flat_at_zero(variance).apply("sqrt") if is_root else variance
        return [spread, mean] if call.results[1:] else spread


_spread("var", is_root=False)
_spread("std", is_root=True)


@rule("linalg_vector_norm", ignores=["dtype"])
def vector_norm(call: Call, x: Value, ord: float, dim: Dims, keepdim: bool) -> Value:
    return reductions.vector_norm(call.wide(x), ord, _axes(x, dim), keepdim)
