"""`nn.RNN`, `nn.GRU` and `nn.LSTM` as recurrences. PyTorch would trace each of their steps."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from meshloom.core.sizes import Size
from meshloom.frontends.composites import recurrence
from meshloom.frontends.composites.contractions import linear
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.table import Call, Rule, add_rule

_KINDS = {torch.rnn_relu: "relu", torch.rnn_tanh: "tanh", torch.gru: "gru", torch.lstm: "lstm"}


def stand_in_for(function: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """For a call that one of those modules makes, unless its sequences are packed."""
    is_plain = function in _KINDS and len(args) == 9 and isinstance(args[3], bool)
    if is_plain and not torch.is_autocast_enabled(args[0].device.type):
        return partial(_layers, _KINDS[function])
    return None


def _layers(
    kind: str,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states, sides = [initial] if isinstance(initial, Tensor) else initial, 1 + is_bidirectional
    count, finals = len(parameters) // (depth * sides), list[Any]()
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(depth):
        x, outputs = functional.dropout(x, dropout) if layer and training and dropout else x, []
        for n in range(layer * sides, (layer + 1) * sides):
            into, weight, *rest = parameters[n * count : (n + 1) * count]
            first, bias, projection = [*[None, None] * (not has_biases), *rest, None][:3]
            given = functional.linear(x, into, first), [each[n] for each in states]
            *final, output = _direction(kind, *given, weight, bias, projection, bool(n % sides))
            finals.append(final)
            outputs.append(output)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


@torch.library.custom_op("meshloom::recurrent_layer", mutates_args=())
def _direction(
    kind: str,
    projected: Tensor,
    initial: list[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    is_reversed: bool,
) -> list[Tensor]:
    """The final state, and the hidden state of each step. It is only ever traced."""
    raise NotImplementedError


@_direction.register_fake
def _(kind: str, projected: Tensor, initial: list[Tensor], *_: Any) -> list[Tensor]:
    outputs = projected.new_empty(projected.shape[0], *initial[0].shape)
    return [*(each.new_empty(each.shape) for each in initial), outputs]


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[1] // count
    return [x.slice(1, n * width, width) for n in range(count)]


def _next(kind: str, given: Value, own: Value, state: Sequence[Value]) -> list[Value]:
    """`given` comes from the step's input, and `own` from the hidden state."""
    if kind == "lstm":
        admitted, kept, new, shown = _gates(given + own, 4)
        memory = kept.apply("sigmoid") * state[1] + admitted.apply("sigmoid") * new.apply("tanh")
        return [shown.apply("sigmoid") * memory.apply("tanh"), memory]
    if kind == "gru":
        left, right = _gates(given, 3), _gates(own, 3)
        reset, update = ((left[n] + right[n]).apply("sigmoid") for n in (0, 1))
        new = (left[2] + reset * right[2]).apply("tanh")
        return [(state[0] - new) * update + new]
    return [(given + own).apply(kind)]


def _import(
    call: Call,
    kind: str,
    projected: Value,
    initial: Sequence[Value],
    weight: Value,
    bias: Value | None,
    projection: Value | None,
    is_reversed: bool,
) -> list[Value]:
    def step(at: Size, state: list[Value]) -> tuple[list[Value], list[Value]]:
        given, own = recurrence.element(projected, at), linear(state[0], weight, bias)
        hidden, *memory = _next(kind, given, own, state)
        hidden = hidden if projection is None else linear(hidden, projection)
        return [hidden, *memory], [hidden]

    loop = projected.shape[0], initial, step, is_reversed
    return recurrence.rolled(call.graph, *loop) or recurrence.unrolled(*loop)


add_rule(_direction._opoverload, Rule(_import, signature(_import).parameters, frozenset()))
