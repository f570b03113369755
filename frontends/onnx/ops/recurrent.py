"""RNN, GRU and LSTM. The inputs' matmul runs for all steps at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from meshloom.core.sizes import Size
from meshloom.frontends.composites import activations
from meshloom.frontends.composites.arithmetic import clamp
from meshloom.frontends.composites.contractions import linear
from meshloom.frontends.composites.shapes import moved
from meshloom.frontends.graph import Value
from meshloom.frontends.onnx.ops.control import at, stacked
from meshloom.frontends.onnx.table import Call, choose, expect, rule

Activation = Callable[[Value], Value]
State = tuple[Value, ...]

# Each with the defaults of the `alpha` and `beta` that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda x: x.apply("relu"), ()),
    "tanh": (lambda x: x.apply("tanh"), ()),
    "sigmoid": (lambda x: x.apply("sigmoid"), ()),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "softplus": (activations.softplus, ()),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "elu": (activations.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: x.where(x > alpha, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).apply("tanh") * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), (0.2, 0.5)),
}
_COMMON = (
    *("activations", "activation_alpha", "activation_beta"),
    *("clip", "direction", "hidden_size", "layout"),
)


@dataclass(frozen=True)
class _Cell:
    """One direction's recurrent weights and bias, and its activations."""

    direction: int
    weight: Value
    bias: Value | None
    functions: Sequence[Activation]
    clip: float | None

    def gates(self, x: Value, axis: int = -1) -> list[Value]:
        width, axis = self.weight.shape[1], axis % x.rank
        count = x.shape[axis] // width
        assert isinstance(count, int)
        return [x.slice(axis, gate * width, width) for gate in range(count)]

    def activate(self, which: int, x: Value) -> Value:
        return self.functions[which](x if self.clip is None else clamp(x, -self.clip, self.clip))


def _functions(names: Sequence[str], *parameters: Iterator[float]) -> list[Activation]:
    def bound(name: str) -> Activation:
        function, defaults = choose("the activation", name.lower(), _ACTIVATIONS)
        own = [next(given, default) for given, default in zip(parameters, defaults, strict=False)]
        return lambda x: function(x, *own)

    return list(map(bound, names))


def _layer(
    call: Call,
    step: Callable[[_Cell, Value, State], State],
    usual: Sequence[str],
    inputs: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    *,
    direction: str,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
) -> State:
    """Past a row's length, its state stays as it is and its outputs are zero."""
    x, w, r, bias, lengths = inputs
    ways = choose(
        "direction", direction, {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}
    )
    width = call.folder.static(r.shape[2])
    r = r.fit((len(ways), call.folder.static(r.shape[1]), hidden_size or width))
    functions = _functions(
        activations or [*usual] * len(ways), iter(activation_alpha), iter(activation_beta)
    )
    expect(len(functions) >= len(usual) * len(ways), "it has too few activations")
    time, batch = (1, 0) if layout else (0, 1)
    rows, outputs, finals = x.shape[batch], [], []

    def advance(
        cell: _Cell, projected: Value, t: Size, state: list[Value]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        new = step(cell, at(projected, time, t), tuple(state))
        if lengths is None:
            return new, new[:1]
        is_live = (lengths > t).reshape((rows, 1))
        kept = [a.where(is_live, b) for a, b in zip(new, state, strict=True)]
        return kept, [new[0].where(is_live, 0)]

    for side, way in enumerate(ways):
        biases = [bias and at(bias, 0, side).slice(0, n * r.shape[1], r.shape[1]) for n in (0, 1)]
        own = functions[side * len(usual) :]
        cell = _Cell(side, at(r, 0, side), biases[1], own, clip)
        projected = linear(x, at(w, 0, side), biases[0])
        zero = x.like(0).broadcast((rows, width))
        state = tuple(zero if each is None else at(each, time, side) for each in initial)
        state = tuple(each.fit((rows, each.shape[1])) for each in state)
        *final, hidden = call.repeated(
            x.shape[time], state, partial(advance, cell, projected), way < 0
        )
        outputs.append(moved(hidden, 0, time))
        finals.append(final)
    return stacked(outputs, 1 + time), *(stacked(each, time) for each in zip(*finals, strict=True))


@rule("RNN", passes=_COMMON)
def rnn(
    call: Call,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    **common: Any,
) -> State:
    def step(cell: _Cell, projected: Value, state: State) -> State:
        return (cell.activate(0, projected + linear(state[0], cell.weight, cell.bias)),)

    return _layer(call, step, ["tanh"], (x, w, r, bias, lengths), [initial], **common)


@rule("GRU", passes=_COMMON)
def gru(
    call: Call,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    *,
    linear_before_reset: int,
    **common: Any,
) -> State:
    def step(cell: _Cell, projected: Value, state: State) -> State:
        (hidden,), given, weights = state, cell.gates(projected), cell.gates(cell.weight, 0)
        biases = [None] * 3 if cell.bias is None else cell.gates(cell.bias)

        def recurrent(gate: int, source: Value) -> Value:
            return linear(source, weights[gate], biases[gate])

        update, reset = (cell.activate(0, given[n] + recurrent(n, hidden)) for n in (0, 1))
        old = reset * recurrent(2, hidden) if linear_before_reset else recurrent(2, reset * hidden)
        return ((-update + 1) * cell.activate(1, given[2] + old) + update * hidden,)

    return _layer(call, step, ["sigmoid", "tanh"], (x, w, r, bias, lengths), [initial], **common)


@rule("LSTM", passes=_COMMON)
def lstm(
    call: Call,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_hidden: Value | None = None,
    initial_memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int,
    **common: Any,
) -> State:
    def step(cell: _Cell, projected: Value, state: State) -> State:
        hidden, memory = state
        sums = cell.gates(projected + linear(hidden, cell.weight, cell.bias))

        def gate(which: int, seen: Value) -> Value:
            if peepholes is None:
                return cell.activate(0, sums[which])
            looks = cell.gates(at(peepholes, 0, cell.direction))
            return cell.activate(0, sums[which] + looks[which] * seen)

        admitted = gate(0, memory)
        kept = -admitted + 1 if input_forget else gate(2, memory)
        memory = kept * memory + admitted * cell.activate(1, sums[3])
        return gate(1, memory) * cell.functions[2](memory), memory

    usual, initial = ["sigmoid", "tanh", "tanh"], [initial_hidden, initial_memory]
    return _layer(call, step, usual, (x, w, r, bias, lengths), initial, **common)
