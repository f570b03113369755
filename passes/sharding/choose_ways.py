"""Inference, first step: which way each op runs along one mesh axis.

An op's choice depends only on its producers in the forward sweep, and only on its consumers in the
backward sweep, so the order of independent ops cannot change the result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

from xdsl.ir import SSAValue

from meshloom.core.bounds import typical
from meshloom.core.dtypes import DType
from meshloom.core.errors import ShardingError
from meshloom.core.placement import Entry, Partial, R, Shard
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.tir.terms import is_exact
from meshloom.passes.sharding.axis_graph import Way
from meshloom.passes.sharding.graph import Graph, Node

COLLECTIVE_LATENCY_BYTES = 1 << 16
"""The fixed cost of a collective, as the bytes that a link moves in that time."""


@dataclass
class Choice:
    """Entries here name a dimension and leave its cut open."""

    ways: dict[Node, Way] = field(default_factory=dict)
    entries: dict[SSAValue, Entry] = field(default_factory=dict)


def without_cut(entry: Entry) -> Entry:
    return replace(entry, cut=None) if isinstance(entry, Shard) else entry


def _nbytes(value: SSAValue) -> int:
    return typical(spec_of(value).nbytes)


def reshard_cost(source: Entry, target: Entry, nbytes: int, workers: int) -> float:
    """Bytes over one worker's link, plus the fixed cost."""
    if source in (target, R):
        return 0
    if isinstance(source, Partial):
        passes = 1.0 if isinstance(target, Shard) else 2.0
    else:
        passes = 1 / workers if isinstance(target, Shard) else 1.0
    return COLLECTIVE_LATENCY_BYTES + passes * nbytes * (workers - 1) / workers


@dataclass
class Chooser:
    """`earlier` are the choices for the mesh axes before this one."""

    graph: Graph
    earlier: Sequence[Choice]
    banned: Set[tuple[Node, Way]]
    choice: Choice = field(default_factory=Choice)
    wishes: dict[SSAValue, set[Entry]] = field(default_factory=lambda: defaultdict(set))

    def choose(self) -> Choice:
        axis, entries = len(self.earlier), self.choice.entries
        entries.update({value: without_cut(p[axis]) for value, p in self.graph.named.items()})
        for node in reversed(self.graph.nodes):
            self._pass_wishes_up(node)
        for node in self.graph.nodes:
            if node.given is not None:
                entry = without_cut(node.given[axis])
                self._take(node, Way((entry,), (entry,) * len(node.results)))
            elif any(entries.get(value, R) != R for value in node.operands):
                self._take(node, self._cheapest(node))
        demands: dict[SSAValue, set[Entry]] = defaultdict(set)
        updates: dict[SSAValue, Entry] = {}
        for node in reversed(self.graph.nodes):
            if node not in self.choice.ways:
                self._take(node, self._as_demanded(node, demands))
            operands = self.choice.ways[node].operands
            for value, entry in zip(node.operands, operands, strict=True):
                demands[value].add(entry)
            updates.update({node.operands[n]: operands[n] for n in node.updated})
        for value in self.graph.arguments:
            entry, *others = [updates[value]] if value in updates else demands[value] or [R]
            taken = any(choice.entries[value] == entry for choice in self.earlier)
            named = entry in map(without_cut, self.graph.named.get(value, ()))
            free = isinstance(entry, Shard) and not (others or taken or named)
            entries.setdefault(value, entry if free else R)
        return self.choice

    def _take(self, node: Node, way: Way) -> None:
        self.choice.ways[node] = way
        self.choice.entries.update(zip(node.results, way.results, strict=True))

    def _open_ways(self, node: Node) -> list[Way]:
        """Those that divide nothing that an earlier mesh axis divides, and copy no state."""

        def is_open(way: Way) -> bool:
            for other in (choice.ways[node] for choice in self.earlier):
                pairs = zip(way.operands + way.results, other.operands + other.results, strict=True)
                if set(way.axes) & set(other.axes) or any(
                    isinstance(ours, Shard) and ours == theirs for ours, theirs in pairs
                ):
                    return False
            return (node, way) not in self.banned and all(
                self.choice.entries.get(node.operands[n], way.operands[n]) == way.operands[n]
                for n in node.updated
            )

        found = [way for way in node.ways if is_open(way)]
        if not found:
            raise ShardingError("state cannot be updated in place with the placement that it has")
        return found

    def _pass_wishes_up(self, node: Node) -> None:
        """A wish is a dimension that an annotation further on would like to find divided."""
        wanted: list[tuple[Entry, ...]]
        if node.given is not None:
            wanted = [(without_cut(node.given[len(self.earlier)]),)]
        else:
            wanted = [way.operands for way in node.ways if self._grants_wish(node, way)]
        for operands in wanted:
            for value, entry in zip(node.operands, operands, strict=True):
                if isinstance(entry, Shard):
                    self.wishes[value].add(entry)

    def _grants_wish(self, node: Node, way: Way) -> bool:
        return any(e in self.wishes[v] for v, e in zip(node.results, way.results, strict=True))

    def _cheapest(self, node: Node) -> Way:
        workers = self.graph.mesh.shape[len(self.earlier)]
        held = [self.choice.entries.get(value, R) for value in node.operands]

        def is_candidate(way: Way) -> bool:
            if any(isinstance(entry, Partial) for entry in way.operands):
                return self._should_stay_partial(node, way, held)
            follows = any(have == want != R for have, want in zip(held, way.operands, strict=True))
            return follows or way is node.ways[0] or self._grants_wish(node, way)

        def cost(way: Way) -> tuple[bool, float, bool]:
            moves = set(zip(node.operands, held, way.operands, strict=True))
            now = sum(reshard_cost(have, want, _nbytes(v), workers) for v, have, want in moves)
            later = 0.0
            for value, entry in zip(node.results, way.results, strict=True):
                ends = self.wishes[value] or [R if isinstance(entry, Partial) else entry]
                later += min(reshard_cost(entry, end, _nbytes(value), workers) for end in ends)
            return now > 0, now + later, way is node.ways[0]

        found = self._open_ways(node)
        return min(list(filter(is_candidate, found)) or found, key=cost)

    def _should_stay_partial(self, node: Node, way: Way, held: list[Entry]) -> bool:
        """Only if nothing else needs the sum, it gets no bigger, and it cannot lose range."""
        triples = zip(node.operands, held, way.operands, strict=True)
        passed = {value: have == want for value, have, want in triples if want != R}
        before, after = ({spec_of(v).dtype for v in side} for side in (passed, node.results))
        return (
            all(passed.values())
            and all(use.operation is node.op for value in passed for use in value.uses)
            and sum(map(_nbytes, node.results)) <= sum(map(_nbytes, passed))
            and DType.F16 not in after
            and all(is_exact(old, new) for old in before for new in after)
        )

    def _as_demanded(self, node: Node, demands: dict[SSAValue, set[Entry]]) -> Way:
        """All operands are whole, so dividing is free. It pays if every consumer wants the same."""
        found = self._open_ways(node)
        for way in found:
            results = zip(node.results, way.results, strict=True)
            if not way.is_partial and all(demands[value] == {entry} for value, entry in results):
                return way
        return found[0]
