"""Inference, first step: which way each op runs along one mesh axis.

An op's choice depends only on its producers and its outlook in a forward sweep, and only on its
consumers in the backward sweep, so the order of independent ops cannot change the result. A second
forward sweep lets ops share the reshards that the first has paid for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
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
from meshloom.passes.sharding.propagation.graph import Graph, Node, without_cut
from meshloom.passes.sharding.propagation.lookahead import Outlook
from meshloom.passes.sharding.propagation.partial_sums import can_stay_partial
from meshloom.passes.sharding.strategy import Way

Move: TypeAlias = tuple[SSAValue, Entry, Entry]
"""A value, how it is held, and how an op needs it."""


@dataclass
class Choice:
    """Entries here name a dimension and leave its cut open.

    The `optional` ops are divided only because their consumers want that. The `lone` values
    count as whole, and their cuts will make them so.
    """

    ways: dict[Node, Way] = field(default_factory=dict)
    entries: dict[SSAValue, Entry] = field(default_factory=dict)
    optional: set[Node] = field(default_factory=set)
    lone: frozenset[SSAValue] = frozenset()


@dataclass
class Chooser:
    """`earlier` are the choices for the mesh axes before this one. A value in `joining` is on its
    way to be added to a partial sum.
    """

    graph: Graph
    earlier: Sequence[Choice]
    outlook: Outlook
    joining: Set[SSAValue]
    banned: Set[tuple[Node, Way]]
    lone: frozenset[SSAValue]
    choice: Choice = field(default_factory=Choice)

    def choose(self) -> Choice:
        if made := self._sweep_forward(set()):
            self._sweep_forward(made)
        entries = self.choice.entries
        demands: dict[SSAValue, set[Entry]] = defaultdict(set)
        updates: dict[SSAValue, set[Entry]] = {}
        for node in reversed(self.graph.nodes):
            if node not in self.choice.ways:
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

    def _sweep_forward(self, made: Set[Move]) -> set[Move]:
        """The reshards in `made` are free. Gives those that only some readers of a value take,
        for the others may do better to share them.
        """
        axis, named = len(self.earlier), self.graph.named
        entries = {value: without_cut(placement[axis]) for value, placement in named.items()}
        self.choice = Choice(entries=entries, lone=self.lone)
        taken = defaultdict[SSAValue, set[Entry]](set)
        for node in self.graph.nodes:
            if node.given is not None:
                way = node.given_way(axis)
            elif any(self._held(value) != R for value in node.operands):
                way = self._cheapest(node, made)
            else:
                continue
            # An op that needs whole operands can still be divided for its consumers.
            if node.given is not None or way is not node.ways[0]:
                self._take(node, way)
            for value, entry in zip(node.operands, way.operands, strict=True):
                taken[value].add(entry)
        return {
            (value, have, want)
            for value, wants in taken.items()
            for want in wants
            if len(wants) > 1 and (have := self._held(value)) not in (want, R)
        }

    def _held(self, value: SSAValue) -> Entry:
        return R if value in self.lone else self.choice.entries.get(value, R)

    def _take(self, node: Node, way: Way) -> None:
        self.choice.ways[node] = way
        self.choice.entries.update(zip(node.results, way.results, strict=True))

    def _demand(self, node: Node, position: int) -> Entry:
        """A piece is of use only if earlier mesh axes cut its dimension as the op needs.

        A constant is not worth a boundary or a larger unit in what it is used with.
        """
        value, way = node.operands[position], self.choice.ways[node]
        entry = way.operands[position]
        agrees = all(
            (choice.entries[value] == entry) == (choice.ways[node].operands[position] == entry)
            for choice in self.earlier
        )
        constrains = any(tie.position == position and not tie.edge.is_plain for tie in way.ties)
        is_useful = agrees and not (constrains and value in self.graph.constants)
        return entry if is_useful and isinstance(entry, Shard) else R

    def _open_ways(self, node: Node) -> list[Way]:
        """Those that go with the earlier mesh axes' ways, and copy no state."""

        def is_open(way: Way) -> bool:
            others = (choice.ways[node] for choice in self.earlier)
            return (
                (node, way) not in self.banned
                and not any(way is not other and way.overlaps(other) for other in others)
                and all(
                    self.choice.entries.get(node.operands[n], way.operands[n]) == way.operands[n]
                    for n in node.updated
                )
            )

        found = [way for way in node.ways if is_open(way)]
        if not found:
            raise node.cannot_update()
        return found

    def _price(self, value: SSAValue, have: Entry, want: Entry) -> int:
        """Weights are divided to be held in pieces, so latency alone is no reason to send one."""
        cost = reshard_cost(have, want, nbytes(value), self.graph.mesh.shape[len(self.earlier)])
        return cost + COLLECTIVE_LATENCY_BYTES * (cost > 0 and value in self.graph.weights)

    def _cheapest(self, node: Node, made: Set[Move]) -> Way:
        workers = self.graph.mesh.shape[len(self.earlier)]
        held = list(map(self._held, node.operands))

        def followed(way: Way) -> list[SSAValue]:
            triples = zip(node.operands, held, way.operands, strict=True)
            return [value for value, have, want in triples if have == want != R]

        def is_candidate(way: Way) -> bool:
            if way.passes_partials:
                return self._should_stay_partial(node, way, held)
            if way is node.ways[0] or followed(way):
                return True
            is_new = all(way is not choice.ways[node] for choice in self.earlier)
            return way.is_free and is_new and any(isinstance(entry, Shard) for entry in held)

        def cost(way: Way) -> tuple[bool, bool, int, bool]:
            moves = set(zip(node.operands, held, way.operands, strict=True))
            shared = {m for m in moves if m[1] != m[2] and not made.isdisjoint([m, (*m[:2], R)])}
            now = sum(self._price(*move) for move in moves - shared)
            later = list(map(self.outlook.after, node.results, way.results))
            # A few numbers for each row are sent rather than the rows, whatever the latency.
            sends = now > 0 or sum(exchanged_bytes(way)) > sum(map(nbytes, followed(way)))
            stranded = bool(shared) or not way.is_free or any(each.stranded for each in later)
            total = now + exchange_cost(way, workers) + sum(each.regret for each in later)
            return sends, stranded and not sends, total, not way.axes

        found = self._open_ways(node)
        return min(list(filter(is_candidate, found)) or found, key=cost)

    def _should_stay_partial(self, node: Node, way: Way, held: list[Entry]) -> bool:
        """A whole operand is made partial only if that saves a later reduction."""
        whole = R if all(value in self.joining for value in node.results) else Partial()
        fits = all(
            have in (want, whole) if isinstance(want, Partial) else not isinstance(have, Partial)
            for have, want in zip(held, way.operands, strict=True)
        )
        sums = [v for v, have in zip(node.operands, held, strict=True) if have == Partial()]
        return fits and bool(sums) and can_stay_partial(node, way, sums)

    def _as_demanded(self, node: Node, wanted: list[set[Entry]]) -> Way:
        """The operands are whole, so dividing is free. It pays if every consumer wants the same."""
        found = self._open_ways(node)
        for way in found if any(wanted) else ():
            is_local = not (way.is_partial or way.exchanges or way.is_pinned)
            if is_local and all(
                each <= {entry} for each, entry in zip(wanted, way.results, strict=True)
            ):
                return way
        return found[0]
