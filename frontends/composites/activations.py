"""Activation functions."""

from meshloom.frontends.composites.arithmetic import clamp, expm1, log1p
from meshloom.frontends.graph import Operand, Value


def bounded(x: Value, least: float, greatest: float) -> Value:
    """A `clamp` that has no gradient at its bounds."""
    clamped = clamp(x, least, greatest)
    return clamped.with_gradient_of(lambda: x.like(0).where((x <= least) | (x >= greatest), x))


def leaky_relu(x: Value, slope: Operand) -> Value:
    return x.where(x > 0, x.wide * slope)


def elu(x: Value, alpha: float, scale: float = 1, input_scale: float = 1) -> Value:
    x = x.wide
    return x.where(x > 0, expm1(x * input_scale) * alpha) * scale


def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    x = x.wide
    scaled = x * beta
    return x.where(scaled > threshold, log1p(scaled.apply("exp")) / beta)
