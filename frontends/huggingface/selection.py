"""Choosing the next token inside the graph, so that a step can feed the one after it."""

import math
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, NameLoc, NoneAttr, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.dtypes import DType
from meshloom.core.mesh import Mesh
from meshloom.core.placement import R
from meshloom.core.sizes import Shape, minimum, symbol
from meshloom.dialects.dist import AnnotateOp, Sharding
from meshloom.dialects.relax.function import entry_function, parameters, return_op, update_signature
from meshloom.dialects.relax.operator import build
from meshloom.dialects.relax.random import WORD
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.syntax import Spec

_LOCATION = NameLoc(StringAttr("next_token"), NoneAttr())

# A distance between f32 logits is below e^90, so its logarithm in these steps fits these bits.
_KEY_STEPS, _KEY_BITS = 2.0**26, 33
_DIGIT_BITS = 3
"""A wider digit takes fewer passes over the vocabulary, with more comparisons in all."""


def add_selection(module: ModuleOp, sampling: bool, truncating: bool = False) -> None:
    """Makes a step from `tokens` and `positions` to logits also give the inputs of the next step.

    The token is -1 if a logit is not finite. With `sampling`, the step also takes a `temperature`
    and a `seed`. The token is then the greatest of `logits + temperature * noise`: with Gumbel
    noise, a draw from `softmax(logits / temperature)`. With `truncating`, it takes `top_k` and
    `top_p` too, and the last three are optional. Each row has its own of all four, if it has
    positions of its own.
    """
    function = entry_function(module)
    graph, returned = _Ending(function), return_op(function)
    # The logits are gathered anyway. Choosing among their shards would take two more collectives.
    logits = graph.add(AnnotateOp(returned.operands[0], Sharding(Mesh(), (R,))))
    positions = next(p.value for p in parameters(function) if p.name == "positions")
    *rows, count = spec_of(positions).shape
    last = graph.emit("slice", positions, shape=(*rows, 1), axis=len(rows), start=count - 1)
    position = graph.emit("add", last, 1)
    scores = logits
    if sampling:
        each = (*rows, 1) if rows else ()
        temperature = graph.input("temperature", each, DType.F64)
        declare = graph.optional if truncating else graph.input
        noise = _gumbel(graph, logits, position, declare("seed", each, DType.I64))
        noise = graph.emit("sum", noise, axes=(0,)) if truncating else noise
        noise = graph.emit("multiply", noise, temperature)
        wide = graph.emit("cast", logits, dtype=DType.F64)
        scores = graph.emit("add", wide, noise)
        if truncating:
            scores = graph.emit("where", _likely(graph, wide, temperature), scores, -math.inf)
    best = graph.emit("argmax", scores, axes=(1,), keepdims=True)
    peak = graph.emit("max", graph.emit("abs", logits), axes=(1,), keepdims=True)
    token = graph.emit("where", graph.emit("less", peak, math.inf), best, -1)
    returned.operands = [logits, token, position, *returned.operands[1:]]
    update_signature(function)


class _Ending:
    """Adds to the end of a finished function."""

    def __init__(self, function: func.FuncOp) -> None:
        self._function = function

    def input(self, name: str, shape: Shape, dtype: DType) -> SSAValue:
        block, roles = self._function.body.block, [p.attributes for p in parameters(self._function)]
        value = block.insert_arg(TensorType(Spec(shape, dtype)), len(roles))
        value.name_hint = name
        update_signature(self._function, [*roles, {"relax.input": StringAttr(name)}])
        return value

    def optional(self, name: str, shape: Shape, dtype: DType) -> SSAValue:
        """An input with a first dimension of 1, or of 0 so that what follows from it costs nothing.

        That dimension comes before those of the rows and the vocabulary.
        """
        count = symbol(f"has_{name}")
        # The schedule can then count on there being few rows.
        most, given = minimum(count, 1), self.input(name, (count, *shape), dtype)
        first = self.emit("slice", given, shape=(most, *shape), axis=0)
        return self.emit("reshape", first, shape=(most, *(shape or (1, 1))))

    def emit(self, name: str, *operands: SSAValue | float, **options: Any) -> SSAValue:
        """A number takes the type of the tensor before it."""
        values: list[SSAValue] = []
        for operand in operands:
            if not isinstance(operand, SSAValue):
                dtype = spec_of(values[-1]).dtype
                operand = self.emit("constant", shape=(), dtype=dtype, values=(operand,))
            values.append(operand)
        return self.add(build(name, *values, **options))

    def add(self, op: Operation) -> SSAValue:
        op.location = _LOCATION
        Rewriter.insert_op(op, InsertPoint.before(return_op(self._function)))
        return op.results[0]


