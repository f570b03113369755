"""Activation functions."""

from meshloom.frontends.composites import activations
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.aten.arithmetic import unary
from meshloom.frontends.pytorch.table import Call, rule

for _name in ("relu", "sigmoid", "silu"):
    unary(_name, _name)


@rule("gelu")
def gelu(call: Call, x: Value, approximate: str) -> Value:
    return x.apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate])


@rule("leaky_relu")
def leaky_relu(call: Call, x: Value, negative_slope: float) -> Value:
    return activations.leaky_relu(x, negative_slope)


@rule("hardtanh", "relu6")
def hardtanh(call: Call, x: Value, min_val: float = 0, max_val: float = 6) -> Value:
    return activations.bounded(call.typed(x), min_val, max_val)


@rule("hardsigmoid")
def hardsigmoid(call: Call, x: Value) -> Value:
    return activations.bounded(x.wide + 3, 0, 6) / 6


@rule("hardswish")
def hardswish(call: Call, x: Value) -> Value:
    return x.wide * activations.bounded(x.wide + 3, 0, 6) / 6


@rule("softshrink")
def softshrink(call: Call, x: Value, lambd: float) -> Value:
    x = x.wide
    return x.like(0).where(abs(x) <= lambd, (x - lambd).where(x > 0, x + lambd))


@rule("elu")
def elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return activations.elu(x, alpha, scale, input_scale)


@rule("softplus")
def softplus(call: Call, x: Value, beta: float, threshold: float) -> Value:
    return activations.softplus(x, beta, threshold)
