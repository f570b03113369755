"""Pointwise arithmetic and elementary functions."""

import math
from collections.abc import Callable
from functools import partial

from meshloom.frontends.composites import arithmetic, trigonometry
from meshloom.frontends.graph import Operand, Value
from meshloom.frontends.pytorch.table import Call, rule


def unary(how: str | Callable[[Value], Value], *ops: str) -> None:
    """`how` is an operator's name, or a composite."""

    @rule(*ops)
    def convert(call: Call, x: Value) -> Value:
        return call.typed(x).apply(how) if isinstance(how, str) else how(call.typed(x))


def binary(how: str | Callable[[Value, Value], Value], *ops: str) -> None:
    @rule(*ops)
    def convert(call: Call, x: Operand, other: Operand) -> Value:
        operands = call.promoted(x, other)
        return call.graph.pointwise(how, *operands) if isinstance(how, str) else how(*operands)


def _of_numbers(operator: str, a: Value, b: Value) -> Value:
    """Passes over an operand that is NaN."""
    result = b.where(arithmetic.is_nan(a), a.where(arithmetic.is_nan(b), a.apply(operator, b)))
    return result.with_gradient_of(lambda: a.where(result.equals(a) | arithmetic.is_nan(b), b))


for _name in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "abs", "square"):
    unary(_name, _name)
for _name in ("floor", "ceil", "sign", "log1p", "expm1", "erfc"):
    unary(getattr(arithmetic, _name), _name)
for _name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"):
    unary(getattr(trigonometry, _name), _name)
unary("negative", "neg", "negative")
unary(lambda x: x.wide.like(2).apply("power", x), "exp2")
unary(arithmetic.truncate, "trunc")
unary(partial(arithmetic.logarithm, base=2), "log2")
unary(partial(arithmetic.logarithm, base=10), "log10")
binary("multiply", "mul", "multiply")
binary("maximum", "maximum", "max.other")
binary("minimum", "minimum", "min.other")
binary(arithmetic.floor_divide, "floor_divide")
binary(arithmetic.remainder, "remainder")
binary(arithmetic.truncated_remainder, "fmod")
binary(lambda x, other: arithmetic.flat_in(other, arithmetic.copy_sign(x, other)), "copysign")
binary(arithmetic.shift_left, "bitwise_left_shift", "__lshift__")
binary(arithmetic.shift_right, "bitwise_right_shift", "__rshift__")
binary(arithmetic.hypot, "hypot")
binary(trigonometry.atan2, "atan2")
binary(partial(_of_numbers, "maximum"), "fmax")
binary(partial(_of_numbers, "minimum"), "fmin")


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
    a, b = call.promoted(x, other)
    if rounding_mode == "floor":
        return arithmetic.floor_divide(a, b)
    if rounding_mode is None:
        return a / b
    is_float = call.dtype.is_float
    return arithmetic.truncate(call.typed(a / b)) if is_float else arithmetic.truncated_divide(a, b)


@rule("reciprocal")
def reciprocal(call: Call, x: Value) -> Value:
    return call.typed(1) / x


@rule("pow")
def power(call: Call, x: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, int | float):
        return arithmetic.power(call.typed(x), exponent)
    return arithmetic.power(*call.promoted(x, exponent))


@rule("clamp", "clip", "clamp_min", "clamp_max")
def clamp(call: Call, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    return arithmetic.clamp(call.typed(x), min, max)


@rule("round")
def round_to_even(call: Call, x: Value, decimals: int = 0) -> Value:
    scale = math.pow(10, abs(decimals))
    if decimals < 0:
        return arithmetic.round_to_even(call.wide(x) / scale) * scale
    if decimals > 0:
        return arithmetic.round_to_even(call.wide(x) * scale) / scale
    return arithmetic.round_to_even(x)
