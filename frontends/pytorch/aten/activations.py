"""Activation functions and dropout."""

from meshloom.core.errors import ModelError
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.aten.arithmetic import clamp, expm1, log1p, unary
from meshloom.frontends.pytorch.table import Call, rule

for _name in ("relu", "sigmoid", "silu"):
    unary(_name, _name)


@rule("gelu")
def gelu(call: Call, x: Value, approximate: str) -> Value:
    return x.apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate])


@rule("leaky_relu")
def leaky_relu(call: Call, x: Value, negative_slope: float) -> Value:
    return x.where(x > 0, call.wide(x) * negative_slope)


@rule("hardtanh", "relu6")
def hardtanh(call: Call, x: Value, min_val: float = 0, max_val: float = 6) -> Value:
    return clamp(call, x, min_val, max_val)


@rule("elu")
def elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    x = call.wide(x)
    return x.where(x > 0, expm1(call, x * input_scale) * alpha) * scale


@rule("softplus")
def softplus(call: Call, x: Value, beta: float, threshold: float) -> Value:
    x = call.wide(x)
    scaled = x * beta
    return x.where(scaled > threshold, log1p(call, scaled.apply("exp")) / beta)


def refuse_dropout(probability: float) -> None:
    if probability:
        raise ModelError("dropout is random in training mode; call model.eval()")


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(call: Call, x: Value, p: float, train: bool) -> Value:
    refuse_dropout(p * train)
    return x


@rule("native_dropout")
def dropout_with_mask(call: Call, x: Value, p: float, train: bool | None) -> list[Value]:
    kept = call.graph.tensor(True, call.results[1].dtype).broadcast(x.shape)
    return [dropout(call, x, p, train is not False), kept]
