"""Inference, first step: which strategy each op takes along one mesh axis.

An op's choice depends only on its producers and its lookahead cost in a forward sweep, and only on
its consumers in the backward sweep, so the order of independent ops cannot change the result. A
second forward sweep lets ops share the reshards that the first has paid for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TypeAlias

from xdsl.ir import SSAValue

from meshloom.core.placement import Entry, Partial, R, Shard
from meshloom.passes.sharding.link_bytes import (
    COLLECTIVE_LATENCY_BYTES,
    exchange_cost,
    exchanged_bytes,
    nbytes,
    reshard_cost,
)
from meshloom.passes.sharding.propagation.graph import Node, ShardingGraph, without_cut
from meshloom.passes.sharding.propagation.lookahead import Lookahead
from meshloom.passes.sharding.propagation.partial_sums import can_stay_partial
from meshloom.passes.sharding.strategy import Strategy

Reshards: TypeAlias = Mapping[SSAValue, frozenset[tuple[Entry, Entry]]]
"""For a value, pairs of how it is held and how an op needs it."""


@dataclass
class AxisChoice:
    """Entries here name a dimension and leave its cut open.

    The `optional` ops are sharded only because their consumers want that. The `mqa` values
    are MQA's single KV heads: they count as replicated, and their cuts will make them so.
    """

    strategies: dict[Node, Strategy] = field(default_factory=dict)
    entries: dict[SSAValue, Entry] = field(default_factory=dict)
    optional: set[Node] = field(default_factory=set)
    mqa: frozenset[SSAValue] = frozenset()


def _needs_halo(strategy: Strategy, held: Sequence[Entry], others: Sequence[Strategy]) -> bool:
    """Whether it has one for an operand as that is held, which no boundary in a cut can replace."""
    sharded = [h.position for h in strategy.halos if held[h.position] == Shard(h.dim)]
    return bool(sharded) and not any(
        other.is_free
        and other.axes == strategy.axes
        and all(other.operands[n] == held[n] for n in sharded)
        for other in others
    )


@dataclass
class Chooser:
    """`earlier` are the choices for the mesh axes before this one. A value in `joining` is on its
    way to be added to a partial sum.
    """

    graph: ShardingGraph
    earlier: Sequence[AxisChoice]
    lookahead: Lookahead
    joining: Set[SSAValue]
    banned: Set[tuple[Node, Strategy]]
    mqa: frozenset[SSAValue]
    choice: AxisChoice = field(default_factory=AxisChoice)
    _answers: dict[Hashable, Strategy] = field(default_factory=dict)

    def choose(self) -> AxisChoice:
        if made := self._sweep_forward({}):
            self._sweep_forward(made)
        entries = self.choice.entries
        demands: dict[SSAValue, set[Entry]] = defaultdict(set)
        updates: dict[SSAValue, set[Entry]] = {}
        for node in reversed(self.graph.nodes):
            if node not in self.choice.strategies:
                wanted = [updates.get(value, demands[value]) for value in node.results]
                self._take(node, self._as_demanded(node, wanted))
                self.choice.optional.add(node)
            for position, value in enumerate(node.operands):
                demands[value].add(demand := self._demand(node, position))
                if position in node.updated:
                    updates[value] = {demand}
        for value in self.graph.arguments:
            entry, *others = updates.get(value) or demands[value] or [R]
            entries.setdefault(value, entry if isinstance(entry, Shard) and not others else R)
        return self.choice

    def _sweep_forward(self, made: Reshards) -> Reshards:
        """The reshards in `made` are free. Gives those that only some readers of a value take,
        for the others may do better to share them.
        """
        axis, named = len(self.earlier), self.graph.named
        entries = {value: without_cut(placement[axis]) for value, placement in named.items()}
        self.choice = AxisChoice(entries=entries, mqa=self.mqa)
        taken = defaultdict[SSAValue, set[Entry]](set)
        for node in self.graph.nodes:
            if node.given is not None:
                strategy = node.given_strategy(axis)
            elif any(self._held(value) != R for value in node.operands):
                strategy = self._cheapest(node, made)
            else:
                continue
            # An op that needs whole operands can still be sharded for its consumers.
            if node.given is not None or strategy is not node.strategies[0]:
                self._take(node, strategy)
            for value, entry in zip(node.operands, strategy.operands, strict=True):
                taken[value].add(entry)
        return {
            value: frozenset((have, want) for want in wants if want != have)
            for value, wants in taken.items()
            if len(wants) > 1 and (have := self._held(value)) != R
        }

    def _held(self, value: SSAValue) -> Entry:
        return R if value in self.mqa else self.choice.entries.get(value, R)

    def _take(self, node: Node, strategy: Strategy) -> None:
        self.choice.strategies[node] = strategy
        self.choice.entries.update(zip(node.results, strategy.results, strict=True))

    def _demand(self, node: Node, position: int) -> Entry:
        """A shard is of use only if earlier mesh axes cut its dimension as the op needs.

        A constant is not worth a boundary or a larger unit in what it is used with, and
        nothing that could be whole is worth a halo.
        """
        value, strategy = node.operands[position], self.choice.strategies[node]
        entry = strategy.operands[position]
        agrees = all(
            (choice.entries[value] == entry)
            == (choice.strategies[node].operands[position] == entry)
            for choice in self.earlier
        )
        constrains = any(
            factor.position == position and not factor.edge.is_plain for factor in strategy.factors
        )
        is_useful = agrees and not (constrains and value in self.graph.constants)
        is_useful = is_useful and not strategy.has_halo(position)
        return entry if is_useful and isinstance(entry, Shard) else R

    def _open_strategies(self, node: Node) -> list[Strategy]:
        """Those that go with the earlier mesh axes' strategies, and copy no state."""

        def is_open(strategy: Strategy) -> bool:
            others = (choice.strategies[node] for choice in self.earlier)
            return (
                (node, strategy) not in self.banned
                and not any(strategy is not other and strategy.overlaps(other) for other in others)
                and all(
                    self.choice.entries.get(node.operands[n], strategy.operands[n])
                    == strategy.operands[n]
                    for n in node.updated
                )
            )

        found = [strategy for strategy in node.strategies if is_open(strategy)]
        if not found:
            raise node.cannot_update()
        return found

    def _price(self, value: SSAValue, have: Entry, want: Entry) -> int:
        """Weights are sharded to be held in shards, so latency alone is no reason to send one."""
        cost = reshard_cost(have, want, nbytes(value), self.graph.mesh.shape[len(self.earlier)])
        return cost + COLLECTIVE_LATENCY_BYTES * (cost > 0 and value in self.graph.weights)

    def _cheapest(self, node: Node, made: Reshards) -> Strategy:
        workers = self.graph.mesh.shape[len(self.earlier)]
        held = list(map(self._held, node.operands))

        def followed(strategy: Strategy) -> list[SSAValue]:
            triples = zip(node.operands, held, strategy.operands, strict=True)
            return [value for value, have, want in triples if have == want != R]

        def is_candidate(strategy: Strategy) -> bool:
            if strategy.passes_partials:
                return self._should_stay_partial(node, strategy, held)
            if strategy.halos:
                return _needs_halo(strategy, held, found)
            if strategy is node.strategies[0] or followed(strategy):
                return True
            is_new = all(strategy is not choice.strategies[node] for choice in self.earlier)
            return strategy.is_free and is_new and any(isinstance(entry, Shard) for entry in held)

        def cost(strategy: Strategy) -> tuple[bool, bool, int, bool]:
            moves = set(zip(node.operands, held, strategy.operands, strict=True))
            shared = {
                (value, have, want)
                for value, have, want in moves
                if have != want and {(have, want), (have, R)} & made.get(value, frozenset())
            }
            now = sum(self._price(*move) for move in moves - shared)
            later = list(map(self.lookahead.after, node.results, strategy.results))
            # A few numbers for each row are sent rather than the rows, whatever the latency.
            # A halo also beats a gather if a partial operand has to be reduced either way.
            reduces_only = all(a in (b, R) or isinstance(a, Partial) for _, a, b in moves)
            moves_operand = now > 0 and not (strategy.halos and reduces_only)
            sends = moves_operand or sum(exchanged_bytes(strategy)) > sum(
                map(nbytes, followed(strategy))
            )
            sends = sends or strategy.is_ring
            stranded = bool(shared) or not strategy.is_free or any(each.stranded for each in later)
            total = now + exchange_cost(strategy, workers) + sum(each.extra_cost for each in later)
            return sends, stranded and not sends, total, not strategy.axes

        found = self._open_strategies(node)
        candidates = tuple(filter(is_candidate, found)) or tuple(found)
        if len(candidates) == 1:
            return candidates[0]
        # All that `cost` reads. The layers of a model ask the same few questions.
        given, weights = node.operands, self.graph.weights
        operands = ((given.index(v), nbytes(v), v in weights, made.get(v)) for v in given)
        question = candidates, *held, *operands, *map(self.lookahead.about, node.results)
        if question not in self._answers:
            self._answers[question] = min(candidates, key=cost)
        return self._answers[question]

    def _should_stay_partial(self, node: Node, strategy: Strategy, held: list[Entry]) -> bool:
        """A whole operand is made partial only if that saves a later reduction."""
        whole = R if all(value in self.joining for value in node.results) else Partial()
        fits = all(
            have in (want, whole) if isinstance(want, Partial) else not isinstance(have, Partial)
            for have, want in zip(held, strategy.operands, strict=True)
        )
        sums = [v for v, have in zip(node.operands, held, strict=True) if have == Partial()]
        return fits and bool(sums) and can_stay_partial(node, strategy, sums)

    def _as_demanded(self, node: Node, wanted: list[set[Entry]]) -> Strategy:
        """The operands are whole, so dividing is free. It pays if every consumer wants the same."""
        found = self._open_strategies(node)
        for strategy in found if any(wanted) else ():
            is_local = strategy.is_plain and not strategy.is_pinned
            if is_local and all(
                each <= {entry} for each, entry in zip(wanted, strategy.results, strict=True)
            ):
                return strategy
        return found[0]
