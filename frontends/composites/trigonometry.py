"""Circular and hyperbolic functions and their inverses, in forms that do not cancel."""

import math

from meshloom.frontends.composites.arithmetic import copy_sign, expm1, log1p, sign_bit
from meshloom.frontends.graph import Value

_HUGE = 2.0**28
"""From here on, 1 is nothing beside a square, which might overflow."""


def tan(x: Value) -> Value:
    x = x.wide
    return x.apply("sin") / x.apply("cos")


def atan(x: Value) -> Value:
    return x.apply("atan")


def atan2(y: Value, x: Value) -> Value:
    """The angle of the point `(x, y)`."""
    rise, run = abs(y.wide), abs(x.wide)
    slope = rise.like(rise > 0).where(rise.equals(run), rise / run)
    angle = atan(slope)

    def turn() -> Value:
        square = rise * rise + run * run
        rate = (square.like(1) / square).where(~square.equals(0), 0)
        return (rate * x).detach() * y - (rate * y).detach() * x

    return copy_sign((-angle + math.pi).where(sign_bit(x), angle), y).with_gradient_of(turn)


def _other_leg(x: Value) -> Value:
    return ((-x + 1) * (x + 1)).apply("sqrt")


def asin(x: Value) -> Value:
    x = x.wide
    return atan(x / _other_leg(x)).with_slope(x, lambda: x.like(1) / _other_leg(x))


def acos(x: Value) -> Value:
    x = x.wide
    angle = atan(((-x + 1) / (x + 1)).apply("sqrt")) * 2
    return angle.with_slope(x, lambda: x.like(-1) / _other_leg(x))


def _half_exp(x: Value) -> Value:
    """`exp(x) / 2`, which is finite a little further than `exp(x)`."""
    root = (x * 0.5).apply("exp")
    return root * 0.5 * root


def sinh(x: Value) -> Value:
    size = abs(x.wide)
    grown = expm1(size)
    result = _half_exp(size).where(size > 20, (grown + grown / (grown + 1)) * 0.5)
    return copy_sign(result, x).with_slope(x, lambda: cosh(x))


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x.wide))
    return half + half.like(0.25) / half


def _log_of_double(x: Value) -> Value:
    return x.apply("log") + math.log(2)


def asinh(x: Value) -> Value:
    size = abs(x.wide)
    square = size * size
    usual = log1p(size + square / ((square + 1).apply("sqrt") + 1))
    result = copy_sign(_log_of_double(size).where(size > _HUGE, usual), x)
    return result.with_slope(x, lambda: (square + 1).apply("rsqrt"))


def acosh(x: Value) -> Value:
    x = x.wide
    above = x - 1
    usual = log1p(above + above.apply("sqrt") * (x + 1).apply("sqrt"))
    result = _log_of_double(x).where(x > _HUGE, usual)
    return result.with_slope(x, lambda: (above * (x + 1)).apply("rsqrt"))


def atanh(x: Value) -> Value:
    x = x.wide
    return (log1p(x) - log1p(-x)) * 0.5