def _gumbel(graph: _Ending, logits: SSAValue, position: SSAValue, seed: SSAValue) -> SSAValue:
    """Noise for each token. In f32, it could not reach the least likely of a large vocabulary."""
    ids = graph.emit("arange", shape=spec_of(logits).shape[1:], dtype=DType.I64)
    bits = graph.emit("cast", graph.emit("philox", ids, position, seed), dtype=DType.F64)
    uniform = graph.emit("multiply", graph.emit("add", bits, 0.5), 1 / WORD)
    exponential = graph.emit("negative", graph.emit("log", uniform))
    return graph.emit("negative", graph.emit("log", exponential))


def _likely(graph: _Ending, logits: SSAValue, temperature: SSAValue) -> SSAValue:
    """Whether a token is among the `top_k`, and then among the fewest that make up `top_p`.

    At a temperature of 0 the odds are NaN, which leaves the most likely token.
    """
    emit, each = graph.emit, spec_of(temperature).shape

    def distances(limit: SSAValue) -> SSAValue:
        """From the greatest logit. They depend on the limit, so without one none is computed."""
        own = emit("where", emit("equal", limit, limit), logits, 0)
        return emit("subtract", emit("max", own, axes=(2,), keepdims=True), own)

    top_k, top_p = (
        graph.optional("top_k", each, DType.I64),
        graph.optional("top_p", each, DType.F64),
    )
    one = emit("constant", shape=(), dtype=DType.I64, values=(1,))
    in_top_k, distance = _within(graph, distances(top_k), one, top_k), distances(top_p)
    odds = emit("exp", emit("negative", emit("divide", distance, temperature)))
    odds = emit("where", in_top_k, odds, 0)
    mass = emit("multiply", emit("sum", odds, axes=(2,), keepdims=True), top_p)
    return emit("and", in_top_k, _within(graph, distance, odds, mass))


def _within(graph: _Ending, distances: SSAValue, weights: SSAValue, budget: SSAValue) -> SSAValue:
    """Whether the weights of the nearer tokens in its row sum to less than the optional `budget`.

    Distances become integer keys. A sort would take far longer than finding the greatest such key
    a digit at a time. Each round has evenly spaced candidates, of which the first is known to be
    within the budget.
    """
    emit, base = graph.emit, 1 << _DIGIT_BITS
    steps = emit("multiply", emit("log", emit("add", distances, 1)), _KEY_STEPS)
    keys = emit("cast", steps, dtype=DType.I64)

    def per_candidate(x: SSAValue) -> SSAValue:
        shape = spec_of(x).shape
        return emit("reshape", x, shape=(*shape[:-1], 1, *shape[-1:]))

    shape = (*spec_of(keys).shape[:2], 1)
    budget, digits = (
        emit("broadcast", budget, shape=shape),
        emit("arange", shape=(base,), dtype=DType.I64),
    )
    first = emit("multiply", digits, 1 << (_KEY_BITS - _DIGIT_BITS))
    candidates = emit("broadcast", first, shape=(*shape[:2], base))
    row, weights = per_candidate(keys), per_candidate(weights)
    for _ in range(_KEY_BITS // _DIGIT_BITS):
        column = emit("reshape", candidates, shape=(*shape[:2], base, 1))
        below = emit("sum", emit("where", emit("less", row, column), weights, 0), axes=(3,))
        found = emit("where", emit("less", below, budget), candidates, 0)
        found = emit("max", found, axes=(2,), keepdims=True)
        low, high = (emit("slice", candidates, shape=shape, axis=2, start=n) for n in (0, 1))
        spacing = emit("floor_divide", emit("subtract", high, low), base)
        candidates = emit("add", found, emit("multiply", digits, spacing))
    return emit("min", emit("less_equal", keys, found), axes=(0,))
