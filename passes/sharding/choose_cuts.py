"""Inference, second step: in what units each divided dimension is cut, along one mesh axis."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from xdsl.ir import SSAValue

from meshloom.core.placement import Cut, Entry, Segment, Shard
from meshloom.core.sizes import Size, common_factor
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.sharding.axis_graph import Way
from meshloom.passes.sharding.choose_ways import Choice
from meshloom.passes.sharding.graph import Graph, Node
from meshloom.passes.sharding.union_find import UnionFind


def _length(value: SSAValue, entry: Shard) -> Size:
    return spec_of(value).shape[entry.dim]


class Cuts:
    """Dimensions that must be cut alike form a class, with as many units as divide them all.

    The members are values, nodes, and `(node, position)` for an operand that is read in groups.
    """

    def __init__(self, graph: Graph, axis: int, choice: Choice) -> None:
        self._graph, self._axis, self._choice = graph, axis, choice
        self._classes: UnionFind[Hashable] = UnionFind()
        self._counts: dict[Hashable, Size] = {}
        self._shared: set[Hashable] = set()
        for node, way in choice.ways.items():
            for member, value, entry in self._divided(node, way):
                if choice.entries[value] == entry:
                    self._classes.union(member, value)
        for node, way in choice.ways.items():
            for member, value, entry in self._divided(node, way):
                self._limit(member, _length(value, entry))
            if node.given is not None:
                self._obey(node, node.given[axis])
        for value, placement in graph.named.items():
            if isinstance(named := placement[axis], Shard):
                self._limit(value, _length(value, named))
                self._obey(value, named)
        grouped = [(node, n) for node, way in choice.ways.items() for n in way.grouped]
        while sum(self._follow(node, position) for node, position in grouped):
            pass

    @staticmethod
    def _member(node: Node, way: Way, position: int) -> Hashable:
        return (node, position) if position in way.grouped else node

    def _divided(self, node: Node, way: Way) -> Iterator[tuple[Hashable, SSAValue, Shard]]:
        pairs = zip(node.operands + node.results, way.operands + way.results, strict=True)
        for position, (value, entry) in enumerate(pairs):
            if isinstance(entry, Shard):
                yield self._member(node, way, position), value, entry

    def _limit(self, member: Hashable, count: Size) -> None:
        root = self._classes.find(member)
        self._counts[root] = common_factor(self._counts.get(root, count), count)

    def _obey(self, member: Hashable, entry: Entry) -> None:
        if isinstance(entry, Shard) and entry.cut and (segment := entry.cut.single):
            self._limit(member, segment.count)
            if segment.shared:
                self._shared.add(self._classes.find(member))

    def _follow(self, node: Node, position: int) -> bool:
        """Makes a grouped operand cover what its reader needs. Says whether that changed it."""
        reader, read = self._classes.find(node), self._classes.find((node, position))
        before = self._counts[read], read in self._shared
        self._limit(read, self._counts[reader])
        if self._counts[read] != self._counts[reader] or reader in self._shared:
            self._shared.add(read)
        return before != (self._counts[read], read in self._shared)

    def faults(self) -> set[tuple[Node, Way]]:
        """The ways for which no cut exists."""
        found = set()
        for node, way in self._choice.ways.items():
            root = self._classes.find(node)
            if node.given is not None or root not in self._counts:
                continue
            lengths = {_length(v, entry) for m, v, entry in self._divided(node, way) if m is node}
            whole, shared = self._counts[root] == 1, root in self._shared
            reshapes = whole and not shared and len(lengths) > 1
            counts_twice = way.is_partial and (whole or (shared and not way.axes))
            if reshapes or counts_twice:
                found.add((node, way))
        return found

    def _cut(self, member: Hashable, value: SSAValue, entry: Entry) -> Entry:
        if not isinstance(entry, Shard) or entry.cut:
            return entry
        root = self._classes.find(member)
        count = self._counts[root]
        unit = _length(value, entry) // count if count != 0 else 1
        return Shard(entry.dim, Cut((Segment(count, unit, root in self._shared),)))

    def of_argument(self, value: SSAValue) -> Entry:
        named = self._graph.named.get(value)
        return self._cut(value, value, named[self._axis] if named else self._choice.entries[value])

    def of_node(self, node: Node) -> list[Entry]:
        """What it needs of each operand, then what each result is."""
        way, values = self._choice.ways[node], node.operands + node.results
        entries = (
            [node.given[self._axis]] * len(values) if node.given else way.operands + way.results
        )
        return [
            self._cut(self._member(node, way, position), value, entry)
            for position, (value, entry) in enumerate(zip(values, entries, strict=True))
        ]
