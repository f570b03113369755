"""Dropout and the other random ops, which only a training step has a key for."""

import math
from functools import partial

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.precision import Rule
from meshloom.core.sizes import Shape
from meshloom.dialects.relax.defined import Definition
from meshloom.frontends.builder.draws import random
from meshloom.frontends.builder.kernels import from_function
from meshloom.frontends.graph import Operand, Value
from meshloom.frontends.pytorch.table import Call, rule

_RANDOM = Definition("random", partial(from_function, random), Rule.of("never"))

_SATURATION = 1.7580993408473766
"""What SELU gives for minus infinity, negated. Alpha dropout puts that in place of zero."""

_TYPE_AND_SHAPE = ["x", "size", "dtype"]


def _draw(call: Call, kind: str, shape: Shape, key: Value | None = None) -> Value:
    """Each element follows from a key and its position in the whole tensor, on any mesh."""
    if call.keys is None:
        raise ModelError("it has no key; draw from meshloom.random instead")
    options = {"shape": shape, "kind": kind, "generator": "threefry"}
    (drawn,) = call.graph.call(_RANDOM, [key or next(call.keys)], options)
    return drawn


def dropout_key(call: Call, p: float) -> Value:
    if call.keys is None:
        raise ModelError("dropout is random in training mode; call model.eval()")
    if not 0 <= p <= 1:
        raise ModelError(f"its probability must be between 0 and 1, not {p}")
    return next(call.keys)


def _kept(call: Call, shape: Shape, p: float) -> Value:
    return _draw(call, "uniform", shape, dropout_key(call, p)) >= p


def _scaled(x: Value, kept: Value, p: float) -> Value:
    """A product, as in PyTorch, so that a NaN shows even where it is dropped."""
    return x.wide * (x.wide.like(kept) * (1 / (1 - p) if p < 1 else 0))


def _dropout(name: str, by_channel: bool, is_alpha: bool) -> None:
    @rule(name)
    def convert(call: Call, x: Value, p: float, train: bool) -> Value:
        if not (p and train):
            return x
        shape = (*x.shape[:2], *(1,) * (x.rank - 2)) if by_channel else x.shape
        kept = _kept(call, shape, p)
        if not is_alpha or p == 1:
            return _scaled(x, kept, p)
        gain = 1 / math.sqrt((_SATURATION**2 * p + 1) * (1 - p))
        return x.wide.where(kept, -_SATURATION) * gain + _SATURATION * gain * p


_dropout("dropout", by_channel=False, is_alpha=False)
_dropout("feature_dropout", by_channel=True, is_alpha=False)
_dropout("alpha_dropout", by_channel=False, is_alpha=True)
_dropout("feature_alpha_dropout", by_channel=True, is_alpha=True)


@rule("native_dropout")
def dropout_with_mask(call: Call, x: Value, p: float, train: bool | None) -> list[Value]:
    if not p or train is False:
        return [x, call.graph.tensor(True, call.results[1].dtype).broadcast(x.shape)]
    kept = _kept(call, x.shape, p)
    return [_scaled(x, kept, p), kept]


@rule("rand", "rand_like", ignores=_TYPE_AND_SHAPE)
def uniform(call: Call) -> Value:
    drawn = _draw(call, "uniform", call.shape)
    if not call.dtype.is_narrow:
        return call.typed(drawn)
    # Rounding to the nearest could give 1.
    steps = 2 ** (8 if call.dtype is DType.BF16 else 11)
    return (drawn * steps).apply("floor") / steps


@rule("uniform", ignores=["x"])
def uniform_between(call: Call, low: float, to: float) -> Value:
    return call.wide(uniform(call)) * (to - low) + low


@rule("randn", "randn_like", ignores=_TYPE_AND_SHAPE)
def standard_normal(call: Call) -> Value:
    return call.wide(_draw(call, "normal", call.shape))


@rule("normal", "normal_functional", ignores=_TYPE_AND_SHAPE)
def normal(call: Call, mean: Operand, std: Operand) -> Value:
    """As in PyTorch, no gradient reaches the mean or the deviation."""
    return (standard_normal(call) * std + mean).detach()


@rule("bernoulli")
def bernoulli(call: Call, x: Value, p: Operand | None = None) -> Value:
    return call.typed(_draw(call, "uniform", call.shape) < (x if p is None else p))


@rule("randint", "randint_like", ignores=_TYPE_AND_SHAPE)
def integers(call: Call, high: Operand, low: Operand = 0) -> Value:
    """From 63 random bits, whose remainder is as good as even."""
    upper, lower = (_draw(call, "bits", call.shape) for _ in range(2))
    bits, count = (upper & (2**31 - 1)) * 2**32 + lower, upper.like(high) - low
    return call.typed(bits - bits.apply("floor_divide", count) * count + low)
