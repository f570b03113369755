"""PyTorch's optimisers as plain data: what is compiled in, and the numbers of each step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from meshloom.core.errors import ModelError

Kind: TypeAlias = Literal["SGD", "Adam", "AdamW"]

Options: TypeAlias = Mapping[str, Any]
"""One of an optimiser's `param_groups`."""

COMPILE_AGAIN = "load trainer.state_dict() into the model and compile it again"
"""The model itself still has the values from before the first step."""

_COMMON = "lr", "weight_decay", "maximize"
_ADAM = *_COMMON, "betas", "eps", "amsgrad", "decoupled_weight_decay"
OPTIONS: dict[str, tuple[str, ...]] = {
    "SGD": (*_COMMON, "momentum", "dampening", "nesterov"),
    "Adam": _ADAM,
    "AdamW": _ADAM,
}
"""Those that change the result. `foreach`, `fused` and `capturable` do not."""


@dataclass(frozen=True)
class Method:
    """What a group's options decide about the step's kernels. `moments` are as PyTorch names them.

    With `decoupled`, weight decay shrinks the parameter, and does not join the gradient.
    """

    moments: tuple[str, ...]
    nesterov: bool = False
    decoupled: bool = False

    @staticmethod
    def of(kind: Kind, options: Options) -> Method:
        if options.get("differentiable"):
            raise ModelError("optimizer: differentiable=True is not supported")
        if kind == "SGD":
            moments = ("momentum_buffer",) * bool(options["momentum"])
            return Method(moments, nesterov=bool(moments and options["nesterov"]))
        moments = ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(options["amsgrad"]))
        return Method(moments, decoupled=bool(options["decoupled_weight_decay"]))


@dataclass(frozen=True)
class Group:
    """`parameters` are those that require a gradient, by their names in the IR."""

    method: Method
    parameters: tuple[str, ...]


class Coefficients(NamedTuple):
    """One group's numbers for one step, worked out in f64 as PyTorch does.

    The gradient is `sign * g + penalty * p`. The first moment becomes `keep * m + take * g`, and
    the second likewise from the gradient's square. The parameter becomes `shrink * p - rate * d`,
    where Adam's direction `d` is `m / (sqrt(v) / correction + epsilon)`.
    """

    sign: float
    penalty: float
    shrink: float
    rate: float
    keep: float
    take: float
    keep_square: float = 0.0
    take_square: float = 0.0
    correction: float = 1.0
    epsilon: float = 0.0

    @staticmethod
    def of(kind: Kind, options: Options, step: int) -> Coefficients:
        """`step` counts from 1."""
        rate, decay = _number("lr", options["lr"]), _number("weight_decay", options["weight_decay"])
        sign = -1.0 if options["maximize"] else 1.0
        if kind == "SGD":
            take = 1 - float(options["dampening"]) * (step > 1)
            return Coefficients(
                sign, decay, 1.0, rate, _number("momentum", options["momentum"]), take
            )
        first, second = (_number("betas", beta, below=1) for beta in options["betas"])
        penalty, shrink = (
            (0.0, 1 - rate * decay) if options["decoupled_weight_decay"] else (decay, 1.0)
        )
        return Coefficients(
            *(sign, penalty, shrink, rate / (1 - first**step)),
            *(first, 1 - first, second, 1 - second),
            *(math.sqrt(1 - second**step), _number("eps", options["eps"])),
        )


def _number(name: str, value: Any, below: float = math.inf) -> float:
    """A scheduler's rounding can take a rate just under zero, which PyTorch follows too."""
    if not abs(number := float(value)) < below:
        bound = "finite" if math.isinf(below) else f"below {below}"
        raise ModelError(f"optimizer: {name} must be {bound}, not {number}")
    return number


def moment_name(parameter: str, moment: str) -> str:
    return f"{parameter}:{moment}"


def kind_of(optimizer: object) -> Kind:
    """Refuses a subclass and a hook too, since neither's code would run."""
    import torch

    kinds: dict[type, Kind] = {
        torch.optim.SGD: "SGD",
        torch.optim.Adam: "Adam",
        torch.optim.AdamW: "AdamW",
    }
    if type(optimizer) not in kinds:
        given = optimizer.__name__ if isinstance(optimizer, type) else type(optimizer).__name__
        raise ModelError(
            f"optimizer: {given} is not supported; "
            "expected an instance of torch.optim.SGD, Adam or AdamW"
        )
    assert isinstance(optimizer, torch.optim.Optimizer)
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise ModelError("optimizer: it has a hook on its step, which would never run")
    return kinds[type(optimizer)]


def check_methods(kind: Kind, groups: Sequence[Group], current: Sequence[Options]) -> None:
    """Refuses options that the compiled step cannot follow."""
    if len(current) != len(groups):
        raise ModelError(
            f"optimizer: it has {len(current)} parameter groups, but the step was compiled for "
            f"{len(groups)}; {COMPILE_AGAIN}"
        )
    for number, (group, options) in enumerate(zip(groups, current, strict=True)):
        if Method.of(kind, options) != group.method:
            raise ModelError(
                f"optimizer: group {number} has switched momentum, nesterov, amsgrad or "
                f"decoupled_weight_decay on or off since the step was compiled; {COMPILE_AGAIN}"
            )


def plain(kind: Kind, options: Options) -> dict[str, Any]:
    """The options that count, as JSON holds them."""

    def value(given: Any) -> Any:
        if isinstance(given, tuple | list):
            return list(map(value, given))
        return given if isinstance(given, bool) else float(given)

    return {name: value(options[name]) for name in OPTIONS[kind]}
