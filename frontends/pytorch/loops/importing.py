"""The rules that import loops as recurrences."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Node

from meshloom.core.errors import Error, ModelError
from meshloom.core.sizes import Size, maximum
from meshloom.frontends.composites import recurrence
from meshloom.frontends.graph import Graph, Value
from meshloom.frontends.pytorch.loops.steps import STEPS, Step, loop
from meshloom.frontends.pytorch.symbols import Symbols, element_type


class Context(NamedTuple):
    """`inline` imports a body for these arguments."""

    graph: Graph
    node: Node
    symbols: Symbols
    inline: Callable[[GraphModule, Sequence[Any]], list[Value]]

    @property
    def wanted(self) -> list[int]:
        """The positions of the results that are used."""
        return sorted({cast(int, each.args[1]) for each in self.node.users if each.users})

    def spread(self, results: Sequence[Value]) -> list[Value | None]:
        found = dict(zip(self.wanted, results, strict=True))
        return [found.get(position) for position in range(len(self.node.meta["val"]))]


def bodies(node: Node) -> Iterator[GraphModule]:
    for operand in node.all_input_nodes:
        if operand.op == "get_attr":
            yield attrgetter(str(operand.target))(node.graph.owning_module)


def constant(graph: Graph, held: object) -> object:
    """An attribute of a body: the body of a loop inside it, or a number that became a tensor."""
    if not isinstance(held, Tensor):
        return held
    if is_fake(held) or held.numel() != 1:
        raise ModelError("a step makes a tensor from Python data; make it before the loop")
    return graph.tensor(held.item(), element_type(held.dtype, "it")).reshape(tuple(held.shape))


def _scan(
    context: Context, body: GraphModule, initial: list[Value], xs: list[Value], others: list[Any]
) -> list[Value | None]:
    def step(state: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
        results = context.inline(body, [*state, *items, *others])
        return results[: len(state)], results[len(state) :]

    return context.spread(recurrence.scan(initial, xs, step, context.wanted))


def _associative_scan(
    context: Context, body: GraphModule, xs: list[Value], others: list[Any]
) -> list[Value | None]:
    def combine(left: list[Value], right: list[Value]) -> list[Value]:
        return context.inline(body, [*left, *right, *others])

    return context.spread(recurrence.associative_scan(xs, combine, context.wanted))


def _loop(
    context: Context, name: str, length: Size, operands: list[Value], like: list[Value]
) -> list[Value | None]:
    step = STEPS[name]
    try:
        return _recorded(context, step, length, operands, like)
    except Error as error:
        raise step.site.failed(str(error)) from None


def _recorded(
    context: Context, step: Step, length: Size, operands: list[Value], like: list[Value]
) -> list[Value | None]:
    (graph, _, symbols, inline), tape, body = context, step.tape, step.body
    assert body is not None
    slots = [slot for slot in tape.operands if isinstance(tape.values[slot], Tensor)]
    given, carried = dict(zip(slots, operands, strict=True)), len(step.following)

    def arguments(tensors: dict[int, Value]) -> list[Any]:
        return [tensors.get(n) or symbols.size(tape.values[n]) for n in tape.operands]

    if (index := step.index) is None:
        others = arguments(given)[2 * carried :]
        return _associative_scan(context, body, operands[:carried], others)
    lasting = carried + len(step.last)
    if step.site.is_peeled or step.site.least:
        graph.assumptions.require(length - step.site.least)
    if any(carried <= position < lasting for position in context.wanted):
        graph.assumptions.require(length - 1)
    count = graph.assumptions.simplify(maximum(length, 0))

    def one(at: Size, state: list[Value]) -> tuple[list[Value], list[Value]]:
        symbols.name(index, length - 1 - at if step.is_reversed else at)
        results = inline(body, arguments(given | dict(zip(step.following, state, strict=False))))
        return results[:lasting], results[lasting:]

    initial = [given[slot] for slot in step.following]
    initial += (x.like(0).broadcast(x.shape) for x in like[carried:lasting])
    is_fixed = isinstance(count, int) and step.can_unroll
    found = recurrence.recur(graph, count, initial, one, context.wanted, only_if_light=is_fixed)
    pairs = zip(found, context.wanted, strict=True)
    return context.spread([x.fit(like[position].shape) for x, position in pairs])


LOOP_RULES: dict[object, Callable[..., list[Value | None]]] = {
    torch.ops.higher_order.scan: _scan,
    torch.ops.higher_order.associative_scan: _associative_scan,
    loop._opoverload: _loop,
}
