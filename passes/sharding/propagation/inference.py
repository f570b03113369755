"""The three steps of inference, repeated without the strategies for which no cut exists."""

from dataclasses import dataclass
from functools import partial

from xdsl.ir import SSAValue

from meshloom.core.layout import Layout, place
from meshloom.core.placement import Placement
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.sharding.division import MisfitError, divide
from meshloom.passes.sharding.propagation.choose_cuts import Cuts
from meshloom.passes.sharding.propagation.choose_strategies import AxisChoice, Chooser
from meshloom.passes.sharding.propagation.graph import Node, ShardingGraph
from meshloom.passes.sharding.propagation.lookahead import Lookahead
from meshloom.passes.sharding.propagation.multi_query import mqa_heads
from meshloom.passes.sharding.propagation.partial_sums import joining_values
from meshloom.passes.sharding.strategy import Strategy


@dataclass(frozen=True)
class Inferred:
    """`layouts` has each value's, and `needs` those in which each op takes its operands."""

    graph: ShardingGraph
    choices: list[AxisChoice]
    layouts: dict[SSAValue, Layout]
    needs: dict[Node, tuple[Layout, ...]]


def _as_state_lies(
    node: Node, proposed: tuple[Layout, ...], layouts: dict[SSAValue, Layout]
) -> tuple[Layout, ...]:
    """State cannot move, so its update takes it as it is cut, and the other operands whole."""
    if (kernel := node.kernel) is None:
        raise node.cannot_update()
    kept = {
        buffer: place(old.shape, old.mesh)
        for buffer, old in zip(kernel.inputs, proposed, strict=False)
    }
    kept |= {kernel.inputs[n]: layouts[node.operands[n]] for n in node.updated}
    found = tuple(map(kept.get, kernel.inputs + kernel.outputs, proposed))
    try:
        divide(kernel, found)
    except MisfitError:
        raise node.cannot_update() from None
    return found


class _Inference:
    def __init__(self, graph: ShardingGraph) -> None:
        self.graph = graph
        self.lookaheads = [Lookahead(graph, axis) for axis in range(len(graph.mesh.axes))]
        self.joining = joining_values(graph)
        self.banned: set[tuple[Node, Strategy]] = set()

    def choose(self) -> list[AxisChoice]:
        choices: list[AxisChoice] = []
        for lookahead in self.lookaheads:
            chooser = partial(Chooser, self.graph, choices, lookahead, self.joining, self.banned)
            choice = chooser(frozenset()).choose()
            while found := mqa_heads(self.graph, choice):
                choice = chooser(choice.mqa | found).choose()
            choices.append(choice)
        return choices

    def attempt(self) -> Inferred | None:
        """Bans at least one more strategy if it fails."""
        graph, choices = self.graph, self.choose()
        cuts = Cuts(graph, choices)
        if cuts.faults:
            self.banned.update((link.node, link.strategy) for link in cuts.faults)
            return None

        def placed(value: SSAValue, placement: Placement) -> Layout:
            return place(spec_of(value).shape, graph.mesh, placement)

        layouts = {value: placed(value, cuts.of_argument(value)) for value in graph.arguments}
        needs, fits = {}, True
        for node in graph.nodes:
            found = tuple(map(placed, node.values, cuts.of_node(node)))
            if any(layouts[node.operands[n]] != found[n] for n in node.updated):
                found = _as_state_lies(node, found, layouts)
            needs[node] = found[: len(node.operands)]
            layouts.update(zip(node.results, found[len(node.operands) :], strict=True))
            try:
                if node.kernel:
                    divide(node.kernel, found)
            except MisfitError as error:
                self.banned.add((node, choices[error.axes[-1]].strategies[node]))
                fits = False
        return Inferred(graph, choices, layouts, needs) if fits else None


def infer(graph: ShardingGraph) -> Inferred:
    inference = _Inference(graph)
    while (found := inference.attempt()) is None:
        pass
    return found
