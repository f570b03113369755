"""Pointwise arithmetic and elementary functions."""

import math
from functools import reduce

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.frontends.graph import Operand, Value
from meshloom.frontends.pytorch.table import Call, rule

_MAX_MULTIPLIED_POWER = 4


def unary(operator: str, *ops: str) -> None:
    @rule(*ops)
    def convert(call: Call, x: Value) -> Value:
        return call.typed(x).apply(operator)


def binary(operator: str, *ops: str) -> None:
    @rule(*ops)
    def convert(call: Call, x: Operand, other: Operand) -> Value:
        return call.graph.pointwise(operator, *call.promoted(x, other))


for _name in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "abs", "square"):
    unary(_name, _name)
unary("negative", "neg", "negative")
binary("multiply", "mul", "multiply")
binary("maximum", "maximum", "max.other")
binary("minimum", "minimum", "min.other")


def _terms(call: Call, x: Operand, other: Operand, alpha: Operand) -> list[Value]:
    return call.promoted(x, other) if alpha == 1 else [call.wide(x), call.wide(other) * alpha]


@rule("add")
def add(call: Call, x: Operand, other: Operand, alpha: Operand) -> Value:
    return call.graph.pointwise("add", *_terms(call, x, other, alpha))


@rule("sub", "subtract")
def subtract(call: Call, x: Operand, other: Operand, alpha: Operand) -> Value:
    return call.graph.pointwise("subtract", *_terms(call, x, other, alpha))


@rule("rsub")
def subtract_from(call: Call, x: Operand, other: Operand, alpha: Operand) -> Value:
    return subtract(call, other, x, alpha)


@rule("div", "divide", "true_divide")
def divide(call: Call, x: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(call, x, other)
    a, b = call.promoted(x, other)
    if rounding_mode is None:
        return a / b
    if call.dtype.is_float:
        return truncate(call, call.typed(a / b))
    quotient = a.apply("floor_divide", b)
    return quotient.where((quotient > -1) | (quotient * b).equals(a), quotient + 1)


@rule("floor_divide")
def floor_divide(call: Call, x: Operand, other: Operand) -> Value:
    # The floor of a rounded quotient can be one too high.
    if call.dtype.is_float:
        raise ModelError("it is supported on integers only")
    return call.typed(x).apply("floor_divide", other)


@rule("remainder")
def remainder(call: Call, x: Operand, other: Operand) -> Value:
    return call.typed(x) - floor_divide(call, x, other) * other


@rule("fmod")
def truncated_remainder(call: Call, x: Operand, other: Operand) -> Value:
    x = call.typed(x)
    rest = remainder(call, x.apply("abs"), call.typed(other).apply("abs"))
    return rest.apply("negative").where(x < 0, rest)


@rule("reciprocal")
def reciprocal(call: Call, x: Value) -> Value:
    return call.typed(1) / x


@rule("pow")
def power(call: Call, x: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, int | float):
        if operator := {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}.get(exponent):
            return call.typed(x).apply(operator)
        if exponent == 0:
            return call.typed(1).broadcast(call.shape)
        if exponent in range(1, _MAX_MULTIPLIED_POWER + 1):
            return reduce(Value.__mul__, [call.wide(x)] * int(exponent))
    if not call.dtype.is_float:
        raise ModelError(f"an integer's exponent must be a number up to {_MAX_MULTIPLIED_POWER}")
    return call.graph.pointwise("power", *call.promoted(x, exponent))


@rule("clamp", "clip", "clamp_min", "clamp_max")
def clamp(call: Call, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    raised = call.typed(x) if min is None else call.typed(x).apply("maximum", min)
    return raised if max is None else raised.apply("minimum", max)


@rule("floor")
def floor(call: Call, x: Value) -> Value:
    return x.apply("floor") if x.dtype.is_float else x


@rule("ceil")
def ceil(call: Call, x: Value) -> Value:
    return x.apply("ceil") if x.dtype.is_float else x


@rule("trunc")
def truncate(call: Call, x: Value) -> Value:
    return ceil(call, x).where(x < 0, floor(call, x))


@rule("round")
def round_to_even(call: Call, x: Value) -> Value:
    if not x.dtype.is_float:
        return x
    x = call.wide(x)
    below = x.apply("floor")
    rest, is_odd = x - below, below > (below * 0.5).apply("floor") * 2
    return (below + 1).where((rest > 0.5) | (rest.equals(0.5) & is_odd), below)


@rule("sign")
def sign(call: Call, x: Value) -> Value:
    return x if x.dtype is DType.BOOL else call.typed(x > 0) - (x < 0)


def _logarithm(call: Call, x: Value, base: int) -> Value:
    """In f64, so that after rounding it is exact at powers of the base, where users take floors."""
    return call.typed(x.cast(DType.F64).apply("log") / math.log(base))


@rule("log2")
def log2(call: Call, x: Value) -> Value:
    return _logarithm(call, x, 2)


@rule("log10")
def log10(call: Call, x: Value) -> Value:
    return _logarithm(call, x, 10)


@rule("tan")
def tan(call: Call, x: Value) -> Value:
    x = call.wide(x)
    return x.apply("sin") / x.apply("cos")


@rule("log1p")
def log1p(call: Call, x: Value) -> Value:
    """The last factor undoes the rounding of `1 + x`, which would otherwise swamp a small `x`."""
    x = call.wide(x)
    shifted = x + 1
    rounded = shifted - 1
    corrected = shifted.apply("log") * x.like(1).where(rounded.equals(x), x / rounded)
    return x.where(rounded.equals(0), corrected)


@rule("expm1")
def expm1(call: Call, x: Value) -> Value:
    """Near zero, `exp(x) - 1` cancels, so it is scaled to undo the rounding of `exp(x)`."""
    x = call.wide(x)
    grown = x.apply("exp")
    plain = grown - 1
    small = x.where(plain.equals(0), plain * (x / grown.apply("log")))
    return small.where(x.apply("abs") < 0.5, plain)
