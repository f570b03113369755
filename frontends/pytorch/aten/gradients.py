"""The two ops with which a trace says that a model has written a backward pass itself."""

import inspect
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch

from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.table import Call, Rule, add_rule


def _defined(schema: str) -> Callable[[Callable[..., Value]], Any]:
    """Makes a rule an op of PyTorch's, whose result is like its first operand."""

    def define(function: Callable[..., Value]) -> Any:
        torch.library.define(f"meshloom::{function.__name__}", schema)
        op = getattr(torch.ops.meshloom, function.__name__).default
        torch.library.register_fake(op, lambda x, *_: torch.empty_like(x))
        add_rule(op, Rule(function, inspect.signature(function).parameters, frozenset()))
        return op

    return define


@_defined("(Tensor x, int number) -> Tensor")
def cotangent(call: Call, x: Value, number: int) -> Value:
    return call.graph.emit("cotangent", x, number=number)


@_defined("(Tensor x, Tensor seed, Tensor[] sources, Tensor[] gradients) -> Tensor")
def own_backward(
    call: Call, x: Value, seed: Value, sources: Sequence[Value], gradients: Sequence[Value]
) -> Value:
    fitted = (g.fit(source.shape) for source, g in zip(sources, gradients, strict=True))
    pairs = list(chain.from_iterable(zip(sources, fitted, strict=True)))
    return x.with_gradient_of(lambda: call.graph.emit("own_backward", seed, *pairs))
